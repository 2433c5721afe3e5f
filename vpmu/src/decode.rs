//! Register values as people read them: by the manuals' names, and field by field.

mod layouts;
mod names;

use std::fmt;

use crate::config::Config;
use crate::ibs::IbsRegister;
use crate::model::{LbrFormat, Vendor};
use crate::msr::{self, LbrRegister, Register};
use crate::trace::registers::TraceRegister;
use layouts::Field;

/// The one field of a counter.
const COUNT: &str = "Count";

/// A value in one of the PMU's registers, from [`Config::decode`].
///
/// It displays as one line: the name, the value, the fields that are not 0, and any event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoded {
    config: Config,
    register: Register,
    msr: u32,
    value: u64,
}

impl Config {
    /// Decodes a value that is read from an MSR or written to it. `None` if this PMU lacks the MSR.
    pub fn decode(&self, msr: u32, value: u64) -> Option<Decoded> {
        let register = Register::decode(self, msr).ok()?;
        Some(Decoded { config: *self, register, msr, value })
    }

    /// The MSR that reads as RDPMC does with this ECX. `None` if that RDPMC faults.
    pub fn rdpmc_msr(&self, ecx: u32) -> Option<u32> {
        msr::behind_rdpmc(self, ecx)
    }
}

impl Decoded {
    /// The MSR's number.
    pub fn msr(&self) -> u32 {
        self.msr
    }

    /// All 64 bits.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The register's name, such as `IA32_PERFEVTSEL0`.
    pub fn name(&self) -> impl fmt::Display + use<> {
        let Self { config, register, msr, .. } = *self;
        fmt::from_fn(move |f| names::write(f, &config, register, msr))
    }

    /// The name and value of each field that this model has, from the lowest bit up. A register
    /// that holds only an address has none.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let (value, implemented) = (self.value, self.register.implemented_bits(&self.config));
        let is_counter = matches!(self.register, Register::Counter(_) | Register::LegacyCounter(_));
        let count = is_counter.then_some((COUNT, value & self.config.counter_mask()));
        let fields = self.layout().iter().copied().flatten();
        let fields = fields.filter(move |field| field.of(implemented) != 0);
        count.into_iter().chain(fields.map(move |field| (field.name, field.of(value))))
    }

    /// For an event select, the vendor's name for its event, or else for that event's family.
    pub fn event(&self) -> Option<&'static str> {
        let Register::EventSelect(_) = self.register else { return None };
        let model = self.config.model();
        model.spec().events.name(model.code(self.value.into()))
    }

    fn layout(&self) -> &'static [&'static [Field]] {
        use layouts::*;
        let lbr_format = self.config.lbr().map(|lbr| lbr.format);
        let architectural = lbr_format == Some(LbrFormat::Architectural);
        match (self.register, self.config.model().vendor()) {
            (Register::EventSelect(_), Vendor::Intel) => &[INTEL_SELECT],
            (Register::EventSelect(_), Vendor::Amd) => &[AMD_SELECT],
            (Register::FixedControl, _) => &[FIXED_CONTROL],
            (Register::GlobalControl, _) => &[GENERAL, FIXED, METRICS_BIT],
            (
                Register::GlobalStatus | Register::GlobalStatusReset | Register::GlobalStatusSet,
                _,
            ) => &[GENERAL, FIXED, METRICS_BIT, STATUS],
            (Register::GlobalInUse, _) => &[GENERAL, FIXED, PMI_IN_USE],
            (Register::Capabilities, _) => &[CAPABILITIES],
            (Register::Metrics, _) => &[METRICS],
            (Register::OffcoreResponse(_), _) => &[OFFCORE_RESPONSE],
            (Register::DebugCtl, _) => &[DEBUGCTL],
            (Register::PebsEnable, _) if self.config.has_adaptive_pebs() => &[GENERAL, FIXED],
            (Register::PebsEnable, _) => &[GENERAL, LOAD_LATENCY_ENABLE],
            (Register::PebsDataCfg, _) => &[PEBS_DATA_CFG],
            (Register::PebsLoadLatency, _) => &[LOAD_LATENCY],
            (Register::PebsFrontend, _) => &[FRONTEND],
            (Register::Lbr(LbrRegister::Select), _) if architectural => &[LBR_CTL],
            (Register::Lbr(LbrRegister::Info(_) | LbrRegister::ExceptionInfo), _)
                if architectural =>
            {
                &[LBR_CYCLES, LBR_TYPE, LBR_TSX, LBR_MISPREDICTED]
            }
            (Register::Lbr(LbrRegister::Depth), _) => &[LBR_DEPTH],
            (Register::Lbr(LbrRegister::Select), _) => &[LBR_SELECT],
            (Register::Lbr(LbrRegister::Enable), _) => &[DBG_EXTN_CFG],
            (Register::Lbr(LbrRegister::To(_)), Vendor::Amd) => &[LBR_VALID],
            (Register::Lbr(LbrRegister::Tos), _) => &[LBR_TOS],
            (Register::Lbr(LbrRegister::Info(_)), _) => &[LBR_CYCLES, LBR_TSX, LBR_MISPREDICTED],
            (Register::Lbr(LbrRegister::From(_)), _) => match lbr_format {
                Some(LbrFormat::MispredictInFrom | LbrFormat::ExtV2) => &[LBR_MISPREDICTED],
                Some(LbrFormat::MispredictAndTsxInFrom) => &[LBR_TSX, LBR_MISPREDICTED],
                _ => &[],
            },
            (Register::Trace(register), _) => match register {
                TraceRegister::Control => &[RTIT_CTL],
                TraceRegister::Status => &[RTIT_STATUS],
                TraceRegister::OutputMaskPtrs => &[RTIT_MASK_PTRS],
                _ => &[],
            },
            (Register::Ibs(register), _) => match register {
                IbsRegister::FetchCtl => &[IBS_FETCH_CTL],
                IbsRegister::OpCtl => &[IBS_OP_CTL],
                IbsRegister::OpData => &[IBS_OP_DATA],
                IbsRegister::OpData2 => &[IBS_OP_DATA2],
                IbsRegister::OpData3 => &[IBS_OP_DATA3],
                IbsRegister::Control => &[IBS_CTL],
                IbsRegister::FetchExtdCtl => &[IBS_EXTD_CTL],
                _ => &[],
            },
            (
                Register::Counter(_)
                | Register::LegacyCounter(_)
                | Register::DsArea
                | Register::Lbr(_),
                _,
            ) => &[],
        }
    }
}

impl fmt::Display for Decoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:29} {:#018x}", self.name().to_string(), self.value)?;
        let is_flag = |name| self.layout().iter().copied().flatten().any(|f| f.is_flag(name));
        for (name, value) in self.fields().filter(|&(_, value)| value != 0) {
            match name {
                COUNT => write!(f, " {name}={value}")?,
                _ if is_flag(name) => write!(f, " {name}")?,
                _ => write!(f, " {name}={value:#x}")?,
            }
        }
        self.event().map_or(Ok(()), |event| write!(f, " ({event})"))
    }
}
