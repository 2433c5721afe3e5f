//! SSE on the host's own unit, under the guest's MXCSR, while that masks every exception.
//!
//! Results are written through to the core, so a copy in a host register never needs saving.

use iced_x86::{CpuidFeature, Instruction, Mnemonic, Register};

use super::builder::Builder;
use super::exits::Cold;
use super::gate::Registers;
use super::layout::{self, SCRATCH_VECTOR, VECTOR_READY};
use super::operands::{Usage, registers, rename};
use super::plan::Item;
use super::section::Condition;

/// The host registers for copies. Guest register `n` has number `n % COPIES`.
const COPIES: u8 = SCRATCH_VECTOR;

#[derive(Clone, Copy, Default)]
pub(super) struct Vectors {
    /// The region has seen to `Frame::vector_ready`.
    ready: bool,
    copies: [Option<u8>; COPIES as usize],
}

impl Vectors {
    pub fn are_ready(&self) -> bool {
        self.ready
    }
}

/// Whether every host gives the interpreter's result, from the operands that are named.
fn host_can_run(instruction: &Instruction) -> bool {
    use CpuidFeature::{SSE, SSE2, SSE3, SSE4_1, SSE4_2, SSSE3};
    use Mnemonic::*;
    let varies = matches!(
        instruction.mnemonic(),
        Rcpps | Rcpss | Rsqrtps | Rsqrtss | Dpps | Dppd | Haddps | Haddpd | Hsubps | Hsubpd
    );
    let has_hidden_operands = matches!(
        instruction.mnemonic(),
        Maskmovdqu
            | Cvtpi2ps
            | Cvtpi2pd
            | Pcmpistrm
            | Pcmpestri
            | Pcmpestri64
            | Pcmpestrm
            | Pcmpestrm64
    );
    matches!(instruction.cpuid_features(), [SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2])
        && registers(instruction).all(|(operand, _)| operand < 2)
        && registers(instruction).any(|(_, register)| register.is_xmm())
        && registers(instruction).all(|(_, register)| register.is_xmm() || register.is_gpr())
        && !varies
        && !has_hidden_operands
}

fn usage(instruction: &Instruction) -> Usage {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Comiss | Comisd | Ucomiss | Ucomisd | Ptest | Pcmpistri => Usage::READ,
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Lddqu | Movd | Movq | Movddup
        | Pshufd | Pshuflw | Pshufhw => Usage::REPLACE,
        Movss | Movsd if instruction.op1_register() == Register::None => Usage::REPLACE,
        _ if instruction.op0_register().is_gpr() => Usage::REPLACE,
        _ => Usage::UPDATE,
    }
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn vector(&mut self, item: &Item) -> bool {
        use Mnemonic::{Blendvpd, Blendvps, Pblendvb};
        let instruction = &item.instruction;
        let xmm = |register: Register| register.is_xmm().then(|| register.number() as u8);
        let (first, second) = (xmm(instruction.op0_register()), xmm(instruction.op1_register()));
        let uses_xmm0 = matches!(instruction.mnemonic(), Blendvps | Blendvpd | Pblendvb);
        if !host_can_run(instruction) || uses_xmm0 && [first, second].contains(&Some(COPIES)) {
            return false;
        }
        let usage = usage(instruction);
        let Some(mut renamed) = rename(item, usage) else { return false };

        self.ready_vectors();
        let memory = self.memory_operand(item);
        if uses_xmm0 {
            self.copy_of(0);
        }
        if let Some(second) = second {
            let host = if first.is_some_and(|first| first.abs_diff(second) == COPIES) {
                emit!(self.code ; movdqa Rx(SCRATCH_VECTOR), [r15 + layout::xmm(second)]);
                renamed.lent = renamed.lent.with(Registers::vector(SCRATCH_VECTOR));
                SCRATCH_VECTOR
            } else {
                self.copy_of(second)
            };
            renamed.instruction.set_op1_register(Register::XMM0 + u32::from(host));
        }
        if let Some(first) = first {
            if usage.replaces_first {
                self.vectors.copies[usize::from(first % COPIES)] = Some(first);
            }
            let host = self.copy_of(first);
            renamed.instruction.set_op0_register(Register::XMM0 + u32::from(host));
        }
        self.emit_renamed(&renamed, memory);
        self.note_flags(instruction);
        if let Some(first) = first.filter(|_| usage.writes_first) {
            emit!(self.code ; movdqa [r15 + layout::xmm(first)], Rx(first % COPIES));
        }
        true
    }

    fn ready_vectors(&mut self) {
        if !std::mem::replace(&mut self.vectors.ready, true) {
            self.clobber_flags();
            emit!(self.code ; cmp BYTE [BYTE r15 + VECTOR_READY], 0);
            self.detour(Condition::E, |resume, start| Cold::Vectors { resume, start });
        }
    }

    /// The host register with a copy of this guest register.
    fn copy_of(&mut self, guest: u8) -> u8 {
        let host = guest % COPIES;
        if self.vectors.copies[usize::from(host)].replace(guest) != Some(guest) {
            emit!(self.code ; movdqa Rx(host), [r15 + layout::xmm(guest)]);
        }
        host
    }
}
