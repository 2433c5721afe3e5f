//! States that no guest could reach, as a damaged or foreign file may hold.

use fastrand::Rng;
use x86::{DescriptorTable, Fpu, Segment, Shadow, State, System, Vector};

/// From a few of its fields to all of them are changed. The patterns name every field.
pub fn damaged(mut state: State, rng: &mut Rng) -> State {
    let one_in = rng.choice([1, 3, 10, 30]).unwrap();
    let mut noise = || match rng.u8(..4) {
        _ if rng.u32(..one_in) != 0 => 0,
        0 => rng.u128(..),
        // A kernel's half of the address space.
        1 => u128::MAX << 47,
        2 => 1 << rng.u32(..32),
        _ => 1 << rng.u32(..64),
    };
    macro_rules! damage {
        ($($type:ty: $($place:expr),+;)+) => {{ $($($place ^= noise() as $type;)+)+ }};
    }
    let State { gpr, rip, rflags, system, fpu } = &mut state;
    let Fpu { ymm, registers, control, status, tags, last_opcode, last_ip, last_dp, mxcsr } = fpu;
    #[rustfmt::skip]
    let System {
        segments, ldtr, tr, gdtr, idtr, cr0, cr2, cr3, cr4, efer, dr, dr6, dr7, star, lstar, cstar,
        fmask, kernel_gs_base, sysenter_cs, sysenter_esp, sysenter_eip, tsc_aux, pat,
        nmi_pending, nmi_blocked, interrupt, shadow, pending_debug, halted, xcr0, cpuid_faulting,
        nested: _, // It has no effect without SVM or VMX, which have tests of their own.
    } = system;
    damage! {
        u64: *rip, rflags.0, cr0.0, *cr2, *cr3, cr4.0, efer.0, dr6.0, dr7.0, pending_debug.0;
        u64: *star, *lstar, *cstar, *fmask, *kernel_gs_base, *tsc_aux, *pat, *last_ip, *last_dp;
        u64: *sysenter_cs, *sysenter_esp, *sysenter_eip, xcr0.0;
        u32: *mxcsr;
        u16: *control, *status, *last_opcode;
        u8: *tags;
    }
    gpr.iter_mut().chain(dr).for_each(|register| damage!(u64: *register;));
    ymm.iter_mut().flatten().chain(registers).for_each(|register| *register ^= noise());
    for Segment { selector, base, limit, attributes } in segments.iter_mut().chain([ldtr, tr]) {
        damage!(u16: *selector, attributes.0; u32: *limit; u64: *base;);
    }
    for DescriptorTable { base, limit } in [gdtr, idtr] {
        damage!(u16: *limit; u64: *base;);
    }
    [nmi_pending, nmi_blocked, halted, cpuid_faulting]
        .into_iter()
        .for_each(|flag| *flag = noise() % 2 == 1);
    *interrupt = Some(Vector(noise() as u8)).filter(|vector| vector.0 != 0);
    *shadow = [Shadow::None, Shadow::Sti, Shadow::MovSs][(noise() % 3) as usize];
    state
}
