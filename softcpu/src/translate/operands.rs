//! Emitting a guest instruction as it is, with its operands renamed to the host's.

use iced_x86::{CodeSize, Instruction, OpKind, Register};
use x86::Gpr::{RBP, RBX, RDI, RSI};

use super::builder::Builder;
use super::flags::builds_on_flags;
use super::gate::Registers;
use super::item::{Fate, Item};
use super::layout::{self, GUEST_RAX, HIGH_BYTE_PARENT, HOST_REGISTERS, R11, RAX};
use super::memory::Checked;
use crate::decode::register_number;
use crate::op::HIGH_BYTE;

/// How an instruction uses its general registers, beyond reading those that it names.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub writes_first: bool,
    /// It also has no use for the first operand's old value, if that is 32 bits or more.
    pub replaces_first: bool,
    pub writes_second: bool,
    /// Its encoding is tied to RAX, so the guest's must be in the host's.
    pub accumulator: bool,
}

impl Usage {
    pub const READ: Self = Self {
        writes_first: false,
        replaces_first: false,
        writes_second: false,
        accumulator: false,
    };
    pub const UPDATE: Self = Self { writes_first: true, ..Self::READ };
    pub const REPLACE: Self = Self { replaces_first: true, ..Self::UPDATE };
    pub const EXCHANGE: Self = Self { writes_second: true, ..Self::UPDATE };

    pub fn with_accumulator(self) -> Self {
        Self { accumulator: true, ..self }
    }
}

/// A guest register that has no host register, or a high byte, held in a scratch register. When
/// those run out, a guest register that the instruction does not use makes room.
#[derive(Clone, Copy)]
struct Loan {
    guest: u8,
    host: u8,
    read: bool,
    written: bool,
}

/// No translated instruction uses these unnamed. Each has the same number in the guest and the host.
const SPARE: [u8; 4] = [RBX as u8, RBP as u8, RSI as u8, RDI as u8];

/// An instruction with host operands, and the loans that it needs.
pub(super) struct Renamed {
    pub instruction: Instruction,
    /// The scratch registers that it may use.
    pub lent: Registers,
    loans: [Option<Loan>; 3],
    accumulator: bool,
}

impl Renamed {
    fn needs_scratch(&self) -> bool {
        self.accumulator || self.loans[0].is_some()
    }
}

pub(super) fn registers(instruction: &Instruction) -> impl Iterator<Item = (u32, Register)> {
    (0..instruction.op_count())
        .filter(|&operand| instruction.op_kind(operand) == OpKind::Register)
        .map(|operand| (operand, instruction.op_register(operand)))
}

pub(super) fn only_general_registers(instruction: &Instruction) -> bool {
    registers(instruction).all(|(_, register)| register.is_gpr())
}

pub(super) fn names_vectors(instruction: &Instruction) -> bool {
    registers(instruction).any(|(_, register)| register.is_vector_register())
}

pub(super) fn host_register(number: u8, size: usize) -> Register {
    let first = match size {
        // The high bytes lie between BL and SPL.
        1 if number >= 4 => Register::AL + 4u32,
        1 => Register::AL,
        2 => Register::AX,
        4 => Register::EAX,
        _ => Register::RAX,
    };
    first + u32::from(number)
}

/// Renames the general registers, unless a high byte is in the way.
pub(super) fn rename(item: &Item, usage: Usage) -> Option<Renamed> {
    let mut instruction = item.instruction;
    let has_memory = item.has_memory;
    // A high byte cannot go with a REX prefix, which the first eight registers do not need.
    let high_bytes_stay = !has_memory
        && registers(&instruction).any(|(_, name)| register_number(name) & HIGH_BYTE != 0)
        && registers(&instruction).all(|(_, name)| name.full_register() != Register::RSP);
    let usage = if high_bytes_stay { usage.with_accumulator() } else { usage };
    let is_unnamed = |&spare: &u8| {
        registers(&item.instruction)
            .all(|(_, name)| !name.is_gpr() || register_number(name) & !HIGH_BYTE != spare)
    };
    let scratch = [(!usage.accumulator).then_some(RAX), (!has_memory).then_some(R11)];
    let mut scratch = scratch.into_iter().flatten().chain(SPARE.into_iter().filter(is_unnamed));
    let mut loans = [None::<Loan>; 3];
    for (operand, register) in registers(&item.instruction).filter(|(_, name)| name.is_gpr()) {
        let guest = register_number(register);
        if high_bytes_stay {
            break;
        }
        if guest & HIGH_BYTE != 0 && (usage.accumulator || usage.writes_second) {
            return None;
        }
        let host = match HOST_REGISTERS.get(usize::from(guest)) {
            Some(Some(GUEST_RAX)) if usage.accumulator => RAX,
            Some(&Some(host)) => host,
            _ => {
                let place = loans.iter_mut().find(|loan| loan.is_none_or(|l| l.guest == guest))?;
                let loan = match place {
                    Some(loan) => loan,
                    None => place.insert(Loan {
                        guest,
                        host: scratch.next()?,
                        read: false,
                        written: false,
                    }),
                };
                loan.read |= operand != 0 || !usage.replaces_first || register.size() < 4;
                loan.written |= match operand {
                    0 => usage.writes_first,
                    1 => usage.writes_second,
                    _ => false,
                };
                loan.host
            }
        };
        instruction.set_op_register(operand, host_register(host, register.size()));
    }
    instruction.set_code_size(CodeSize::Code64);
    // One processor runs at a time, so nothing needs LOCK. A stray REP would turn BSF into TZCNT.
    instruction.set_segment_prefix(Register::None);
    instruction.set_has_lock_prefix(false);
    instruction.set_has_repe_prefix(false);
    instruction.set_has_repne_prefix(false);
    let hosts =
        loans.iter().flatten().map(|loan| loan.host).chain(usage.accumulator.then_some(RAX));
    let lent = hosts.map(Registers::general).fold(Registers::NONE, Registers::with);
    Some(Renamed { instruction, lent, loans, accumulator: usage.accumulator })
}

