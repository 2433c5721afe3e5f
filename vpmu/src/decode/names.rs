//! The registers' names, from Intel's SDM and AMD's Processor Programming References.

use std::fmt;

use crate::config::Config;
use crate::counter::CounterId;
use crate::ibs::IbsRegister;
use crate::model::{LbrFormat, Vendor};
use crate::msr::{self, LbrRegister, Register};
use crate::trace::registers::TraceRegister;

pub fn write(f: &mut fmt::Formatter, config: &Config, register: Register, msr: u32) -> fmt::Result {
    let amd = config.model().vendor() == Vendor::Amd;
    let architectural = config.lbr().is_some_and(|lbr| lbr.format == LbrFormat::Architectural);
    match register {
        Register::Counter(CounterId::Fixed(n)) | Register::LegacyCounter(CounterId::Fixed(n)) => {
            write!(f, "IA32_FIXED_CTR{n}")
        }
        Register::Counter(CounterId::General(n)) if amd => {
            let legacy = if msr::is_amd_legacy(msr) { "LEGACY_" } else { "" };
            write!(f, "PERF_{legacy}CTR{n}")
        }
        Register::EventSelect(n) if amd => {
            let legacy = if msr::is_amd_legacy(msr) { "LEGACY_" } else { "" };
            write!(f, "PERF_{legacy}CTL{n}")
        }
        Register::Counter(CounterId::General(n)) => write!(f, "IA32_A_PMC{n}"),
        Register::LegacyCounter(CounterId::General(n)) => write!(f, "IA32_PMC{n}"),
        Register::EventSelect(n) => write!(f, "IA32_PERFEVTSEL{n}"),
        Register::OffcoreResponse(n) => write!(f, "MSR_OFFCORE_RSP_{n}"),
        Register::Lbr(LbrRegister::From(n)) if architectural => write!(f, "IA32_LBR_{n}_FROM_IP"),
        Register::Lbr(LbrRegister::To(n)) if architectural => write!(f, "IA32_LBR_{n}_TO_IP"),
        Register::Lbr(LbrRegister::Info(n)) if architectural => write!(f, "IA32_LBR_{n}_INFO"),
        Register::Lbr(LbrRegister::Select) if architectural => f.write_str("IA32_LBR_CTL"),
        Register::Lbr(LbrRegister::ExceptionFrom) if architectural => {
            f.write_str("IA32_LER_FROM_IP")
        }
        Register::Lbr(LbrRegister::ExceptionTo) if architectural => f.write_str("IA32_LER_TO_IP"),
        Register::Lbr(LbrRegister::ExceptionInfo) => f.write_str("IA32_LER_INFO"),
        Register::Lbr(LbrRegister::Depth) => f.write_str("IA32_LBR_DEPTH"),
        Register::Lbr(LbrRegister::From(n)) if amd => write!(f, "LastBranchStackFromIp{n}"),
        Register::Lbr(LbrRegister::To(n)) if amd => write!(f, "LastBranchStackToIp{n}"),
        Register::Lbr(LbrRegister::Select) if amd => f.write_str("LastBranchStackSelect"),
        Register::Lbr(LbrRegister::Last(n)) => f.write_str(
            ["LastBranchFromIP", "LastBranchToIP", "LastExceptionFromIP", "LastExceptionToIP"][n],
        ),
        Register::Lbr(LbrRegister::Enable) => f.write_str("DbgExtnCfg"),
        Register::GlobalControl if amd => f.write_str("PerfCntrGlobalCtl"),
        Register::GlobalStatus if amd => f.write_str("PerfCntrGlobalStatus"),
        Register::GlobalStatusReset if amd => f.write_str("PerfCntrGlobalStatusClr"),
        Register::GlobalStatusSet if amd => f.write_str("PerfCntrGlobalStatusSet"),
        Register::Lbr(LbrRegister::From(n)) => write!(f, "MSR_LASTBRANCH_{n}_FROM_IP"),
        Register::Lbr(LbrRegister::To(n)) => write!(f, "MSR_LASTBRANCH_{n}_TO_IP"),
        Register::Lbr(LbrRegister::Info(n)) => write!(f, "MSR_LBR_INFO_{n}"),
        Register::Lbr(LbrRegister::Select) => f.write_str("MSR_LBR_SELECT"),
        Register::Lbr(LbrRegister::Tos) => f.write_str("MSR_LASTBRANCH_TOS"),
        Register::Lbr(LbrRegister::ExceptionFrom) => f.write_str("MSR_LER_FROM_LIP"),
        Register::Lbr(LbrRegister::ExceptionTo) => f.write_str("MSR_LER_TO_LIP"),
        Register::FixedControl => f.write_str("IA32_FIXED_CTR_CTRL"),
        Register::GlobalControl => f.write_str("IA32_PERF_GLOBAL_CTRL"),
        Register::GlobalStatus => f.write_str("IA32_PERF_GLOBAL_STATUS"),
        Register::GlobalStatusReset if !config.is_streamlined() => {
            f.write_str("IA32_PERF_GLOBAL_OVF_CTRL")
        }
        Register::GlobalStatusReset => f.write_str("IA32_PERF_GLOBAL_STATUS_RESET"),
        Register::GlobalStatusSet => f.write_str("IA32_PERF_GLOBAL_STATUS_SET"),
        Register::GlobalInUse => f.write_str("IA32_PERF_GLOBAL_INUSE"),
        Register::Capabilities => f.write_str("IA32_PERF_CAPABILITIES"),
        Register::Metrics => f.write_str("IA32_PERF_METRICS"),
        Register::DebugCtl if amd => f.write_str("DBG_CTL_MSR"),
        Register::DebugCtl => f.write_str("IA32_DEBUGCTL"),
        Register::DsArea => f.write_str("IA32_DS_AREA"),
        Register::PebsEnable => f.write_str("IA32_PEBS_ENABLE"),
        Register::PebsDataCfg => f.write_str("MSR_PEBS_DATA_CFG"),
        Register::PebsLoadLatency => f.write_str("MSR_PEBS_LD_LAT"),
        Register::PebsFrontend => f.write_str("MSR_PEBS_FRONTEND"),
        Register::Ibs(register) => f.write_str(ibs(register)),
        Register::Trace(register) => match register {
            TraceRegister::OutputBase => f.write_str("IA32_RTIT_OUTPUT_BASE"),
            TraceRegister::OutputMaskPtrs => f.write_str("IA32_RTIT_OUTPUT_MASK_PTRS"),
            TraceRegister::Control => f.write_str("IA32_RTIT_CTL"),
            TraceRegister::Status => f.write_str("IA32_RTIT_STATUS"),
            TraceRegister::Cr3Match => f.write_str("IA32_RTIT_CR3_MATCH"),
            TraceRegister::Address(n) => write!(f, "IA32_RTIT_ADDR{}_{}", n / 2, ["A", "B"][n % 2]),
        },
    }
}

fn ibs(register: IbsRegister) -> &'static str {
    match register {
        IbsRegister::FetchCtl => "IBS_FETCH_CTL",
        IbsRegister::FetchLinAd => "IBS_FETCH_LINADDR",
        IbsRegister::FetchPhysAd => "IBS_FETCH_PHYSADDR",
        IbsRegister::OpCtl => "IBS_OP_CTL",
        IbsRegister::OpRip => "IBS_OP_RIP",
        IbsRegister::OpData => "IBS_OP_DATA",
        IbsRegister::OpData2 => "IBS_OP_DATA2",
        IbsRegister::OpData3 => "IBS_OP_DATA3",
        IbsRegister::DcLinAd => "IBS_DC_LINADDR",
        IbsRegister::DcPhysAd => "IBS_DC_PHYSADDR",
        IbsRegister::Control => "IBS_CTL",
        IbsRegister::BrTarget => "BP_IBSTGT_RIP",
        IbsRegister::FetchExtdCtl => "IC_IBS_EXTD_CTL",
    }
}
