//! Where each named field is. A model has those that lie in bits which it implements.

use crate::registers::low_bits;

pub struct Field {
    pub name: &'static str,
    low: u8,
    bits: u8,
}

impl Field {
    pub fn of(&self, value: u64) -> u64 {
        value >> self.low & low_bits(self.bits)
    }

    pub fn is_flag(&self, name: &str) -> bool {
        self.bits == 1 && self.name == name
    }
}

/// `NAME BIT` or `NAME LOW..=HIGH` for each field.
macro_rules! layouts {
    ($($layout:ident: [$($name:ident $low:literal $(..= $high:literal)?),+ $(,)?];)+) => {$(
        pub const $layout: &[Field] = &[$(
            Field { name: stringify!($name), low: $low, bits: 1 $(+ $high - $low)? }
        ),+];
    )+};
}

layouts! {
    INTEL_SELECT: [
        EventSelect 0..=7, UMask 8..=15, USR 16, OS 17, Edge 18, PC 19, INT 20, AnyThread 21, EN 22,
        INV 23, CMASK 24..=31, Adaptive_Record 34,
    ];
    AMD_SELECT: [
        EventSelect 0..=7, UnitMask 8..=15, USR 16, OS 17, Edge 18, INT 20, EN 22, INV 23,
        CntMask 24..=31, EventSelectHigh 32..=35, GuestOnly 40, HostOnly 41,
    ];
    FIXED_CONTROL: [
        EN0_OS 0, EN0_USR 1, AnyThread0 2, EN0_PMI 3,
        EN1_OS 4, EN1_USR 5, AnyThread1 6, EN1_PMI 7,
        EN2_OS 8, EN2_USR 9, AnyThread2 10, EN2_PMI 11,
        EN3_OS 12, EN3_USR 13, AnyThread3 14, EN3_PMI 15,
        Adaptive_Record0 32, Adaptive_Record1 36, Adaptive_Record2 40, Adaptive_Record3 44,
    ];
    GENERAL: [PMC0 0, PMC1 1, PMC2 2, PMC3 3, PMC4 4, PMC5 5, PMC6 6, PMC7 7];
    FIXED: [FIXED_CTR0 32, FIXED_CTR1 33, FIXED_CTR2 34, FIXED_CTR3 35];
    METRICS_BIT: [PERF_METRICS 48];
    STATUS: [
        Trace_ToPA_PMI 55, LBR_Frz 58, CTR_Frz 59, ASCI 60, Ovf_Uncore 61, OvfBuf 62, CondChgd 63,
    ];
    PMI_IN_USE: [PMI 63];
    CAPABILITIES: [
        LBR_FMT 0..=5, PEBS_TRAP 6, PEBS_ARCH_REG 7, PEBS_FMT 8..=11, SMM_FREEZE 12, FW_WRITE 13,
        PEBS_BASELINE 14, PERF_METRICS_AVAILABLE 15,
    ];
    METRICS: [Retiring 0..=7, Bad_Speculation 8..=15, Frontend_Bound 16..=23, Backend_Bound 24..=31];
    OFFCORE_RESPONSE: [Request 0..=15, Response 16..=37];
    DEBUGCTL: [
        LBR 0, BTF 1, PB 2..=5, TR 6, BTS 7, BTINT 8, BTS_OFF_OS 9, BTS_OFF_USR 10,
        FREEZE_LBRS_ON_PMI 11, FREEZE_PERFMON_ON_PMI 12, ENABLE_UNCORE_PMI 13, FREEZE_WHILE_SMM 14,
    ];
    LOAD_LATENCY_ENABLE: [LL_EN_PMC0 32, LL_EN_PMC1 33, LL_EN_PMC2 34, LL_EN_PMC3 35];
    PEBS_DATA_CFG: [Memory_Info 0, GPRs 1, XMMs 2, LBRs 3, LBR_Entries 24..=31];
    LOAD_LATENCY: [Threshold 0..=15];
    FRONTEND: [EVTSEL 0..=7, IDQ_Bubble_Length 8..=19, IDQ_Bubble_Width 20..=22];
    LBR_SELECT: [
        CPL_EQ_0 0, CPL_NEQ_0 1, JCC 2, NEAR_REL_CALL 3, NEAR_IND_CALL 4, NEAR_RET 5,
        NEAR_IND_JMP 6, NEAR_REL_JMP 7, FAR_BRANCH 8, EN_CALLSTACK 9,
    ];
    LBR_TOS: [TOS 0..=4];
    LBR_CYCLES: [Cycle_Count 0..=15];
    LBR_TSX: [TSX_ABORT 61, IN_TSX 62];
    LBR_MISPREDICTED: [MISPRED 63];
}
