//! Reads vmm's plan, and carries out the steps that prepare the system.

use core::ffi::CStr;
use core::time::Duration;

use crate::linux::{self, Fd, MS_BIND, MS_RDONLY, MS_REMOUNT, O_RDONLY, O_WRONLY};
use crate::mailbox::Mailbox;
use crate::protocol::{OPERANDS, PLAN, Request, Step};

type Operands = [&'static CStr; OPERANDS];

/// The steps that have yet to be read.
#[derive(Clone)]
pub struct Plan(&'static [u8]);

impl Iterator for Plan {
    type Item = (Step, Operands);

    fn next(&mut self) -> Option<Self::Item> {
        let step = Step::from_code((*self.0.split_off_first()?).into())?;
        let mut operands = [c""; OPERANDS];
        for operand in &mut operands {
            *operand = CStr::from_bytes_until_nul(self.0).ok()?;
            self.0 = &self.0[operand.count_bytes() + 1..];
        }
        Some((step, operands))
    }
}

impl Plan {
    pub fn load() -> linux::Result<Self> {
        Fd::open(PLAN, O_RDONLY)?.map().map(Self)
    }

    /// The first operand of each step of one kind.
    pub fn all(&self, wanted: Step) -> impl Iterator<Item = &'static CStr> + Clone + use<> {
        self.clone().filter(move |&(step, _)| step == wanted).map(|(_, operands)| operands[0])
    }

    pub fn first(&self, step: Step) -> &'static CStr {
        self.all(step).next().unwrap_or_default()
    }

    pub fn prepare(&self, mailbox: &mut Mailbox) {
        let mut suspended = None;
        for (index, (step, operands)) in self.clone().enumerate() {
            if let Err(errno) = perform(step, operands, &mut suspended) {
                mailbox.send(Request::StepFailed, [index as u32, errno.0], &[]);
            }
        }
    }
}

fn perform(
    step: Step,
    [first, second, third, fourth]: Operands,
    suspended: &mut Option<&'static CStr>,
) -> linux::Result<()> {
    match step {
        Step::Mount | Step::Bind => {
            // If the target can be neither found nor made, the mount says so.
            let _ = linux::make_directory(second);
            let flags = if step == Step::Bind { MS_BIND } else { 0 };
            linux::mount(first, second, third, flags, fourth)
        }
        Step::Remount => linux::mount(c"", first, c"", MS_REMOUNT, second),
        Step::MakeReadOnly => linux::mount(c"", first, c"", MS_REMOUNT | MS_BIND | MS_RDONLY, c""),
        Step::Unmount => linux::detach(first),
        Step::Symlink => linux::symlink(first, second),
        Step::Write => write(first, second),
        Step::Suspend => {
            let mut value = [0];
            Fd::open(first, O_RDONLY)?.read(&mut value)?;
            *suspended = (value == *b"1").then_some(first);
            suspended.map_or(Ok(()), |path| write(path, c"0"))
        }
        Step::Resume => suspended.take().map_or(Ok(()), |path| write(path, c"1")),
        Step::LoadModule => linux::load_module(Fd::open(first, O_RDONLY)?.map()?),
        Step::Loopback => raise_loopback(),
        Step::Futex => linux::wake_nobody(),
        Step::Find => linux::find(first),
        Step::SetDate => {
            set_date(Duration::new(number(first), number(second) as u32), number(third))
        }
        Step::ChangeDirectory => linux::change_directory(first),
        Step::Program | Step::Argument | Step::Variable | Step::Streams | Step::Collect => Ok(()),
    }
}

/// An operand in decimal.
fn number(text: &CStr) -> u64 {
    text.to_bytes().iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))
}

fn set_date(at_zero: Duration, clock_hz: u64) -> linux::Result<()> {
    // SAFETY: every x86-64 processor has RDTSC.
    let ticks = unsafe { core::arch::x86_64::_rdtsc() };
    let nanoseconds = ticks % clock_hz * 1_000_000_000 / clock_hz;
    let date = at_zero + Duration::new(ticks / clock_hz, nanoseconds as u32);
    linux::set_date(date.as_secs(), date.subsec_nanos().into())
}

fn write(path: &CStr, text: &CStr) -> linux::Result<()> {
    Fd::open(path, O_WRONLY)?.write(text.to_bytes()).map(drop)
}

fn raise_loopback() -> linux::Result<()> {
    const IFF_UP: u16 = 1;
    let mut request = linux::InterfaceFlags { name: [0; _], flags: [0; _] };
    request.name[..2].copy_from_slice(b"lo");
    request.flags[0] = IFF_UP;
    Fd::udp_socket()?.ioctl(linux::SIOCSIFFLAGS, &mut request)
}
