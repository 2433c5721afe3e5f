//! The benchmarks behind `scripts/bench`. Each section prints figures beside their targets.

mod boot;
mod bts;
mod cache;
mod command;
mod gate;
mod kvm;
mod measure;
mod memory;
mod nested;
mod real;
mod speed;
mod turns;
mod vectors;
mod workloads;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use guest_tests::{Result, Stop, files};

use measure::Bench;

type Section = (&'static str, &'static str, fn(&Bench) -> Result);

const SECTIONS: &[Section] = &[
    ("boot", "Boot to init and reboot, beside QEMU", boot::beside_qemu),
    ("command", "Starting a command, beside a bare boot", command::start_up),
    ("cache", "Starting a command from the boot cache, beside a boot", cache::warm_beside_cold),
    ("streams", "Moving bytes through the streams and virtio-fs", command::throughput),
    (
        "real",
        "Interpreters, a database, a compiler and compressors, beside the host",
        real::programs,
    ),
    ("timing", "The same under the timing model", real::with_the_timing_model),
    (
        "gate",
        "The same and a short program under vmm stat, beside Cachegrind",
        gate::beside_cachegrind,
    ),
    ("cliffs", "Code and settings that are hard to emulate, beside the host", real::cliffs),
    ("plain", "The workloads with nothing counting, beside QEMU and the host", speed::plain),
    ("vectors", "An AVX2 kernel and AES-GCM, beside the host", vectors::beside_the_host),
    ("stat", "The workloads under perf stat", speed::under_perf_stat),
    ("record", "The workloads under perf record", speed::under_perf_record),
    ("trace", "The same with --pmu-trace", speed::with_a_trace),
    ("lbr", "The workloads with LBR recording", speed::with_lbr),
    ("pt", "The workloads under Processor Trace", speed::with_processor_trace),
    ("bts", "Tracing with BTS, beside single-stepping with ptrace", bts::beside_ptrace),
    ("models", "The workloads with the cache and predictor models on", speed::with_models),
    ("cachegrind", "Counting user instructions, beside Cachegrind", speed::beside_cachegrind),
    ("scale", "Ten times the work", speed::ten_times_the_work),
    ("kvm", "Exits and moves on KVM, beside KVM alone", kvm::costs),
    (
        "nested",
        "The KVM engine on a host with a PMU, beside KVM's own PMU",
        nested::beside_kvms_own_pmu,
    ),
    ("memory", "Resident memory beyond the guest's RAM", memory::beyond_guest_ram),
];

/// Measures vmm. A missed target is marked, and does not change the exit status
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Options {
    /// The sections to run [default: all]
    #[arg(value_parser = section_names())]
    sections: Vec<String>,

    /// The program to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    vmm: Option<PathBuf>,

    /// Take the median of this many rounds
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,

    /// Run only this workload. Repeatable
    #[arg(long, value_name = "NAME", value_parser = workloads::ALL.map(|workload| workload.name))]
    workload: Vec<String>,

    /// Leave out QEMU and Cachegrind
    #[arg(long)]
    no_peers: bool,

    /// Where relative paths start, since cargo changes the working directory
    #[arg(long, hide = true, default_value = ".")]
    from: PathBuf,

    /// Set by `cargo bench`, and not by `cargo test --all-targets`
    #[arg(long, hide = true)]
    bench: bool,
}

fn section_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        SECTIONS.iter().map(|&(name, about, _)| PossibleValue::new(name).help(about)),
    )
}

fn main() -> ExitCode {
    let options = Options::parse();
    if !options.bench {
        return ExitCode::SUCCESS;
    }
    if let Some(vmm) = &options.vmm
        && let Err(Stop::Failed(message)) = files::use_vmm(&options.from.join(vmm))
    {
        eprintln!("cannot use {}: {message}", vmm.display());
        return ExitCode::FAILURE;
    }
    let bench = Bench { options };
    let wanted = &bench.options.sections;
    let mut status = ExitCode::SUCCESS;
    for &(name, about, section) in SECTIONS {
        if !wanted.is_empty() && !wanted.iter().any(|wanted| wanted == name) {
            continue;
        }
        println!("\n{name}: {about}");
        match section(&bench) {
            Ok(()) => {}
            Err(Stop::Skipped(reason)) => println!("  skipped: {reason}"),
            Err(Stop::Failed(message)) => {
                println!("  FAILED: {message}");
                status = ExitCode::FAILURE;
            }
        }
    }
    files::remove_scratch();
    status
}
