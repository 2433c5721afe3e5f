//! The values by which the guest discovers its PMU.

use super::Config;
use crate::lbr;
use crate::model::{LbrFormat, Perfmon, Vendor};
use crate::registers::{PerfCapabilities, low_bits};

fn when(condition: bool, bits: u32) -> u32 {
    if condition { bits } else { 0 }
}

impl Config {
    /// The PMU's bits of EAX, EBX, ECX and EDX in a CPUID leaf, to be ORed into the CPU's own.
    /// They are all of leaves 0xA, 0x14, 0x15, 0x1C, 0x8000_001B and 0x8000_0022, and some feature
    /// flags in leaves 1, 7 and 0x8000_0001. Where a leaf has subleaves, this is the first.
    pub fn cpuid(&self, leaf: u32) -> [u32; 4] {
        self.cpuid_subleaf(leaf, 0)
    }

    /// [`Self::cpuid`], for any subleaf.
    pub fn cpuid_subleaf(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        const DTES64: u32 = 1 << 2;
        const DS_CPL: u32 = 1 << 4;
        const PDCM: u32 = 1 << 15;
        const DS: u32 = 1 << 21;
        const PROCESSOR_TRACE: u32 = 1 << 25;
        const ARCH_LBR: u32 = 1 << 19;
        const IBS: u32 = 1 << 10;
        const PERF_CTR_EXT_CORE: u32 = 1 << 23;
        let amd = self.model.vendor() == Vendor::Amd;
        let architectural = self.lbr().is_some_and(|lbr| lbr.format == LbrFormat::Architectural);
        match (leaf, self.perfmon()) {
            (1, Some(_)) => [0, 0, DTES64 | DS_CPL | PDCM, DS],
            (0xA, Some(perfmon)) => self.perfmon_leaf(perfmon),
            (7, _) if subleaf == 0 => {
                [0, when(self.trace.is_some(), PROCESSOR_TRACE), 0, when(architectural, ARCH_LBR)]
            }
            (0x14 | 0x15, _) => self.trace.map_or([0; 4], |offer| offer.cpuid(leaf, subleaf)),
            (0x1C, _) if architectural => lbr::CPUID,
            (0x8000_0001, _) if amd => [0, 0, PERF_CTR_EXT_CORE | when(self.has_ibs(), IBS), 0],
            (0x8000_001B, _) => self.ibs_leaf(),
            (0x8000_0022, _) if amd && self.is_streamlined() => self.perfmon_v2_leaf(),
            _ => [0; 4],
        }
    }

    /// APM 3, E.4.14.
    fn ibs_leaf(&self) -> [u32; 4] {
        /// From IBSFFV up to IbsFetchCtlExtd.
        const SINCE_ZEN: u32 = 0x3FF;
        const ZEN4_IBS_EXTENSIONS: u32 = 1 << 11;
        [self.ibs().map_or(0, |ibs| SINCE_ZEN | when(ibs.extended, ZEN4_IBS_EXTENSIONS)), 0, 0, 0]
    }

    fn perfmon_v2_leaf(&self) -> [u32; 4] {
        const PERF_MON_V2: u32 = 1 << 0;
        const LBR_STACK: u32 = 1 << 1;
        const LBR_AND_PMC_FREEZE: u32 = 1 << 2;
        let depth = self.lbr().map_or(0, |lbr| lbr.depth.into());
        let features = PERF_MON_V2 | when(depth != 0, LBR_STACK | LBR_AND_PMC_FREEZE);
        [features, depth << 4 | self.counters(), 0, 0]
    }

    /// The PMU's read-only bits of IA32_MISC_ENABLE. Those that deny BTS and PEBS are clear.
    pub fn misc_enable(&self) -> u64 {
        const PERFMON_AVAILABLE: u64 = 1 << 7;
        self.perfmon().map_or(0, |_| PERFMON_AVAILABLE)
    }

    fn perfmon_leaf(&self, perfmon: &Perfmon) -> [u32; 4] {
        const ANY_THREAD_DEPRECATED: u32 = 1 << 15;
        let eax = [perfmon.version, self.counters, self.width, perfmon.architectural_events];
        let eax = u32::from_le_bytes(eax);
        let edx = u32::from(perfmon.fixed_counters) | self.width() << 5;
        if perfmon.version >= 5 {
            [eax, 0, low_bits(perfmon.fixed_counters) as u32, edx | ANY_THREAD_DEPRECATED]
        } else {
            [eax, 0, 0, edx]
        }
    }

    pub(crate) fn perf_capabilities(&self) -> u64 {
        self.perfmon().map_or(0, |perfmon| {
            PerfCapabilities::new()
                .with_lbr_format(self.lbr().map_or(0, |lbr| lbr.format as u8))
                .with_pebs_trap(true)
                .with_pebs_arch_regs(true)
                .with_pebs_format(perfmon.pebs.format as u8)
                .with_smm_freeze(perfmon.smm_freeze)
                .with_full_width_write(self.full_width_writes)
                .with_pebs_baseline(self.has_adaptive_pebs())
                .with_perf_metrics(perfmon.metrics != 0)
                .into_bits()
        })
    }
}
