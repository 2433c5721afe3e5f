//! Pushes and pops of whole words. A run of them has one TLB check.

use iced_x86::Code;
use x86::Gpr::RBP;

use super::address::{Address, home};
use super::builder::Builder;
use super::encode::{Binary, Rm, Sum};
use super::item::Item;
use super::layout::{BOUNCE, GUEST_RSP, RAX, SCRATCH};
use super::memory::{Checked, Demand, MAX_ACCESS};
use crate::op::{IMMEDIATE, MEMORY, Op};

#[derive(Clone, Copy)]
pub(super) enum Pushed {
    Immediate(i32),
    Register(Rm),
}

/// Where the words of a run of pushes are in `Builder::pushed`, lowest first.
#[derive(Clone, Copy)]
pub(super) struct Pushes {
    first: u16,
    count: u8,
}

impl Pushes {
    pub const NONE: Self = Self { first: 0, count: 0 };
}

impl Builder {
    /// How many of the first of `items` are emitted together.
    pub fn run_length(&self, items: &[Item]) -> usize {
        let kind = if items[0].is_push() { Item::is_push } else { Item::is_pop };
        if !kind(&items[0]) || self.variant.traces_accesses() {
            return 1;
        }
        let more = items[1..].iter().take(MAX_ACCESS / self.word() - 1);
        1 + more.take_while(|item| kind(item) && !item.is_guarded()).count()
    }

    /// Emits `run` and returns true, or emits nothing.
    pub fn stack(&mut self, run: &[Item]) -> bool {
        let (first, word) = (&run[0], self.word());
        match first.instruction.code() {
            _ if first.is_push() => self.pushes(run),
            _ if first.is_pop() => self.pops(run),
            Code::Push_rm64 | Code::Push_rm32 if first.op.dst == MEMORY => {
                self.operand_to_r11(first, MEMORY, word);
                emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
                let room = self.push_one();
                emit!(self.code ; mov rax, [BYTE r15 + SCRATCH]);
                self.code.with_register(Binary::Mov, word, room, RAX);
            }
            Code::Leaveq | Code::Leaved => {
                let address = Address::based(RBP as u8, 0, word);
                let saved = self.check(Demand::new(address, word, Op::LOADS));
                let saved = self.within(&saved, 0, word, false);
                self.code.lea(word, GUEST_RSP, Sum::of(RBP as u8, word as i32));
                self.code.onto_register(Binary::Mov, word, RBP as u8, saved);
            }
            _ => return false,
        }
        true
    }

    /// Keeps the flags.
    pub fn move_stack(&mut self, bytes: i32) {
        let word = self.word();
        self.keeping_scratch(|builder| {
            builder.code.lea(word, GUEST_RSP, Sum::of(GUEST_RSP, bytes))
        });
    }

    /// Checks the room for `count` words and moves the stack pointer down to it.
    fn grow_stack(&mut self, count: usize, pushes: Pushes) -> Checked {
        let bytes = count * self.word();
        let demand = Demand::new(self.on_stack(-(bytes as i64)), bytes, Op::STORES);
        let room = self.check_for(demand, true, pushes);
        self.move_stack(-(bytes as i32));
        room
    }

    /// Likewise for one word, with RAX free for its value.
    pub fn push_one(&mut self) -> Rm {
        let room = self.grow_stack(1, Pushes::NONE);
        let room = self.free_rax(room);
        self.within(&room, 0, self.word(), true)
    }

    /// Checks the top `count` words.
    pub fn peek_stack(&mut self, count: usize) -> Checked {
        self.check(Demand::new(self.on_stack(0), count * self.word(), Op::LOADS))
    }

    fn pushes(&mut self, run: &[Item]) {
        let pushes = Pushes { first: self.pushed.len() as u16, count: run.len() as u8 };
        self.pushed.extend(run.iter().rev().map(|Item { op, .. }| match op.dst {
            IMMEDIATE => Pushed::Immediate(op.imm as i32),
            register => Pushed::Register(home(register)),
        }));
        // A single word seldom lies across two pages.
        let room = self.grow_stack(run.len(), if run.len() > 1 { pushes } else { Pushes::NONE });
        self.keeping_scratch(|builder| {
            let word = builder.word();
            builder.store_pushes(pushes, |builder, at| builder.within(&room, at, word, true));
        });
    }

    /// Copies any words to `Frame::bounce`, and says whether it has.
    pub fn stage(&mut self, pushes: Pushes) -> bool {
        self.require(usize::from(pushes.count) * self.word() <= MAX_ACCESS);
        self.store_pushes(pushes, |_, at| Rm::Core(BOUNCE + at as i32));
        pushes.count != 0
    }

    fn store_pushes(&mut self, pushes: Pushes, place: impl Fn(&mut Self, usize) -> Rm) {
        let word = self.word();
        for number in 0..usize::from(pushes.count) {
            let place = place(self, number * word);
            match self.pushed[usize::from(pushes.first) + number] {
                Pushed::Immediate(value) => {
                    self.code.with_immediate(Binary::Mov, word, place, value)
                }
                Pushed::Register(Rm::Register(host)) => {
                    self.code.with_register(Binary::Mov, word, place, host);
                }
                Pushed::Register(spilled) => self.code.copy(place, spilled),
            }
        }
    }

    fn pops(&mut self, run: &[Item]) {
        let (words, word) = (self.peek_stack(run.len()), self.word());
        self.keeping_scratch(|builder| {
            for (number, Item { op, .. }) in run.iter().enumerate() {
                let place = builder.within(&words, number * word, word, false);
                match home(op.dst) {
                    Rm::Register(host) => {
                        builder.code.onto_register(Binary::Mov, word, host, place)
                    }
                    spilled => builder.code.copy(spilled, place),
                }
            }
        });
        self.move_stack((run.len() * word) as i32);
    }
}
