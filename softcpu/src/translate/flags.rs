//! The guest's status flags live in the host's until something else needs those.
//!
//! They are saved to the core before any point where the region may be left. Saving clears the
//! flags that the manual leaves undefined, as the interpreter does, so hosts cannot differ.

use iced_x86::{Instruction, Mnemonic, RflagsBits};

use super::builder::Builder;
use super::layout::{HOST_REGISTERS, STATUS};
use super::operands::{only_general_registers, registers};
use super::plan::Item;
use super::section::Condition;
use crate::op::{HIGH_BYTE, IMMEDIATE};
use crate::status::Status;

/// Sets of flags, as bits of a [`Status`].
#[derive(Clone, Copy, Default)]
pub(super) struct Flags {
    /// The host's flag has the guest's value.
    in_host: u16,
    /// The core's flag is out of date. If it is not in the host either, it is zero.
    unsaved: u16,
}

fn status_bits(flags: u32) -> u16 {
    const PAIRS: [(u32, u16); 6] = [
        (RflagsBits::OF, Status::OF),
        (RflagsBits::SF, Status::SF),
        (RflagsBits::ZF, Status::ZF),
        (RflagsBits::AF, Status::AF),
        (RflagsBits::CF, Status::CF),
        (RflagsBits::PF, Status::PF),
    ];
    PAIRS.iter().filter(|(theirs, _)| flags & theirs != 0).map(|(_, ours)| ours).sum()
}

/// Whether every flag is overwritten before anything can read one or leave the region.
pub(super) fn are_dead(following: &[Item]) -> bool {
    use Mnemonic::*;
    for item @ Item { instruction, .. } in following {
        match instruction.mnemonic() {
            Lea | Nop => {}
            _ if item.has_memory() || !only_general_registers(instruction) => {
                break;
            }
            Add | Sub | And | Or | Xor | Cmp | Test | Neg => return true,
            Mov | Movzx | Movsx | Movsxd | Not => {}
            _ => break,
        }
    }
    false
}

/// A constant that was added to a register, or subtracted. Its flags are never saved: a bail-out
/// gets them by undoing the instruction and doing it again.
#[derive(Clone, Copy)]
pub(super) struct Stride {
    host: u8,
    is_64_bit: bool,
    adds: bool,
    constant: i32,
}

impl Stride {
    /// If `item` is one whose flags only a bail-out could see, before its register changes again.
    pub fn of(Item { instruction, op }: &Item, following: &[Item]) -> Option<Self> {
        use Mnemonic::*;
        let register = instruction.op0_register();
        if !matches!(instruction.mnemonic(), Add | Sub)
            || op.src != IMMEDIATE
            || register.size() < 4
        {
            return None;
        }
        let host = HOST_REGISTERS[usize::from(op.dst)]?;
        let is_harmless = |Item { instruction, op: other }: &&Item| match instruction.mnemonic() {
            Mov | Movzx | Movsx | Movsxd | Lea => {
                only_general_registers(instruction) && other.dst & !HIGH_BYTE != op.dst
            }
            _ => {
                registers(instruction).any(|(_, register)| register.is_vector_register())
                    && !instruction.op0_register().is_gpr()
                    && instruction.rflags_modified() == 0
            }
        };
        let next = following.iter().find(|item| !is_harmless(item))?.instruction.mnemonic();
        matches!(next, Add | Sub | And | Or | Xor | Cmp | Test | Neg).then_some(Self {
            host,
            is_64_bit: register.is_gpr64(),
            adds: instruction.mnemonic() == Add,
            constant: op.imm as i32,
        })
    }
}

impl Builder {
    /// Saves the flags that `stride` gave. Uses RAX.
    pub fn recover_flags(&mut self, Stride { host, is_64_bit, adds, constant }: Stride) {
        for adds in [!adds, adds] {
            match (adds, is_64_bit) {
                (true, true) => emit!(self.code ; add Rq(host), constant),
                (true, false) => emit!(self.code ; add Rd(host), constant),
                (false, true) => emit!(self.code ; sub Rq(host), constant),
                (false, false) => emit!(self.code ; sub Rd(host), constant),
            }
        }
        self.note_written(Status::ALL, 0);
        self.clobber_flags();
    }

    /// Frees the host's flags, and RAX, for other use.
    pub fn clobber_flags(&mut self) {
        let Flags { in_host, unsaved } = std::mem::take(&mut self.flags);
        let wanted = in_host & unsaved;
        if wanted != 0 {
            emit!(self.code ; lahf);
            if wanted & Status::OF != 0 {
                emit!(self.code ; seto al);
            }
            emit!(self.code ; and eax, wanted.into());
        }
        match (unsaved, wanted) {
            (0, _) => {}
            (Status::ALL, 0) => emit!(self.code ; mov DWORD [BYTE r15 + STATUS], 0),
            (Status::ALL, _) => emit!(self.code ; mov [BYTE r15 + STATUS], eax),
            (_, 0) => emit!(self.code ; and DWORD [BYTE r15 + STATUS], (!unsaved).into()),
            _ => emit!(self.code
                ; and DWORD [BYTE r15 + STATUS], (!unsaved).into()
                ; or [BYTE r15 + STATUS], eax
            ),
        }
    }

    /// Puts the flags that `instruction` reads in the host's. May use RAX.
    pub fn provide_flags(&mut self, instruction: &Instruction) {
        if status_bits(instruction.rflags_read()) & !self.flags.in_host != 0 {
            self.clobber_flags();
            // AL is 0 or 1, so the addition overflows if OF was set.
            emit!(self.code ; mov eax, [BYTE r15 + STATUS] ; add al, 0x7F ; sahf);
            self.flags.in_host = Status::ALL;
        }
    }

    /// The host has just run `instruction`.
    pub fn note_flags(&mut self, instruction: &Instruction) {
        let undefined = status_bits(instruction.rflags_undefined());
        self.note_written(status_bits(instruction.rflags_modified()) & !undefined, undefined);
    }

    pub fn note_written(&mut self, defined: u16, undefined: u16) {
        self.flags.in_host = (self.flags.in_host | defined) & !undefined;
        self.flags.unsaved |= defined | undefined;
    }

    /// The flags will be overwritten before they matter.
    pub fn discard_flags(&mut self) {
        self.flags = Flags::default();
    }

    /// The host condition that holds if the Jcc `instruction` is taken.
    pub fn condition(&mut self, instruction: &Instruction) -> Condition {
        let condition = Condition(crate::exec::condition(instruction));
        let read = status_bits(instruction.rflags_read());
        let compares_signs = read & (Status::SF | Status::OF) == Status::SF | Status::OF;
        if read & !self.flags.in_host == 0 || compares_signs {
            self.provide_flags(instruction);
            return condition;
        }
        self.clobber_flags();
        emit!(self.code ; test DWORD [BYTE r15 + STATUS], read.into());
        if condition.0.is_multiple_of(2) { Condition::NE } else { Condition::E }
    }
}
