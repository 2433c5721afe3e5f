//! Pushes and pops of 64 bits. A run of them shares one TLB check.

use iced_x86::Code;
use x86::Gpr::{RBP, RSP};

use super::builder::Builder;
use super::layout::{GUEST_RSP, HOST_REGISTERS, MAX_STACK_ACCESS, RAX, SCRATCH};
use super::memory::Checked;
use super::plan::Item;
use crate::op::{IMMEDIATE, MEMORY, Op};

fn is_push(item: &Item) -> bool {
    use Code::{Push_r64, Pushq_imm8, Pushq_imm32};
    matches!(item.instruction.code(), Push_r64 | Pushq_imm8 | Pushq_imm32)
}

fn is_pop(item: &Item) -> bool {
    item.instruction.code() == Code::Pop_r64
}

impl Builder {
    /// Emits some of the first of `items` and returns how many, or emits nothing.
    pub fn stack(&mut self, items: &[Item]) -> Option<usize> {
        let run = |kind: fn(&Item) -> bool| {
            let member = |item: &&Item| kind(item) && item.op.dst != RSP as u8;
            &items[..items.iter().take(MAX_STACK_ACCESS / 8).take_while(member).count()]
        };
        let first = &items[0];
        match first.instruction.code() {
            Code::Push_rm64 if first.op.dst == MEMORY => {
                self.operand_to_r11(first, MEMORY, 8);
                self.push_r11();
                Some(1)
            }
            Code::Leaveq => {
                self.clobber_flags();
                emit!(self.code ; mov r11, rbp);
                let frame = self.check_stack_access(8, Op::LOADS);
                emit!(self.code ; lea Rq(GUEST_RSP), [rbp + 8]);
                self.load(RBP as u8, &frame, 0, 8);
                Some(1)
            }
            _ if is_push(first) => self.pushes(run(is_push)),
            _ => self.pops(run(is_pop)),
        }
    }

    /// Checks the room for `count` words and moves the stack pointer down to it. R11 points there.
    pub fn grow_stack(&mut self, count: usize) -> Checked {
        let bytes = 8 * count as i8;
        self.clobber_flags();
        emit!(self.code ; lea r11, [BYTE Rq(GUEST_RSP) - bytes]);
        let room = self.check_stack_words(count, Op::STORES);
        emit!(self.code ; sub Rq(GUEST_RSP), BYTE bytes);
        room
    }

    /// Points R11 at the top `count` words.
    pub fn peek_stack(&mut self, count: usize) -> Checked {
        self.clobber_flags();
        emit!(self.code ; mov r11, Rq(GUEST_RSP));
        self.check_stack_words(count, Op::LOADS)
    }

    fn push_r11(&mut self) {
        emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
        let room = self.grow_stack(1);
        emit!(self.code ; mov rax, [BYTE r15 + SCRATCH]);
        self.store(&room, 0, 8, RAX);
    }

    fn pushes(&mut self, run: &[Item]) -> Option<usize> {
        run.first()?;
        let room = self.grow_stack(run.len());
        for (place, Item { op, .. }) in (0..).step_by(8).zip(run.iter().rev()) {
            if op.dst == IMMEDIATE {
                self.store_immediate(&room, place, op.imm as i32);
            } else {
                let host = self.read_register(op.dst, RAX);
                self.store(&room, place, 8, host);
            }
        }
        Some(run.len())
    }

    fn pops(&mut self, run: &[Item]) -> Option<usize> {
        run.first()?;
        let words = self.peek_stack(run.len());
        for (place, Item { op, .. }) in (0..).step_by(8).zip(run) {
            let resident = HOST_REGISTERS[usize::from(op.dst)];
            self.load(resident.unwrap_or(RAX), &words, place, 8);
            if resident.is_none() {
                self.write_register(op.dst, RAX);
            }
        }
        emit!(self.code ; add Rq(GUEST_RSP), BYTE 8 * run.len() as i8);
        Some(run.len())
    }
}
