//! What the host cannot show, checked against the manual instead.

use iced_x86::{Code, Mnemonic};
use x86::{Cr0, Cr4, Features, Gpr, Rflags, Sreg, Vector};

use crate::aim::NON_CANONICAL;
use crate::case::Case;
use crate::encode::is_valid;
use crate::forms::{self, Family};
use crate::generate::generate;
use crate::layout::{CODE, DATA, FLAT_CODE_32, LOW_WINDOW, USER_CODE, USER_DATA};
use crate::soft::Soft;
use crate::values::Values;

/// A case that is fetched whole with no invalid prefix or register.
pub fn valid_case(code: Code, bitness: u32) -> Case {
    let mut values = Values::new(code as u64);
    std::iter::from_fn(|| generate(code, bitness, &mut values))
        .find(|case| is_valid(&case.bytes, bitness) && case.code_offset() < CODE.end - 16)
        .unwrap_or_else(|| panic!("no bytes decode to {code:?}"))
}

pub fn forms_that_are_not_compared_run_or_need_privilege() {
    let mut soft = Soft::new(true);
    for bitness in [64, 32, 16] {
        for code in forms::advertised(bitness).filter(|&code| !forms::is_comparable(code, bitness))
        {
            let case = valid_case(code, bitness);
            let outcome = soft.run(&case).unwrap_or_else(|exit| panic!("{case}{exit:x?}")).outcome;
            // SYSRET is invalid, since EFER.SCE is clear.
            if forms::is_privileged(code) && !matches!(code, Code::Sysretd | Code::Sysretq) {
                let fault = (
                    outcome.faulted(&case),
                    outcome.exception.vector,
                    outcome.exception.error_code,
                );
                assert_eq!(fault, (true, Vector::GP, 0), "{case}");
            }
        }
    }
}

/// The host cannot be asked, since with two accesses either may fault first.
pub fn a_non_canonical_stack_is_ss_beside_a_memory_operand() {
    let mut soft = Soft::new(true);
    let (push, pop, call) = ([0xFF, 0x33], [0x8F, 0x03], [0xFF, 0x13]);
    for bytes in [push, pop, call] {
        for (register, vector) in [(Gpr::RSP, Vector::SS), (Gpr::RBX, Vector::GP)] {
            let mut case = Case::of_bytes(&bytes);
            case.context.gpr[register] += NON_CANONICAL;
            assert_eq!(soft.run(&case).unwrap().outcome.exception.vector, vector, "{case}");
        }
    }
}

pub fn a_nested_enter_that_faults_copies_its_links_once() {
    const ENTER_WITH_A_FRAME_TOO_LARGE: [u8; 4] = [0xC8, 0x00, 0x20, 3];
    let mut case = Case::of_bytes(&ENTER_WITH_A_FRAME_TOO_LARGE);
    let top = case.context.gpr[Gpr::RSP];
    // Each link moves up by one slot.
    case.context.gpr[Gpr::RBP] = top - 16;
    case.data.write(top - 24, &[1]);
    case.data.write(top - 32, &[2]);
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    assert_eq!(outcome.exception.vector, Vector::PF);
    assert_eq!([16, 24].map(|depth| outcome.data.read(top - depth, 1)[0]), [1, 2]);
}

pub fn a_far_return_releases_up_to_64_kib() {
    const RETF_FFF0: [u8; 3] = [0xCA, 0xF0, 0xFF];
    let mut case = Case::of_bytes(&RETF_FFF0);
    let top = case.context.gpr[Gpr::RSP];
    case.data.write(top, &(u64::from(USER_CODE) << 32 | (case.context.rip + 3)).to_le_bytes());
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    assert_eq!(outcome.exception.vector, Vector::BP);
    assert_eq!(outcome.context.gpr[Gpr::RSP], top + 8 + 0xFFF0);
}

/// Intel's manual says so of a fault, under REP. Its processors do the same at a trap.
pub fn an_unfinished_comparison_of_strings_keeps_the_flags() {
    const REPE_SCASB: [u8; 2] = [0xF3, 0xAE];
    for (trap, vector, left) in [(Rflags::NONE, Vector::PF, 7), (Rflags::TF, Vector::DB, 9)] {
        let mut case = Case::of_bytes(&REPE_SCASB);
        case.context.rflags |= Rflags::CF | trap;
        (case.context.gpr[Gpr::RDI], case.context.gpr[Gpr::RCX]) = (LOW_WINDOW + DATA.end - 3, 10);
        let outcome = Soft::new(true).run(&case).unwrap().outcome;
        assert_eq!((outcome.exception.vector, outcome.context.gpr[Gpr::RCX]), (vector, left));
        assert_eq!(outcome.context.rflags & Rflags::STATUS, Rflags::CF);
    }
}

