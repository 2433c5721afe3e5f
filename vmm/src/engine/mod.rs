//! The two ways to run a machine, the moves between them, and what they share.

pub mod counters;
pub mod cpuid;
mod error;
mod forced;
pub mod isa;
pub mod journal;
pub mod kvm;
pub mod mover;
mod msr;
pub mod processor;
pub mod rate;
pub mod soft;
mod speculation;
pub mod stats;
mod stop;

use std::time::Duration;

use cpuid::Identity;
pub use error::Error;
use isa::InstructionSet;
use rate::Rate;
use speculation::Immunity;
pub use stop::Stop;

/// The machine clock under `--engine soft`, in modelled cycles.
const SOFT_RATE: Rate = Rate { hz: 3_000_000_000 };

pub enum Engine {
    Soft,
    Kvm(kvm::Host),
}

impl Engine {
    pub fn clock_hz(&self) -> u64 {
        match self {
            Self::Soft => SOFT_RATE.hz,
            Self::Kvm(host) => host.rate.hz,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Soft => "soft",
            Self::Kvm(_) => "kvm",
        }
    }

    /// What the machine clock reads at the start.
    pub fn first_tick(&self) -> u64 {
        match self {
            Self::Soft => 0,
            Self::Kvm(host) => host.first_tick(),
        }
    }

    /// The same, as a time.
    pub fn clock_at_start(&self) -> Duration {
        Rate { hz: self.clock_hz() }.duration(self.first_tick())
    }

    /// Whether the same inputs give the same run.
    pub fn is_repeatable(&self) -> bool {
        matches!(self, Self::Soft)
    }

    /// Whether exact events may be left to the host's counters, which overcount and skid.
    pub fn uses_host_counters(&self) -> bool {
        matches!(self, Self::Kvm(host) if !host.backing.hardware.is_empty())
    }

    /// What Linux must be told about the host, which the model hides from it.
    pub fn linux_arguments(&self, model: vpmu::Model) -> &'static str {
        let Self::Kvm(host) = self else { return "" };
        // AMD's SYSRET can leave SS unusable, which 32-bit code does not survive. Linux allows for
        // that only on a processor that says it is AMD's. Without the vDSO such code uses INT 0x80.
        let hides_amd = host.support.is_svm() && model.vendor() == vpmu::Vendor::Intel;
        // A kernel without ACPI or TSC deadlines starts on the 8254, and its `check_timer` panics
        // if a busy host has merged a few ticks.
        match (hides_amd, host.tsc_deadline) {
            (false, true) => "",
            (false, false) => " no_timer_check",
            (true, true) => " vdso32=0",
            (true, false) => " vdso32=0 no_timer_check",
        }
    }

    /// As much of `wanted` as this engine can run. It warns of what matters and is left out.
    pub fn instruction_set(&self, wanted: InstructionSet) -> InstructionSet {
        let (set, warning) = wanted.within(match self {
            Self::Soft => isa::of_software_cpu(),
            Self::Kvm(host) => host.features,
        });
        warning.inspect(|text| log::warn!("{text}"));
        // Without VMX or SVM, CPUID in ring 3 goes straight to the host's processor.
        let can_fault = !matches!(self, Self::Kvm(host) if host.support.module.is_none());
        InstructionSet { cpuid_faulting: set.cpuid_faulting && can_fault, ..set }
    }

    /// What a machine's processors say of themselves on this engine.
    pub fn identity(&self, pmu: vpmu::Config, isa: InstructionSet, cpus: usize) -> Identity {
        let mut identity = Identity::new(pmu, isa, cpus, self.clock_hz());
        if let Self::Kvm(host) = self {
            (identity.immunity, identity.tsc_deadline) = (Immunity::of_host(), host.tsc_deadline);
        }
        identity
    }
}
