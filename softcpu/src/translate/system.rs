//! The system instructions that kernels run too often to leave a region for.

use iced_x86::{Instruction, Mnemonic};
use x86::{Cr4, Rflags};

use super::builder::Builder;
use super::layout::*;
use super::plan::Item;
use super::section::Condition;
use crate::blocks::Variant;

/// Whether an instruction that the interpreter runs alone can be part of a region.
pub(super) fn is_inlined(instruction: &Instruction, variant: Variant) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Rdtsc | Mnemonic::Rdtscp => true,
        Mnemonic::Sti => !variant.is_user(),
        _ => false,
    }
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn system(&mut self, item: &Item) -> bool {
        use Mnemonic::*;
        let mnemonic = item.instruction.mnemonic();
        match mnemonic {
            Cli if !self.variant.is_user() => self.clear_flag(Rflags::IF),
            Cld => self.clear_flag(Rflags::DF),
            // With no interrupt waiting the shadow cannot matter, as the run goes on past it.
            Sti => {
                self.bail_if_set(INTERRUPT_WINDOW, 1);
                emit!(self.code ; or QWORD [BYTE r15 + RFLAGS], Rflags::IF.0 as i32);
            }
            Pushfq => {
                let room = self.grow_stack(1);
                emit!(self.code
                    ; movzx eax, BYTE [BYTE r15 + STATUS]
                    ; shl eax, Rflags::OF.0.ilog2() as i8
                    ; mov al, [BYTE r15 + STATUS + 1]
                    ; or rax, [BYTE r15 + RFLAGS]
                    ; and rax, !Rflags::VM.0 as i32
                );
                self.store(&room, 0, 8, RAX);
            }
            Rdtsc | Rdtscp => {
                self.bail_if_set(CR4, if self.variant.is_user() { Cr4::TSD.0 as i8 } else { 0 });
                self.narrow_vectors();
                emit!(self.code
                    ; pextrw eax, xmm15, 0
                    ; mov rdx, [r15 + TSC_AT_SLICE_END]
                    ; sub rdx, rax
                    ; add rdx, self.progress.counts.cycles as i32
                    ; mov Rd(GUEST_RAX), edx
                    ; shr rdx, 32
                );
                if mnemonic == Rdtscp {
                    emit!(self.code ; mov ecx, [r15 + TSC_AUX]);
                }
            }
            _ => return false,
        }
        true
    }

    fn clear_flag(&mut self, flag: Rflags) {
        self.clobber_flags();
        emit!(self.code ; and QWORD [BYTE r15 + RFLAGS], !flag.0 as i32);
    }

    fn bail_if_set(&mut self, byte: i32, bits: i8) {
        self.clobber_flags();
        emit!(self.code ; test BYTE [r15 + byte], bits);
        self.bail_if(Condition::NE);
    }
}
