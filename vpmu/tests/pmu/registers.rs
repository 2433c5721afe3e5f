//! Enumeration, reserved bits and the ways of writing a counter.

use vpmu::MsrError::{GeneralProtection, NotOurs};
use vpmu::{Config, ConfigError, MSR_RANGES, Model};

use crate::rig::*;

#[test]
fn each_model_enumerates_its_pmu() {
    let expected = [
        ([0x0728_0202, 0, 0, 0x503], 0x00C2),
        ([0x0730_0403, 0, 0, 0x603], 0x11C3),
        ([0x0730_0403, 0, 0, 0x603], 0x32C4),
        ([0x0730_0404, 0, 0, 0x603], 0x33C5),
        ([0x0830_0805, 0, 0xF, 0x8604], 0xF4C5),
    ];
    for (model, (leaf, capabilities)) in INTEL.into_iter().zip(expected) {
        assert_eq!(Config::new(model).cpuid(0xA), leaf, "{model}");
        assert_eq!(Rig::new(model).read(0x345), capabilities, "{model}");
    }
    assert_eq!(Rig::new(Model::SapphireRapids).read(0x345), 0xF4FF);
    let zen2 = Config::new(Model::Zen2);
    assert_eq!([zen2.cpuid(1), zen2.cpuid(0xA)], [[0; 4]; 2]);
    assert_eq!(zen2.cpuid(0x8000_0001), [0, 0, 1 << 23, 0]);
    assert_eq!(zen2.cpuid(0x8000_0022), [0; 4]);
    assert_eq!(Config::new(Model::Zen4).cpuid(0x8000_0022), [7, 0x106, 0, 0]);
}

#[test]
fn departures_show_in_the_enumeration_and_the_msrs() {
    let config = Config::new(Model::Skylake).with_width(20).unwrap().with_counters(6).unwrap();
    let config = config.with_full_width_writes(false).unwrap();
    assert_eq!(config.cpuid(0xA), [0x0714_0604, 0, 0, 20 << 5 | 3]);
    let rig = Rig::with(config);
    assert_eq!(rig.read(0x345), 0x13C5);
    assert_eq!(rig.read(GLOBAL_CTRL), 0x3F);
    assert_eq!(rig.pmu.read_msr(PMC0 + 5), Ok(0));
    assert_eq!(rig.pmu.read_msr(PMC0 + 6), Err(GeneralProtection));
    assert_eq!(rig.pmu.read_msr(A_PMC0), Err(GeneralProtection));
}

#[test]
fn impossible_departures_are_refused() {
    let (skylake, zen2) = (Config::new(Model::Skylake), Config::new(Model::Zen2));
    for width in [0, 15, 64, 256 + 48] {
        assert_eq!(skylake.with_width(width), Err(ConfigError::Width(width)));
    }
    assert!(skylake.with_counters(0).is_err() && skylake.with_counters(9).is_err());
    let error = zen2.with_counters(7).unwrap_err();
    assert_eq!(error.to_string(), "zen2 can have 1 to 6 general counters, not 7");
    assert!(zen2.with_full_width_writes(false).is_err());
}

#[test]
fn only_settings_that_upset_linux_have_a_warning() {
    let narrow = |model, width| Config::new(model).with_width(width).unwrap().warnings();
    let few = |model, counters| Config::new(model).with_counters(counters).unwrap().warnings();
    assert!(Model::all().all(|model| Config::new(model).warnings().is_empty()));
    assert!(narrow(Model::Skylake, 16).is_empty() && narrow(Model::Core2, 32).is_empty());
    assert!(few(Model::Skylake, 2).is_empty());
    assert!(narrow(Model::Core2, 31)[0].contains("without full-width writes"));
    assert!(narrow(Model::Zen2, 40)[0].contains("48 bits"));
    assert!(narrow(Model::Icelake, 32)[0].contains("topdown"));
    assert!(few(Model::Nehalem, 3)[0].contains("at least 4"));
    assert!(few(Model::Skylake, 1)[0].contains("at least 2"));
}

#[test]
fn models_are_found_by_name_in_any_case() {
    assert_eq!("IceLake".parse(), Ok(Model::Icelake));
    let error = "p4".parse::<Model>().unwrap_err().to_string();
    assert!(error.contains("'p4'") && error.contains("skylake, icelake, zen2, zen4"), "{error}");
}

