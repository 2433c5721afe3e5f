//! The moves and the arithmetic that most code consists of. They are encoded afresh, since a
//! spilled register can then be a memory operand, and their flags get a recipe.

use iced_x86::{Code, Mnemonic};

use super::address::{Address, home};
use super::builder::Builder;
use super::encode::{Alu, Binary, Rm};
use super::flags::{Flags, Origin, Recipe, Value};
use super::item::Item;
use super::layout::{HOST_REGISTERS, RAX, SPILLED};
use super::operands::only_general_registers;
use crate::exec::operand_size;
use crate::op::{HIGH_BYTE, IMMEDIATE, MEMORY};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Binary(Binary),
    Widen { signed: bool, from: usize },
}

#[derive(Clone, Copy)]
enum Source {
    Rm(Rm),
    Immediate(i64),
}

/// An instruction, with its operands in the terms of an `Op`.
#[derive(Clone, Copy)]
struct Basic {
    operation: Operation,
    size: usize,
    dst: u8,
    src: u8,
    immediate: i64,
}

impl Basic {
    fn of(Item { instruction, op, .. }: &Item) -> Option<Self> {
        use Code::*;
        let alu = |alu| Operation::Binary(Binary::Alu(alu));
        let widen = |signed| Operation::Widen { signed, from: operand_size(instruction, 1) };
        let operation = match instruction.mnemonic() {
            Mnemonic::Mov => Operation::Binary(Binary::Mov),
            Mnemonic::Test => Operation::Binary(Binary::Test),
            Mnemonic::Add => alu(Alu::Add),
            Mnemonic::Or => alu(Alu::Or),
            Mnemonic::And => alu(Alu::And),
            Mnemonic::Sub => alu(Alu::Sub),
            Mnemonic::Xor => alu(Alu::Xor),
            Mnemonic::Cmp => alu(Alu::Cmp),
            Mnemonic::Movzx => widen(false),
            Mnemonic::Movsx => widen(true),
            _ if instruction.code() == Movsxd_r64_rm32 => widen(true),
            _ => return None,
        };
        let is_high_byte = |place| !matches!(place, MEMORY | IMMEDIATE) && place & HIGH_BYTE != 0;
        if !only_general_registers(instruction) || is_high_byte(op.dst) || is_high_byte(op.src) {
            return None;
        }
        let size = operand_size(instruction, 0);
        let immediate = match instruction.try_immediate(1).unwrap_or(0) {
            value if size == 8 => value as i64,
            value => (value as i32).into(),
        };
        let basic = Self { operation, size, dst: op.dst, src: op.src, immediate };
        // This gives the same flags, and defines AF.
        let with_zero = Self { operation: alu(Alu::Cmp), src: IMMEDIATE, immediate: 0, ..basic };
        let tests_itself = operation == Operation::Binary(Binary::Test) && op.dst == op.src;
        Some(if tests_itself { with_zero } else { basic })
    }

    fn writes(&self) -> bool {
        !matches!(self.operation, Operation::Binary(Binary::Test | Binary::Alu(Alu::Cmp)))
    }

    /// Whether it has no use for any of the old value of a destination register.
    fn replaces(&self) -> bool {
        matches!(self.operation, Operation::Binary(Binary::Mov) | Operation::Widen { .. })
            && self.size >= 4
    }

    fn gives_zero(&self) -> bool {
        matches!(self.operation, Operation::Binary(Binary::Alu(Alu::Xor | Alu::Sub)))
            && self.dst == self.src
    }

