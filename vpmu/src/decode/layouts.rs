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
    METRICS: [
        Retiring 0..=7, Bad_Speculation 8..=15, Frontend_Bound 16..=23, Backend_Bound 24..=31,
        Heavy_Operations 32..=39, Branch_Mispredicts 40..=47, Fetch_Latency 48..=55,
        Memory_Bound 56..=63,
    ];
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
    LBR_CTL: [
        LBREn 0, OS 1, USR 2, CALL_STACK 3, COND 16, NEAR_REL_JMP 17, NEAR_IND_JMP 18,
        NEAR_REL_CALL 19, NEAR_IND_CALL 20, NEAR_RET 21, OTHER_BRANCH 22,
    ];
    LBR_DEPTH: [Depth 0..=7];
    LBR_TYPE: [BR_TYPE 56..=59, CYC_CNT_VALID 60];
    LBR_TOS: [TOS 0..=4];
    LBR_CYCLES: [Cycle_Count 0..=15];
    LBR_TSX: [TSX_ABORT 61, IN_TSX 62];
    LBR_MISPREDICTED: [MISPRED 63];
    LBR_VALID: [Spec 62, Valid 63];
    DBG_EXTN_CFG: [LBRV2EN 6];
    RTIT_CTL: [
        TraceEn 0, CYCEn 1, OS 2, User 3, FUPonPTW 5, CR3Filter 7, ToPA 8, MTCEn 9, TSCEn 10,
        DisRETC 11, PTWEn 12, BranchEn 13, MTCFreq 14..=17, CycThresh 19..=22, PSBFreq 24..=27,
        ADDR0_CFG 32..=35, ADDR1_CFG 36..=39,
    ];
    RTIT_STATUS: [FilterEn 0, ContextEn 1, TriggerEn 2, Error 4, Stopped 5, PacketByteCnt 32..=48];
    RTIT_MASK_PTRS: [MaskOrTableOffset 7..=31, OutputOffset 32..=63];
    IBS_FETCH_CTL: [
        IbsFetchMaxCnt 0..=15, IbsFetchCnt 16..=31, IbsFetchLat 32..=47, IbsFetchEn 48,
        IbsFetchVal 49, IbsFetchComp 50, IbsIcMiss 51, IbsPhyAddrValid 52, IbsL1TlbPgSz 53..=54,
        IbsL1TlbMiss 55, IbsL2TlbMiss 56, IbsRandEn 57, IbsFetchL2Miss 58, IbsL3MissOnly 59,
        IbsFetchOcMiss 60, IbsFetchL3Miss 61,
    ];
    IBS_OP_CTL: [
        IbsOpMaxCnt 0..=15, IbsOpL3MissOnly 16, IbsOpEn 17, IbsOpVal 18, IbsOpCntCtl 19,
        IbsOpMaxCntHigh 20..=26, IbsOpCurCnt 32..=58,
    ];
    IBS_OP_DATA: [
        IbsCompToRetCtr 0..=15, IbsTagToRetCtr 16..=31, IbsOpReturn 34, IbsOpBrnTaken 35,
        IbsOpBrnMisp 36, IbsOpBrnRet 37, IbsRipInvalid 38,
    ];
    IBS_OP_DATA2: [DataSrcLo 0..=2, RmtNode 4, CacheHitSt 5, DataSrcHi 6..=7];
    IBS_OP_DATA3: [
        IbsLdOp 0, IbsStOp 1, IbsDcL1TlbMiss 2, IbsDcL2TlbMiss 3, IbsDcMiss 7,
        IbsDcLinAddrValid 17, IbsDcPhyAddrValid 18, IbsL2Miss 20, IbsDcMissLat 32..=47,
        IbsTlbRefillLat 48..=63,
    ];
    IBS_CTL: [LvtOffset 0..=3, LvtOffsetVal 8];
    IBS_EXTD_CTL: [IbsItlbRefillLat 0..=15];
}
