//! PEBS records, field by field.

use vpmu::{BranchKind, Model};

use crate::rig::*;

const RFLAGS: u64 = 0x246;
/// Register n, by encoding, holds `GPR + n`.
const GPR: u64 = 0xAAAA_0000_0000_0100;
const ADAPTIVE: u64 = 1 << 34;

/// Samples on counter 0, with a threshold at the first record.
fn sampling(model: Model, select: u64, period: u64) -> Rig {
    let mut rig = Rig::new(model);
    rig.machine.registers.gprs = std::array::from_fn(|n| GPR + n as u64);
    rig.machine.registers.xmm = std::array::from_fn(|n| (n as u128) << 64 | 0x77);
    rig.machine.registers.rflags = RFLAGS;
    rig.machine.store(PEBS_FIELDS, &[PEBS_BUFFER, PEBS_BUFFER, MEMORY_END, PEBS_BUFFER + 1]);
    rig.machine.store(RESET_VALUES, &[period.wrapping_neg()]);
    rig.write(DS_AREA, AREA);
    rig.write(PMC0, period.wrapping_neg());
    rig.write(PEBS_ENABLE, 1);
    rig.select(0, select | ON);
    rig
}

fn eventing_ips(rig: &mut Rig) -> Vec<u64> {
    rig.machine.records(PEBS_FIELDS, 200).iter().map(|record| record[0xB0 / 8]).collect()
}

#[test]
fn formats_0_to_3_each_extend_the_last() {
    let mut fields = vec![RFLAGS, 0x9000];
    fields.extend([0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15].map(|n| GPR + n));
    fields.extend([1, 0, 0, 0, 0x8000, 0, 3]);
    for (model, size) in INTEL.into_iter().zip([144, 176, 192, 200]) {
        let mut rig = sampling(model, 0xC0, 3);
        rig.run([NOP, NOP, branch(BranchKind::Jump, 0x8000, 0x9000), NOP]);
        assert_eq!(rig.machine.records(PEBS_FIELDS, size), [&fields[..size as usize / 8]]);
        assert_eq!((rig.pmis.as_slice(), rig.read(GLOBAL_STATUS)), (&[3][..], OVF_BUF));
    }
}

#[test]
fn a_record_of_32_bit_code_has_the_same_size_and_no_upper_registers() {
    let mut rig = sampling(Model::Core2, 0xC0, 1);
    rig.machine.registers.code_64 = false;
    rig.run([NOP]);
    let record = &rig.machine.records(PEBS_FIELDS, 144)[0];
    assert_eq!(record[2..10], [0x100, 0x103, 0x101, 0x102, 0x106, 0x107, 0x105, 0x104]);
    assert_eq!(record[10..], [0; 8]);
}

#[test]
fn format_4_holds_the_groups_that_are_asked_for() {
    let mut gprs = vec![RFLAGS, NOP.ip + 2];
    gprs.extend((0..16).map(|n| GPR + n));
    let groups = [
        vec![0x5000, 0x1A, 230, 0],
        gprs,
        (0..16).flat_map(|n| [0x77, n]).collect(),
        vec![3, 4, 1, 1, 2, 1, 0, 0, 0],
    ];
    for (chosen, adaptive) in (0..16).flat_map(|chosen| [(chosen, true), (chosen, false)]) {
        let mut rig = sampling(Model::Icelake, 0x81D0 | if adaptive { ADAPTIVE } else { 0 }, 1);
        let config = 2 << 24 | chosen;
        rig.write(0x3F2, config);
        rig.write(DEBUGCTL, 1);
        rig.run([branch(BranchKind::Jump, 1, 2), branch(BranchKind::Jump, 3, 4), load(0x5000)]);

        let mut fields = vec![if adaptive { config } else { 0 }, NOP.ip, 1, 3];
        fields.extend((0..4).filter(|n| adaptive && chosen >> n & 1 != 0).flat_map(|n| &groups[n]));
        let size = 8 * fields.len() as u64;
        fields[0] |= size << 48;
        assert_eq!(rig.machine.records(PEBS_FIELDS, size), [fields]);
    }
}

#[test]
fn a_fixed_counter_samples_on_icelake_with_its_own_reset_value() {
    let mut rig = sampling(Model::Icelake, 0, 0);
    rig.machine.store(AREA + 0x88, &[-5_i64 as u64]);
    rig.write(FIXED_CTR0 + 1, 0xFFFF_FFFF_FFFE);
    rig.write(FIXED_CTR_CTRL, 0x30);
    rig.write(PEBS_ENABLE, 1 << 33);
    rig.write(GLOBAL_CTRL, 1 << 33);
    rig.run(nops(8));
    let expected = [[32 << 48, NOP.ip + 1, 1 << 33, 2], [32 << 48, NOP.ip + 6, 1 << 33, 7]];
    assert_eq!(rig.machine.records(PEBS_FIELDS, 32), expected);
}

