//! What the guest is told about speculative-execution flaws.
//!
//! The software CPU claims to have none, so that Linux turns on no mitigation that costs time or,
//! as page-table isolation does, takes `intel_bts` away. A guest that may run on KVM is told that
//! it is immune only to what the host's kernel says the host is immune to.

use std::fs;

use vpmu::Vendor;
use x86::msr::ArchCapabilities as Arch;

const VULNERABILITIES: &str = "/sys/devices/system/cpu/vulnerabilities";

/// Linux's names for flaws, and the bits of IA32_ARCH_CAPABILITIES that deny each one.
const DENIALS: [(&[&str], Arch); 9] = [
    (&["meltdown", "l1tf"], Arch::RDCL_NO),
    (&["spec_store_bypass"], Arch::SSB_NO),
    (&["mds"], Arch::MDS_NO),
    (&["itlb_multihit"], Arch::IF_PSCHANGE_MC_NO),
    (&["tsx_async_abort"], Arch::TAA_NO),
    (&["mmio_stale_data"], Arch::all(&[Arch::SBDR_SSDP_NO, Arch::FBSDP_NO, Arch::PSDP_NO])),
    (&["gather_data_sampling"], Arch::GDS_NO),
    (&["reg_file_data_sampling"], Arch::RFDS_NO),
    (&["indirect_target_selection"], Arch::ITS_NO),
];

/// The flaws that the guest's processor denies having.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Immunity {
    pub arch_capabilities: Arch,
    pub retbleed: bool,
    pub srso: bool,
    pub tsa: bool,
    /// IA32_SPEC_CTRL and IA32_PRED_CMD exist. Nothing denies Spectre v2, but with them Linux
    /// sets a bit once in place of using retpolines.
    pub has_controls: bool,
}

impl Immunity {
    pub fn of_software_cpu() -> Self {
        let mut immunity = Self::to(|_| true);
        immunity.arch_capabilities |= Arch::IBRS_ALL | Arch::BHI_NO | Arch::PBRSB_NO;
        Self { has_controls: true, ..immunity }
    }

    pub fn of_host() -> Self {
        Self::to(|flaw| {
            let verdict = fs::read_to_string(format!("{VULNERABILITIES}/{flaw}"));
            verdict.is_ok_and(|verdict| verdict.starts_with("Not affected"))
        })
    }

    fn to(immune: impl Fn(&str) -> bool) -> Self {
        let denied = DENIALS.iter().filter(|(flaws, _)| flaws.iter().all(|flaw| immune(flaw)));
        Self {
            arch_capabilities: denied.fold(Arch::NONE, |all, &(_, bits)| all | bits),
            retbleed: immune("retbleed"),
            srso: immune("spec_rstack_overflow"),
            tsa: immune("tsa"),
            has_controls: false,
        }
    }

    /// What the user must know if the model's vendor alone makes Linux drop its defences.
    pub fn warning(&self, vendor: Vendor) -> Option<&'static str> {
        (vendor == Vendor::Amd && !self.arch_capabilities.has(Arch::RDCL_NO)).then_some(
            "this host may be open to Meltdown or L1TF, but Linux takes an AMD model to be immune \
             and will not guard its kernel from its own programs",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_meltdown_or_l1tf_is_never_called_immune_in_silence() {
        for flaw in ["meltdown", "l1tf"] {
            let immunity = Immunity::to(|other| other != flaw);
            assert_eq!(immunity.arch_capabilities.0 & 1, 0);
            assert!(immunity.warning(Vendor::Amd).is_some());
        }
        assert_eq!(Immunity::to(|_| true).warning(Vendor::Amd), None);
    }

    #[test]
    fn a_host_that_says_nothing_is_immune_to_nothing() {
        let immunity = Immunity::to(|_| false);
        assert_eq!(immunity.arch_capabilities, Arch::NONE);
        assert!(!(immunity.retbleed || immunity.srso || immunity.tsa || immunity.has_controls));
    }
}
