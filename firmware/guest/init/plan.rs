//! Reads vmm's plan, and carries out the steps that prepare the system.

use core::ffi::CStr;
use core::time::Duration;

use crate::linux::{
    self, EEXIST, Fd, MS_BIND, MS_RDONLY, MS_REMOUNT, O_APPEND, O_RDONLY, O_WRONLY, S_IFDIR,
};
use crate::mailbox::Mailbox;
use crate::protocol::{BOOT_PLAN, FILE_TIME, OPERANDS, Request, Step};
use crate::upload::Upload;
use crate::{settings, text};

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
    /// Takes the steps that every guest does, and leaves their results in the mailbox's data.
    /// Returns how many there are.
    pub fn boot(mailbox: &mut Mailbox) -> linux::Result<usize> {
        let plan = Self(Fd::open(BOOT_PLAN, O_RDONLY)?.map()?);
        let mut suspended = None;
        for ((step, operands), result) in plan.clone().zip(mailbox.data()) {
            *result =
                perform(step, operands, &mut suspended).err().map_or(0, |errno| errno.0 as u8);
        }
        Ok(plan.count())
    }

    pub fn load(upload: &mut Upload, mailbox: &mut Mailbox) -> linux::Result<Self> {
        let mut length = [0; size_of::<usize>()];
        upload.fill(mailbox, &mut length)?;
        let bytes = linux::allocate(usize::from_le_bytes(length))?;
        upload.fill(mailbox, bytes)?;
        Ok(Self(bytes))
    }

    /// Takes the steps that come before those that describe the command, and forgets them.
    pub fn prepare(&mut self, upload: &mut Upload, mailbox: &mut Mailbox) {
        let umask = linux::set_umask(0);
        let mut index = 0;
        while self.0.first() != Some(&(Step::Program as u8))
            && let Some((step, operands @ [path, mode, size, _])) = self.next()
        {
            let result = if step == Step::File {
                Fd::CWD.replace(path, || Fd::CWD.create(path, number(mode))).and_then(|file| {
                    upload.take(mailbox, number(size) as usize, &mut |piece| file.write_all(piece))
                })
            } else {
                perform(step, operands, &mut None)
            };
            if let Err(errno) = result {
                mailbox.send(Request::StepFailed, &[index, errno.0.into()], &[]);
            }
            index += 1;
        }
        linux::set_umask(umask);
    }

    /// The operands of each step of one kind.
    pub fn each(&self, wanted: Step) -> impl Iterator<Item = Operands> + Clone + use<> {
        self.clone().filter(move |&(step, _)| step == wanted).map(|(_, operands)| operands)
    }

    /// The first operand of each.
    pub fn all(&self, wanted: Step) -> impl Iterator<Item = &'static CStr> + Clone + use<> {
        self.each(wanted).map(|operands| operands[0])
    }

    pub fn first(&self, step: Step) -> &'static CStr {
        self.all(step).next().unwrap_or_default()
    }
}

pub fn number(operand: &CStr) -> u64 {
    text::number(operand.to_bytes())
}

fn perform(
    step: Step,
    [first, second, third, fourth]: Operands,
    suspended: &mut Option<&'static CStr>,
) -> linux::Result<()> {
    match step {
        Step::Folder => make_folder(first, number(second)),
        Step::Node => {
            Fd::CWD.replace(first, || linux::make_node(first, number(second), number(third)))
        }
        Step::Symlink => Fd::CWD.replace(second, || linux::symlink(first, second)),
        Step::Stamp => Fd::CWD.set_time(first, FILE_TIME.into()),
        Step::Own => linux::set_owner(first, number(second), number(third)),
        Step::Mount | Step::Bind => {
            // If the target can be neither found nor made, the mount says so.
            let _ = linux::make_directory(second, 0o755);
            let flags = if step == Step::Bind { MS_BIND } else { 0 };
            linux::mount(first, second, third, flags, fourth)
        }
        Step::Remount => linux::mount(c"", first, c"", MS_REMOUNT, second),
        Step::MakeReadOnly => linux::mount(c"", first, c"", MS_REMOUNT | MS_BIND | MS_RDONLY, c""),
        Step::Unmount => linux::detach(first),
        Step::Write => settings::write(first, second.to_bytes()),
        Step::Append => Fd::open(first, O_WRONLY | O_APPEND)?.write_all(second.to_bytes()),
        Step::Raise if settings::read(first)? >= number(second) => Ok(()),
        Step::Raise => settings::write(first, second.to_bytes()),
        Step::Suspend => {
            *suspended = (settings::read(first)? == 1).then_some(first);
            suspended.map_or(Ok(()), |path| settings::write(path, b"0"))
        }
        Step::Resume => suspended.take().map_or(Ok(()), |path| settings::write(path, b"1")),
        Step::LoadModule => linux::load_module(Fd::open(first, O_RDONLY)?.map()?),
        Step::Loopback => raise_loopback(),
        Step::Futex => linux::wake_nobody(),
        Step::Find => linux::find(first),
        Step::SetDate => {
            set_date(Duration::new(number(first), number(second) as u32), number(third))
        }
        Step::ChangeDirectory => linux::change_directory(first),
        Step::File
        | Step::Program
        | Step::Argument
        | Step::Variable
        | Step::Streams
        | Step::User
        | Step::Profile
        | Step::Recording
        | Step::Recordings
        | Step::Sync
        | Step::Search
        | Step::Collect => Ok(()),
    }
}

/// One that is there already keeps its contents.
fn make_folder(path: &CStr, mode: u64) -> linux::Result<()> {
    Fd::CWD.replace(path, || match linux::make_directory(path, mode) {
        Err(EEXIST) if Fd::CWD.status(path)?.kind() == S_IFDIR => linux::set_mode(path, mode),
        result => result,
    })
}

fn set_date(at_zero: Duration, clock_hz: u64) -> linux::Result<()> {
    // SAFETY: every x86-64 processor has RDTSC.
    let ticks = unsafe { core::arch::x86_64::_rdtsc() };
    let (ticks, clock_hz) = if clock_hz == 0 { (0, 1) } else { (ticks, clock_hz) };
    let nanoseconds = ticks % clock_hz * 1_000_000_000 / clock_hz;
    let date = at_zero + Duration::new(ticks / clock_hz, nanoseconds as u32);
    linux::set_date(date.as_secs(), date.subsec_nanos().into())
}

fn raise_loopback() -> linux::Result<()> {
    const IFF_UP: u16 = 1;
    let mut request = linux::InterfaceFlags { name: [0; _], flags: [0; _] };
    request.name[..2].copy_from_slice(b"lo");
    request.flags[0] = IFF_UP;
    Fd::udp_socket()?.ioctl(linux::SIOCSIFFLAGS, &mut request)
}
