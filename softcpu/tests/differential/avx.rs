//! What the manuals fix of the extensions' vector instructions, where a host may not show it.

use iced_x86::Register::{XMM1, YMM0, YMM1, YMM2};
use softcpu::{AccessKind, Limits, Stop, Traps, Watchpoint};
use x86::Gpr::RBX;
use x86::{Cr0, Cr4, Dr7, Linear, Rflags, Vector, Xcr0, mxcsr};

use crate::case::{Case, Context};
use crate::forms::{self, Family};
use crate::layout::{DATA, LOW_WINDOW, READ_ONLY};
use crate::manual::valid_case;
use crate::masked::Lanes;
use crate::soft::{Report, Soft};

const UD2: &[u8] = &[0x0F, 0x0B];
/// `vpgatherdd ymm0, [rbx + 4 * ymm1], ymm2`
const GATHER: &[u8] = &[0xC4, 0xE2, 0x6D, 0x90, 0x04, 0x8B];
/// `vpmaskmovd ymm0, ymm2, [rbx]` and `vpmaskmovd [rbx], ymm2, ymm0`
const MASKED_LOAD: &[u8] = &[0xC4, 0xE2, 0x6D, 0x8C, 0x03];
const MASKED_STORE: &[u8] = &[0xC4, 0xE2, 0x6D, 0x8E, 0x03];
const KEPT: u64 = 0xEE;

pub fn vex_forms_obey_cr0_cr4_and_xcr0() {
    let mut soft = Soft::new(true);
    let usual = soft.system.clone();
    let is_avx = |&code: &_| forms::family(code) == Family::Vector && forms::is_vex(code);
    for code in forms::advertised(64).filter(is_avx) {
        let case = valid_case(code, 64);
        let mut vector_with = |cr0_set: Cr0, cr4_clear: Cr4, xcr0_clear: Xcr0| {
            soft.system.cr0 = usual.cr0 | Cr0::TS | cr0_set;
            (soft.system.cr4, soft.system.xcr0) =
                (usual.cr4 & !cr4_clear, usual.xcr0 & !xcr0_clear);
            soft.run(&case).unwrap().outcome.exception.vector
        };
        assert_eq!(vector_with(Cr0::EM, Cr4::OSFXSR, Xcr0::NONE), Vector::NM, "{case}");
        assert_eq!(vector_with(Cr0::NONE, Cr4::OSXSAVE, Xcr0::NONE), Vector::UD, "{case}");
        assert_eq!(vector_with(Cr0::NONE, Cr4::NONE, Xcr0::AVX), Vector::UD, "{case}");
    }
}

/// Element `i` is at `address + 4 * i` and holds `i + 1`, as far as that is mapped.
fn masked(instruction: &[u8], address: u64, selected: u8) -> Case {
    let mut case = Case::of_bytes(&[instruction, UD2].concat());
    case.context.gpr[RBX] = address;
    for lane in 0..8 {
        let fpu = &mut case.context.fpu;
        Lanes(YMM0, 4).set(fpu, lane, KEPT);
        Lanes(YMM1, 4).set(fpu, lane, lane as u64);
        Lanes(YMM2, 4).set(fpu, lane, u64::from(selected >> lane & 1) << 31);
        case.data.write(address + 4 * lane as u64, &[lane as u8 + 1]);
    }
    case
}

fn dwords(context: &Context, register: iced_x86::Register) -> [u64; 8] {
    std::array::from_fn(|lane| Lanes(register, 4).get(&context.fpu, lane))
}

fn tracing() -> Soft {
    let mut soft = Soft::new(true);
    soft.limits = Limits { trace_accesses: true, ..soft.limits };
    soft
}

/// The offset from `address` of each access, and whether it is the one that counts.
fn traced(report: &Report, address: u64, kind: AccessKind) -> Vec<(u64, bool)> {
    assert!(report.trace.accesses.iter().all(|access| access.kind == kind));
    report.trace.accesses.iter().map(|one| (one.linear.0 - address, one.first)).collect()
}

pub fn a_gather_goes_on_from_its_fault_and_counts_once() {
    const SIGN: u64 = 1 << 31;
    let mut soft = tracing();
    let address = LOW_WINDOW + DATA.end - 16;
    let case = masked(GATHER, address, 0b0110_0101);
    let first = soft.run(&case).unwrap();
    let (exception, context) = (first.outcome.exception, &first.outcome.context);
    assert_eq!((exception.vector, exception.address), (Vector::PF, address + 20));
    assert_eq!(dwords(context, YMM0), [1, KEPT, 3, KEPT, KEPT, KEPT, KEPT, KEPT]);
    assert_eq!(dwords(context, YMM2), [0, 0, 0, 0, 0, SIGN, SIGN, 0]);
    assert_eq!(first.retired.rings[1].loads, 0);
    assert_eq!(traced(&first, address, AccessKind::Load), [(0, false), (8, false)]);

    // Moving the base stands for mapping the page, and would change what is done if it ran again.
    let mut again = Case { context: context.clone(), ..case };
    again.context.gpr[RBX] -= 16;
    let second = soft.run(&again).unwrap();
    assert_eq!(dwords(&second.outcome.context, YMM0), [1, KEPT, 3, KEPT, KEPT, 2, 3, KEPT]);
    assert_eq!(dwords(&second.outcome.context, YMM2), [0; 8]);
    assert_eq!(second.retired.rings[1].loads, 1);
    assert_eq!(traced(&second, address, AccessKind::Load), [(4, true), (8, false)]);
}

