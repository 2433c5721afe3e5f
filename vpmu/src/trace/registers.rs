//! The IA32_RTIT_* registers, and the values that they take.

use bitfield_struct::bitfield;

use super::Offer;
use crate::registers::is_canonical;

/// The number of address ranges.
pub const RANGES: usize = 2;
/// A bit for each value that these fields of IA32_RTIT_CTL take.
pub const MTC_PERIODS: u32 = 0x249;
pub const CYC_THRESHOLDS: u32 = 0x3FFF;
pub const PSB_PERIODS: u32 = 0x3F;

/// The values of ADDRn_CFG, besides 0.
const FILTER: u8 = 1;
const STOP: u8 = 2;
/// The bits of CR3 that are compared.
const CR3_BITS: u64 = !0x1F;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceRegister {
    OutputBase,
    OutputMaskPtrs,
    Control,
    Status,
    Cr3Match,
    /// The first and the last address of each range, in turn.
    Address(usize),
}

impl TraceRegister {
    /// The bits that are not reserved.
    pub fn bits(self, offer: Offer) -> u64 {
        match self {
            Self::OutputBase => 0xF_FFFF_FFFF_FF80,
            Self::Control => {
                let always = Control::from_bits(0xFF_0F7B_EF8F);
                always.with_ptw_en(offer.ptwrite).with_fup_on_ptw(offer.ptwrite).into_bits()
            }
            Self::Status => Status::WRITABLE | 0b111,
            Self::Cr3Match => CR3_BITS,
            Self::OutputMaskPtrs | Self::Address(_) => u64::MAX,
        }
    }

    /// Whether no field of `value` has a reserved encoding.
    pub fn encodes(self, value: u64) -> bool {
        let control = Control::from_bits(value);
        let is_in = |values: u32, value: u8| values >> value & 1 != 0;
        match self {
            Self::Address(_) => is_canonical(value),
            Self::Control => {
                is_in(MTC_PERIODS, control.mtc_freq())
                    && is_in(CYC_THRESHOLDS, control.cyc_thresh())
                    && is_in(PSB_PERIODS, control.psb_freq())
                    && control.range_modes().iter().all(|&mode| mode <= STOP)
            }
            _ => true,
        }
    }
}

/// IA32_RTIT_CTL.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct Control {
    pub trace_en: bool,
    pub cyc_en: bool,
    pub os: bool,
    pub user: bool,
    __: bool,
    pub fup_on_ptw: bool,
    __: bool,
    pub cr3_filter: bool,
    pub topa: bool,
    pub mtc_en: bool,
    pub tsc_en: bool,
    pub dis_retc: bool,
    pub ptw_en: bool,
    pub branch_en: bool,
    #[bits(4)]
    pub mtc_freq: u8,
    __: bool,
    #[bits(4)]
    pub cyc_thresh: u8,
    __: bool,
    #[bits(4)]
    pub psb_freq: u8,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    addr0_cfg: u8,
    #[bits(4)]
    addr1_cfg: u8,
    #[bits(24)]
    __: u32,
}

impl Control {
    fn range_modes(self) -> [u8; RANGES] {
        [self.addr0_cfg(), self.addr1_cfg()]
    }

    pub fn uses_ranges(self) -> bool {
        self.range_modes() != [0; RANGES]
    }
}

/// IA32_RTIT_STATUS.
#[bitfield(u64)]
pub struct Status {
    pub filter_en: bool,
    pub context_en: bool,
    pub trigger_en: bool,
    __: bool,
    pub error: bool,
    pub stopped: bool,
    #[bits(26)]
    __: u32,
    #[bits(17)]
    pub packet_byte_count: usize,
    #[bits(15)]
    __: u16,
}

impl Status {
    pub const WRITABLE: u64 = 0x1_FFFF_0000_0030;
}

/// The registers that say what to trace. None can change while TraceEn is set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub control: Control,
    pub cr3: u64,
    pub ranges: [[u64; 2]; RANGES],
}

impl Settings {
    /// ContextEn.
    pub fn admits_context(&self, user: bool, cr3: u64) -> bool {
        let ring = if user { self.control.user() } else { self.control.os() };
        ring && (!self.control.cr3_filter() || cr3 & CR3_BITS == self.cr3)
    }

    /// FilterEn, after a branch to `ip`.
    pub fn admits_address(&self, ip: u64) -> bool {
        !self.control.range_modes().contains(&FILTER) || self.has(FILTER, ip)
    }

    pub fn stops_at(&self, ip: u64) -> bool {
        self.has(STOP, ip)
    }

    fn has(&self, wanted: u8, ip: u64) -> bool {
        let mut ranges = self.control.range_modes().into_iter().zip(self.ranges);
        ranges.any(|(mode, [first, last])| mode == wanted && (first..=last).contains(&ip))
    }
}
