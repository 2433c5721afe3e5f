//! The system instructions that kernels run too often to leave a region for.

use iced_x86::{Instruction, Mnemonic};
use x86::{Cr4, Rflags};

use super::builder::Builder;
use super::encode::Binary;
use super::item::Item;
use super::layout::*;
use super::routines::SHADOW_FRAME;
use super::section::Condition;
use super::tally::{MAX_UNCHECKED, SLICE_SHIFT};
use crate::blocks::Variant;
use crate::run::interpreted;

/// Whether an instruction that the interpreter runs alone can be part of a region.
pub(super) fn is_inlined(instruction: &Instruction, variant: Variant) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Rdtsc | Mnemonic::Rdtscp => {
            !variant.has_observer() && !variant.leaves_footprints()
        }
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
                self.bail_if_set(INTERPRETED, interpreted::STI as i8);
                emit!(self.code ; or QWORD [r15 + RFLAGS], Rflags::IF.0 as i32);
            }
            Pushfq => {
                self.retire_flags();
                let room = self.push_one();
                emit!(self.code
                    ; movzx eax, BYTE [BYTE r15 + STATUS]
                    ; shl eax, Rflags::OF.0.ilog2() as i8
                    ; mov al, [BYTE r15 + STATUS + 1]
                    ; or rax, [r15 + RFLAGS]
                    ; and rax, !Rflags::VM.0 as i32
                );
                self.code.with_register(Binary::Mov, 8, room, RAX);
            }
            Rdtsc | Rdtscp => {
                self.bail_if_set(CR4, if self.variant.is_user() { Cr4::TSD.0 as i8 } else { 0 });
                self.bail_if_set(INTERPRETED, interpreted::RDTSC as i8);
                self.narrow_vectors();
                emit!(self.code
                    ; movq rax, xmm15
                    ; sar rax, SLICE_SHIFT as i8
                    // What calls have set aside is not spent.
                    ; mov rdx, rsp
                    ; sub rdx, [BYTE r15 + SHADOW_BASE]
                    ; imul rdx, rdx, (MAX_UNCHECKED as i64 / SHADOW_FRAME) as i32
                    ; sub rdx, rax
                    ; add rdx, [BYTE r15 + TSC_AT_SLICE_END]
                    ; add rdx, self.progress.cycles().into()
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
        emit!(self.code ; and QWORD [r15 + RFLAGS], !flag.0 as i32);
    }

    pub fn bail_if_set(&mut self, byte: i32, bits: i8) {
        self.clobber_flags();
        emit!(self.code ; test BYTE [r15 + byte], bits);
        self.bail_if(Condition::NE);
    }
}
