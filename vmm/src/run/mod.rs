//! One run of vmm: builds the machine that the options describe, and drives it to its end.

mod confinement;
mod dates;
mod diagnosis;
mod error;
mod start;
mod storage;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use crate::boot::{self, Entropy, Kernel, Parameters};
use crate::cache::{self, Cache, Reservation};
use crate::cli::{Idle, Options};
use crate::command::Session;
use crate::devices::MAX_PCI_DEVICES;
use crate::engine::mover::Policy;
use crate::engine::soft::{Rule, TimingSettings};
use crate::engine::stats::{CacheUse, Stats};
use crate::engine::{Engine, Stop};
use crate::gdb;
use crate::host::{self, Control};
use crate::machine::{Config, Machine, Wiring};
use crate::memory::Ram;
use crate::outcome::{self, Outcome};
use crate::profile::{self, Profiler};
use crate::sandbox::Sandbox;
use crate::seed::{Seed, Stream};
use crate::survey::{self, Choice};
use crate::trace::{Subject, Trace};
use dates::Dates;
pub use dates::fixed_date;
pub use error::Error;
use start::{Boot, Start};

pub struct Report {
    pub outcome: Outcome,
    pub stats: Stats,
    /// Under `vmm stat`, with a digest of the kernel.
    pub profiler: Option<(Box<Profiler>, blake3::Hash)>,
}

/// What `vmm stat` adds to a run.
pub struct Counting {
    pub settings: profile::Settings,
    /// The folders in which it is to write its files.
    pub folders: Vec<PathBuf>,
}

pub fn run(mut options: Options, counting: Option<&Counting>) -> Result<Report, Error> {
    let control = Control::new();
    Sandbox::prepare_threads();
    host::start(&control, options.timeout)?;
    options.complete()?;
    options.check_outputs(&[], None)?;
    let pmu = options.pmu()?;
    let mut kernel =
        options.kernel.as_deref().map_or_else(|| Ok(Kernel::self_test()), Kernel::open)?;
    let is_linux = kernel.is_linux();
    let digest = counting.map(|_| kernel.read_ahead().map(|it| blake3::hash(&it))).transpose()?;
    let initrd = options.initrd.as_deref().map(boot::read_initrd).transpose()?;
    let has_init = options.command.has_init(is_linux, initrd.is_some());
    if options.gdb.is_some() && options.engine() == Choice::Kvm {
        return Err(gdb::Error::Kvm.into());
    }
    if options.nested && options.engine() == Choice::Kvm {
        return Err(Error::NestedOnKvm);
    }
    let engine = survey::choose(options.engine())?;
    let moves =
        if engine.is_repeatable() { Policy::default() } else { Policy::from_environment()? };
    let (cpus, clock_hz, seed) = (options.cpus, engine.clock_hz(), seed(&options, &engine));
    choose_pace(&options, &engine, &control);
    let dates = Dates::new(&options, &engine);
    options.command.date = dates.for_init.map(|date| (date, clock_hz));
    let cache = boot_cache(&options, &engine).filter(|_| has_init).map(Cache::new);
    options.command.cache_folder = cache.as_ref().map(|cache| cache.folder().into());
    let options = &options;
    let disks =
        options.disk.iter().enumerate().map(storage::disk).collect::<Result<Vec<_>, _>>()?;

    let ram = Ram::new(options.memory)?;
    let Session { initrd, kernel_arguments, shares, console, witness, sources } =
        Session::prepare(&options.command, is_linux, initrd, ram.dma(), &control)?;
    if shares.len() + disks.len() > MAX_PCI_DEVICES {
        return Err(Error::TooManyDevices);
    }
    let served = shares.iter().map(|share| storage::serve(share, &dates));
    let devices = served.chain(disks.into_iter().map(Ok)).collect::<Result<Vec<_>, _>>()?;

    check_timing(options, &engine);
    let isa = match engine.instruction_set(options.instruction_set()) {
        isa if options.nested => isa.nested(options.cpu).ok_or(Error::NestedModel(options.cpu))?,
        isa => isa,
    };
    let config = Config {
        pmu,
        timing: options.timing(),
        isa,
        cpus,
        seed: seed.unwrap_or_default(),
        date: dates.rtc(has_init),
    };
    let parameters = Parameters {
        cpus,
        initrd: initrd.as_deref(),
        linux_arguments: &(boot::linux_arguments(clock_hz, &kernel_arguments)
            + engine.linux_arguments(options.cpu)),
        append: &appended(options, &engine, &pmu),
        entropy: entropy(seed).map_err(Error::Entropy)?,
    };
    let boot =
        Boot { config, parameters, memory: options.memory, is_traced: options.pmu_trace.is_some() };
    let start = Start::prepare(&ram, kernel, &boot, cache.as_ref())?;
    if is_linux {
        boot::warn_of_hangs(parameters.append);
        pmu.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    }
    engine
        .identity(pmu, isa, cpus)
        .immunity
        .warning(pmu.model().vendor())
        .inspect(|text| log::warn!("{text}"));
    drop(initrd);

    let mut gdb =
        options.gdb.as_deref().map(|path| gdb::Server::open(path, &control)).transpose()?;
    let first_tick = engine.first_tick();
    let subject = Subject { pmu, cpus, engine: engine.name(), seed, clock_hz, first_tick };
    let create = |path| Trace::create(path, &subject, &control);
    let trace = options.pmu_trace.as_deref().map(create).transpose()?;
    let (timeline, notes_sources) = (trace.as_ref().map(Trace::timeline), options.stats.is_some());
    let wiring = Wiring {
        console,
        control: control.clone(),
        timeline: timeline.clone(),
        moves,
        notes_sources,
    };
    let mut machine = Machine::new(&config, &engine, ram, wiring)?;
    for device in devices {
        if has_init { machine.plug_when_ready(device) } else { machine.plug(device) }
    }

    let for_counting = counting.map(|counting| confinement::for_counting(counting, &sources));
    if let Some(Counting { settings, .. }) = counting {
        let memory = machine.ram().memory().clone();
        machine.attach(Profiler::new(settings, sources, memory, cpus, config.seed));
    }

    let sandbox =
        |cache| confinement::sandbox(options, &engine, &shares, for_counting.clone(), cache);
    let mut driver = Driver { control, cache_use: CacheUse::Unused, whereabouts: None };
    let booted = match start.apply(&mut machine) {
        Ok(reservation) => {
            timeline.inspect(|timeline| timeline.keep_events());
            let entered = sandbox(cache.as_ref().map(Cache::folder)).enter();
            entered.and_then(|()| driver.boot_and_save(&mut machine, reservation))
        }
        Err(cache_use) => {
            driver.cache_use = cache_use;
            Ok(())
        }
    };
    let Err(outcome) = booted.and_then(|()| sandbox(None).enter()).and_then(|()| match &mut gdb {
        Some(gdb) => gdb.debug(&mut machine),
        None => loop {
            driver.run_until_ready(&mut machine)?;
        },
    });

    let outcome = match outcome {
        Outcome::TripleFault { .. } if is_linux && boot::asked_to_reboot(machine.ram()) => {
            Outcome::Reboot
        }
        outcome => outcome,
    };
    machine.tell_digest();
    if outcome == Outcome::Timeout {
        log::warn!("{}", driver.whereabouts.unwrap_or_else(|| diagnosis::whereabouts(&machine)));
    }
    let traced = trace.map_or(Ok(()), Trace::finish);
    let deaths = witness.invalid_opcodes();
    let outcome = witness.conclude(outcome);
    diagnosis::tell_of_missing_instructions(&machine, &deaths, outcome.status() != 0);
    if let Some(gdb) = gdb {
        gdb.finish(if traced.is_ok() { outcome.status() } else { outcome::FAILED });
    }
    traced?;
    let profiler = machine.take_profiler().zip(digest);
    Ok(Report { outcome, stats: machine.stats(driver.cache_use), profiler })
}