#[test]
fn the_load_latency_bit_does_not_make_a_fixed_counter_sample() {
    let mut rig = sampling(Model::Skylake, 0, 0);
    rig.write(FIXED_CTR0, 0xFFFF_FFFF_FFFF);
    rig.write(FIXED_CTR_CTRL, 3);
    rig.write(PEBS_ENABLE, 1 << 32);
    rig.write(GLOBAL_CTRL, 1 << 32);
    rig.run(nops(2));
    assert_eq!((eventing_ips(&mut rig), rig.read(GLOBAL_STATUS)), (vec![], 1 << 32));
}

#[test]
fn the_stride_is_the_period_and_a_large_buffer_interrupts_at_its_threshold() {
    let mut rig = sampling(Model::Skylake, 0xC0, 10);
    rig.machine.store(PEBS_FIELDS + 24, &[PEBS_BUFFER + 3 * 200]);
    rig.run(nops(34));
    assert_eq!(eventing_ips(&mut rig), [9, 19, 29].map(|n| NOP.ip + n));
    assert_eq!(rig.pmis, [30]);
    assert_eq!(rig.counter(0), (1 << 48) - 6);
}

#[test]
fn a_long_instruction_gets_a_record_for_each_period_that_it_spans() {
    let mut rig = sampling(Model::Skylake, 0x1080_00C0, 3);
    rig.run([NOP, Instruction { ip: 0x2000, cycles: 9, ..NOP }]);
    assert_eq!(eventing_ips(&mut rig), [0x2000; 3]);
    assert_eq!(rig.counter(0), (1 << 48) - 2);
}

#[test]
fn counters_that_overflow_together_get_a_record_each() {
    let mut rig = sampling(Model::Nehalem, 0xC0, 2);
    rig.write(PMC0 + 2, -2_i64 as u64);
    rig.select(2, 0xC0 | ON);
    rig.write(PEBS_ENABLE, 0b101);
    rig.run(nops(2));
    let records = rig.machine.records(PEBS_FIELDS, 176);
    assert_eq!(records.iter().map(|record| record[0x90 / 8]).collect::<Vec<_>>(), [1, 4]);
}

#[test]
fn load_latency_samples_only_loads_above_the_threshold() {
    let mut rig = sampling(Model::Skylake, 0x01CD, 1);
    rig.write(0x3F6, 4);
    rig.run([load(0x5008), load(0x5010), store(0x9000), load(0x5040)]);
    let records = rig.machine.records(PEBS_FIELDS, 200);
    let memory: Vec<_> = records.iter().map(|record| &record[0x98 / 8..0xB0 / 8]).collect();
    // RAM after a page walk, and then the prefetched line from L3.
    assert_eq!(memory, [[0x5008, 0x1A, 230], [0x5040, 4, 40]]);
}

#[test]
fn a_store_record_has_the_address_and_whether_it_hit() {
    let mut rig = sampling(Model::Haswell, 0x82D0, 1);
    rig.run([store(0x5000), Instruction { load: Some(0x7000), ..store(0x5008) }]);
    let records = rig.machine.records(PEBS_FIELDS, 192);
    let memory: Vec<_> = records.iter().map(|record| &record[0x98 / 8..0xA8 / 8]).collect();
    assert_eq!(memory, [[0x5000, 0], [0x5008, 1]]);
}

#[test]
fn a_lost_record_leaves_the_counter_overflowed_and_running() {
    let cases = [
        ([PEBS_BUFFER, PEBS_BUFFER, PEBS_BUFFER + 199, 0], "the buffer is full"),
        ([MEMORY_END - 8, MEMORY_END - 8, u64::MAX, 0], "not mapped"),
        ([PEBS_BUFFER, 0, MEMORY_END, 0], "outside"),
    ];
    for (fields, cause) in cases {
        let mut rig = sampling(Model::Skylake, 0xC0, 2);
        rig.machine.store(PEBS_FIELDS, &fields);
        rig.run(nops(9));
        assert_eq!((rig.counter(0), rig.read(GLOBAL_STATUS), rig.pmis.len()), (7, 1, 0));
        assert_eq!(rig.machine.load(PEBS_FIELDS, 4), fields);
        let notice = &rig.notices()[0];
        assert!(notice.starts_with("PEBS") && notice.contains(cause), "{notice}");
    }
}

#[test]
fn sapphire_rapids_has_two_latencies_and_has_them_for_stores() {
    let cold = 230 << 32 | 231;
    for (event, access, source, latency) in [
        (0x01CD, load(0x8000), 0x1A, cold),
        (0x02CD, store(0x8000), 0x1A, cold),
        (0x82D0, store(0x8000), 0, 0),
    ] {
        let mut rig = sampling(Model::SapphireRapids, event | ADAPTIVE, 1);
        rig.write(0x3F2, 1);
        rig.run([access]);
        assert_eq!(rig.machine.records(PEBS_FIELDS, 64)[0][4..7], [0x8000, source, latency]);
    }
}
