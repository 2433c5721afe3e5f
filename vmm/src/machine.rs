//! Builds the machine that the options describe, and runs it to its end.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::boot::{self, Entropy, Kernel, Parameters};
use crate::cli::{self, Clash, Date, Idle, NoKernel, Options};
use crate::command::{self, Session, Share};
use crate::devices::virtio::{Disk, DiskError, FileSystem, Virtio};
use crate::devices::{Board, BoardConfig, MAX_PCI_DEVICES, PciFunction};
use crate::engine::{self, Engine, Machine};
use crate::fuse;
use crate::gdb;
use crate::host::{self, Control};
use crate::memory::{self, Ram};
use crate::outcome::{self, Outcome};
use crate::sandbox::{Needs, Paths, Sandbox};
use crate::seed::{Seed, Stream};
use crate::trace::{self, Subject, Trace};

/// 2030-01-01, the date of every repeatable run. It is later than the files that a guest is given,
/// since make and tar complain of files from the future.
const FIXED_DATE: Duration = Duration::from_secs(1_893_456_000);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--pmu: {0}")]
    Pmu(#[from] vpmu::ConfigError),
    #[error("cannot seed the guest from /dev/urandom: {0}")]
    Entropy(io::Error),
    #[error("cannot share {path} with the guest: {source}")]
    Share { path: PathBuf, source: io::Error },
    #[error("cannot use {path} as a disk: {source}")]
    Disk { path: PathBuf, source: DiskError },
    #[error(
        "a guest can have at most {MAX_PCI_DEVICES} folders and disks; share a folder that holds \
         several"
    )]
    TooManyDevices,
    #[error(transparent)]
    NoKernel(#[from] NoKernel),
    #[error(transparent)]
    Boot(#[from] boot::Error),
    #[error(transparent)]
    Clash(#[from] Clash),
    #[error(transparent)]
    Command(#[from] command::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Gdb(#[from] gdb::Error),
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error(transparent)]
    Memory(#[from] memory::Error),
    #[error(transparent)]
    Trace(#[from] trace::Error),
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::Command(error) => error.status(),
            _ => outcome::FAILED,
        }
    }
}

pub fn run(mut options: Options) -> Result<Outcome, Error> {
    let control = Control::new();
    Sandbox::prepare_threads();
    host::start(&control, options.timeout)?;
    options.complete()?;
    options.check_outputs()?;
    let pmu = options.pmu()?;
    let kernel = options.kernel.as_deref().map_or_else(|| Ok(Kernel::self_test()), Kernel::open)?;
    let is_linux = kernel.is_linux();
    let initrd = options.initrd.as_deref().map(boot::read_initrd).transpose()?;
    if options.gdb.is_some() && options.engine() == engine::Choice::Kvm {
        return Err(gdb::Error::Kvm.into());
    }
    let engine = Engine::choose(options.engine())?;
    let (clock_hz, seed) = (engine.clock_hz(), seed(&options, &engine));
    choose_pace(&options, &engine, &control);
    let dates = Dates::new(&options, &engine);
    options.command.date = dates.for_init.map(|date| (date, clock_hz));
    let options = &options;
    let disks = options.disk.iter().enumerate().map(disk).collect::<Result<Vec<_>, _>>()?;

    let ram = Ram::new(options.memory)?;
    let Session { initrd, kernel_arguments, shares, console, witness } =
        Session::prepare(&options.command, is_linux, initrd, ram.memory(), &control)?;
    if shares.len() + disks.len() > MAX_PCI_DEVICES {
        return Err(Error::TooManyDevices);
    }
    let served = shares.iter().map(|share| serve(share, &dates));
    let pci_devices = served.chain(disks.into_iter().map(Ok)).collect::<Result<Vec<_>, _>>()?;
    let parameters = Parameters {
        cpus: options.cpus,
        pci_devices: pci_devices.len() as u8,
        initrd: initrd.as_deref(),
        linux_arguments: &(boot::linux_arguments(clock_hz, &kernel_arguments)
            + engine.linux_arguments(options.cpu)),
        append: &appended(options, &engine, &pmu),
        entropy: entropy(seed).map_err(Error::Entropy)?,
    };
    let entry = kernel.load(&ram, &parameters)?;
    drop(initrd);
    if is_linux {
        pmu.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    }

    let config = BoardConfig {
        cpus: options.cpus,
        clock_hz,
        date: dates.rtc(options, is_linux),
        pmi_masks_lvt: options.cpu.pmi_masks_lvtpc(),
    };
    let mut board = Board::new(&config, ram.memory().clone(), console, Vec::new());
    pci_devices.into_iter().for_each(|device| board.plug(device));
    let memory = ram.memory().clone();
    let open = |path| gdb::Server::open(path, &control);
    let mut gdb = options.gdb.as_deref().map(open).transpose()?;
    let sandbox = sandbox(options, &engine, &shares);
    let (cpus, first_tick) = (options.cpus, engine.first_tick());
    let subject = Subject { pmu, cpus, engine: engine.name(), seed, clock_hz, first_tick };
    let create = |path| Trace::create(path, &subject, &control);
    let trace = options.pmu_trace.as_deref().map(create).transpose()?;
    let (seed, timeline) = (seed.unwrap_or_default(), trace.as_ref().map(Trace::timeline));
    let machine = Machine { memory, board, entry, pmu, cpus, control, sandbox, seed, timeline };
    let outcome = match engine.run(machine, options.stats, gdb.as_mut()) {
        Outcome::TripleFault { .. } if is_linux && boot::asked_to_reboot(&ram) => Outcome::Reboot,
        outcome => outcome,
    };
    let traced = trace.map_or(Ok(()), Trace::finish);
    let outcome = witness.conclude(outcome);
    if let Some(gdb) = gdb {
        gdb.finish(if traced.is_ok() { outcome.status() } else { outcome::FAILED });
    }
    traced?;
    Ok(outcome)
}

/// `None` for a run that takes its randomness from the host.
fn seed(options: &Options, engine: &Engine) -> Option<Seed> {
    if options.seed.is_some() && !engine.is_repeatable() {
        log::warn!(
            "KVM runs on the host's time, so --seed will not replay this run; --engine soft does"
        );
    }
    options.seed.or(engine.is_repeatable().then(Seed::default))
}

/// `--append`, and what the self-test cannot find out for itself.
fn appended(options: &Options, engine: &Engine, pmu: &vpmu::Config) -> String {
    let mut words = options.append.clone();
    if options.kernel.is_none() {
        let (least, most) = pmu.skid().into_inner();
        words.push(format!("{}={least}..{most}", firmware::SELF_TEST_SKID));
        words.extend(engine.uses_host_counters().then(|| firmware::SELF_TEST_INEXACT.into()));
    }
    words.join(" ")
}

fn choose_pace(options: &Options, engine: &Engine, control: &Control) {
    let Some(idle) = options.idle else { return };
    if idle == Idle::Skip && !engine.is_repeatable() {
        log::warn!("KVM runs on the host's time, so it cannot skip idle time; --engine soft can");
    }
    control.set_pacing(idle == Idle::Wait);
}

/// Each date is the one at which the machine clock reads zero.
struct Dates {
    /// What the guest is to believe.
    guest: SystemTime,
    /// The same, unless the RTC's default tells it exactly.
    for_init: Option<SystemTime>,
    is_repeatable: bool,
    /// For the times of files, if the guest can write any.
    of_shares: Option<Arc<Mutex<fuse::Clock>>>,
}

impl Dates {
    fn new(options: &Options, engine: &Engine) -> Self {
        let (now, is_repeatable) = (SystemTime::now(), engine.is_repeatable());
        let has_share = !options.command.share.is_empty();
        let chosen = match options.date {
            Some(Date::At(date)) => Some(date),
            Some(Date::Now) => Some(now),
            None => (has_share || !is_repeatable).then_some(now),
        };
        let at_start = chosen.unwrap_or(SystemTime::UNIX_EPOCH + FIXED_DATE);
        let guest = at_start - engine.clock_at_start();
        let clock = || fuse::Clock::new(now, at_start, engine.first_tick(), engine.clock_hz());
        let of_shares = has_share.then(|| Arc::new(Mutex::new(clock())));
        Self { guest, for_init: chosen.map(|_| guest), is_repeatable, of_shares }
    }

    /// Where our init sets the date, the boot before it is the same whatever the date.
    fn rtc(&self, options: &Options, is_linux: bool) -> SystemTime {
        let has_init =
            is_linux && (options.initrd.is_none() || !options.command.command.is_empty());
        let is_fixed = has_init && self.is_repeatable;
        if is_fixed { SystemTime::UNIX_EPOCH + FIXED_DATE } else { self.guest }
    }
}

fn sandbox(options: &Options, engine: &Engine, shares: &[Share]) -> Sandbox {
    if options.no_sandbox {
        return Sandbox::OFF;
    }
    let needs = Needs {
        kvm: matches!(engine, Engine::Kvm(_)),
        shares: !shares.is_empty(),
        writable_shares: shares.iter().any(|share| share.writable),
        out: !options.command.out.is_empty(),
        disks: !options.disk.is_empty(),
        gdb: options.gdb.is_some(),
        narrowing: false,
    };
    let mut paths = Paths { writable: options.command.out.clone(), ..Paths::default() };
    for Share { path, writable, .. } in shares {
        if *writable { &mut paths.writable } else { &mut paths.readable }.push(path.clone());
    }
    let socket_folder = options.gdb.as_deref().and_then(Path::parent);
    paths.removable.extend(socket_folder.map(|folder| Path::new(".").join(folder)));
    Sandbox::new(needs, paths)
}

fn serve(share: &Share, dates: &Dates) -> Result<Box<dyn PciFunction>, Error> {
    let server = fuse::Server::new(&share.path, share.writable)
        .map_err(|source| Error::Share { path: share.path.clone(), source })?;
    let server = server.owned_by(share.owner).on_clock(dates.of_shares.clone());
    Ok(Box::new(Virtio::new(FileSystem::new(&share.tag, server))))
}

fn disk((number, image): (usize, &cli::Disk)) -> Result<Box<dyn PciFunction>, Error> {
    let disk = Disk::open(&image.path, image.writable, number)
        .map_err(|source| Error::Disk { path: image.path.clone(), source })?;
    Ok(Box::new(Virtio::new(disk)))
}

fn entropy(seed: Option<Seed>) -> io::Result<Entropy> {
    let mut entropy = Entropy::default();
    match seed {
        Some(seed) => seed.stream(Stream::Entropy).fill(&mut entropy),
        None => File::open("/dev/urandom")?.read_exact(&mut entropy)?,
    }
    Ok(entropy)
}