/// Runs a machine that has no debugger. Each error is the machine's end.
struct Driver {
    control: Control,
    cache_use: CacheUse,
    /// Where the CPUs were when `--timeout` interrupted the command, which may take a while to end.
    whereabouts: Option<String>,
}

impl Driver {
    fn boot_and_save(
        &mut self,
        machine: &mut Machine,
        reservation: Reservation,
    ) -> Result<(), Outcome> {
        self.cache_use = CacheUse::NotSaved("it did not reach init".into());
        self.run_until_ready(machine)?;
        self.cache_use = start::save(machine, reservation);
        Ok(())
    }

    fn run_until_ready(&mut self, machine: &mut Machine) -> Result<(), Outcome> {
        loop {
            match machine.run() {
                Stop::Ended(outcome) => return Err(outcome),
                Stop::Ready => return Ok(()),
                Stop::Paused | Stop::Trapped(_) => {}
            }
            if self.control.news().verdict.get() == Some(&Outcome::Timeout) {
                self.whereabouts.get_or_insert_with(|| diagnosis::whereabouts(machine));
            }
        }
    }
}

/// Only a repeatable boot can stand for another, and a debugger wants to see it.
fn boot_cache(options: &Options, engine: &Engine) -> Option<PathBuf> {
    let serves =
        engine.is_repeatable() && options.gdb.is_none() && options.memory <= cache::MOST_RAM;
    options.boot_cache().filter(|_| serves)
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

fn check_timing(options: &Options, engine: &Engine) {
    let TimingSettings { rule, departures } = options.timing();
    if rule == Rule::Always && !engine.is_repeatable() {
        log::warn!("on KVM the clock is the host's, whatever --timing says; use --engine soft");
    }
    if rule == Rule::Fixed && departures != Default::default() {
        log::warn!(
            "under --timing fixed, memory-latency, mispredict-penalty and thinning change nothing"
        );
    }
}

fn entropy(seed: Option<Seed>) -> io::Result<Entropy> {
    let mut entropy = Entropy::default();
    match seed {
        Some(seed) => seed.stream(Stream::Entropy).fill(&mut entropy),
        None => File::open("/dev/urandom")?.read_exact(&mut entropy)?,
    }
    Ok(entropy)
}
