//! Whole regions, fixed sequences included, read back from their bytes.

use iced_x86::{EncodingKind, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::audit::audit;
use super::{as_the_host_decodes, forms, plan};
use crate::blocks::Variant;
use crate::op::Op;
use crate::translate::builder::Builder;
use crate::translate::operands::Usage;
use crate::translate::plan::{Plan, is_translatable};
use crate::translate::routines::Routines;
use crate::translate::stop::Stop;

const ORIGINS: [usize; 2] = [1 << 20, 2 << 20];

fn builder() -> Builder {
    Builder::new(Routines::assemble(0).0)
}

fn hot_code(builder: &mut Builder, plan: &Plan) -> Result<Vec<u8>, usize> {
    Ok(builder.build(plan, false, ORIGINS)?.link(|_| 0)[0].to_vec())
}

fn count(code: &[u8], mnemonic: Mnemonic) -> usize {
    as_the_host_decodes(code).iter().filter(|one| one.mnemonic() == mnemonic).count()
}

#[test]
fn every_form_on_offer_passes_and_reaches_memory_only_through_a_check() {
    let (mut builder, variant) = (builder(), Variant::default());
    let (mut accesses, mut factory) = (0, InstructionInfoFactory::new());
    for form in forms::all() {
        for numbers in [[1, 2, 3, 5, 6], [0, 4, 0, 0, 0], [15, 11, 9, 9, 9], [14, 0, 15, 4, 4]] {
            for base in [None, Some(Register::RBX), Some(Register::RSP), Some(Register::R15)] {
                let Some(bytes) = forms::encode(&forms::instance(form, numbers, base)) else {
                    continue;
                };
                let plan = plan(&bytes);
                let [item] = &plan.items[..] else { continue };
                if !is_translatable(item, variant) {
                    continue;
                }
                let hot = hot_code(&mut builder, &plan);
                let hot = hot.unwrap_or_else(|_| panic!("{form:?} {bytes:x?} is refused"));
                accesses += audit(&hot).accesses;

                let calls = |code| as_the_host_decodes(code).iter().any(|one| one.is_call_near());
                if !calls(&hot) {
                    for used in factory.info(&item.instruction).used_registers() {
                        let register = used.register().full_register();
                        let is_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                        assert!(
                            is_read
                                || !register.is_gpr()
                                || item.written & 1 << register.number() != 0,
                            "{form:?} is not known to write {register:?}"
                        );
                    }
                }
            }
        }
    }
    assert!(accesses > 3000, "only {accesses} accesses were translated");
}

/// Asserts that straight code never runs legacy SSE, or ends, with upper halves in use.
fn assert_no_stall(code: &[u8]) {
    let mut in_use = false;
    for one in as_the_host_decodes(code) {
        let named = || (0..one.op_count()).map(|operand| one.op_register(operand));
        let is_legacy = one.encoding() == EncodingKind::Legacy && named().any(Register::is_xmm);
        assert!(!(in_use && is_legacy), "{one:?}");
        in_use &= one.mnemonic() != Mnemonic::Vzeroupper;
        in_use |= named().any(Register::is_ymm);
    }
    assert!(!in_use);
}

#[test]
fn legacy_code_never_meets_upper_halves_in_use() {
    let wide = code!(; vaddps ymm1, ymm2, [rsi]);
    for other in [
        code!(; addps xmm1, xmm3),
        code!(; vaddps xmm4, xmm1, xmm3 ; addps xmm4, [rdi]),
        code!(; xchg [rdi], rcx),
        code!(; rdtsc),
        code!(; push rbx ; push rcx),
        code!(; fld1),
        code!(; vzeroupper ; addps xmm1, xmm3),
    ] {
        for variant in Variant::all_in_64_bit_mode() {
            let mut plan = plan(&[&wide[..], &other, &wide].concat());
            plan.start.variant = variant;
            assert_no_stall(&hot_code(&mut builder(), &plan).unwrap());
        }
    }
}

#[test]
fn a_loop_keeps_its_vector_registers_and_its_flags_in_the_host() {
    const JNZ: u8 = 0x75;
    let lap = code!(; addps xmm15, [rsi] ; mulps xmm1, xmm15 ; add rsi, 16 ; cmp rsi, rdi);
    let mut plan = plan(&[&lap[..], &[JNZ, (lap.len() as u8 + 2).wrapping_neg()]].concat());
    plan.items[4].taken.share = 1.0;
    assert!(plan.copy_lap());
    plan.annotate();
    let code = as_the_host_decodes(&hot_code(&mut builder(), &plan).unwrap());
    let is_back =
        |one: &&iced_x86::Instruction| one.is_jcc_near() && one.near_branch64() < one.ip();
    let back = code.iter().find(is_back).unwrap();
    let lap = code.iter().filter(|one| (back.near_branch64()..back.ip()).contains(&one.ip()));
    let lap: Vec<_> = lap.map(|one| one.mnemonic()).collect();
    assert!(lap.contains(&Mnemonic::Addps), "{lap:?}");
    assert!(!lap.contains(&Mnemonic::Movdqa) && !lap.contains(&Mnemonic::Lahf), "{lap:?}");
}

#[test]
fn nearby_accesses_share_one_look_up() {
    for (bytes, accesses, look_ups) in [
        (code!(; mov rax, [rdi] ; mov rcx, [rdi + 8] ; mov [rdi - 16], rax), 3, 1),
        (
            code!(; push rbp ; mov rbp, rsp ; push r15 ; sub rsp, 24 ; mov [rsp], rdi ; neg eax),
            3,
            1,
        ),
        (code!(; movaps xmm1, [rsi] ; movaps xmm2, [rsi + 16] ; movaps xmm3, [rsi + 8]), 3, 2),
        (code!(; mov rdi, [rdi] ; mov rdi, [rdi + 8]), 2, 2),
        (code!(; mov rax, [rdi] ; mov rcx, [rdi + 4000]), 2, 2),
        (code!(; mov rax, [rdi] ; mul rcx ; mov rcx, [rdi + 8]), 2, 2),
    ] {
        let found = audit(&hot_code(&mut builder(), &plan(&bytes)).unwrap());
        assert_eq!((found.accesses, found.look_ups), (accesses, look_ups), "{bytes:x?}");
    }
}

#[test]
fn flags_that_are_replaced_are_not_saved() {
    let bytes = code!(; add rdi, 8 ; mov rdi, [rdi] ; sub rcx, rdx ; mov [rsi], rcx ; cmp rax, rdi);
    assert_eq!(count(&hot_code(&mut builder(), &plan(&bytes)).unwrap(), Mnemonic::Lahf), 1);
}

#[test]
fn a_memory_operand_in_third_place_is_checked() {
    // MULX RCX, RBX, [RSI]
    let mut item = plan(&[0xC4, 0xE2, 0xE3, 0xF6, 0x0E]).items.remove(0);
    (item.op.base, item.op.traits) = (6, Op::LOADS);
    let mut builder = builder();
    assert!(builder.emit_as_it_is(&item, Usage::EXCHANGE, &[]));
    assert_eq!(audit(&builder.code.ops).accesses, 1);
}

#[test]
fn a_region_ends_before_an_instruction_that_is_refused() {
    for store in [code!(; mov [rbx], ecx), code!(; xchg [rbx], ecx), code!(; not DWORD [rbx])] {
        let mut plan = plan(&code!(; mov ecx, [rsi] ; .bytes &store ; mov ecx, [rdi]));
        // As if the decoder had overlooked the store.
        plan.items[1].op.traits = Op::LOADS;
        let mut builder = builder();
        assert_eq!(hot_code(&mut builder, &plan), Err(1));
        plan.end_before(1);
        let hot = hot_code(&mut builder, &plan).unwrap();
        assert_eq!(audit(&hot[..hot.len() - Stop::LENGTH]).accesses, 1);
    }
}
