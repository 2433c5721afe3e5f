//! XCR0 and the XSAVE family. Offsets and rules are those of SDM 1, chapter 13.

use std::arch::asm;
use std::ops::Range;

use softcpu::Translation;
use x86::Gpr::{RAX, RBX, RCX, RDX};
use x86::{Cr0, Cr4, Feature, Features, Fpu, State, Vector, Xcr0};

use crate::extensions::{enabled, machine, step, with};
use crate::machine::{MAIN, Machine, PAGE, entry_of};

const AREA: u64 = 2 * MAIN;
const SIZE: usize = 832;
const UNTOUCHED: u8 = 0xA5;

/// With RBX as the address.
const XSAVE: [u8; 4] = [0x48, 0x0F, 0xAE, 0x23];
const XSAVEOPT: [u8; 4] = [0x48, 0x0F, 0xAE, 0x33];
const XSAVEC: [u8; 4] = [0x48, 0x0F, 0xC7, 0x23];
const XRSTOR: [u8; 4] = [0x48, 0x0F, 0xAE, 0x2B];

/// Registers with no component in its initial configuration.
fn busy(seed: u64) -> Fpu {
    let mut rng = fastrand::Rng::with_seed(seed);
    Fpu {
        ymm: [0; 16].map(|_| [rng.u128(..), rng.u128(..)]),
        registers: [0; 8].map(|_| rng.u128(..1 << 80)),
        control: 0x27F,
        status: rng.u16(..8) << 11,
        tags: rng.u8(..),
        mxcsr: 0x3F80 | rng.u32(..0x40),
        ..Fpu::default()
    }
}

fn asking(mask: u64, fpu: Fpu) -> State {
    let mut state = State { fpu, ..enabled(3, 64) };
    (state.gpr[RAX], state.gpr[RBX]) = (mask, AREA);
    state
}

fn area(machine: &Machine) -> Vec<u8> {
    machine.ram()[AREA as usize..][..SIZE].to_vec()
}

fn word(area: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*area[at..].first_chunk().unwrap())
}

/// What `instruction` leaves in an area that had only its header cleared.
fn saved(machine: &mut Machine, state: &State, instruction: &[u8]) -> Vec<u8> {
    machine.put(AREA, &[UNTOUCHED; SIZE]);
    machine.put(AREA + 512, &[0; 64]);
    step(machine, state, instruction).unwrap();
    area(machine)
}

fn is_untouched(area: &[u8], part: Range<usize>) -> bool {
    area[part].iter().all(|&byte| byte == UNTOUCHED)
}

#[test]
fn xcr0_takes_only_what_makes_sense() {
    let mut machine = machine(Translation::Off);
    let (xsetbv, xgetbv) = (code!(; xsetbv), code!(; xgetbv));
    for value in 0..16 {
        let start = with(enabled(0, 64), |state| state.gpr[RAX] = value);
        let expected = if [1, 3, 7].contains(&value) { Ok(Xcr0(value)) } else { Err(Vector::GP) };
        assert_eq!(step(&mut machine, &start, &xsetbv).map(|after| after.system.xcr0), expected);
    }
    let valid = |ring| with(enabled(ring, 64), |state| state.gpr[RAX] = 3);
    assert_eq!(step(&mut machine, &valid(3), &xsetbv), Err(Vector::GP));
    let high = with(valid(0), |state| state.gpr[RDX] = 1);
    assert_eq!(step(&mut machine, &high, &xsetbv), Err(Vector::GP));
    let read = step(&mut machine, &high, &xgetbv).unwrap();
    assert_eq!((read.gpr[RAX], read.gpr[RDX]), (7, 0));
    for instruction in [xsetbv, xgetbv] {
        let other = with(valid(0), |state| state.gpr[RCX] = 1);
        assert_eq!(step(&mut machine, &other, &instruction), Err(Vector::GP));
        let off = with(valid(3), |state| state.system.cr4 &= !Cr4::OSXSAVE);
        assert_eq!(step(&mut machine, &off, &instruction), Err(Vector::UD));
    }
}

#[test]
fn faults_come_in_order_and_change_nothing() {
    for instruction in [XSAVE, XSAVEOPT, XSAVEC, XRSTOR] {
        let mut machine = machine(Translation::Off);
        let mut state = asking(7, busy(1));
        let image = saved(&mut machine, &asking(7, busy(2)), &XSAVE);
        // The upper halves begin a page that is not present.
        let at = AREA + PAGE - 576;
        machine.put(at, &image);
        machine.put(entry_of(AREA + PAGE), &[0; 8]);
        state.gpr[RBX] = at;
        assert_eq!(step(&mut machine, &state, &instruction), Err(Vector::PF));
        let after = machine.cpu.state();
        assert_eq!((after.system.cr2, &after.fpu), (AREA + PAGE, &state.fpu));
        assert_eq!(machine.ram()[at as usize..][..SIZE], image);
        assert!(step(&mut machine, &with(state.clone(), |s| s.gpr[RAX] = 3), &instruction).is_ok());

        state.gpr[RBX] += 32;
        assert_eq!(step(&mut machine, &state, &instruction), Err(Vector::GP));
        state.system.cr0 |= Cr0::TS;
        assert_eq!(step(&mut machine, &state, &instruction), Err(Vector::NM));
        state.system.cr4 &= !Cr4::OSXSAVE;
        assert_eq!(step(&mut machine, &state, &instruction), Err(Vector::UD));
    }
}

