//! Starts the command in a session of its own, with the streams that the plan asks for.

use crate::linux::{self, Fd, O_NOCTTY, O_RDWR, Strings};
use crate::mailbox::Mailbox;
use crate::plan::Plan;
use crate::protocol::{Request, Step, Stream};
use crate::{Context, Failure};

/// The running command, with init's non-blocking ends of its streams.
pub struct Command {
    pub id: i32,
    pub input: Fd,
    /// Standard output, and standard error.
    pub outputs: [Option<Fd>; 2],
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
    // Even when it is merged, since /dev/stderr may be a link to it.
    let errors = connect(kinds[2], Direction::Out)?;
    errors.far.install(2).to("keep standard error open")?;
    let size = mailbox.send(Request::Starting, [0; 2], &[]).values;
    if on_terminal {
        resize(&input.far, size);
    }

    // The child writes its errno here if it fails, and exec closes it otherwise.
    let verdict = Fd::pipe().to("make a pipe")?;
    linux::watch_children().to("watch for signals")?;
    let id = linux::fork().to("fork")?;
    if id == 0 {
        let errors = if kinds[2] == Some(Stream::Merged) { &output } else { &errors };
        let streams = [&input.far, &output.far, &errors.far];
        if let Err(errno) = become_command(plan, streams, on_terminal) {
            let _ = verdict.1.write(&errno.0.to_ne_bytes());
        }
        linux::exit(1);
    }
    drop(verdict.1);
    let mut errno = [0; 4];
    if verdict.0.read(&mut errno).to("start the command")? > 0 {
        mailbox.send(Request::NotExecuted, [u32::from_ne_bytes(errno), 0], &[]);
        return Ok(None);
    }
    let outputs = [Some(output.near), Some(errors.near)];
    Ok(Some(Command { id, input: input.near, outputs, far_input: input.far }))
}

pub fn resize(terminal: &Fd, [rows, columns]: [u32; 2]) {
    // vmm only sends a size if this is a terminal, and a terminal takes any.
    let _ = terminal.ioctl(linux::TIOCSWINSZ, &mut [rows as u16, columns as u16, 0, 0]);
}

fn become_command(plan: &Plan, streams: [&Fd; 3], on_terminal: bool) -> linux::Result<()> {
    linux::block_signals(0)?;
    linux::new_session()?;
    if on_terminal {
        streams[0].ioctl(linux::TIOCSCTTY, &mut ())?;
    }
    for (number, stream) in streams.into_iter().enumerate() {
        stream.install(number)?;
    }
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