impl Builder {
    /// Sees to an instruction's memory operand, and then to its flags.
    pub fn provide_operands(
        &mut self,
        item: &Item,
        renamed: &Renamed,
        following: &[Item],
    ) -> Option<Checked> {
        let needs_flags = builds_on_flags(&item.instruction);
        let mut memory = self.memory_operand(item, following);
        if needs_flags || renamed.needs_scratch() {
            memory = memory.map(|checked| self.free_rax(checked));
        }
        if needs_flags {
            let after = following.first().map_or(Fate::Saved, |next| next.fate);
            self.provide_flags(&item.instruction, after);
        }
        memory
    }

    /// Emits an instruction between the moves for its loans. Of the host's flags only the
    /// instruction itself changes any.
    pub fn emit_renamed(&mut self, renamed: &Renamed, memory: Option<Checked>) {
        let mut instruction = renamed.instruction;
        if let Some(checked) = &memory {
            aim_at(&mut instruction, checked);
        }
        let emit =
            |builder: &mut Self| builder.emit_gated(&instruction, memory.as_ref(), renamed.lent);
        if !renamed.needs_scratch() {
            return self.keeping_scratch(emit);
        }
        let loans = || renamed.loans.iter().flatten();
        let displaced = || {
            let hosts = loans().map(|loan| loan.host).filter(|host| SPARE.contains(host));
            hosts.zip((0..).map(layout::displaced))
        };
        displaced().for_each(|(host, place)| emit!(self.code ; mov [BYTE r15 + place], Rq(host)));
        loans().filter(|loan| loan.read).for_each(|loan| self.lend(loan));
        if renamed.accumulator {
            emit!(self.code ; mov rax, Rq(GUEST_RAX));
        }
        emit(self);
        if renamed.accumulator {
            emit!(self.code ; mov Rq(GUEST_RAX), rax);
        }
        loans().filter(|loan| loan.written).for_each(|loan| self.take_back(loan));
        displaced().for_each(|(host, place)| emit!(self.code ; mov Rq(host), [BYTE r15 + place]));
    }

    /// The whole of an ordinary instruction: its memory operand, its flags and itself.
    pub fn emit_as_it_is(&mut self, item: &Item, usage: Usage, following: &[Item]) -> bool {
        let Some(renamed) = rename(item, usage) else { return false };
        let memory = self.provide_operands(item, &renamed, following);
        self.emit_renamed(&renamed, memory);
        self.note_flags(&item.instruction);
        true
    }

    /// The host register that has this high byte.
    fn parent(guest: u8) -> u8 {
        HOST_REGISTERS[usize::from(guest & !HIGH_BYTE)].expect("it is resident")
    }

    fn lend(&mut self, &Loan { guest, host, .. }: &Loan) {
        if guest & HIGH_BYTE == 0 {
            return emit!(self.code ; mov Rq(host), [BYTE r15 + layout::spilled(guest)]);
        }
        emit!(self.code
            ; mov [BYTE r15 + HIGH_BYTE_PARENT], Rq(Self::parent(guest))
            ; movzx Rd(host), BYTE [BYTE r15 + HIGH_BYTE_PARENT + 1]
        );
    }

    fn take_back(&mut self, &Loan { guest, host, .. }: &Loan) {
        if guest & HIGH_BYTE == 0 {
            return self.write_register(guest, host);
        }
        emit!(self.code
            ; mov [BYTE r15 + HIGH_BYTE_PARENT + 1], Rb(host)
            ; mov Rq(Self::parent(guest)), [BYTE r15 + HIGH_BYTE_PARENT]
        );
    }
}

/// Makes the memory operand the place that was checked.
pub(super) fn aim_at(instruction: &mut Instruction, checked: &Checked) {
    let place = checked.place();
    let named = |host: Option<u8>| host.map_or(Register::None, |host| host_register(host, 8));
    instruction.set_memory_base(named(place.base));
    instruction.set_memory_index(named(place.index));
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displacement64(i64::from(place.displacement) as u64);
    instruction.set_memory_displ_size(u32::from(place.displacement != 0));
}
