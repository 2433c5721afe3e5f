//! VMX's instructions (SDM 3C, "VMX Instruction Reference").

use iced_x86::{Instruction, Mnemonic};
use x86::vmx::{EptPointer, InstructionError};
use x86::{Cr4, Linear, Physical};

use super::alone;
use super::place::{First, Second, Source, Target};
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::nested::{Pending, Vmcs, capabilities};
use crate::op::{Handler, Op};
use crate::status::Status;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let handler: Handler = match instruction.mnemonic() {
        Vmxon => vmxon,
        Vmxoff => vmxoff,
        Vmclear => vmclear,
        Vmptrld => vmptrld,
        Vmptrst => vmptrst,
        Vmread => sized!(instruction.op1_register().size(), vmread),
        Vmwrite => sized!(instruction.op0_register().size(), vmwrite),
        Vmlaunch => |core, _| enter(core, Vmlaunch),
        Vmresume => |core, _| enter(core, Vmresume),
        Vmcall => vmcall,
        Invept => sized!(instruction.op0_register().size(), invept),
        Invvpid => sized!(instruction.op0_register().size(), invvpid),
        Vmfunc => super::invalid_opcode,
        _ => return None,
    };
    Some(alone(op, handler))
}

/// How an instruction ends, if it does not fault.
type Outcome = std::result::Result<(), InstructionError>;

fn fail_unless(condition: bool, error: InstructionError) -> Outcome {
    if condition { Ok(()) } else { Err(error) }
}

fn finish(core: &mut Core, outcome: Outcome) -> Result {
    match outcome {
        Ok(()) => core.arch.status = Status::default(),
        Err(error) => core.fail_vmx_instruction(error),
    }
    Ok(())
}

/// VMfailInvalid.
fn fail_with_no_vmcs(core: &mut Core) -> Result {
    core.arch.status = Status(Status::CF);
    Ok(())
}

/// The checks of mode and privilege, between which a guest exits.
fn begin_if(core: &mut Core, is_enabled: bool, mnemonic: Mnemonic) -> Result {
    let is_compatibility_mode = core.arch.long_mode() && core.arch.bitness() != 64;
    let is_defined = is_enabled && core.arch.protected_mode() && !is_compatibility_mode;
    require(is_defined, Fault::InvalidOpcode)?;
    core.intercept_instruction(mnemonic)?;
    core.arch.require_ring_0()
}

fn begin(core: &mut Core, mnemonic: Mnemonic) -> Result {
    begin_if(core, core.arch.sys.nested.vmxon_region.is_some(), mnemonic)
}

fn vmxon(core: &mut Core, op: &Op) -> Result {
    begin_if(core, core.arch.sys.cr4.has(Cr4::VMXE), Mnemonic::Vmxon)?;
    if core.arch.sys.nested.vmxon_region.is_some() {
        return finish(core, Err(InstructionError::VmxonInRoot));
    }
    require(core.arch.sys.cr0.has(capabilities::FIXED_CR0), GP)?;
    let region = Physical(core.load(op)?);
    if !region.is_frame() || !Vmcs::has_revision(&core.ram, region) {
        return fail_with_no_vmcs(core);
    }
    switch(core, Some(region))
}

fn vmxoff(core: &mut Core, _: &Op) -> Result {
    begin(core, Mnemonic::Vmxoff)?;
    switch(core, None)
}

fn switch(core: &mut Core, region: Option<Physical>) -> Result {
    let nested = &mut core.arch.sys.nested;
    (nested.vmxon_region, nested.current_vmcs) = (region, None);
    core.flight.crossing = Some(Pending::Switch);
    finish(core, Ok(()))
}

fn vmclear(core: &mut Core, op: &Op) -> Result {
    begin(core, Mnemonic::Vmclear)?;
    let address = Physical(core.load(op)?);
    let nested = &mut core.arch.sys.nested;
    let is_other = nested.vmxon_region != Some(address);
    let outcome = fail_unless(address.is_frame(), InstructionError::VmclearAddress)
        .and(fail_unless(is_other, InstructionError::VmclearOfVmxonRegion));
    if outcome.is_ok() {
        nested.current_vmcs.take_if(|current| *current == address);
        Vmcs::set_launched(&mut core.ram, address, false);
    }
    finish(core, outcome)
}

