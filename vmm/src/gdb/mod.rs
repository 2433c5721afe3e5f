//! `--gdb`: the remote protocol, served whenever the machine stands still.

mod registers;
mod socket;
mod target;

use std::convert::Infallible;
use std::error::Error as StdError;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver};

use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as Stub;
use gdbstub::stub::{DisconnectReason, GdbStub};

use crate::engine::Stop;
use crate::host::{self, Control, CookedMode};
use crate::machine::Machine;
use crate::outcome::Outcome;
use socket::{Event, Flaw, Socket};
use target::Target;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--gdb needs the software CPU, so it cannot go with --engine kvm; use --engine soft")]
    Kvm,
    #[error("--gdb: cannot create the socket {path}: {flaw}")]
    Socket { path: PathBuf, flaw: Flaw },
}

pub struct Server {
    socket: Socket,
    /// `None` is a call to look at `control`.
    events: Receiver<Option<Event>>,
    control: Control,
    /// The gdb that was waiting for a stop when the machine ended.
    waiting: Option<Arc<UnixStream>>,
}

/// Why a session is over.
enum End {
    Machine(Outcome),
    Gone,
    Protocol(Box<dyn StdError>),
}

impl<E: StdError + 'static> From<E> for End {
    fn from(error: E) -> Self {
        Self::Protocol(error.into())
    }
}

impl Server {
    pub fn open(path: &Path, control: &Control) -> Result<Self, Error> {
        let (sender, events) = mpsc::channel();
        let (waker, engine) = (sender.clone(), control.clone());
        control.on_wake(move || drop(waker.send(None)));
        let tell = move |event| {
            let _ = sender.send(Some(event));
            engine.pause();
        };
        let socket =
            Socket::listen(path, tell).map_err(|flaw| Error::Socket { path: path.into(), flaw })?;
        control.news().debugged.store(true, SeqCst);
        Ok(Self { socket, events, control: control.clone(), waiting: None })
    }

    /// Runs the machine to its end: under the first gdb, and then under any that follows.
    pub fn debug(&mut self, machine: &mut Machine) -> Result<Infallible, Outcome> {
        let name = self.socket.name.display();
        host::tell(&format!("waiting for gdb; connect with: target remote {name}"));
        let mut event = Some(self.wait()?);
        loop {
            if let Some(Event::Connected(stream)) = event {
                match self.converse(&stream, &mut Target::new(machine)) {
                    Err(End::Machine(outcome)) => return Err(outcome),
                    Err(End::Protocol(error)) => log::warn!("going on without gdb: {error}"),
                    Err(End::Gone) => {}
                }
                let _ = stream.shutdown(Shutdown::Both);
            }
            if let Stop::Ended(outcome) = machine.run() {
                return Err(outcome);
            }
            event = self.events.try_iter().flatten().find(|e| matches!(e, Event::Connected(_)));
        }
    }

    /// Tells gdb the exit status, which is known only once vmm has looked back on the run.
    pub fn finish(self, status: u8) {
        drop(self.socket);
        if let Some(stream) = self.waiting {
            send(&stream, &format!("W{status:02x}"));
        }
    }

    fn converse(
        &mut self,
        stream: &Arc<UnixStream>,
        target: &mut Target,
    ) -> Result<Infallible, End> {
        let link = Link { stream, unsent: Vec::new() };
        let mut stub = GdbStub::new(link).run_state_machine(target)?;
        let mut unread = Vec::new().into_iter();
        let mut cooked = None;
        loop {
            let stopped = matches!(stub, Stub::Idle(_));
            cooked = stopped.then(|| cooked.unwrap_or_else(CookedMode::enter));
            stub = match stub {
                Stub::Idle(mut stub) => match unread.next() {
                    Some(byte) => stub.incoming_data(target, byte)?,
                    None => {
                        stub.borrow_conn().flush()?;
                        unread = received(self.wait().map_err(End::Machine)?)?.into_iter();
                        stub.into()
                    }
                },
                Stub::Running(mut stub) => {
                    stub.borrow_conn().flush()?;
                    if let Some(byte) = unread.next() {
                        stub.incoming_data(target, byte)?
                    } else if let Some(event) = self.events.try_iter().flatten().next() {
                        unread = received(event)?.into_iter();
                        stub.into()
                    } else {
                        let proceeded = target.proceed();
                        self.waiting = proceeded.is_err().then(|| stream.clone());
                        match proceeded.map_err(End::Machine)? {
                            Some(reason) => stub.report_stop(target, reason)?,
                            None => stub.into(),
                        }
                    }
                }
                Stub::CtrlCInterrupt(stub) => {
                    stub.interrupt_handled(target, Some(target.interrupted()))?
                }
                Stub::Disconnected(mut stub) => {
                    stub.borrow_conn().flush()?;
                    if stub.get_reason() != DisconnectReason::Kill {
                        return Err(End::Gone);
                    }
                    // gdb waits for this, and gdbstub does not send it.
                    send(stream, "OK");
                    return Err(End::Machine(Outcome::Signal(libc::SIGKILL)));
                }
            };
        }
    }

    /// Keeps the machine still until there is an event, or vmm has to end.
    fn wait(&self) -> Result<Event, Outcome> {
        loop {
            if let Some(outcome) = self.control.take_outcome() {
                return Err(outcome);
            }
            // The command gets the signal, or hands back its files, only if the guest runs.
            if self.control.news().signal.load(SeqCst) != 0 {
                return Ok(Event::Closed);
            }
            if let Some(event) = self.events.recv().expect("`control` holds a sender") {
                return Ok(event);
            }
        }
    }
}

fn received(event: Event) -> Result<Vec<u8>, End> {
    match event {
        Event::Received(bytes) => Ok(bytes),
        Event::Connected(_) | Event::Closed => Err(End::Gone),
    }
}

/// Sends a last packet, which gdb may not be there for.
fn send(mut stream: &UnixStream, packet: &str) {
    let checksum = packet.bytes().fold(0, u8::wrapping_add);
    let _ = Write::write_all(&mut stream, format!("${packet}#{checksum:02x}").as_bytes());
}

/// The way to gdb. A failure to write is left for the reading thread to find, as the stream's end.
struct Link<'a> {
    stream: &'a UnixStream,
    unsent: Vec<u8>,
}

impl Connection for Link<'_> {
    type Error = Infallible;

    fn write(&mut self, byte: u8) -> Result<(), Infallible> {
        self.unsent.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        let _ = Write::write_all(&mut self.stream, self.unsent.drain(..).as_slice());
        Ok(())
    }
}