#[test]
fn the_msr_ranges_cover_every_register_and_nothing_unused() {
    let rigs = Vec::from_iter(Model::all().map(Rig::new));
    for msr in (0..0x2000).chain(0xC000_0000..0xC000_0400).chain(0xC001_0000..0xC001_2000) {
        let listed = MSR_RANGES.iter().any(|range| range.contains(&msr));
        assert_eq!(rigs.iter().any(|rig| rig.pmu.read_msr(msr).is_ok()), listed, "{msr:#x}");
        assert!(rigs.iter().all(|rig| (rig.pmu.read_msr(msr) == Err(NotOurs)) != listed));
    }
}

#[test]
fn a_register_that_the_model_lacks_faults() {
    let lacking: [(Model, &[u32]); _] = [
        (Model::Core2, &[PMC0 + 2, A_PMC0, 0x1C8, 0x680, 0x1A6, 0x3F6, AMD_CTL0]),
        (Model::Nehalem, &[0x40, 0x690, 0x1A7, A_PMC0, 0x391]),
        (Model::Haswell, &[0xDC0, 0x3F7, 0x392]),
        (Model::Skylake, &[PERFEVTSEL0 + 4, FIXED_CTR0 + 3, 0x329, 0x3F2]),
        (Model::Icelake, &[0x40, 0x1E0, LBR_CTL, 0xC001_0000]),
        (Model::SapphireRapids, &[0x1C8, 0x1C9, 0x680, 0xDC0]),
        (
            Model::Zen2,
            &[PMC0, GLOBAL_CTRL, 0x345, DS_AREA, 0x680, AMD_GLOBAL_STATUS, AMD_DBG_EXTN_CFG],
        ),
        (Model::Zen4, &[GLOBAL_STATUS, 0x1C8, 0x1C9, 0x1E0]),
    ];
    for (model, msrs) in lacking {
        let mut pmu = Rig::new(model).pmu;
        for &msr in msrs {
            assert_eq!(pmu.read_msr(msr), Err(GeneralProtection), "{model} {msr:#x}");
            assert_eq!(pmu.write_msr(msr, 0), Err(GeneralProtection), "{model} {msr:#x}");
        }
    }
}

#[test]
fn exactly_the_reserved_bits_fault() {
    let writable = [
        (Model::Core2, PERFEVTSEL0, 0xFFDF_FFFF),
        (Model::Core2, FIXED_CTR_CTRL, 0xBBB),
        (Model::Core2, FIXED_CTR0, 0xFF_FFFF_FFFF),
        (Model::Core2, GLOBAL_STATUS_RESET, 0xC000_0007_0000_0003),
        (Model::Core2, PEBS_ENABLE, 1),
        (Model::Nehalem, 0x1C8, 0x1FF),
        (Model::Skylake, PERFEVTSEL0, 0xFFFF_FFFF),
        (Model::Skylake, A_PMC0, 0xFFFF_FFFF_FFFF),
        (Model::Skylake, GLOBAL_CTRL, 0x7_0000_000F),
        (Model::Skylake, GLOBAL_STATUS_RESET, 0xFC80_0007_0000_000F),
        (Model::Skylake, PEBS_ENABLE, 0xF_0000_000F),
        (Model::Skylake, DEBUGCTL, 0x7FC3),
        (Model::Skylake, DS_AREA, 0x7FFF_FFFF_FFFF),
        (Model::Icelake, PERFEVTSEL0, 0x4_FFFF_FFFF),
        (Model::Icelake, FIXED_CTR_CTRL, 0x1111_0000_FFFF),
        (Model::Icelake, GLOBAL_CTRL, 0x1_000F_0000_00FF),
        (Model::Icelake, 0x3F2, 0xFF00_000F),
        (Model::Icelake, 0x329, 0xFFFF_FFFF),
        (Model::SapphireRapids, 0x329, u64::MAX),
        (Model::SapphireRapids, LBR_CTL, 0x7F_000F),
        (Model::Zen2, DEBUGCTL, 0x3F),
        (Model::Zen4, DEBUGCTL, 0x183F),
        (Model::Zen4, 0xC000_010E, 0x1FF),
        (Model::Zen4, AMD_DBG_EXTN_CFG, 0x40),
        (Model::Zen4, 0xC001_103A, 0),
    ];
    for (model, msr, bits) in writable {
        let pmu = Rig::new(model).pmu;
        let accepted = (0..64).map(|n| 1 << n).filter(|&bit| pmu.check_write(msr, bit).is_ok());
        assert_eq!(accepted.sum::<u64>(), bits, "{model} {msr:#x}");
    }
}

