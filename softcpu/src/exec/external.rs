//! The instructions that reach outside the CPU: ports, MSRs, CPUID, counters, random numbers, the
//! trace and waiting.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::{RAX, RBX, RCX, RDX};
use x86::{Cr4, Linear, Msr, Sreg};

use super::place::{First, Source};
use super::{alone, operand_size};
use crate::core::Core;
use crate::exit::{Reply, Request};
use crate::fault::{Fault, GP, Result, require};
use crate::nested::{Cause, Io};
use crate::op::{Handler, IMMEDIATE, Op};
use crate::retired::Effect;
use crate::status::Status;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let handler: Handler = match instruction.mnemonic() {
        In => sized!(operand_size(instruction, 0), port_in),
        Out => sized!(operand_size(instruction, 1), port_out),
        Cpuid => cpuid,
        Rdmsr => rdmsr,
        Wrmsr => wrmsr,
        Rdpmc => rdpmc,
        Rdtsc => |core, _| read_tsc(core, Rdtsc),
        Rdtscp => rdtscp,
        Rdpid => return Some(rdpid),
        Rdfsbase => return Some(sized!(operand_size(instruction, 0), read_base, true)),
        Rdgsbase => return Some(sized!(operand_size(instruction, 0), read_base, false)),
        Wrfsbase => return Some(sized!(operand_size(instruction, 0), write_base, true)),
        Wrgsbase => return Some(sized!(operand_size(instruction, 0), write_base, false)),
        Rdrand | Rdseed => sized!(operand_size(instruction, 0), random),
        Ptwrite => sized!(operand_size(instruction, 0), ptwrite),
        Hlt => hlt,
        Pause => pause,
        _ => return None,
    };
    Some(alone(op, handler))
}

pub(super) fn begin_io(core: &mut Core, io: Io) -> Result {
    check_port(core, io.port, io.size)?;
    core.intercept(Cause::Io(io))
}

fn check_port(core: &mut Core, port: u16, size: u8) -> Result {
    if core.arch.cpl() <= core.arch.rflags.iopl() && !core.arch.is_virtual_8086() {
        return Ok(());
    }
    let tss = core.arch.sys.tr;
    let mut read = |offset: u64| {
        require(offset < tss.limit.into(), GP)?;
        core.read_system::<u16>(Linear(tss.base) + offset)
    };
    let bitmap = read(x86::tss::IO_MAP_BASE)?;
    let denied = read(u64::from(bitmap) + u64::from(port / 8))? >> (port % 8);
    require(denied & ((1 << size) - 1) == 0, GP)
}

pub(super) fn read_port<T: Word>(core: &mut Core, port: u16) -> Result<u64> {
    core.ask_value(Request::PortRead { port, size: T::BYTES as u8 })
}

pub(super) fn write_port<T: Word>(core: &mut Core, port: u16, value: u64) -> Result {
    core.ask(Request::PortWrite { port, size: T::BYTES as u8, value: value as u32 }).map(drop)
}

fn permitted_port<T: Word>(core: &mut Core, op: &Op, is_in: bool) -> Result<u16> {
    let operand = if is_in { op.src } else { op.dst };
    let port = if operand == IMMEDIATE { op.imm } else { core.arch.regs[RDX] } as u16;
    begin_io(core, Io { port, size: T::BYTES as u8, is_in, is_string: false, repeats: false })?;
    Ok(port)
}

fn port_in<T: Word>(core: &mut Core, op: &Op) -> Result {
    let port = permitted_port::<T>(core, op, true)?;
    let value = read_port::<T>(core, port)?;
    core.arch.set_gpr::<T>(RAX as u8, value);
    Ok(())
}

fn port_out<T: Word>(core: &mut Core, op: &Op) -> Result {
    let port = permitted_port::<T>(core, op, false)?;
    write_port::<T>(core, port, core.arch.gpr::<T>(RAX as u8))
}

fn cpuid(core: &mut Core, _: &Op) -> Result {
    require(!core.arch.sys.cpuid_faulting || !core.arch.privilege().is_user(), GP)?;
    core.intercept_instruction(Mnemonic::Cpuid)?;
    let request = Request::Cpuid {
        leaf: core.arch.regs[RAX] as u32,
        subleaf: core.arch.regs[RCX] as u32,
        osxsave: core.arch.sys.cr4.has(Cr4::OSXSAVE),
        xcr0: core.arch.sys.xcr0,
    };
    let values = if let Reply::Cpuid(values) = core.ask(request)? { values } else { [0; 4] };
    for (register, value) in [RAX, RBX, RCX, RDX].into_iter().zip(values) {
        core.arch.regs[register] = value.into();
    }
    Ok(())
}

