//! Process 1 in command mode: it follows vmm's plan, runs the command, and relays its streams.
//!
//! It decides nothing and words no message, which is all vmm's work. It sets no timer, so while
//! the command is silent it does not run.

#![no_std]
#![no_main]

#[path = "../builtins.rs"]
mod builtins;
mod collect;
mod linux;
mod mailbox;
mod plan;
mod process;
#[path = "../../src/protocol.rs"]
#[expect(dead_code, reason = "only vmm decodes requests")]
mod protocol;
mod relay;

use mailbox::Mailbox;
use plan::Plan;
use protocol::Request;

core::arch::global_asm!(".globl _start", "_start: call {}", sym main);

/// What init was trying to do when it could not go on, as in "cannot ...".
struct Failure(&'static str, linux::Errno);

trait Context<T> {
    fn to(self, action: &'static str) -> Result<T, Failure>;
}

impl<T> Context<T> for linux::Result<T> {
    fn to(self, action: &'static str) -> Result<T, Failure> {
        self.map_err(|errno| Failure(action, errno))
    }
}

extern "C" fn main() -> ! {
    // If process 1 exits the kernel panics, which vmm notices when nothing else can reach it.
    let Ok(mut mailbox) = Mailbox::open() else { linux::exit(1) };
    if let Err(Failure(action, errno)) = run(&mut mailbox) {
        mailbox.send(Request::Failed, [errno.0, 0], action.as_bytes());
    }
    // vmm has had the last word, and is stopping the machine.
    loop {
        let _ = linux::poll(&mut []);
    }
}

fn run(mailbox: &mut Mailbox) -> Result<(), Failure> {
    let plan = Plan::load().to("read its plan")?;
    plan.prepare(mailbox);
    let Some(command) = process::start(&plan, mailbox)? else { return Ok(()) };
    let ending = relay::run(command, mailbox)?;
    linux::sync();
    collect::run(&plan, mailbox).to("read the --out folder")?;
    mailbox.send(Request::Exit, [ending.status, ending.unread], &[]);
    Ok(())
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    linux::exit(2)
}
