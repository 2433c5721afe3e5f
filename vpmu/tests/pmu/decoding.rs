//! Registers by name and field.

use std::collections::HashSet;

use vpmu::{Config, MSR_RANGES, Model};

use crate::rig::*;

fn line(model: Model, msr: u32, value: u64) -> String {
    let decoded = Config::new(model).decode(msr, value).unwrap().to_string();
    decoded.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_select_names_its_fields_and_its_event() {
    assert_eq!(
        line(Model::Skylake, PERFEVTSEL0 + 1, 0x0251_00C4),
        "IA32_PERFEVTSEL1 0x00000000025100c4 EventSelect=0xc4 USR INT EN CMASK=0x2 \
         (BR_INST_RETIRED.ALL_BRANCHES)"
    );
    assert_eq!(
        line(Model::Zen2, AMD_CTL0 + 4, 0x200_0042_00C0),
        "PERF_CTL2 0x00000200004200c0 EventSelect=0xc0 OS EN HostOnly (ex_ret_instr)"
    );
}

#[test]
fn the_status_names_counters_and_the_buffer() {
    assert_eq!(
        line(Model::Skylake, GLOBAL_STATUS, OVF_BUF | 1 << 33 | 1 << 2),
        "IA32_PERF_GLOBAL_STATUS 0x4000000200000004 PMC2 FIXED_CTR1 OvfBuf"
    );
}

#[test]
fn a_model_has_only_its_own_fields() {
    let names = |model, msr| -> Vec<_> {
        Config::new(model).decode(msr, 0).unwrap().fields().map(|(name, _)| name).collect()
    };
    let core2 = ["PMC0", "PMC1", "FIXED_CTR0", "FIXED_CTR1", "FIXED_CTR2"];
    assert_eq!(names(Model::Core2, GLOBAL_CTRL), core2);
    assert_eq!(names(Model::Core2, PEBS_ENABLE), ["PMC0"]);
    assert_eq!(names(Model::Zen2, DEBUGCTL), ["LBR", "BTF", "PB"]);
    assert_eq!(Config::new(Model::Zen2).decode(GLOBAL_CTRL, 0), None);
}

#[test]
fn every_bit_that_a_control_register_takes_is_in_one_field() {
    for model in Model::all() {
        let pmu = Rig::new(model).pmu;
        let controls = [PERFEVTSEL0, DEBUGCTL, FIXED_CTR_CTRL, GLOBAL_CTRL, GLOBAL_STATUS_RESET];
        let others = [PEBS_ENABLE, 0x1A6, 0x1C8, 0x3F2, 0x3F6, 0x3F7, LBR_CTL];
        let amds = [0xC000_010E, AMD_DBG_EXTN_CFG, IBS_FETCH_CTL, IBS_OP_CTL];
        for msr in [&controls[..], &others, &amds].concat() {
            for bit in (0..64).filter(|bit| pmu.check_write(msr, 1 << bit).is_ok()) {
                let fields = pmu.config().decode(msr, 1 << bit).unwrap().fields();
                let set = fields.filter(|&(_, value)| value != 0).count();
                assert_eq!(set, 1, "bit {bit} of {msr:#x} on {model}");
            }
        }
    }
}

#[test]
fn every_msr_has_a_name_of_its_own() {
    for model in Model::all() {
        let mut names = HashSet::new();
        let all = MSR_RANGES.iter().cloned().flatten();
        for decoded in
            all.filter_map(|msr| Config::new(model).with_ibs().with_trace(1, true).decode(msr, 0))
        {
            assert!(names.insert(decoded.name().to_string()), "{decoded} on {model}");
        }
    }
}

#[test]
fn the_listing_has_each_counter_once() {
    let mut rig = Rig::new(Model::Haswell);
    rig.write(A_PMC0 + 3, 1 << 40);
    let listed = rig.pmu.registers().filter(|register| register.value() == 1 << 40);
    let listed: Vec<_> = listed.map(|one| (one.msr(), one.fields().collect::<Vec<_>>())).collect();
    assert_eq!(listed, [(PMC0 + 3, vec![("Count", 1 << 40)])]);
}