fn vmptrld(core: &mut Core, op: &Op) -> Result {
    begin(core, Mnemonic::Vmptrld)?;
    let address = Physical(core.load(op)?);
    let nested = &mut core.arch.sys.nested;
    let is_other = nested.vmxon_region != Some(address);
    let is_ours = Vmcs::has_revision(&core.ram, address);
    let outcome = fail_unless(address.is_frame(), InstructionError::VmptrldAddress)
        .and(fail_unless(is_other, InstructionError::VmptrldOfVmxonRegion))
        .and(fail_unless(is_ours, InstructionError::VmptrldRevision));
    if outcome.is_ok() {
        nested.current_vmcs = Some(address);
    }
    finish(core, outcome)
}

fn vmptrst(core: &mut Core, op: &Op) -> Result {
    begin(core, Mnemonic::Vmptrst)?;
    core.store(op, core.arch.sys.nested.current_vmcs.map_or(u64::MAX, |address| address.0))?;
    finish(core, Ok(()))
}

fn vmread<T: Word>(core: &mut Core, op: &Op) -> Result {
    begin(core, Mnemonic::Vmread)?;
    let Some(block) = core.arch.sys.nested.current_vmcs else { return fail_with_no_vmcs(core) };
    let Some((field, shift)) = Vmcs::decode(core.arch.gpr::<T>(op.src)) else {
        return finish(core, Err(InstructionError::UnsupportedField));
    };
    First::write::<T>(core, op, Vmcs::read_field(&core.ram, block, field) >> shift)?;
    finish(core, Ok(()))
}

fn vmwrite<T: Word>(core: &mut Core, op: &Op) -> Result {
    begin(core, Mnemonic::Vmwrite)?;
    let Some(block) = core.arch.sys.nested.current_vmcs else { return fail_with_no_vmcs(core) };
    let value = Second::read::<T>(core, op)?;
    let outcome = match Vmcs::decode(core.arch.gpr::<T>(op.dst)) {
        None => Err(InstructionError::UnsupportedField),
        Some((field, _)) if field.is_read_only() => Err(InstructionError::ReadOnlyField),
        Some((field, shift)) => {
            let kept = Vmcs::read_field(&core.ram, block, field) & !(u64::MAX << shift);
            Vmcs::write_field(&mut core.ram, block, field, value << shift | kept);
            Ok(())
        }
    };
    finish(core, outcome)
}

fn enter(core: &mut Core, mnemonic: Mnemonic) -> Result {
    begin(core, mnemonic)?;
    let Some(block) = core.arch.sys.nested.current_vmcs else { return fail_with_no_vmcs(core) };
    let error = match (mnemonic, Vmcs::is_launched(&core.ram, block)) {
        _ if core.flight.follows_ss => InstructionError::EntryAfterMovSs,
        (Mnemonic::Vmlaunch, true) => InstructionError::VmlaunchNotClear,
        (Mnemonic::Vmresume, false) => InstructionError::VmresumeNotLaunched,
        _ => {
            core.cross_next(Pending::VmEntry(block));
            return Ok(());
        }
    };
    finish(core, Err(error))
}

/// A guest exits in any mode.
fn vmcall(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Vmcall)?;
    begin(core, Mnemonic::Vmcall)?;
    finish(core, Err(InstructionError::VmcallInRoot))
}

/// The TLB has nothing of a guest while its host runs, so this and the next only check.
fn invept<T: Word>(core: &mut Core, op: &Op) -> Result {
    const SINGLE_CONTEXT: u64 = 1;
    const ALL_CONTEXTS: u64 = 2;
    begin(core, Mnemonic::Invept)?;
    let is_valid = match core.arch.gpr::<T>(op.dst) {
        SINGLE_CONTEXT => capabilities::takes(EptPointer(core.load::<u128>(op)? as u64)),
        ALL_CONTEXTS => core.load::<u128>(op).map(|_| true)?,
        _ => false,
    };
    finish(core, fail_unless(is_valid, InstructionError::InvalidOperand))
}

fn invvpid<T: Word>(core: &mut Core, op: &Op) -> Result {
    const ADDRESS: u64 = 0;
    const ALL_CONTEXTS: u64 = 2;
    begin(core, Mnemonic::Invvpid)?;
    let kind = core.arch.gpr::<T>(op.dst);
    let is_valid = kind <= ALL_CONTEXTS && {
        let descriptor = core.load::<u128>(op)?;
        let (vpid, address) = (descriptor as u64, Linear((descriptor >> 64) as u64));
        vpid >> 16 == 0
            && (kind == ALL_CONTEXTS || vpid != 0)
            && (kind != ADDRESS || address.is_canonical())
    };
    finish(core, fail_unless(is_valid, InstructionError::InvalidOperand))
}
