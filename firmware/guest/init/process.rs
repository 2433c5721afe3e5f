//! Starts the command in a session of its own, with the streams that the plan asks for.

use crate::linux::{self, Fd, O_NOCTTY, O_NONBLOCK, O_RDWR, Strings};
use crate::mailbox::Mailbox;
use crate::plan::{Plan, number};
use crate::protocol::{Request, SPARE_OUTPUT, Step, Stream, Values};
use crate::stream_links::StreamLinks;
use crate::{Context, Failure};

/// The running command, with init's non-blocking ends of its streams.
pub struct Command {
    pub id: i32,
    pub input: Fd,
    /// The FIFO that stands in for a socket, standard output, and standard error.
    pub outputs: [Option<Fd>; 3],
    pub links: Option<StreamLinks>,
    /// The command's own end of its input. It keeps a terminal open, and shows what is unread.
    pub far_input: Fd,
}

/// Init's end of a stream, and the command's.
struct Ends {
    near: Fd,
    far: Fd,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    Out,
}

/// Gives `None`, having told vmm why, if the program cannot be executed.
pub fn start(plan: &Plan, mailbox: &mut Mailbox) -> Result<Option<Command>, Failure> {
    let codes = plan.first(Step::Streams).to_bytes();
    let kinds = [0, 1, 2].map(|stream| Stream::from_code(codes[stream].into()));
    let on_terminal = kinds[0] == Some(Stream::Terminal);
    let (input, output) = if on_terminal {
        terminal().to("open a terminal, for which the kernel needs CONFIG_UNIX98_PTYS")?
    } else {
        (connect(kinds[0], Direction::In)?, connect(kinds[1], Direction::Out)?)
    };
    let is_merged = kinds[2] == Some(Stream::Merged);
    let errors = (!is_merged).then(|| connect(kinds[2], Direction::Out)).transpose()?;
    let streams = [&input.far, &output.far, &errors.as_ref().unwrap_or(&output).far];
    let is_socket = kinds[1] == Some(Stream::Socket);
    let spare = is_socket.then(|| Fd::open(SPARE_OUTPUT, O_RDWR | O_NONBLOCK));
    let spare = spare.transpose().to("open a FIFO")?;
    // A kernel without FUSE keeps the fixed links underneath.
    let links = is_socket.then(|| StreamLinks::mount(&output.far).ok()).flatten();
    let user = plan.each(Step::User).next().map(|[user, group, ..]| (number(user), number(group)));
    if let Some((user, group)) = user {
        // Only their owner can open them again, as /dev/stdout. /dev/null is everyone's.
        for (stream, kind) in streams.into_iter().zip(kinds) {
            if !matches!(kind, Some(Stream::Null | Stream::Merged)) {
                let _ = stream.set_owner(user, group);
            }
        }
    }
    let size = mailbox.send(Request::Starting, &[], &[]).values;
    if on_terminal {
        resize(&input.far, size);
    }

    // The child writes its errno here if it fails, and exec closes it otherwise.
    let verdict = Fd::pipe().to("make a pipe")?;
    let id = linux::fork().to("fork")?;
    if id == 0 {
        if let Err(errno) = become_command(plan, streams, on_terminal, user) {
            let _ = verdict.1.write(&errno.0.to_ne_bytes());
        }
        linux::exit(1);
    }
    drop(verdict.1);
    let mut errno = [0; 4];
    if verdict.0.read(&mut errno).to("start the command")? > 0 {
        mailbox.send(Request::NotExecuted, &[u32::from_ne_bytes(errno).into()], &[]);
        return Ok(None);
    }
    let outputs = [spare, Some(output.near), errors.map(|errors| errors.near)];
    Ok(Some(Command { id, input: input.near, outputs, links, far_input: input.far }))
}

pub fn resize(terminal: &Fd, [rows, columns, _]: Values) {
    // vmm only sends a size if this is a terminal, and a terminal takes any.
    let _ = terminal.ioctl(linux::TIOCSWINSZ, &mut [rows as u16, columns as u16, 0, 0]);
}

fn become_command(
    plan: &Plan,
    streams: [&Fd; 3],
    on_terminal: bool,
    user: Option<(u64, u64)>,
) -> linux::Result<()> {
    linux::block_signals(0)?;
    linux::new_session()?;
    if on_terminal {
        streams[0].ioctl(linux::TIOCSCTTY, &mut ())?;
    }
    for (number, stream) in streams.into_iter().enumerate() {
        stream.install(number)?;
    }
    user.map(|(user, group)| linux::become_user(user, group)).transpose()?;
    let arguments = Strings::new(plan.all(Step::Argument))?;
    let environment = Strings::new(plan.all(Step::Variable))?;
    linux::execute(plan.first(Step::Program), &arguments, &environment)
}

fn connect(kind: Option<Stream>, direction: Direction) -> Result<Ends, Failure> {
    let pipe = || {
        let (reader, writer) = Fd::pipe()?;
        Ok(if direction == Direction::In { (writer, reader) } else { (reader, writer) })
    };
    let null = || Fd::open(c"/dev/null", O_RDWR);
    let ends = match kind {
        Some(Stream::Null) => null().and_then(|near| Ok((near, null()?))),
        // A small kernel may have no sockets.
        Some(Stream::Socket) => Fd::socket_pair().or_else(|_| pipe()),
        _ => pipe(),
    };
    ends.and_then(|(near, far)| Ok(Ends { near: near.non_blocking()?, far })).to("make a pipe")
}

/// One pseudo-terminal, as input and as output.
fn terminal() -> linux::Result<(Ends, Ends)> {
    const IUTF8: u32 = 0o40000;
    let near = Fd::open(c"/dev/ptmx", O_RDWR | O_NOCTTY)?.non_blocking()?;
    near.ioctl(linux::TIOCSPTLCK, &mut 0)?;
    let far = near.peer()?;
    let mut settings = linux::Termios::default();
    far.ioctl(linux::TCGETS, &mut settings)?;
    settings.input |= IUTF8;
    far.ioctl(linux::TCSETS, &mut settings)?;
    Ok((Ends { near: near.try_clone()?, far: far.try_clone()? }, Ends { near, far }))
}
