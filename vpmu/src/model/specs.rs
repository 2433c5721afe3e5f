//! One row for each model, which names what it changes in the one before.

use super::{
    CacheGeometry, Caches, Global, IbsSpec, LbrFormat, LbrSpec, Model, PebsFormat, PebsSpec,
    Perfmon, Spec, TraceSpec, Vendor,
};
use crate::events::{self, OffcoreSpec};
use crate::msr::{
    AMD_LAST_BRANCH_STACK, LASTBRANCH_0_FROM_IP, LASTBRANCH_0_TO_IP, LBR_0_FROM_IP, LBR_0_TO_IP,
};

/// In the order of [`Model`].
pub(super) static ALL: [Spec; 8] =
    [CORE2, NEHALEM, HASWELL, SKYLAKE, ICELAKE, ZEN2, ZEN4, SAPPHIRE_RAPIDS];

const _: () = {
    let mut row = 0;
    while row < ALL.len() {
        assert!(ALL[row].model as usize == row);
        row += 1;
    }
};

const fn cache(kib: u32, ways: u32) -> CacheGeometry {
    CacheGeometry { sets: kib * 1024 / CacheGeometry::LINE / ways, ways }
}

const fn pebs(format: PebsFormat, counters: u64) -> PebsSpec {
    PebsSpec { format, counters, instruction_latency: false }
}

const L1: CacheGeometry = cache(32, 8);
const L3: Option<CacheGeometry> = Some(cache(8192, 16));

const LBR_FILTERS: u64 = 0x1FF;
const LBR_FILTERS_AND_CALL_STACK: u64 = 0x3FF;

const SKYLAKE_LBR: LbrSpec = LbrSpec {
    depth: 32,
    format: LbrFormat::Info,
    from: LASTBRANCH_0_FROM_IP,
    to: LASTBRANCH_0_TO_IP,
    select: LBR_FILTERS_AND_CALL_STACK,
};

const ANY_RESPONSE: u64 = 1 << 16;
const SKYLAKE_OFFCORE: OffcoreSpec = OffcoreSpec {
    registers: 2,
    prefetch: 1 << 4 | 1 << 7,
    llc_hit: ANY_RESPONSE | 0b111 << 18,
    local_dram: ANY_RESPONSE | 1 << 26,
};

const CORE2: Spec = Spec {
    model: Model::Core2,
    vendor: Vendor::Intel,
    name: "core2",
    brand: "Virtual Intel Core 2 (Penryn)",
    signature: 0x1_067A,
    counters: 2,
    width: 40,
    full_width_writes: false,
    slots: 4,
    caches: Caches { l1i: L1, l1d: L1, l2: cache(6144, 24), l3: None },
    events: events::CORE2,
    global: Some(Global::Legacy),
    lbr: Some(LbrSpec { depth: 4, format: LbrFormat::NoFlags, from: 0x40, to: 0x60, select: 0 }),
    perfmon: Some(Perfmon {
        version: 2,
        architectural_events: 7,
        fixed_counters: 3,
        smm_freeze: false,
        metrics: 0,
        frontend: 0,
        pebs: pebs(PebsFormat::Registers, 0b1),
        offcore: OffcoreSpec { registers: 0, prefetch: 0, llc_hit: 0, local_dram: 0 },
    }),
    ibs: None,
    trace: None,
};

const NEHALEM: Spec = Spec {
    model: Model::Nehalem,
    name: "nehalem",
    brand: "Virtual Intel Core (Nehalem)",
    signature: 0x1_06A5,
    counters: 4,
    width: 48,
    caches: Caches { l1i: cache(32, 4), l1d: L1, l2: cache(256, 8), l3: L3 },
    events: events::NEHALEM,
    lbr: Some(LbrSpec {
        depth: 16,
        format: LbrFormat::MispredictInFrom,
        select: LBR_FILTERS,
        ..SKYLAKE_LBR
    }),
    perfmon: Some(Perfmon {
        version: 3,
        smm_freeze: true,
        pebs: pebs(PebsFormat::LoadLatency, 0xF),
        offcore: OffcoreSpec {
            registers: 1,
            prefetch: 1 << 4,
            llc_hit: 1 << 8,
            local_dram: 1 << 14,
        },
        ..CORE2.perfmon.unwrap()
    }),
    ..CORE2
};

