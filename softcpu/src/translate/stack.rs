//! Pushes and pops of 64 bits. A run of them shares one TLB check.

use iced_x86::Code;

use super::builder::Builder;
use super::layout::{GUEST_RSP, HOST_REGISTERS, MAX_STACK_ACCESS, RAX, SCRATCH};
use super::plan::Item;
use crate::op::{IMMEDIATE, MEMORY, Op};
use crate::state::gpr::RSP;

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
            let member = |item: &&Item| kind(item) && usize::from(item.op.dst) != RSP;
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
                self.check_stack_access(8, Op::LOADS);
                emit!(self.code ; lea Rq(GUEST_RSP), [rbp + 8] ; mov rbp, [r11]);
                Some(1)
            }
            _ if is_push(first) => self.pushes(run(is_push)),
            _ => self.pops(run(is_pop)),
        }
    }

    /// Checks the room for `count` words and moves the stack pointer down to it. R11 points there.
    pub fn grow_stack(&mut self, count: usize) {
        let bytes = 8 * count as i8;
        self.clobber_flags();
        emit!(self.code ; lea r11, [BYTE Rq(GUEST_RSP) - bytes]);
        self.check_stack_words(count, Op::STORES);
        emit!(self.code ; sub Rq(GUEST_RSP), BYTE bytes);
    }

    /// Points R11 at the top `count` words.
    pub fn peek_stack(&mut self, count: usize) {
        self.clobber_flags();
        emit!(self.code ; mov r11, Rq(GUEST_RSP));
        self.check_stack_words(count, Op::LOADS);
    }

    fn push_r11(&mut self) {
        emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
        self.grow_stack(1);
        emit!(self.code ; mov rax, [BYTE r15 + SCRATCH] ; mov [r11], rax);
    }

    fn pushes(&mut self, run: &[Item]) -> Option<usize> {
        run.first()?;
        self.grow_stack(run.len());
        for (place, Item { op, .. }) in (0..).step_by(8).zip(run.iter().rev()) {
            if op.dst == IMMEDIATE {
                emit!(self.code ; mov QWORD [BYTE r11 + place], op.imm as i32);
            } else {
                let host = self.read_register(op.dst, RAX);
                emit!(self.code ; mov [BYTE r11 + place], Rq(host));
            }
        }
        Some(run.len())
    }

    fn pops(&mut self, run: &[Item]) -> Option<usize> {
        run.first()?;
        self.peek_stack(run.len());
        for (place, Item { op, .. }) in (0..).step_by(8).zip(run) {
            let resident = HOST_REGISTERS[usize::from(op.dst)];
            emit!(self.code ; mov Rq(resident.unwrap_or(RAX)), [BYTE r11 + place]);
            if resident.is_none() {
                self.write_register(op.dst, RAX);
            }
        }
        emit!(self.code ; add Rq(GUEST_RSP), BYTE 8 * run.len() as i8);
        Some(run.len())
    }
}