pub fn only_selected_elements_fault_and_none_for_alignment() {
    let mut soft = tracing();
    for (instruction, end, kind) in [
        (GATHER, DATA.end, AccessKind::Load),
        (MASKED_LOAD, DATA.end, AccessKind::Load),
        (MASKED_STORE, READ_ONLY, AccessKind::Store),
    ] {
        // Three elements fit, and the fourth runs off the page.
        let address = LOW_WINDOW + end - 13;
        let mut run = |address, selected| {
            let mut case = masked(instruction, address, selected);
            case.context.rflags |= Rflags::AC;
            let report = soft.run(&case).unwrap();
            (report.outcome.faulted(&case), report.outcome.data == case.data, report)
        };
        let (faulted, _, report) = run(address, 0b101);
        assert_eq!((faulted, traced(&report, address, kind)), (false, vec![(0, true), (8, false)]));
        let (faulted, unchanged, report) = run(address, 0b1001);
        assert!(faulted && unchanged);
        assert_eq!(report.outcome.exception.address, LOW_WINDOW + end);
        let (faulted, _, report) = run(1 << 63, 0);
        let user = report.retired.rings[1];
        assert_eq!((faulted, user.loads + user.stores, report.trace.accesses.len()), (false, 1, 1));
    }
}

/// DR0 watches the third element for reads and writes.
fn watching(address: u64) -> Soft {
    const FOUR_BYTES_READ_OR_WRITTEN: Dr7 = Dr7(0xF << 16 | 1);
    let mut soft = Soft::new(true);
    soft.system.dr[0] = address + 8;
    soft.system.dr7 |= FOUR_BYTES_READ_OR_WRITTEN;
    soft
}

pub fn only_selected_elements_hit_watchpoints() {
    let address = LOW_WINDOW + DATA.start;
    let watchpoint =
        Watchpoint { address: Linear(address + 8), length: 4, reads: true, writes: true };
    for instruction in [GATHER, MASKED_LOAD, MASKED_STORE] {
        for (selected, hit) in [(0b1111_1011, false), (0b0000_0110, true)] {
            let case = masked(instruction, address, selected);
            let outcome = watching(address).run(&case).unwrap().outcome;
            assert_eq!(outcome.exception.vector, if hit { Vector::DB } else { Vector::UD });
            assert_eq!(outcome.context.rip, case.context.rip + instruction.len() as u64);

            let mut soft = Soft::new(true);
            soft.cpu.set_traps(&[Traps { watchpoints: vec![watchpoint], ..Traps::default() }]);
            assert_eq!(soft.run(&case).is_err(), hit);
            assert_eq!(soft.cpu.take_stop(), hit.then_some(Stop::Watchpoint(watchpoint)));
        }
    }
}

pub fn a_watchpoint_in_a_gather_traps_before_a_later_fault() {
    let address = LOW_WINDOW + DATA.end - 16;
    let case = masked(GATHER, address, u8::MAX);
    let outcome = watching(address).run(&case).unwrap().outcome;
    assert_eq!((outcome.exception.vector, outcome.context.rip), (Vector::DB, case.context.rip));
    assert!(outcome.context.rflags.has(Rflags::RF));
    assert_eq!(dwords(&outcome.context, YMM0), [1, 2, 3, 4, KEPT, KEPT, KEPT, KEPT]);
}

/// As Intel's manual says.
pub fn sha_needs_an_aligned_operand() {
    const SHA256MSG1_XMM0_RBX_PLUS_8: [u8; 5] = [0x0F, 0x38, 0xCC, 0x43, 8];
    let outcome =
        Soft::new(true).run(&Case::of_bytes(&SHA256MSG1_XMM0_RBX_PLUS_8)).unwrap().outcome;
    assert_eq!(outcome.exception.vector, Vector::GP);
}

pub fn a_narrowing_whose_store_faults_raises_no_flag() {
    const VCVTPS2PH_RAX_XMM1: [u8; 6] = [0xC4, 0xE3, 0x79, 0x1D, 0x08, 0];
    let mut case = Case::of_bytes(&VCVTPS2PH_RAX_XMM1);
    Lanes(XMM1, 4).set(&mut case.context.fpu, 0, f32::MAX.to_bits().into());
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    assert_eq!((outcome.exception.vector, outcome.context.fpu.mxcsr), (Vector::PF, mxcsr::MASKS));
}

/// Intel's manual says so under VCVTPS2PH.
pub fn a_denormal_that_underflows_to_half_precision_is_inexact() {
    const VCVTPS2PH_XMM0_XMM1: [u8; 6] = [0xC4, 0xE3, 0x79, 0x1D, 0xC8, 0];
    let mut case = Case::of_bytes(&VCVTPS2PH_XMM0_XMM1);
    Lanes(XMM1, 4).set(&mut case.context.fpu, 0, 1);
    case.context.fpu.mxcsr &= !(mxcsr::UE << mxcsr::MASKS_SHIFT);
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    assert_eq!(outcome.exception.vector, Vector::XM);
    assert_eq!(outcome.context.fpu.mxcsr & mxcsr::FLAGS, mxcsr::DE | mxcsr::UE | mxcsr::PE);
}
