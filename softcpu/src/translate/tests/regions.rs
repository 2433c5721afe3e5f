//! Whole regions, fixed sequences included, read back from their bytes.

use iced_x86::{
    EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use x86::PAGE_SIZE;

use super::{as_the_host_decodes, forms, plan};
use crate::blocks::{Key, Variant};
use crate::op::Op;
use crate::translate::builder::Builder;
use crate::translate::layout::{MISS_SIZE, STACK_HOST, STACK_WRITABLE, TlbPlace};
use crate::translate::operands::Usage;
use crate::translate::plan::is_translatable;
use crate::translate::routines::Routines;

const ORIGINS: [usize; 2] = [1 << 20, 2 << 20];

fn builder() -> Builder {
    Builder::new(Routines::assemble().0)
}

/// Follows R11 through untraced code of ring 0, and asserts that each access to guest memory lies
/// within the check before it. Returns how many there are.
fn audit(hot: &[u8], cold: &[u8]) -> usize {
    let is_field = |one: &Instruction, field: i32| {
        one.memory_base() == Register::R15 && one.memory_displacement32() as i32 == field
    };
    // Each check has a way out for a miss, which names its size. They are in reverse order.
    let misses =
        as_the_host_decodes(cold).into_iter().filter(|one| is_field(one, MISS_SIZE.into()));
    let mut sizes: Vec<_> = misses.map(|one| one.immediate(1)).collect();
    let tlb = TlbPlace::data(false);
    let mut factory = InstructionInfoFactory::new();
    let (mut checked, mut writable, mut limit, mut accesses) = (0, false, 0, 0);
    for one in as_the_host_decodes(hot) {
        let info = factory.info(&one);
        for used in info.used_memory() {
            let is_transfer = matches!(one.mnemonic(), Mnemonic::Jmp | Mnemonic::Call);
            match used.base() {
                Register::R11 => {
                    let end = used.displacement() + used.memory_size().size() as u64;
                    assert!(end <= checked && used.index() == Register::None, "{one:?}");
                    assert!(writable || used.access() == OpAccess::Read, "{one:?}");
                    accesses += 1;
                }
                // The core, the shadow stack, a constant, and a slot among the targets.
                Register::R15 | Register::RSP => {}
                Register::None => assert!(one.is_ip_rel_memory_operand(), "{one:?}"),
                Register::RAX => assert!(is_transfer || one.mnemonic() == Mnemonic::Cmp, "{one:?}"),
                _ => panic!("{one:?}"),
            }
        }
        for used in info.used_registers().iter().filter(|used| used.access() != OpAccess::Read) {
            match used.register().full_register() {
                Register::R11 => checked = 0,
                Register::R15 => panic!("{one:?}"),
                Register::ZMM15 => assert!(
                    matches!(
                        one.mnemonic(),
                        Mnemonic::Psubw | Mnemonic::Vpsubw | Mnemonic::Vzeroupper
                    ),
                    "{one:?}"
                ),
                _ => {}
            }
        }
        match (one.mnemonic(), one.op0_register()) {
            (Mnemonic::Sub, Register::R11) => writable = is_field(&one, tlb.tag(true)),
            (Mnemonic::Cmp, Register::R11) if one.op1_kind() == OpKind::Memory => {
                writable = is_field(&one, STACK_WRITABLE.into());
            }
            (Mnemonic::Cmp, Register::R11) => limit = one.immediate(1),
            (Mnemonic::Add, Register::R11) if is_field(&one, STACK_HOST.into()) => {
                checked = sizes.pop().unwrap();
            }
            (Mnemonic::Add, Register::R11) if is_field(&one, tlb.host()) => {
                checked = sizes.pop().unwrap();
                assert_eq!(limit + checked, PAGE_SIZE);
            }
            _ => {}
        }
    }
    accesses
}

#[test]
fn every_form_on_offer_passes_and_reaches_memory_only_through_a_check() {
    let (mut builder, variant) = (builder(), Variant::default());
    let mut accesses = 0;
    for form in forms::all() {
        for numbers in [[1, 2, 3, 5, 6], [0, 4, 0, 0, 0], [15, 11, 9, 9, 9], [14, 0, 15, 4, 4]] {
            for base in [None, Some(Register::RBX), Some(Register::RSP), Some(Register::R15)] {
                let Some(bytes) = forms::encode(&forms::instance(form, numbers, base)) else {
                    continue;
                };
                let plan = plan(&bytes);
                let item = &plan.items[0];
                if plan.items.len() == 1
                    && is_translatable(
                        &item.instruction,
                        &item.op,
                        Key::new(x86::Physical(0), variant),
                    )
                {
                    let region = builder.build(variant, &plan, ORIGINS);
                    let region =
                        region.unwrap_or_else(|_| panic!("{form:?} {bytes:x?} is refused"));
                    let [hot, cold] = region.link(|_| 0);
                    accesses += audit(hot, cold);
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
            let plan = plan(&[&wide[..], &other, &wide].concat());
            let mut builder = builder();
            assert_no_stall(builder.build(variant, &plan, ORIGINS).unwrap().link(|_| 0)[0]);
        }
    }
}

#[test]
fn a_loop_keeps_its_vector_registers_in_the_hosts() {
    const JNZ: u8 = 0x75;
    let lap = code!(; addps xmm15, xmm14 ; mulps xmm1, xmm15 ; dec ecx);
    let plan = plan(&[&lap[..], &[JNZ, (lap.len() as u8 + 2).wrapping_neg()]].concat());
    let mut builder = builder();
    let [hot, _] = builder.build(Variant::default(), &plan, ORIGINS).unwrap().link(|_| 0);
    let code = as_the_host_decodes(hot);
    let first = code.iter().position(|one| one.mnemonic() == Mnemonic::Addps).unwrap();
    let back = code.iter().position(|one| one.near_branch_target() == code[first].ip()).unwrap();
    assert!(code[first..back].iter().all(|one| one.mnemonic() != Mnemonic::Movdqa));
}

#[test]
fn a_memory_operand_in_third_place_is_checked() {
    // MULX RCX, RBX, [RSI]
    let mut item = plan(&[0xC4, 0xE2, 0xE3, 0xF6, 0x0E]).items.remove(0);
    (item.op.base, item.op.traits) = (6, Op::LOADS);
    let mut builder = builder();
    assert!(builder.emit_as_it_is(&item, Usage::EXCHANGE));
    builder.finish();
    assert_eq!(audit(&builder.code.ops, &builder.other_code.ops), 1);
}

#[test]
fn a_region_ends_before_an_instruction_that_is_refused() {
    for store in [code!(; mov [rbx], ecx), code!(; xchg [rbx], ecx)] {
        let mut plan = plan(&code!(; mov ecx, [rsi] ; .bytes &store ; mov ecx, [rdi]));
        // As if the decoder had overlooked the store.
        plan.items[1].op.traits = Op::LOADS;
        let mut builder = builder();
        assert_eq!(builder.build(Variant::default(), &plan, ORIGINS).err(), Some(1));
        plan.end_before(1);
        let [hot, cold] = builder.build(Variant::default(), &plan, ORIGINS).unwrap().link(|_| 0);
        assert_eq!(audit(hot, cold), 1);
    }
}
