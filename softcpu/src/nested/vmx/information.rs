//! What a VM exit says of its cause (SDM 3C, "Recording VM-Exit Information").

use iced_x86::Mnemonic;
use x86::Gpr::{RDI, RSI};
use x86::nested::Interruption;
use x86::vmx::Field;
use x86::{Linear, Sreg, Vector};

use super::Vmcs;
use crate::arch::{RIP, ZERO};
use crate::core::Core;
use crate::interrupt::Event;
use crate::nested::{Cause, Io, VmExit};
use crate::op::{IMMEDIATE, MEMORY, Op};
use crate::word::mask;

/// In the interruption information, and in the qualification of an EPT violation.
const NMI_UNBLOCKING: u64 = 1 << 12;
const ASYNCHRONOUS: u64 = 1 << 16;

impl Core {
    /// `event` is the interrupt or exception that has caused the exit.
    pub(super) fn record_exit(&self, vmcs: &mut Vmcs, exit: &VmExit, event: Option<Event>) {
        // Real mode has no error codes.
        let describe = |event: Option<Event>| {
            event.map_or(Interruption::default(), |event| {
                let error_code = event.error_code.filter(|_| self.arch.sys.cr0.has(x86::Cr0::PE));
                Event { error_code, ..event }.describe()
            })
        };
        let unblocking = if exit.unblocked_nmis { NMI_UNBLOCKING } else { 0 };
        let interruption = describe(event).0 | event.map_or(0, |_| unblocking);
        vmcs.set(Field::EXIT_REASON, exit.code);
        vmcs.set(Field::EXIT_QUALIFICATION, self.qualification(exit, unblocking));
        vmcs.set_interruption(Field::EXIT_INTERRUPTION, Interruption(interruption));
        vmcs.set_interruption(Field::IDT_VECTORING, describe(exit.during));
        let injected = exit.during.map(|event| event.length);
        let length = exit.op.map(|op| op.length.into()).or(injected).unwrap_or(0);
        vmcs.set(Field::EXIT_INSTRUCTION_LENGTH, length);

        match (exit.cause, exit.op) {
            (Cause::NestedFault(fault), _) => {
                vmcs.set(Field::GUEST_PHYSICAL_ADDRESS, fault.address.0);
                vmcs.set(Field::GUEST_LINEAR_ADDRESS, fault.linear.0);
            }
            (Cause::Lmsw { address: Some(address), .. }, _) => {
                vmcs.set(Field::GUEST_LINEAR_ADDRESS, address.0);
            }
            (Cause::Io(Io { is_string: true, is_in, .. }), Some(op)) => {
                let (segment, index) = if is_in { (Sreg::ES, RDI) } else { (op.segment, RSI) };
                let offset = self.arch.regs[index] & mask(op.address_size);
                vmcs.set(Field::GUEST_LINEAR_ADDRESS, self.unchecked_address(segment, offset).0);
                vmcs.set(Field::EXIT_INSTRUCTION_INFORMATION, addressing(&op));
            }
            (Cause::Instruction(mnemonic), Some(op)) if has_operands(mnemonic) => {
                vmcs.set(Field::EXIT_INSTRUCTION_INFORMATION, operands(&op, mnemonic));
            }
            _ => {}
        }
    }

    fn qualification(&self, exit: &VmExit, unblocking: u64) -> u64 {
        const MOV_FROM: u64 = 1 << 4;
        const CLTS: u64 = 2 << 4;
        const LMSW: u64 = 3 << 4;
        let registers = |number: u8, gpr: u8| u64::from(gpr) << 8 | u64::from(number);
        match (exit.cause, exit.op) {
            (
                Cause::WriteCr { number, gpr, .. } | Cause::MoveDr { number, gpr, write: true },
                _,
            ) => registers(number, gpr),
            (Cause::ReadCr { number, gpr } | Cause::MoveDr { number, gpr, .. }, _) => {
                registers(number, gpr) | MOV_FROM
            }
            (Cause::Instruction(Mnemonic::Clts), _) => CLTS,
            (Cause::Lmsw { word, address }, _) => {
                word << 16 | u64::from(address.is_some()) << 6 | LMSW
            }
            (Cause::Io(Io { port, size, is_in, is_string, repeats }), Some(op)) => {
                let is_immediate = !is_string && [op.dst, op.src].contains(&IMMEDIATE);
                let flags = [is_in, is_string, repeats, is_immediate].into_iter().zip(3..);
                let flags = flags.map(|(flag, bit)| u64::from(flag) << bit).sum::<u64>();
                u64::from(port) << 16 | flags | u64::from(size - 1)
            }
            (Cause::Invlpg(Linear(address)), _) => address,
            (Cause::Exception(event), _) if event.vector == Vector::PF => exit.fault_address.0,
            (Cause::Debug(causes), _) => causes.0,
            (Cause::TaskSwitch { selector, source }, _) => {
                (source as u64) << 30 | u64::from(selector)
            }
            (Cause::NestedFault(fault), _) => fault.code.map_or(0, |code| {
                code | unblocking | if fault.is_asynchronous { ASYNCHRONOUS } else { 0 }
            }),
            (Cause::Instruction(mnemonic), Some(op))
                if has_operands(mnemonic) && op.has_memory() =>
            {
                let is_relative = usize::from(op.base) == RIP;
                let base = if is_relative { self.arch.next_rip(op.length.into()) } else { 0 };
                base.wrapping_add_signed(op.displacement.into())
            }
            _ => 0,
        }
    }
}

fn has_operands(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Vmxon | Vmclear | Vmptrld | Vmptrst | Vmread | Vmwrite | Invept | Invvpid)
}

/// The address size and the segment, in the instruction information.
fn addressing(op: &Op) -> u64 {
    u64::from(op.address_size / 4) << 7 | (op.segment as u64) << 15
}

/// The instruction information of one of VMX's own.
fn operands(op: &Op, mnemonic: Mnemonic) -> u64 {
    const IS_REGISTER: u64 = 1 << 10;
    const NO_REGISTER: u64 = 1 << 4;
    let (first, second) = match mnemonic {
        Mnemonic::Vmwrite | Mnemonic::Invept | Mnemonic::Invvpid => (op.src, op.dst),
        _ => (op.dst, op.src),
    };
    let register = |number: u8| match usize::from(number) {
        RIP | ZERO => NO_REGISTER,
        _ => number.into(),
    };
    let first = match first {
        MEMORY => {
            register(op.base) << 23
                | register(op.index) << 18
                | addressing(op)
                | u64::from(op.scale)
        }
        number => IS_REGISTER | u64::from(number) << 3,
    };
    u64::from(second) << 28 | first
}