const HASWELL: Spec = Spec {
    model: Model::Haswell,
    name: "haswell",
    brand: "Virtual Intel Core (Haswell)",
    signature: 0x3_06C3,
    full_width_writes: true,
    caches: Caches { l1i: L1, ..NEHALEM.caches },
    events: events::HASWELL,
    lbr: Some(LbrSpec { depth: 16, format: LbrFormat::MispredictAndTsxInFrom, ..SKYLAKE_LBR }),
    perfmon: Some(Perfmon {
        pebs: pebs(PebsFormat::EventingIp, 0xF),
        offcore: OffcoreSpec { local_dram: ANY_RESPONSE | 1 << 22, ..SKYLAKE_OFFCORE },
        ..NEHALEM.perfmon.unwrap()
    }),
    ..NEHALEM
};

const SKYLAKE: Spec = Spec {
    model: Model::Skylake,
    name: "skylake",
    brand: "Virtual Intel Core (Skylake)",
    signature: 0x5_06E3,
    caches: Caches { l2: cache(256, 4), ..HASWELL.caches },
    events: events::SKYLAKE,
    global: Some(Global::Streamlined),
    lbr: Some(SKYLAKE_LBR),
    perfmon: Some(Perfmon {
        version: 4,
        frontend: 0x7F_FF17,
        pebs: pebs(PebsFormat::Tsc, 0xF),
        offcore: SKYLAKE_OFFCORE,
        ..HASWELL.perfmon.unwrap()
    }),
    trace: Some(TraceSpec { ptwrite: false }),
    ..HASWELL
};

const ICELAKE: Spec = Spec {
    model: Model::Icelake,
    name: "icelake",
    brand: "Virtual Intel Core (Ice Lake)",
    signature: 0x7_06E5,
    counters: 8,
    slots: 5,
    caches: Caches { l1d: cache(48, 12), l2: cache(512, 8), ..SKYLAKE.caches },
    events: events::ICELAKE,
    perfmon: Some(Perfmon {
        version: 5,
        architectural_events: 8,
        fixed_counters: 4,
        metrics: 4,
        pebs: pebs(PebsFormat::Adaptive, 0xF_0000_00FF),
        ..SKYLAKE.perfmon.unwrap()
    }),
    ..SKYLAKE
};

const SAPPHIRE_RAPIDS: Spec = Spec {
    model: Model::SapphireRapids,
    name: "sapphirerapids",
    brand: "Virtual Intel Xeon (Sapphire Rapids)",
    signature: 0x8_06F8,
    slots: 6,
    caches: Caches { l2: cache(2048, 16), l3: Some(cache(30720, 15)), ..ICELAKE.caches },
    events: events::SAPPHIRE_RAPIDS,
    lbr: Some(LbrSpec {
        depth: 32,
        format: LbrFormat::Architectural,
        from: LBR_0_FROM_IP,
        to: LBR_0_TO_IP,
        select: 0x7F_000F,
    }),
    perfmon: Some(Perfmon {
        metrics: 8,
        frontend: 0x7F_FF1F,
        pebs: PebsSpec { instruction_latency: true, ..ICELAKE.perfmon.unwrap().pebs },
        ..ICELAKE.perfmon.unwrap()
    }),
    trace: Some(TraceSpec { ptwrite: true }),
    ..ICELAKE
};

const ZEN2: Spec = Spec {
    model: Model::Zen2,
    vendor: Vendor::Amd,
    name: "zen2",
    brand: "Virtual AMD EPYC (Zen 2)",
    signature: 0x83_0F10,
    counters: 6,
    width: 48,
    full_width_writes: true,
    slots: 6,
    caches: Caches { l1i: L1, l1d: L1, l2: cache(512, 8), l3: Some(cache(16384, 16)) },
    events: events::ZEN2,
    global: None,
    lbr: None,
    perfmon: None,
    ibs: Some(IbsSpec { extended: false }),
    trace: None,
};

const ZEN4: Spec = Spec {
    model: Model::Zen4,
    name: "zen4",
    brand: "Virtual AMD EPYC (Zen 4)",
    signature: 0xA1_0F11,
    caches: Caches { l2: cache(1024, 8), l3: Some(cache(32768, 16)), ..ZEN2.caches },
    events: events::ZEN4,
    global: Some(Global::Streamlined),
    lbr: Some(LbrSpec {
        depth: 16,
        format: LbrFormat::ExtV2,
        from: AMD_LAST_BRANCH_STACK,
        to: AMD_LAST_BRANCH_STACK + 1,
        select: LBR_FILTERS,
    }),
    ibs: Some(IbsSpec { extended: true }),
    ..ZEN2
};
