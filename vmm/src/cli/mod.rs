//! The command line.

mod kernel;
mod outputs;
mod pmu;
mod values;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, CommandFactory, Parser, Subcommand};
use rustix::process::geteuid;
use vpmu::{Config, ConfigError, Model};

use crate::command;
use crate::engine::isa::InstructionSet;
use crate::engine::soft::{Rule, TimingSettings};
use crate::seed::Seed;
use crate::stat;
use crate::survey::Choice;
pub use kernel::NoKernel;
pub use outputs::{Clash, same_file};
use pmu::Departure;

const USAGE: &str = "\
vmm [OPTIONS]                  run the built-in PMU self-test
       vmm [OPTIONS] -- COMMAND...    run a host command inside a Linux kernel
       vmm --kernel FILE [OPTIONS]    boot FILE, with its console on stdin and stdout
       vmm SUBCOMMAND";

const EXAMPLES: &str = "\
Examples:
  Count a program's instructions exactly:
    vmm --with ./program -- perf stat -e instructions:u ./program
  Fail if it runs over 1% more of them than it did:
    vmm stat --baseline base.json --limit instructions=1% -- ./program
  Record a profile, and bring it back to the host:
    vmm --with ./program --out out -- perf record -o out/perf.data ./program
  Run tests with all the host's tools, in a folder that they may write:
    vmm --root / --share . --cpus 4 --timeout 10m -- make check
  Open a shell on an Ice Lake with 32-bit counters:
    vmm --kernel vmlinuz --cpu icelake --pmu width=32

Exit status:
  The command's own, or 0 when the guest powers off or reboots
  123  the guest crashed        124       --timeout ran out
  125  vmm could not do it      126, 127  the command cannot be run, or was not found";

