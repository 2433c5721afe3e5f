//! The floating-point events.

use vpmu::Operation::*;
use vpmu::Precision::{Double, Single};
use vpmu::Width::{Packed128, Packed256, Scalar};
use vpmu::{Counts, Model};

use crate::rig::*;

#[test]
fn intel_counts_by_precision_and_width_under_any_unit_mask() {
    // Each occurs twice as often as the last, so the count equals the unit mask.
    let kinds = [Scalar, Packed128, Packed256].map(|width| [(width, Double), (width, Single)]);
    let program = kinds.concat().into_iter().enumerate().flat_map(|(n, (width, precision))| {
        std::iter::repeat_n(float(Divide, width, precision), 1 << n)
    });
    for model in [Model::Skylake, Model::Icelake] {
        for umask in 1..=0xFF {
            assert_eq!(count(model, umask << 8 | 0xC7 | ON, program.clone()), umask & 0x3F);
        }
        for (operation, counts) in [(Add, 1), (Other, 1), (MultiplyAdd, 2), (DotProduct, 2)] {
            assert_eq!(count(model, 0x08C7 | ON, [float(operation, Packed128, Single)]), counts);
        }
    }
}

#[test]
fn amd_counts_an_operation_for_each_element() {
    let program = [
        float(Add, Scalar, Double),
        float(Multiply, Packed128, Double),
        float(Divide, Packed256, Double),
        float(MultiplyAdd, Packed256, Single),
        float(Other, Packed128, Single),
    ];
    for (umask, flops) in [(1, 1), (2, 2), (4, 4), (8, 16), (3, 3), (0xF, 23), (0xFF, 23)] {
        assert_eq!(count(Model::Zen2, umask << 8 | 0x03 | ON, program), flops, "{umask:#x}");
    }
}

#[test]
fn arithmetic_is_wanted_only_while_it_is_counted() {
    let mut rig = Rig::new(Model::Skylake);
    rig.select(0, 0xC0 | ON);
    assert!(!rig.pmu.counts_arithmetic() && !rig.pmu.needs_every_instruction());
    rig.select(1, 0x01C7 | ON);
    assert!(rig.pmu.counts_arithmetic() && rig.pmu.needs_every_instruction());
    rig.run(nops(3));
    assert!(rig.notices().is_empty());
    rig.write(GLOBAL_CTRL, 1);
    assert!(!rig.pmu.counts_arithmetic());
}

#[test]
fn the_event_is_unsupported_on_a_cpu_that_reports_no_arithmetic() {
    let mut rig = Rig::new(Model::Skylake);
    rig.select(0, 0x01C7 | ON);
    let counts = Counts { cycles: 1, instructions: 1, ..Counts::default() };
    rig.pmu.retire(&[counts; 2], 0, &mut rig.machine);
    assert!(rig.notices()[0].contains("FP_ARITH_INST_RETIRED cpu/event=0xc7,umask=0x01/ is not"));
}
