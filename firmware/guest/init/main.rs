//! Process 1 in command mode: it follows vmm's plan, runs the command, and relays its streams.
//!
//! It words no message, which is vmm's work. It sets no timer but in a storm of PMIs, so while the
//! command is silent it does not run.

#![no_std]
#![no_main]

#[path = "../builtins.rs"]
mod builtins;
mod collect;
mod kernel_log;
mod linux;
mod mailbox;
mod plan;
mod process;
mod profile;
#[path = "../../src/protocol.rs"]
#[expect(dead_code, reason = "only vmm decodes requests")]
mod protocol;
mod recordings;
mod relay;
mod settings;
mod stream_links;
mod text;
mod upload;

use kernel_log::KernelLog;
use mailbox::Mailbox;
use plan::Plan;
use protocol::{Request, Step};
use upload::Upload;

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
    let Ok(mut mailbox) = Mailbox::new() else { linux::exit(1) };
    if let Err(Failure(action, errno)) = run(&mut mailbox) {
        mailbox.send(Request::Failed, &[errno.0.into()], action.as_bytes());
    }
    // vmm has had the last word, and is stopping the machine.
    loop {
        let _ = linux::poll(&mut []);
    }
}

fn run(mailbox: &mut Mailbox) -> Result<(), Failure> {
    let log = KernelLog::open();
    let boot_steps = linux::watch_children().and_then(|()| Plan::boot(mailbox));
    // A run from a saved machine starts here, so every command pays for what follows.
    mailbox.open();
    let mut upload = Upload::start(mailbox, boot_steps.to("start")?);
    let mut plan = Plan::load(&mut upload, mailbox).to("load its plan")?;
    plan.prepare(&mut upload, mailbox);

    let (began, free_inodes) = (linux::earliest_date(), linux::free_inodes(c"/"));
    profile::start(&plan).to("open a perf event, for which the kernel needs its PMU's driver")?;
    let Some(command) = process::start(&plan, mailbox)? else { return Ok(()) };
    let ending = relay::run(command, mailbox)?;

    if free_inodes.is_none() || linux::free_inodes(c"/") != free_inodes {
        recordings::report_leftovers(&plan, began, mailbox);
    }
    recordings::add_symbols(&plan, began, mailbox.data());
    if plan.all(Step::Sync).next().is_some() {
        linux::sync();
    }
    collect::run(&plan, began, mailbox).to("read the --out folder")?;
    if ending.status == 0 {
        profile::finish(&plan, mailbox.data());
    }
    log.drain(mailbox);
    mailbox.send(Request::Exit, &[ending.status.into(), ending.unread.into()], &[]);
    Ok(())
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    linux::exit(2)
}
