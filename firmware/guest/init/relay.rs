//! Moves the command's input, output and signals until it ends.

use core::ops::Range;

use crate::linux::{self, EAGAIN, EINTR, Fd, Interest, POLLIN, POLLOUT, SIGKILL};
use crate::mailbox::Mailbox;
use crate::process::{self, Command};
use crate::protocol::{INPUT_SIZE, Reply, Request};
use crate::settings::Throttle;
use crate::{Context, Failure};

pub struct Ending {
    /// As a shell would give it.
    pub status: u32,
    /// Bytes of input that came from vmm and that the command never read.
    pub unread: u32,
}

/// The command's standard input.
struct Feed {
    /// `None` once the input has ended.
    file: Option<Fd>,
    buffer: &'static mut [u8],
    /// The part of `buffer` for which `file` has had no room.
    waiting: Range<usize>,
}

impl Feed {
    fn has_room(&self) -> bool {
        self.file.is_some() && self.waiting.is_empty()
    }

    fn interest(&self) -> Interest {
        let file = self.file.as_ref().filter(|_| !self.waiting.is_empty());
        file.map_or(Interest::NONE, |file| file.interest(POLLOUT))
    }

    fn accept(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            self.file = None;
        }
        self.buffer[..bytes.len()].copy_from_slice(bytes);
        self.waiting = 0..bytes.len();
        self.flush();
    }

    fn flush(&mut self) {
        let Some(file) = &self.file else { return };
        match file.write(&self.buffer[self.waiting.clone()]) {
            Ok(count) => self.waiting.start += count,
            Err(EAGAIN) => {}
            Err(_) => self.file = None,
        }
    }
}

pub fn run(command: Command, mailbox: &mut Mailbox) -> Result<Ending, Failure> {
    let Command { id, input, mut outputs, mut links, far_input } = command;
    let buffer = linux::allocate(INPUT_SIZE).to("allocate a buffer")?;
    let mut feed = Feed { file: Some(input), buffer, waiting: 0..0 };
    let mut throttle = Throttle::default();
    let mut should_ask = true;
    let (mut status, mut waits_for_group) = (None, false);
    let status = loop {
        while mailbox.take_attention() | should_ask {
            let answer = mailbox.send(Request::Poll, &[feed.has_room().into()], &[]);
            should_ask = answer.reply != Reply::Done;
            match answer.reply {
                Reply::Input => feed.accept(&mailbox.data()[..answer.length]),
                Reply::Signal => {
                    linux::kill(-id, answer.values[0] as u32);
                    waits_for_group = answer.values[1] != 0;
                }
                Reply::Resize => process::resize(&far_input, answer.values),
                Reply::Storm => throttle.start(),
                Reply::Done | Reply::Closed => {}
            }
        }

        let [spare, stdout, stderr] = outputs
            .each_ref()
            .map(|file| file.as_ref().map_or(Interest::NONE, |file| file.interest(POLLIN)));
        let link = links.as_ref().map_or(Interest::NONE, |links| links.interest());
        let mut interests = [mailbox.interest(), feed.interest(), link, spare, stdout, stderr];
        match linux::poll_with_children(&mut interests, throttle.patience()) {
            Ok(true) | Err(EINTR) => {}
            Ok(false) => throttle.review(),
            Err(errno) => return Err(Failure("wait for the command", errno)),
        }
        // Output that never lets up keeps SIGCHLD from being delivered, so always look.
        while let Some((child, ending)) = linux::reap() {
            status = status.or((child == id).then_some(ending));
        }
        if let Some(status) = status.filter(|_| !(waits_for_group && linux::kill(-id, 0))) {
            break status;
        }
        let [called, has_room, is_followed, has_spare, has_stdout, has_stderr] =
            interests.map(|interest| interest.is_ready());
        if called {
            mailbox.listen();
        }
        if has_room {
            feed.flush();
            should_ask = feed.has_room();
        }
        // All that was written before the FIFO is opened goes first, and then the FIFO does.
        let has_output = [has_spare || has_stdout, has_stdout || is_followed, has_stderr];
        for (index, output) in outputs.iter_mut().enumerate() {
            if has_output[index] {
                forward(index, output, mailbox);
            }
        }
        if is_followed {
            links.take_if(|links| links.serve(mailbox.data(), outputs[0].is_some()).is_err());
        }
    };

    // What the command left running would otherwise write for ever.
    linux::kill(-1, SIGKILL);
    for (index, output) in outputs.iter_mut().enumerate() {
        while forward(index, output, mailbox) {}
    }
    let mut unread = 0;
    // /dev/null refuses, and holds nothing.
    let _ = far_input.ioctl(linux::FIONREAD, &mut unread);
    Ok(Ending { status: exit_status(status), unread: unread + feed.waiting.len() as u32 })
}

/// Sends what the command has written to one of its `outputs`, and says whether there was anything.
fn forward(index: usize, output: &mut Option<Fd>, mailbox: &mut Mailbox) -> bool {
    let Some(file) = output else { return false };
    match file.read(mailbox.data()) {
        Err(EAGAIN) => return false,
        Ok(0) | Err(_) => *output = None,
        Ok(length) => {
            if mailbox.call(Request::Output, &[index.max(1) as u64], length).reply == Reply::Closed
            {
                *output = None;
            }
        }
    }
    output.is_some()
}

fn exit_status(wait_status: u32) -> u32 {
    match wait_status & 0x7F {
        0 => wait_status >> 8 & 0xFF,
        signal => 128 + signal,
    }
}