#[test]
fn only_xsave_writes_a_component_that_is_initial() {
    let mut machine = machine(Translation::Off);
    let state = asking(7, Fpu { mxcsr: 0x3F80, ..Fpu::default() });
    let plain = saved(&mut machine, &state, &XSAVE);
    assert_eq!((word(&plain, 0), word(&plain, 512), word(&plain, 576)), (0x37F, 0, 0));

    let optimized = saved(&mut machine, &state, &XSAVEOPT);
    assert!([0..24, 32..512, 576..SIZE].into_iter().all(|part| is_untouched(&optimized, part)));
    assert_eq!((word(&optimized, 24), word(&optimized, 512)), (0xFFFF_0000_3F80, 0));

    // Here MXCSR alone puts SSE in use.
    let compacted = saved(&mut machine, &state, &XSAVEC);
    assert!([0..24, 32..160, 576..SIZE].into_iter().all(|part| is_untouched(&compacted, part)));
    assert_eq!((word(&compacted, 512), word(&compacted, 520)), (2, 1 << 63 | 7));
}

#[test]
fn xrstor_refuses_a_header_that_is_wrong() {
    const C: u64 = 1 << 63;
    let mut machine = machine(Translation::Off);
    let restore = |machine: &mut Machine, header: [u64; 4], mxcsr: u32| {
        machine.put(AREA + 24, &mxcsr.to_le_bytes());
        machine.put(AREA + 512, header.map(u64::to_le_bytes).as_flattened());
        step(machine, &asking(7, busy(1)), &XRSTOR).map(drop)
    };
    let bad = [[8, 0, 0, 0], [7, 7, 0, 0], [7, 0, 1, 0], [7, C | 3, 0, 0], [0, C | 8, 0, 0]];
    for header in bad.into_iter().chain([[7, C | 7, 0, 1]]) {
        assert_eq!(restore(&mut machine, header, 0), Err(Vector::GP), "{header:x?}");
    }
    assert_eq!(restore(&mut machine, [7, 0, 0, 1], 0), Ok(()));
    assert_eq!(restore(&mut machine, [0; 4], 1 << 16), Err(Vector::GP));
    assert_eq!(restore(&mut machine, [5, C | 7, 0, 0], 1 << 16), Ok(()));
    machine.cpu.set_features(Features::V3.with(&[Feature::XSAVEOPT]));
    assert_eq!(restore(&mut machine, [7, C | 7, 0, 0], 0), Err(Vector::GP));
}

#[test]
fn outside_64_bit_mode_there_are_eight_vectors() {
    let mut machine = machine(Translation::Off);
    let narrow = |fpu| with(asking(7, fpu), |s| s.system.segments = enabled(3, 32).system.segments);
    let area = saved(&mut machine, &narrow(busy(1)), &XSAVE[1..]);
    assert!(is_untouched(&area, 288..512) && is_untouched(&area, 704..SIZE));
    let after = step(&mut machine, &narrow(busy(2)), &XRSTOR[1..]).unwrap().fpu;
    assert_eq!((&after.ymm[..8], &after.ymm[8..]), (&busy(1).ymm[..8], &busy(2).ymm[8..]));
}

#[derive(Clone)]
#[repr(C, align(64))]
struct Aligned([u8; SIZE]);

/// The host's registers after it has held `start` and restored `mask` from `area`.
fn restored_by_host(start: &Fpu, area: &[u8], mask: u32) -> Fpu {
    let mut areas = [0; 4].map(|_| Aligned([0; SIZE]));
    areas[1].0 = start.to_xsave(Xcr0(7));
    areas[2].0.copy_from_slice(area);
    // SAFETY: the caller has found the instructions. The areas are aligned, valid and large enough
    // for the three components, whose values are put back at the end.
    unsafe {
        asm!(
            "mov eax, 7", "xsave64 [{areas}]", "xrstor64 [{areas} + {size}]",
            "mov eax, {mask:e}", "xrstor64 [{areas} + 2 * {size}]",
            "mov eax, 7", "xsave64 [{areas} + 3 * {size}]", "xrstor64 [{areas}]",
            areas = in(reg) areas.as_mut_ptr(),
            mask = in(reg) mask,
            size = const SIZE,
            out("eax") _,
            in("edx") 0,
        );
    }
    Fpu::from_xsave(&areas[3].0)
}

/// Each way to save each set of components, and then to restore each set. The host must agree if
/// it has the instructions.
#[test]
fn what_is_saved_is_restored() {
    let mut machine = machine(Translation::Off);
    let (old, new, initial) = (busy(1), busy(2), Fpu::default());
    let host_can = is_x86_feature_detected!("avx") && is_x86_feature_detected!("xsavec");
    for instruction in [XSAVE, XSAVEOPT, XSAVEC] {
        for (stored, asked) in (0..64).map(|pair| (pair / 8, pair % 8)) {
            machine.put(AREA, &[0; SIZE]);
            step(&mut machine, &asking(stored, new.clone()), &instruction).unwrap();
            let after = step(&mut machine, &asking(asked, old.clone()), &XRSTOR).unwrap().fpu;

            let source = |bit: u64| match (asked & bit != 0, stored & bit != 0) {
                (false, _) => &old,
                (true, false) => &initial,
                (true, true) => &new,
            };
            let mxcsr = match (asked & 6, stored & 6) {
                _ if instruction == XSAVEC => source(2).mxcsr,
                (0, _) => old.mxcsr,
                (_, 0) => 0,
                _ => new.mxcsr,
            };
            let ymm = std::array::from_fn(|i| [source(2).ymm[i][0], source(4).ymm[i][1]]);
            let expected = Fpu { ymm, mxcsr, ..source(1).clone() };
            assert_eq!(after, expected, "{instruction:x?} {stored} {asked}");
            if host_can {
                let host = restored_by_host(&old, &area(&machine), asked as u32);
                assert_eq!(after, host, "{instruction:x?} {stored} {asked}");
            }
        }
    }
}