/// Runs an unmodified guest with a whole x86 PMU, whatever the host has
#[derive(Debug, Parser)]
#[command(version, override_usage = USAGE, after_help = EXAMPLES)]
#[command(args_override_self = true, args_conflicts_with_subcommands = true)]
#[command(subcommand_help_heading = "Subcommands", disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Option<Action>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Count a command, and compare it with a baseline
    #[command(args_override_self = true, after_help = stat::EXAMPLES)]
    #[command(override_usage = "vmm stat [OPTIONS] -- COMMAND...")]
    Stat(Box<stat::Options>),
    /// Say what this host offers, and which engine `auto` picks
    Probe,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Options {
    /// A bzImage, a vmlinux or a Multiboot kernel [for a command: $VMM_KERNEL, or one that vmm finds]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// An initramfs for Linux, or the module of a Multiboot kernel
    #[arg(long, value_name = "FILE", requires = "kernel")]
    pub initrd: Option<PathBuf>,

    /// Kernel arguments, to follow vmm's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub append: Vec<String>,

    /// The guest's memory, such as 512M or 2GiB
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = values::memory)]
    #[arg(allow_negative_numbers = true)]
    pub memory: u64,

    /// The number of CPUs, each with its own PMU
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = values::cpus)]
    #[arg(allow_negative_numbers = true)]
    pub cpus: usize,

    /// Add a virtio disk on a raw image: /dev/vda, /dev/vdb and so on. With ,ro it is read-only
    #[arg(long, value_name = "FILE[,ro]", value_parser = OsStringValueParser::new().map(values::disk))]
    pub disk: Vec<Disk>,

    /// The guest's date, such as 2026-03-01T12:00:00Z or now [default: now with --share or on KVM,
    /// otherwise 2030-01-01]
    #[arg(long, value_name = "DATE", value_parser = values::date)]
    pub date: Option<Date>,

    /// What the software CPU does with idle time [default: wait at a terminal, otherwise skip]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    pub idle: Option<Idle>,

    /// What runs the guest
    #[arg(long, value_name = "ENGINE", default_value = "auto", ignore_case = true)]
    #[arg(value_parser = engines())]
    engine: Choice,

    /// The processor whose identity, instructions and PMU the guest sees
    #[arg(long, value_name = "MODEL", default_value_t, ignore_case = true, value_parser = models())]
    pub cpu: Model,

    /// Which instructions it has
    #[arg(long, value_name = "SET", default_value = "model", ignore_case = true)]
    isa: Isa,

    /// Give it SVM or VMX, so that the guest can run KVM on top of its PMU
    #[arg(long)]
    pub nested: bool,

    /// Where the software CPU's cycles come from
    #[arg(long, value_name = "RULE", default_value = "auto", ignore_case = true)]
    timing: Timing,

    /// Departures from its PMU: width=BITS, counters=N, full-width-writes=on|off, skid=N or A..B,
    /// l1d=SIZE, l2=SIZE, l3=SIZE, memory-latency=CYCLES, mispredict-penalty=CYCLES, thinning=N
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',')]
    #[arg(value_parser = Departure::parse)]
    pmu: Vec<Departure>,

    /// Write what each PMU does to FILE, as JSON for Perfetto and jq
    #[arg(long, value_name = "FILE")]
    pub pmu_trace: Option<PathBuf>,

    /// Choose the guest's random numbers, its CPUs' interleaving and its skids. One seed replays a run
    #[arg(long, value_name = "N", value_parser = values::seed, allow_negative_numbers = true)]
    pub seed: Option<Seed>,

    /// Stop the guest after this much host time, such as 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = values::timeout)]
    #[arg(allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// Wait for gdb on this Unix socket, and let it debug the guest
    #[arg(long, value_name = "SOCKET")]
    pub gdb: Option<PathBuf>,

    /// Where saved boots are kept, or off [default: $XDG_CACHE_HOME/vmm/boot]
    #[arg(long, value_name = "DIR|off")]
    boot_cache: Option<PathBuf>,

    /// At the end, report time on each engine, translation, moves, PMIs and each counter's source
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "text", ignore_case = true)]
    pub stats: Option<StatsFormat>,

    /// Run without Landlock and the seccomp filter, whose refusals read "Function not implemented"
    #[arg(long)]
    pub no_sandbox: bool,

    #[command(flatten)]
    pub command: command::Options,
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub path: PathBuf,
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Date {
    Now,
    At(SystemTime),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Isa {
    /// The model's own: from haswell on, AVX2, FMA, BMI, AES and more, but no AVX-512
    Model,
    /// x86-64-v2 for every model, which keeps the user-mode counts of vmm 0.1
    #[value(alias = "x86-64-v2")]
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Timing {
    /// The timing model, while the guest counts an event that depends on it
    Auto,
    /// The timing model, for programs that time themselves by the clock
    Always,
    /// A fixed cost for each instruction, as in vmm 0.1: misses and mispredictions are free
    Fixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Idle {
    /// Jump to the guest's next timer, so that a sleep takes no time
    Skip,
    /// Let it pass on the host too, so that input can arrive in time
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum StatsFormat {
    Text,
    Json,
}

impl Options {
    /// The folder of the boot cache, unless it is off or the user has no home. Under `sudo -E` the
    /// home is another's, who could no longer write to the folders that vmm made there.
    pub fn boot_cache(&self) -> Option<PathBuf> {
        match &self.boot_cache {
            Some(word) if word.as_os_str().eq_ignore_ascii_case("off") => None,
            Some(folder) => Some(folder.clone()),
            None => Some(kernel::user_cache()?.join("boot")).filter(|folder| {
                let nearest = folder.ancestors().find_map(|folder| folder.metadata().ok());
                !geteuid().is_root() || nearest.is_some_and(|it| it.uid() == 0)
            }),
        }
    }

    /// Fills in what follows from the other options, and from the host's files.
    pub fn complete(&mut self) -> Result<(), NoKernel> {
        if self.kernel.is_none() && self.command.first_needing_init().is_some() {
            self.kernel = Some(kernel::find()?);
        }
        self.command.found_modules = self.kernel.as_deref().and_then(kernel::modules_beside);
        self.command.disks = self.disk.len();
        self.command.overwritten.extend(self.pmu_trace.clone());
        Ok(())
    }

    /// Only the software CPU can replay a run, skip idle time, model time, profile, nest, or be debugged.
    pub fn engine(&self) -> Choice {
        let needs_soft = self.seed.is_some()
            || self.idle == Some(Idle::Skip)
            || self.gdb.is_some()
            || self.nested
            || self.command.counted_cpus.is_some()
            || self.timing == Timing::Always;
        match self.engine {
            Choice::Auto if needs_soft => Choice::Soft,
            choice => choice,
        }
    }

    /// Those that shape a count, by name, for a baseline to compare. Each is as a user could type it.
    pub fn identity(&self) -> [(&'static str, String); 9] {
        fn name(value: impl clap::ValueEnum) -> String {
            value.to_possible_value().expect("no value is hidden").get_name().into()
        }
        let departures = Vec::from_iter(self.pmu.iter().map(Departure::to_string));
        [
            ("cpu", self.cpu.name().into()),
            ("isa", name(self.isa)),
            ("timing", name(self.timing)),
            ("pmu", departures.join(",")),
            ("cpus", self.cpus.to_string()),
            ("memory", format!("{}M", self.memory >> 20)),
            ("seed", self.seed.unwrap_or_default().0.to_string()),
            ("append", self.append.join(" ")),
            ("user", self.command.user.clone().unwrap_or_else(|| "root".into())),
        ]
    }

    /// What `--cpu` and `--isa` ask for together.
    pub fn instruction_set(&self) -> InstructionSet {
        match self.isa {
            Isa::Model => InstructionSet::of(self.cpu),
            Isa::V2 => InstructionSet::V2,
        }
    }

    /// The PMU that `--cpu` and `--pmu` describe together.
    pub fn pmu(&self) -> Result<Config, ConfigError> {
        let config = Config::new(self.cpu).with_timing(self.timing != Timing::Fixed);
        self.pmu.iter().try_fold(config, |config, departure| departure.apply(config))
    }

    pub fn timing(&self) -> TimingSettings {
        let rule = match self.timing {
            Timing::Auto => Rule::Auto,
            Timing::Always => Rule::Always,
            Timing::Fixed => Rule::Fixed,
        };
        let departures =
            self.pmu.iter().fold(Default::default(), |all, one| one.apply_to_timing(all));
        TimingSettings { rule, departures }
    }
}

/// clap's message, without the usage summary, and with help for a word that stands alone.
pub fn explain(mut error: clap::Error) -> String {
    error.remove(ContextKind::Usage);
    // This tip would make a mistyped option the command.
    error.remove(ContextKind::Suggested);
    let stray =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    match stray.or(error.get(ContextKind::InvalidSubcommand)).map(ToString::to_string) {
        Some(word) if !word.starts_with("--") => {
            format!("unexpected argument '{word}'; {}", advice(&word))
        }
        _ => error.to_string().trim_start_matches("error: ").trim_end().into(),
    }
}

/// For a word that is neither an option nor a value.
fn advice(word: &str) -> String {
    let command = Cli::command();
    let names = command.get_subcommands().map(clap::Command::get_name);
    match names.chain(["--help", "--version"]).find(|name| {
        strsim::damerau_levenshtein(word, name.trim_start_matches('-')) == 1
            || name.strip_prefix("--") == Some(word)
    }) {
        Some(name) => format!("did you mean 'vmm {name}'?"),
        None if word.starts_with('-') => {
            "options have two dashes, as in --kernel, and a command's own go after --".into()
        }
        None => "name a kernel with --kernel, and put -- before a command".into(),
    }
}

fn engines() -> impl TypedValueParser<Value = Choice> {
    const ENGINES: [(&str, Choice, &str); 3] = [
        (
            "auto",
            Choice::Auto,
            "KVM where it is hardware-assisted and works, otherwise the software CPU",
        ),
        (
            "kvm",
            Choice::Kvm,
            "KVM with the host's counters, moving to the software CPU for what they cannot count",
        ),
        ("soft", Choice::Soft, "The software CPU: exact counts, the same on every host"),
    ];
    PossibleValuesParser::new(ENGINES.map(|(name, _, help)| PossibleValue::new(name).help(help)))
        .map(|word| {
            let named = ENGINES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(&word));
            named.expect("clap has checked the name").1
        })
}

fn models() -> impl TypedValueParser<Value = Model> {
    PossibleValuesParser::new(Model::all().map(Model::name)).try_map(|name| name.parse::<Model>())
}
