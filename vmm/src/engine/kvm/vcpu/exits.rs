//! Answering a vCPU's exits.

use kvm_ioctls::SyncReg;
use x86::{Cr0, Msr, Rflags};

use super::{End, Vcpu};
use crate::engine::counters::Quantity;
use crate::engine::kvm::error::{During, Error};
use crate::engine::kvm::fd::{Exit, little_endian};
use crate::engine::kvm::shared::Devices;
use crate::engine::kvm::state::MSRS_IN_KVM;
use crate::engine::processor::Processor;
use crate::engine::stats::ExitKind;
use crate::outcome::Outcome;

/// RIP after a reset.
const RESET_IP: u64 = 0xFFF0;

impl Vcpu {
    pub(super) fn answer(&mut self, exit: Exit, processor: &mut Processor) -> Result<(), End> {
        let before = self.trap.address();
        self.set_trap(processor);
        let rip = self.fd.registers().regs.rip;
        let at_handler = match exit {
            Exit::PortRead(_) => before == Some(rip),
            // These may come between the #GP and the IN.
            Exit::Window | Exit::Interrupted | Exit::Stuck => {
                [before, self.trap.address()].contains(&Some(rip))
            }
            _ => false,
        };
        if at_handler {
            self.exits.count(ExitKind::GeneralProtection);
            return Ok(self.trapped(rip, processor)?);
        }
        let kind = match exit {
            Exit::PortRead(_)
            | Exit::PortWrite(_)
            | Exit::MmioRead { .. }
            | Exit::MmioWrite { .. } => self.access_device(exit, processor),
            Exit::ReadMsr(msr) | Exit::WriteMsr(msr, _) if self.needs_a_step(msr, exit) => {
                // The fault is dropped on the way to the software CPU, which starts over.
                self.reply_to_msr(None, processor);
                self.ask_to_step();
                ExitKind::Msr
            }
            Exit::ReadMsr(msr) => {
                self.read_msr(msr, processor);
                ExitKind::Msr
            }
            Exit::WriteMsr(msr, value) => {
                self.write_msr(msr, value, processor);
                ExitKind::Msr
            }
            Exit::Halt => {
                self.halt(processor)?;
                ExitKind::Halt
            }
            Exit::Window => ExitKind::Window,
            Exit::Interrupted => {
                self.alarm.clear();
                self.signalled(processor);
                ExitKind::Signal
            }
            Exit::Stuck => {
                self.ask_to_step();
                ExitKind::Stuck
            }
            Exit::Shutdown => return Err(End::Machine(self.triple_fault())),
        };
        self.exits.count(kind);
        Ok(())
    }

    fn access_device(&mut self, exit: Exit, processor: &mut Processor) -> ExitKind {
        let kind = match exit {
            Exit::PortRead(port) => {
                for data in self.fd.port_data() {
                    let value = self.shared.port_read(port, data.len() as u8);
                    data.copy_from_slice(&value.to_le_bytes()[..data.len()]);
                }
                ExitKind::Port
            }
            Exit::PortWrite(port) => {
                for data in self.fd.port_data() {
                    self.shared.port_write(port, data.len() as u8, little_endian(data) as u32);
                }
                ExitKind::Port
            }
            Exit::MmioRead { address, size } => {
                let value = self.read_mmio(address, size, processor);
                self.fd.reply_to_mmio(value);
                ExitKind::Mmio
            }
            Exit::MmioWrite { address, size, value } => {
                self.write_mmio(address, size, value, processor);
                ExitKind::Mmio
            }
            _ => unreachable!("{exit:?} is not for a device"),
        };
        let access = match exit {
            Exit::MmioRead { .. } => Some(Quantity::Loads),
            Exit::MmioWrite { .. } => Some(Quantity::Stores),
            _ => None,
        };
        self.add_back(processor, access);
        kind
    }

    fn read_mmio(&self, address: u64, size: u8, processor: &mut Processor) -> u64 {
        let (cpu, Devices { mut board, now }) = (self.number, self.shared.devices());
        if !board.has_address(cpu, address) {
            drop(board);
            return self.shared.peripherals.mmio_read(address, size);
        }
        let value = board.mmio_read(cpu, now, address, size);
        processor.accessed_mmio(address, false, value, board.apic(cpu));
        value
    }

    fn write_mmio(&mut self, address: u64, size: u8, value: u64, processor: &mut Processor) {
        let (cpu, Devices { mut board, now }) = (self.number, self.shared.devices());
        if !board.has_address(cpu, address) {
            drop(board);
            return self.shared.peripherals.mmio_write(now, address, size, value);
        }
        board.mmio_write(cpu, now, address, size, value);
        processor.accessed_mmio(address, true, value, board.apic(cpu));
        let awaits_tsc_deadline = board.apic(cpu).awaits_tsc_deadline();
        drop(board);
        if awaits_tsc_deadline && !self.shared.tsc_deadline {
            self.ask_to_stay();
        }
    }

