//! The log of overflows and records.

use vpmu::{Activity, BranchKind, Config, CounterId, Model, Records};

use crate::rig::*;

const COUNTER: CounterId = CounterId::General(0);

fn drain(rig: &mut Rig) -> Vec<Activity> {
    std::iter::from_fn(|| rig.pmu.take_activity()).collect()
}

fn parts(records: Records) -> (u64, u64, bool) {
    (records.written, records.lost, records.reached_threshold)
}

#[test]
fn every_lap_is_logged_once_asked_for() {
    let mut rig = Rig::with(Config::new(Model::Skylake).with_width(16).unwrap());
    rig.pmu.add(COUNTER, 1 << 16);
    assert_eq!(drain(&mut rig), []);
    rig.pmu.log_activity();
    rig.pmu.add(COUNTER, 3 << 16 | 5);
    assert_eq!(drain(&mut rig), [Activity::Overflow { counter: COUNTER, times: 3 }]);
}

#[test]
fn pebs_records_are_written_or_lost() {
    let mut rig = Rig::new(Model::Skylake);
    rig.pmu.log_activity();
    let end = PEBS_BUFFER + 2 * 200;
    rig.machine.store(PEBS_FIELDS, &[PEBS_BUFFER, PEBS_BUFFER, end, end]);
    rig.machine.store(RESET_VALUES, &[-2_i64 as u64]);
    rig.write(DS_AREA, AREA);
    rig.write(PMC0, -2_i64 as u64);
    rig.write(PEBS_ENABLE, 1);
    rig.select(0, 0x3C | ON);
    rig.run([Instruction { cycles: 7, ..NOP }]);
    let [overflow, Activity::Pebs { counter: COUNTER, records }] = drain(&mut rig)[..] else {
        panic!("expected an overflow and its records");
    };
    assert_eq!(overflow, Activity::Overflow { counter: COUNTER, times: 3 });
    assert_eq!(parts(records), (2, 1, true));
}

#[test]
fn bts_batches_add_up_to_the_taken_branches() {
    let mut rig = Rig::new(Model::Skylake);
    rig.pmu.log_activity();
    rig.machine.store(BTS_FIELDS, &[0, 0, 5, 3].map(|records| BTS_BUFFER + 24 * records));
    rig.write(DS_AREA, AREA);
    rig.write(DEBUGCTL, 0x1C0);
    rig.run([branch(BranchKind::Jump, 1, 2); 9]);
    let batch = |activity| match activity {
        Activity::Bts(records) => parts(records),
        other => panic!("{other:?}"),
    };
    let batches: Vec<_> = drain(&mut rig).into_iter().map(batch).collect();
    assert_eq!(batches, [(3, 0, true), (2, 4, false)]);
}
