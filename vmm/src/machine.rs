//! Builds the machine that the options describe, and runs it to its end.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::boot::{self, Entropy, Kernel, Parameters};
use crate::cli::{Clash, Options};
use crate::command::{self, Session, Share};
use crate::devices::{Board, BoardConfig, MAX_PCI_DEVICES, VirtioFs};
use crate::engine::{self, Engine, Machine};
use crate::fuse;
use crate::gdb;
use crate::host::{self, Control};
use crate::memory::{self, Ram};
use crate::outcome::{self, Outcome};
use crate::sandbox::{Needs, Sandbox};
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
    #[error("at most {MAX_PCI_DEVICES} folders can be shared; share one that holds several")]
    TooManyShares,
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

pub fn run(options: &Options) -> Result<Outcome, Error> {
    let control = Control::new();
    host::start(&control, options.timeout)?;
    options.check_outputs()?;
    let pmu = options.pmu()?;
    let kernel = options.kernel.as_deref().map_or_else(|| Ok(Kernel::self_test()), Kernel::open)?;
    let is_linux = kernel.is_linux();
    let initrd = options.initrd.as_deref().map(boot::read_initrd).transpose()?;
    if options.gdb.is_some() && options.engine() == engine::Choice::Kvm {
        return Err(gdb::Error::Kvm.into());
    }
    let engine = Engine::choose(options.engine())?;
    let (clock_hz, seed) = (engine.clock_hz(), seed(options, &engine));

    let ram = Ram::new(options.memory)?;
    let Session { initrd, kernel_arguments, shares, console, witness } =
        Session::prepare(&options.command, is_linux, initrd, ram.memory(), &control)?;
    let pci_devices = serve(&shares)?;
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
        date: date(&engine),
        pmi_masks_lvt: options.cpu.pmi_masks_lvtpc(),
    };
    let board = Board::new(&config, ram.memory().clone(), console, pci_devices);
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

/// The date when the machine clock reads zero.
fn date(engine: &Engine) -> SystemTime {
    if engine.is_repeatable() {
        SystemTime::UNIX_EPOCH + FIXED_DATE
    } else {
        SystemTime::now() - engine.clock_at_start()
    }
}

fn sandbox(options: &Options, engine: &Engine, shares: &[Share]) -> Sandbox {
    if options.no_sandbox {
        return Sandbox::OFF;
    }
    Sandbox::new(Needs {
        kvm: matches!(engine, Engine::Kvm(_)),
        shares: !shares.is_empty(),
        writable_shares: shares.iter().any(|share| share.writable),
        out: !options.command.out.is_empty(),
        gdb: options.gdb.is_some(),
    })
}

fn serve(shares: &[Share]) -> Result<Vec<VirtioFs>, Error> {
    if shares.len() > MAX_PCI_DEVICES {
        return Err(Error::TooManyShares);
    }
    let device =
        |Share { tag, path, writable, .. }: &Share| match fuse::Server::new(path, *writable) {
            Ok(server) => Ok(VirtioFs::new(tag, server)),
            Err(source) => Err(Error::Share { path: path.clone(), source }),
        };
    shares.iter().map(device).collect()
}

fn entropy(seed: Option<Seed>) -> io::Result<Entropy> {
    let mut entropy = Entropy::default();
    match seed {
        Some(seed) => seed.stream(Stream::Entropy).fill(&mut entropy),
        None => File::open("/dev/urandom")?.read_exact(&mut entropy)?,
    }
    Ok(entropy)
}