/// As AMD's processors do. Intel's raise #BR.
pub fn bound_reads_both_bounds_first() {
    const BOUND_EAX_EBX: [u8; 2] = [0x62, 0x03];
    let mut case = Case { bitness: 32, ..Case::of_bytes(&BOUND_EAX_EBX) };
    (case.context.selectors[Sreg::CS as usize], case.context.selectors[Sreg::DS as usize]) =
        (FLAT_CODE_32, USER_DATA);
    case.context.gpr[Gpr::RBX] = LOW_WINDOW + DATA.end - 4;
    case.data.write(case.context.gpr[Gpr::RBX], &[1]);
    assert_eq!(Soft::new(true).run(&case).unwrap().outcome.exception.vector, Vector::PF);
}

pub fn a_missing_extension_is_reported_by_name() {
    let mut soft = Soft::new(true);
    let mut report = |bytes: &[u8]| {
        let case = Case::of_bytes(bytes);
        assert_eq!(soft.run(&case).unwrap().outcome.exception.vector, Vector::UD, "{case}");
        let missing = soft.cpu.take_missing_instruction()?;
        let place = (missing.address.0, missing.cpl, missing.cr3);
        assert_eq!(place, (case.context.rip, 3, soft.system.cr3));
        Some(format!("{}: {}", missing.extension, missing.text))
    };
    let named: [(&[u8], &str); 6] = [
        (&[0x62, 0xF1, 0x74, 0x48, 0x58, 0xC2], "AVX-512: vaddps zmm0,zmm1,zmm2"),
        (&[0x62, 0xF1, 0x75, 0x29, 0xFC, 0xC2], "AVX-512: vpaddb ymm0{k1},ymm1,ymm2"),
        (&[0xC4, 0xE2, 0x78, 0x49, 0xC0], "AMX: tilerelease"),
        (&[0x0F, 0x01, 0xD6], "TSX: xtest"),
        (&[0x0F, 0x0E], "3DNow!: femms"),
        (&[0x66, 0x0F, 0x38, 0xCF, 0xC1], "GFNI: gf2p8mulb xmm0,xmm1"),
    ];
    for (bytes, expected) in named {
        assert_eq!(report(bytes).as_deref(), Some(expected));
    }
    // UD2, UD1, RSM, PUSH ES, and a LOCK that no processor allows.
    for bytes in [&[0x0F, 0x0B][..], &[0x0F, 0xB9, 0xC0], &[0x0F, 0xAA], &[0x06], &[0xF0, 0x90]] {
        assert_eq!(report(bytes), None);
    }
}

pub fn lzcnt_is_noticed_though_it_runs_as_bsr() {
    let mut soft = Soft::new(true);
    soft.cpu.set_features(Features::V2);
    let (bsr, tzcnt, lzcnt) =
        ([0x0F, 0xBD, 0xC3], [0xF3, 0x0F, 0xBC, 0xC3], [0xF3, 0x0F, 0xBD, 0xC3]);
    for (bytes, noticed) in [(&bsr[..], false), (&tzcnt, false), (&lzcnt, true)] {
        assert_eq!(soft.run(&Case::of_bytes(bytes)).unwrap().outcome.exception.vector, Vector::BP);
        assert_eq!(soft.cpu.has_met_lzcnt(), noticed, "{bytes:x?}");
    }
}

pub fn vector_forms_obey_cr0_and_cr4() {
    let mut soft = Soft::new(true);
    let usual = soft.system.clone();
    let is_legacy = |&code: &_| forms::family(code) == Family::Vector && !forms::is_vex(code);
    for code in forms::advertised(64).filter(is_legacy) {
        let case = valid_case(code, 64);
        let mut vector_with = |cr0_set, cr4_clear: Cr4| {
            (soft.system.cr0, soft.system.cr4) = (usual.cr0 | cr0_set, usual.cr4 & !cr4_clear);
            soft.run(&case).unwrap().outcome.exception.vector
        };
        assert_eq!(vector_with(Cr0::TS, Cr4::NONE), Vector::NM, "{case}");
        assert_eq!(vector_with(Cr0::TS | Cr0::EM, Cr4::NONE), Vector::UD, "{case}");
        let sse = code.op_code().instruction_string().contains("xmm")
            || matches!(code.mnemonic(), Mnemonic::Ldmxcsr | Mnemonic::Stmxcsr);
        let expected = if sse { Vector::UD } else { Vector::NM };
        assert_eq!(vector_with(Cr0::TS, Cr4::OSFXSR), expected, "{case}");
    }
}

pub fn an_unmasked_exception_is_ud_without_osxmmexcpt() {
    const DIVPS_XMM0_XMM0: [u8; 3] = [0x0F, 0x5E, 0xC0];
    let mut soft = Soft::new(true);
    let mut case = Case::of_bytes(&DIVPS_XMM0_XMM0);
    case.context.fpu.mxcsr = 0;
    for vector in [Vector::XM, Vector::UD] {
        let outcome = soft.run(&case).unwrap().outcome;
        assert_eq!(outcome.exception.vector, vector);
        assert_eq!((outcome.context.fpu.ymm[0][0], outcome.context.fpu.mxcsr), (0, x86::mxcsr::IE));
        soft.system.cr4 &= !Cr4::OSXMMEXCPT;
    }
}