pub(super) fn set_edx_eax(core: &mut Core, value: u64) -> Result {
    core.arch.regs[RAX] = value & u32::MASK;
    core.arch.regs[RDX] = value >> 32;
    Ok(())
}

fn rdmsr(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    core.intercept_instruction(Mnemonic::Rdmsr)?;
    let msr = Msr(core.arch.regs[RCX] as u32);
    let offset = if msr == Msr::IA32_TIME_STAMP_COUNTER { core.tsc_offset() } else { 0 };
    let value = core.read_msr(msr)?;
    set_edx_eax(core, value.wrapping_add(offset))
}

fn wrmsr(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    core.intercept_instruction(Mnemonic::Wrmsr)?;
    core.write_msr(
        Msr(core.arch.regs[RCX] as u32),
        core.arch.regs[RDX] << 32 | core.arch.regs[RAX] & u32::MASK,
    )
}

fn rdpmc(core: &mut Core, _: &Op) -> Result {
    require(!core.arch.privilege().is_user() || core.arch.sys.cr4.has(Cr4::PCE), GP)?;
    core.intercept_instruction(Mnemonic::Rdpmc)?;
    let value = core.ask_value(Request::Rdpmc { counter: core.arch.regs[RCX] as u32 })?;
    set_edx_eax(core, value)
}

fn read_tsc(core: &mut Core, mnemonic: Mnemonic) -> Result {
    require(!core.arch.privilege().is_user() || !core.arch.sys.cr4.has(Cr4::TSD), GP)?;
    core.intercept_instruction(mnemonic)?;
    let is_modelled = core.run.has_observer || core.run.limits.footprints;
    let tsc = if is_modelled { core.ask_value(Request::Tsc)? } else { core.records.tsc() };
    set_edx_eax(core, tsc.wrapping_add(core.tsc_offset()))
}

fn rdtscp(core: &mut Core, _: &Op) -> Result {
    require(core.has_tsc_aux(), Fault::InvalidOpcode)?;
    read_tsc(core, Mnemonic::Rdtscp)?;
    core.arch.regs[RCX] = core.arch.sys.tsc_aux & u32::MASK;
    Ok(())
}

fn rdpid(core: &mut Core, op: &Op) -> Result {
    require(core.has_tsc_aux(), Fault::InvalidOpcode)?;
    core.arch.set_gpr::<u32>(op.dst, core.arch.sys.tsc_aux);
    Ok(())
}

/// The base of FS or GS, if the system lets instructions at it.
fn base<const FS: bool>(core: &mut Core) -> Result<&mut u64> {
    require(core.arch.sys.cr4.has(Cr4::FSGSBASE), Fault::InvalidOpcode)?;
    Ok(&mut core.arch.sys.segments[if FS { Sreg::FS } else { Sreg::GS }].base)
}

fn read_base<T: Word, const FS: bool>(core: &mut Core, op: &Op) -> Result {
    let value = *base::<FS>(core)?;
    core.arch.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_base<T: Word, const FS: bool>(core: &mut Core, op: &Op) -> Result {
    let value = core.arch.gpr::<T>(op.dst);
    let base = base::<FS>(core)?;
    require(Linear(value).is_canonical(), GP)?;
    *base = value;
    core.records.switched |= FS && !core.arch.privilege().is_user();
    Ok(())
}

/// RDRAND and RDSEED, which never run dry.
fn random<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = core.ask_value(Request::Random)?;
    core.arch.set_gpr::<T>(op.dst, value);
    core.arch.status = Status(Status::CF);
    Ok(())
}

fn ptwrite<T: Word>(core: &mut Core, op: &Op) -> Result {
    let payload = First::read::<T>(core, op)?;
    core.records.effect = Some(Effect::Ptwrite { payload, size: T::BYTES });
    Ok(())
}

fn hlt(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    core.intercept_instruction(Mnemonic::Hlt)?;
    core.arch.sys.halted = true;
    Ok(())
}

fn pause(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Pause)?;
    core.flight.paused = true;
    Ok(())
}