#[test]
fn a_faulting_write_changes_nothing() {
    let mut rig = Rig::new(Model::Skylake);
    for msr in [GLOBAL_STATUS, 0x345, 0x392] {
        assert_eq!(rig.pmu.write_msr(msr, 0), Err(GeneralProtection));
    }
    assert_eq!(rig.pmu.write_msr(GLOBAL_CTRL, 0x10), Err(GeneralProtection));
    assert_eq!(rig.read(GLOBAL_CTRL), 0xF);
}

#[test]
fn only_a_legacy_write_sign_extends() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(PMC0, 0x1234_8000_0001);
    assert_eq!(rig.read(A_PMC0), 0xFFFF_8000_0001);
    rig.write(PMC0, 0x1234_7000_0001);
    assert_eq!(rig.read(A_PMC0), 0x7000_0001);
    rig.write(A_PMC0, 0x1234_8000_0001);
    assert_eq!(rig.read(PMC0), 0x1234_8000_0001);
}

#[test]
fn amd_aliases_its_first_four_counters_and_drops_excess_bits() {
    let mut rig = Rig::new(Model::Zen2);
    rig.write(0xC001_0007, u64::MAX);
    rig.write(0xC001_0003, !EN);
    assert_eq!(rig.read(AMD_CTR0 + 6), 0xFFFF_FFFF_FFFF);
    assert_eq!(rig.read(AMD_CTL0 + 6), 0x30F_FF97_FFFF);
}

#[test]
fn amds_global_registers_drop_excess_bits_too() {
    let [status, control, clear, set] = [0, 1, 2, 3].map(|n| AMD_GLOBAL_STATUS + n);
    let mut rig = Rig::new(Model::Zen4);
    rig.write(control, u64::MAX);
    rig.write(set, u64::MAX);
    assert_eq!([rig.read(control), rig.read(status)], [0x3F, 3 << 58 | 0x3F]);
    rig.write(clear, !2);
    rig.write(status, 1);
    assert_eq!(rig.read(status), 2);
}

#[test]
fn rdpmc_reaches_only_the_counters_that_exist() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(PMC0 + 3, 7);
    rig.write(FIXED_CTR0 + 2, 9);
    assert_eq!([rig.counter(3), rig.counter(0x4000_0002)], [7, 9]);
    for ecx in [4, 64, 256, 0x1_0000, 0x4000_0003, 0x4000_0100, 0x2000_0000, 0x8000_0000] {
        assert_eq!(rig.pmu.rdpmc(ecx), Err(GeneralProtection), "{ecx:#x}");
    }
    assert_eq!(Rig::new(Model::Zen2).pmu.rdpmc(0x4000_0000), Err(GeneralProtection));
}

#[test]
fn version_4_can_set_status_and_says_what_is_in_use() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(0x391, OVF_BUF | 2);
    assert_eq!(rig.read(GLOBAL_STATUS), OVF_BUF | 2);
    rig.select(1, 0xC0);
    rig.write(FIXED_CTR_CTRL, 0x020);
    assert_eq!(rig.read(0x392), 1 << 33 | 2);
    rig.select(0, INT);
    assert_eq!(rig.read(0x392), 1 << 63 | 1 << 33 | 2);
}

#[test]
fn a_debug_exception_stops_the_lbr_and_branch_stepping() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(DEBUGCTL, 0x803);
    assert!(rig.demand().branch_step && rig.demand().branches);
    rig.pmu.debug_exception();
    assert_eq!(rig.read(DEBUGCTL), 0x800);
    assert_eq!(rig.demand(), vpmu::Demand::NONE);
}
