//! Raw values from the manuals and from real systems, since a shared mistake agrees with itself.

use vmm_x86::cpuid::Leaf;
use vmm_x86::*;

#[test]
fn the_registers_of_a_running_linux() {
    let cr0 = Cr0::PG | Cr0::AM | Cr0::WP | Cr0::NE | Cr0::ET | Cr0::MP | Cr0::PE;
    assert_eq!(cr0, Cr0(0x8005_0033));
    assert_eq!(
        Cr4::OSXMMEXCPT | Cr4::OSFXSR | Cr4::PGE | Cr4::MCE | Cr4::PAE | Cr4::PSE,
        Cr4(0x6F0)
    );
    assert_eq!(Efer::NXE | Efer::LMA | Efer::LME | Efer::SCE, Efer(0xD01));
    assert_eq!(Rflags::IF | Rflags::ZF | Rflags::PF | Rflags::FIXED, Rflags(0x246));
    assert_eq!((Rflags::STATUS, !Rflags::RESERVED), (Rflags(0x8D5), Rflags(0x3F_7FD7)));
    assert_eq!(Rflags(0x2202).iopl(), 2);
    assert_eq!((Msr::IA32_LSTAR, Vector::PF, Gpr::RSP as u8), (Msr(0xC000_0082), Vector(14), 4));
}

#[test]
fn the_state_after_reset() {
    let State { rip, system, fpu, .. } = State::reset();
    assert_eq!(system.segments[Sreg::CS].base + rip, 0xFFFF_FFF0);
    assert_eq!((system.cr0.0, system.dr6.0, system.dr7.0), (0x6000_0010, 0xFFFF_0FF0, 0x400));
    assert_eq!(fpu.mxcsr, 0x1F80);
    assert_eq!(State::start_up(0x9A).system.segments[Sreg::CS].base, 0x9_A000);
}

#[test]
fn descriptors_and_gates_are_taken_apart() {
    let user = Segment::from_descriptor(0x33, 0x00AF_FB00_0000_FFFF);
    assert!(user.is_code() && user.has(Attributes::L | Attributes::P) && !user.has(Attributes::DB));
    assert_eq!((user.dpl(), user.limit), (3, u32::MAX));
    let tss = Segment::from_descriptor(0x40, 0x1200_8B34_5678_0067);
    assert_eq!((tss.kind(), tss.base, tss.limit), (Kind::BUSY_TSS, 0x1234_5678, 0x67));

    let gate = Gate(0xFFFF_FFFF_8100_EE02_0010_1234);
    assert_eq!((gate.offset(), gate.selector(), gate.ist()), (0xFFFF_FFFF_8100_1234, 0x10, 2));
    assert_eq!((gate.attributes().kind(), gate.attributes().dpl()), (Kind::INTERRUPT_GATE, 3));
}

#[test]
fn dr7_describes_each_breakpoint() {
    let dr7 = Dr7(0x0BD0_0428);
    let breakpoints = [None, Some((Condition::Write, 4)), Some((Condition::ReadOrWrite, 8)), None];
    assert_eq!([0, 1, 2, 3].map(|number| dr7.breakpoint(number)), breakpoints);
}

#[test]
fn canonical_addresses_end_at_bit_47() {
    let addresses = [(1 << 47) - 1, 1 << 47, !0 << 47, (!0 << 47) - 1];
    assert_eq!(addresses.map(|at| Linear(at).is_canonical()), [true, false, true, false]);
}

#[test]
fn the_baseline_in_cpuid() {
    assert_eq!(Features::V2.cpuid(Leaf(1), 0), [0, 0, 0x0098_2201, 0x0789_EBFD]);
    assert_eq!(Features::V2.cpuid(Leaf(0x8000_0001), 0), [0, 0, 1, 0x2C10_0800]);
}

#[test]
fn no_two_features_share_a_bit() {
    for &feature in Feature::ALL {
        let alone = Features::of(&[feature]);
        let query = |leaf: Leaf, subleaf| match leaf == leaf.first_of_range() {
            true => [leaf.0 + 0xFF, 0, 0, 0],
            false => alone.cpuid(leaf, subleaf),
        };
        assert_eq!(Features::from_cpuid(query), alone);
    }
}

#[test]
fn a_leaf_that_a_processor_lacks_has_no_features() {
    let query =
        |leaf: Leaf, _| if leaf == leaf.first_of_range() { [leaf.0 + 1; 4] } else { [!0; 4] };
    let features = Features::from_cpuid(query);
    assert!(
        features.has(Feature::AVX) && features.has(Feature::LM) && !features.has(Feature::AVX2)
    );
}

#[test]
fn the_table_agrees_with_the_standard_library_on_this_host() {
    let host = Features::from_cpuid(|leaf, subleaf| {
        let result = std::arch::x86_64::__cpuid_count(leaf.0, subleaf);
        [result.eax, result.ebx, result.ecx, result.edx]
    });
    macro_rules! agree {
        ($($feature:ident $name:tt),*) => {
            $(assert_eq!(host.has(Feature::$feature), is_x86_feature_detected!($name), $name);)*
        };
    }
    agree!(SSSE3 "ssse3", SSE4_2 "sse4.2", POPCNT "popcnt", AESNI "aes", PCLMULQDQ "pclmulqdq");
    agree!(MOVBE "movbe", LZCNT "lzcnt", BMI1 "bmi1", BMI2 "bmi2", ADX "adx", SHA "sha");
}