    /// The flags that it leaves, if it changes them.
    fn flags(&self) -> Option<Flags> {
        let value = |place| match place {
            MEMORY => None,
            IMMEDIATE => Some(Value::Immediate(self.immediate as i32)),
            guest => Some(Value::Register(guest)),
        };
        let size = self.size as u8;
        let both = value(self.dst).zip(value(self.src)).map(<[Value; 2]>::from);
        let distinct = both.filter(|_| self.dst != self.src);
        let Operation::Binary(binary) = self.operation else { return None };
        let (origin, recipe) = match binary {
            Binary::Mov => return None,
            Binary::Alu(Alu::Sub) if self.gives_zero() => (Origin::Other, Some(Recipe::Equal)),
            _ if self.gives_zero() => (Origin::Logic, Some(Recipe::Equal)),
            Binary::Test => (Origin::Logic, both.map(|both| Recipe::Test(size, both))),
            Binary::Alu(Alu::Add) => (Origin::Other, distinct.map(|both| Recipe::Sum(size, both))),
            Binary::Alu(Alu::Sub) => {
                (Origin::Subtraction, distinct.map(|both| Recipe::Difference(size, both)))
            }
            Binary::Alu(Alu::Cmp) => {
                (Origin::Subtraction, both.map(|both| Recipe::Compare(size, both)))
            }
            Binary::Alu(Alu::And | Alu::Or | Alu::Xor) => {
                let with_zero = |result| Recipe::Compare(size, [result, Value::Immediate(0)]);
                (Origin::Logic, value(self.dst).map(with_zero))
            }
        };
        Some(Flags::of(origin, recipe))
    }
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn basic(&mut self, item: &Item, following: &[Item]) -> bool {
        if item.instruction.mnemonic() == Mnemonic::Lea {
            return self.lea(item);
        }
        let Some(basic) = Basic::of(item) else { return false };
        let Basic { operation, size, dst, src, immediate } = basic;
        if basic.gives_zero() && size >= 4 && SPILLED.contains(&dst) {
            self.keeping_scratch(|builder| {
                builder.code.with_immediate(Binary::Mov, 8, home(dst), 0)
            });
            self.flags = Flags::only(Recipe::Equal);
            return true;
        }
        let mut memory = self.memory_operand(item, following);
        if SPILLED.contains(&src) || SPILLED.contains(&dst) && !basic.replaces() {
            memory = memory.map(|checked| self.free_rax(checked));
        }
        let mut place = |place, size, write| match (place, &memory) {
            (MEMORY, Some(checked)) => self.within(checked, 0, size, write),
            (guest, _) => home(guest),
        };
        let first = place(dst, size, basic.writes());
        let second = match (src, operation) {
            (IMMEDIATE, _) => Source::Immediate(immediate),
            (_, Operation::Widen { from, .. }) => Source::Rm(place(src, from, false)),
            _ => Source::Rm(place(src, size, false)),
        };
        self.emit_basic(&basic, first, second);
        self.flags = basic.flags().unwrap_or(self.flags);
        true
    }

    fn emit_basic(&mut self, basic: &Basic, first: Rm, second: Source) {
        let &Basic { operation, size, .. } = basic;
        // A narrow store to a spilled register would stall the next load of all of it.
        let in_place = matches!(first, Rm::Guest(_)) || size == 8 || !basic.writes();
        match (operation, first, second) {
            (_, Rm::Register(host), _) => {
                self.keeping_scratch(|builder| builder.emit_on(host, basic, second));
            }
            (Operation::Binary(binary), _, Source::Rm(Rm::Register(host))) if in_place => {
                self.keeping_scratch(|builder| {
                    builder.code.with_register(binary, size, first, host)
                });
            }
            (Operation::Binary(binary), _, Source::Immediate(value))
                if in_place && let Ok(value) = i32::try_from(value) =>
            {
                self.keeping_scratch(|builder| {
                    builder.code.with_immediate(binary, size, first, value)
                });
            }
            (Operation::Binary(binary), Rm::Guest(_), Source::Rm(spilled)) => {
                self.code.onto_register(Binary::Mov, 8, RAX, spilled);
                self.code.with_register(binary, size, first, RAX);
            }
            _ => {
                if !basic.replaces() {
                    self.code.onto_register(Binary::Mov, 8, RAX, first);
                }
                self.emit_on(RAX, basic, second);
                if basic.writes() {
                    self.write_register(basic.dst, RAX);
                }
            }
        }
    }

    /// With a host register as the first operand.
    fn emit_on(&mut self, host: u8, &Basic { operation, size, .. }: &Basic, second: Source) {
        match (operation, second) {
            (Operation::Widen { signed, from }, Source::Rm(source)) => {
                self.code.widen(signed, size, host, from, source);
            }
            (Operation::Binary(binary), Source::Rm(source)) => {
                self.code.onto_register(binary, size, host, source);
            }
            (Operation::Binary(Binary::Mov), Source::Immediate(value)) if size == 4 => {
                emit!(self.code ; mov Rd(host), value as i32);
            }
            (Operation::Binary(binary), Source::Immediate(value))
                if let Ok(value) = i32::try_from(value) =>
            {
                self.code.with_immediate(binary, size, Rm::Register(host), value);
            }
            // Only MOV has so long a one.
            (_, Source::Immediate(value)) => emit!(self.code ; mov Rq(host), QWORD value),
        }
    }

    fn lea(&mut self, item: &Item) -> bool {
        let size = operand_size(&item.instruction, 0);
        if size < 4 {
            return false;
        }
        let address = Address::of(item);
        let is_spilled = |guest| SPILLED.contains(&guest);
        match HOST_REGISTERS[usize::from(item.op.dst)] {
            Some(host) if is_spilled(address.base) || is_spilled(address.index) => {
                self.effective_address(&address, host, size);
            }
            Some(host) => {
                self.keeping_scratch(|builder| builder.effective_address(&address, host, size));
            }
            None => {
                self.effective_address(&address, RAX, size);
                self.write_register(item.op.dst, RAX);
            }
        }
        true
    }
}
