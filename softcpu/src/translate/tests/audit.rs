//! Reads untraced code of ring 0 back from its bytes, and judges each of its accesses to memory.

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use x86::PAGE_SIZE;

use super::as_the_host_decodes;
use crate::translate::layout::{TARGETS, TlbPlace};

const PAGE: i64 = PAGE_SIZE as i64;

#[derive(Default)]
pub struct Findings {
    /// Those of guest memory.
    pub accesses: usize,
    pub look_ups: usize,
}

/// What is known of R11 and RAX.
#[derive(Clone)]
enum Known {
    Nothing,
    /// These bytes from the sum of R11 and the index are guest RAM.
    Ram {
        index: Register,
        bytes: Range<i64>,
        first_size: i64,
        writable: bool,
    },
    /// RAX points to a slot among the targets.
    Slot,
}

fn is_field(one: &Instruction, field: i32) -> bool {
    one.memory_base() == Register::R15 && one.memory_displacement32() as i32 == field
}

/// The constant with which RAX is compared.
fn bound(one: &Instruction) -> Option<i64> {
    let is_rax =
        one.op0_kind() == OpKind::Register && one.op0_register().full_register() == Register::RAX;
    one.try_immediate(1)
        .ok()
        .filter(|_| is_rax && one.mnemonic() == Mnemonic::Cmp)
        .map(|at| at as i64)
}

/// Asserts that each access to guest memory lies within the check before it.
pub fn audit(hot: &[u8]) -> Findings {
    use Mnemonic::*;
    let (code, tlb) = (as_the_host_decodes(hot), TlbPlace::data(false));
    let (mut factory, mut findings) = (InstructionInfoFactory::new(), Findings::default());
    let mut known = Known::Nothing;
    for (number, one) in code.iter().enumerate() {
        let info = factory.info(one);
        for used in info.used_memory() {
            match (used.base(), &known) {
                (Register::R11, Known::Ram { index, bytes, writable, .. }) => {
                    let start = used.displacement() as i64;
                    let end = start + used.memory_size().size() as i64;
                    assert!(bytes.start <= start && end <= bytes.end, "{one:?}");
                    assert_eq!((used.index(), used.scale()), (*index, 1), "{one:?}");
                    assert!(*writable || used.access() == OpAccess::Read, "{one:?}");
                    findings.accesses += 1;
                }
                // The core, the shadow stack, and a constant.
                (Register::R15 | Register::RSP, _) | (Register::RAX, Known::Slot) => {}
                _ => assert!(one.is_ip_rel_memory_operand(), "{one:?}"),
            }
        }
        let before = known.clone();
        for used in info.used_registers().iter().filter(|used| used.access() != OpAccess::Read) {
            match (used.register().full_register(), &known) {
                (Register::RAX, Known::Ram { index: Register::None, .. }) => {}
                (Register::R11 | Register::RAX, _) => known = Known::Nothing,
                (Register::R15, _) => panic!("{one:?}"),
                (Register::ZMM15, _) => {
                    assert!(matches!(one.mnemonic(), Paddq | Vpaddq | Vzeroupper), "{one:?}");
                }
                _ => {}
            }
        }
        let last_bound = || bound(&code[number - 1]);
        match (one.mnemonic(), before) {
            (Mov, _) if is_field(one, tlb.hosts()) => {
                let [tag, limit, jump] = &code[number - 3..number] else { unreachable!() };
                let writable = is_field(tag, tlb.tags(true));
                assert!(tag.mnemonic() == Sub && (writable || is_field(tag, tlb.tags(false))));
                assert_eq!((limit.op0_register(), jump.mnemonic()), (Register::RAX, Ja));
                let first_size = PAGE - bound(limit).unwrap();
                known =
                    Known::Ram { index: Register::RAX, bytes: 0..first_size, first_size, writable };
                findings.look_ups += 1;
            }
            (jump @ (Ja | Jl), Known::Ram { index: Register::RAX, first_size, writable, .. })
                if let Some(bound) = last_bound() =>
            {
                assert!(bound >= 0, "{one:?}");
                let bytes = if jump == Ja { 0..PAGE - bound } else { -bound..first_size };
                known = Known::Ram { index: Register::RAX, bytes, first_size, writable };
            }
            (Lea, Known::Ram { index, bytes, first_size, writable })
                if (one.op0_register(), one.memory_base(), one.memory_index())
                    == (Register::R11, Register::R11, index) =>
            {
                let by = one.memory_displacement64() as i64;
                let bytes = bytes.start - by..bytes.end - by;
                known = Known::Ram { index: Register::None, bytes, first_size, writable };
            }
            (Add, _) if is_field(one, TARGETS.into()) => known = Known::Slot,
            _ => {}
        }
    }
    findings
}