    fn needs_a_step(&mut self, msr: u32, exit: Exit) -> bool {
        // KVM has refused one of its own, as PVM does TSC_AUX.
        let refused =
            MSRS_IN_KVM.iter().any(|&(Msr(first), count)| (first..first + count).contains(&msr));
        // A write may call for a move, which its #DB would hold up.
        let single_stepped = Rflags(self.fd.registers().regs.rflags).has(Rflags::TF);
        refused || single_stepped && matches!(exit, Exit::WriteMsr(..))
    }

    fn read_msr(&mut self, msr: u32, processor: &mut Processor) {
        let counting = !self.counters.is_idle() && processor.pmu.read_msr(msr).is_ok();
        if counting {
            self.collect(processor);
        }
        let mut devices = self.shared.devices();
        let now = devices.now;
        let value = processor.read_msr(msr, devices.board.apic(self.number), now).ok();
        drop(devices);
        self.reply_to_msr(value, processor);
        if counting {
            self.follow_pmu(processor);
        }
        self.set_trap_on_first_use(processor);
    }

    fn write_msr(&mut self, msr: u32, value: u64, processor: &mut Processor) {
        let tsc_adjust = processor.tsc_adjust;
        let mut devices = self.shared.devices();
        let now = devices.now;
        let written = processor.write_msr(msr, value, devices.board.apic(self.number), now);
        drop(devices);
        self.reply_to_msr(written.is_ok().then_some(value), processor);
        if let Ok(Some(write)) = written {
            self.collect(processor);
            processor.finish_write(write, self.shared.devices().board.apic(self.number));
            self.follow_pmu(processor);
            self.set_trap_on_first_use(processor);
        } else if processor.tsc_adjust != tsc_adjust {
            // Coming back sets the TSC.
            self.shared.leave(self.number);
        }
    }

    fn reply_to_msr(&mut self, value: Option<u64>, processor: &mut Processor) {
        self.fd.reply_to_msr(value);
        match value {
            Some(_) => self.add_back(processor, None),
            None => self.interruptible = false,
        }
    }

    /// The next instruction may be the guest's first RDPMC.
    fn set_trap_on_first_use(&mut self, processor: &Processor) {
        if self.trap.address().is_none() {
            self.set_trap(processor);
        }
    }

    fn halt(&mut self, processor: &mut Processor) -> Result<(), Error> {
        let nmi = self.fd.kvm.get_vcpu_events().during("KVM_GET_VCPU_EVENTS")?.nmi;
        self.nmi_blocked = nmi.masked != 0;
        self.halted = self.nmi_blocked || nmi.pending == 0;
        self.add_back(processor, None);
        // A clock may have overflowed a counter just before its ticks stopped.
        self.signalled(processor);
        Ok(())
    }

    /// The guest has come to its #GP handler.
    fn trapped(&mut self, handler: u64, processor: &mut Processor) -> Result<(), Error> {
        if self.unfinished {
            // KVM must be done with the IN before any register changes. It reads what AL holds.
            let al = self.fd.registers().regs.rax as u8;
            self.fd.port_data().for_each(|data| data.fill(al));
            self.unfinished = self.fd.run(true)?.is_unfinished();
        }
        let rdpmc = self.trap.cause(&mut self.fd);
        if let Some(rdpmc) = &rdpmc {
            self.locate(processor, rdpmc.rip);
        }
        self.collect(processor);
        match rdpmc {
            Some(rdpmc) if rdpmc.is_single_stepped() => {
                rdpmc.unwind(&mut self.fd);
                self.interruptible = false;
                self.ask_to_step();
            }
            Some(rdpmc) if let Some(value) = processor.rdpmc(rdpmc.counter) => {
                rdpmc.unwind(&mut self.fd);
                rdpmc.finish(&mut self.fd, value);
                self.add_back_in(rdpmc.user, processor, None);
                self.interruptible = Rflags(self.fd.registers().regs.rflags).has(Rflags::IF);
            }
            _ => {
                self.fd.registers().regs.rip = handler;
                self.fd.kvm.set_sync_dirty_reg(SyncReg::Register);
                self.ask_to_step();
            }
        }
        self.follow_pmu(processor);
        Ok(())
    }

    /// Counts the instruction that caused this exit.
    fn add_back(&mut self, processor: &mut Processor, access: Option<Quantity>) {
        let user = self.fd.registers().sregs.ss.dpl != 0;
        self.add_back_in(user, processor, access);
    }

    fn add_back_in(&mut self, user: bool, processor: &mut Processor, access: Option<Quantity>) {
        if self.counters.add_back(&mut processor.pmu, user, access) {
            processor.pass_on(self.shared.devices().board.apic(self.number));
        }
    }

    fn triple_fault(&mut self) -> Outcome {
        let (cpu, registers) = (self.number, self.fd.registers());
        // SVM leaves the processor's state undefined, so KVM has reset it.
        let reset = registers.regs.rip == RESET_IP && !Cr0(registers.sregs.cr0).has(Cr0::PE);
        Outcome::TripleFault { cpu, rip: (!reset).then_some(registers.regs.rip) }
    }
}
