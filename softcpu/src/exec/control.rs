//! Control and debug registers, and the TLB and cache instructions.

use iced_x86::{Instruction, Mnemonic};
use x86::{Attributes, Cr0, Cr4, Dr6, Dr7, Efer, Feature, Physical, Sreg};

use super::place::{First, Source, Target};
use super::{alone, operand_size};
use crate::core::Core;
use crate::exit::Request;
use crate::fault::{Fault, GP, Result, require};
use crate::nested::Cause;
use crate::op::{Handler, Op};
use crate::retired::Effect;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    let handler: Handler = match instruction.mnemonic() {
        Mov if second.is_cr() => return Some(sized!(first.size(), read_control)),
        Mov if first.is_cr() => sized!(second.size(), write_control),
        Mov if second.is_dr() => sized!(first.size(), read_debug),
        Mov if first.is_dr() => sized!(second.size(), write_debug),
        Smsw => sized!(operand_size(instruction, 0), smsw),
        Lmsw => lmsw,
        Clts => clts,
        Invlpg => invlpg,
        Invd => |core, _| privileged(core, Cause::Instruction(Invd)),
        Wbinvd | Wbnoinvd => |core, _| privileged(core, Cause::Instruction(Wbinvd)),
        _ => return None,
    };
    Some(alone(op, handler))
}

fn privileged(core: &mut Core, cause: Cause) -> Result {
    core.arch.require_ring_0()?;
    core.intercept(cause)
}

/// CR0 or CR4, as the guest of a VMX hypervisor reads it.
fn shadowed(core: &Core, number: u8, value: u64) -> u64 {
    let (mask, shadow) = core.host_owned(number);
    value & !mask | shadow & mask
}

/// What such a guest's write of `new` leaves there.
fn guarded(core: &Core, number: u8, old: u64, new: u64) -> u64 {
    let (mask, _) = core.host_owned(number);
    new & !mask | old & mask
}

fn read_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    privileged(core, Cause::ReadCr { number: op.src, gpr: op.dst })?;
    let value = match op.src {
        0 => shadowed(core, 0, core.arch.sys.cr0.0),
        2 => core.arch.sys.cr2,
        3 => core.arch.sys.cr3,
        4 => shadowed(core, 4, core.arch.sys.cr4.0),
        _ if let Some(value) = core.virtual_cr8() => value,
        _ => core.ask_value(Request::ReadCr8)?,
    };
    core.arch.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = core.arch.gpr::<T>(op.src);
    let is_legal = match op.dst {
        0 => is_legal_cr0(Cr0(value)),
        2 => true,
        3 => Physical(value).is_addressable(),
        4 => core.known_cr4().has(Cr4(value) & !core.arch.sys.cr4),
        _ => value < 16,
    };
    // SVM's intercepts come after such checks (APM 2, 15.9), and VMX's exits before them.
    require(is_legal || core.is_vmx_guest(), GP)?;
    privileged(core, Cause::WriteCr { number: op.dst, gpr: op.src, value })?;
    match op.dst {
        0 => write_own_cr0(core, Cr0(value))?,
        2 => core.arch.sys.cr2 = value,
        3 => {
            write_cr3(core, value)?;
            core.records.effect = Some(Effect::MoveToCr3);
        }
        4 => write_cr4(core, Cr4(guarded(core, 4, core.arch.sys.cr4.0, value)))?,
        _ => {
            require(is_legal, GP)?;
            if core.virtual_cr8().is_none() {
                core.ask(Request::WriteCr8 { value: value as u8 })?;
            }
            core.set_virtual_tpr(value);
        }
    }
    Ok(())
}

fn is_legal_cr0(value: Cr0) -> bool {
    let needs = |bit, other| !value.has(bit) || value.has(other);
    value.0 >> 32 == 0 && needs(Cr0::PG, Cr0::PE) && needs(Cr0::NW, Cr0::CD)
}

fn write_own_cr0(core: &mut Core, value: Cr0) -> Result {
    write_cr0(core, Cr0(guarded(core, 0, core.arch.sys.cr0.0, value.0)))
}

pub(crate) fn write_cr0(core: &mut Core, value: Cr0) -> Result {
    require(is_legal_cr0(value) && core.vmx_allows(value, core.arch.sys.cr4), GP)?;
    let changed = value ^ core.arch.sys.cr0;
    if changed.has_any(Cr0::PG | Cr0::CD | Cr0::NW) {
        core.load_pdptes(value, core.arch.sys.cr3, core.arch.sys.cr4)?;
    }
    if changed.has(Cr0::PG) && core.arch.sys.efer.has(Efer::LME) {
        let entering = value.has(Cr0::PG);
        require(!core.arch.sys.segments[Sreg::CS].has(Attributes::L), GP)?;
        require(!entering || core.arch.sys.cr4.has(Cr4::PAE), GP)?;
        core.arch.sys.efer = core.arch.sys.efer & !Efer::LMA | Efer::LMA.when(entering);
    }
    core.arch.sys.cr0 = value & Cr0::WRITABLE | Cr0::ET;
    if changed.has_any(Cr0::PG | Cr0::WP) {
        core.tlb.flush_all();
    }
    core.arch.mode_changed();
    Ok(())
}

pub(crate) fn write_cr3(core: &mut Core, value: u64) -> Result {
    require(Physical(value).is_addressable(), GP)?;
    core.load_pdptes(core.arch.sys.cr0, value, core.arch.sys.cr4)?;
    core.arch.sys.cr3 = value;
    if core.run.limits.footprints {
        core.gather_footprints();
    }
    core.records.switched = true;
    core.tlb.flush_local();
    Ok(())
}

pub(crate) fn write_cr4(core: &mut Core, value: Cr4) -> Result {
    let (cr0, changed) = (core.arch.sys.cr0, value ^ core.arch.sys.cr4);
    require(core.known_cr4().has(changed & value) && core.vmx_allows(cr0, value), GP)?;
    require(value.has(Cr4::PAE) || !core.arch.long_mode(), GP)?;
    if changed.has_any(Cr4::PSE | Cr4::PAE | Cr4::PGE) {
        core.load_pdptes(cr0, core.arch.sys.cr3, value)?;
        core.tlb.flush_all();
    }
    core.arch.sys.cr4 = value;
    Ok(())
}

impl Core {
    /// The bits that may be set.
    pub fn known_cr4(&self) -> Cr4 {
        Cr4::TSD
            | Cr4::DE
            | Cr4::PSE
            | Cr4::PAE
            | Cr4::MCE
            | Cr4::PGE
            | Cr4::PCE
            | Cr4::OSFXSR
            | Cr4::OSXMMEXCPT
            | (Cr4::VME | Cr4::PVI).when(self.features.has(Feature::VME))
            | Cr4::VMXE.when(self.features.has(Feature::VMX))
            | Cr4::FSGSBASE.when(self.features.has(Feature::FSGSBASE))
            | Cr4::OSXSAVE.when(self.features.has(Feature::XSAVE))
    }
}

fn smsw<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Smsw)?;
    First::write::<T>(core, op, shadowed(core, 0, core.arch.sys.cr0.0))
}

fn lmsw(core: &mut Core, op: &Op) -> Result {
    core.arch.require_ring_0()?;
    // SVM's intercept does not wait for the operand.
    if !core.is_vmx_guest() {
        core.intercept(Cause::Lmsw { word: 0, address: None })?;
    }
    let word = First::read::<u16>(core, op)?;
    let address = op.has_memory().then(|| core.unchecked_address(op.segment, core.offset(op)));
    core.intercept(Cause::Lmsw { word, address })?;
    write_own_cr0(core, core.arch.sys.cr0.with_status_word(word))
}

fn clts(core: &mut Core, _: &Op) -> Result {
    privileged(core, Cause::Instruction(Mnemonic::Clts))?;
    let old = core.arch.sys.cr0;
    core.arch.sys.cr0 = Cr0(guarded(core, 0, old.0, (old & !Cr0::TS).0));
    Ok(())
}

fn invlpg(core: &mut Core, op: &Op) -> Result {
    privileged(core, Cause::Invlpg(core.unchecked_address(op.segment, core.offset(op))))?;
    if let Ok(linear) = core.address(op, 1, false) {
        core.tlb.flush_page(linear);
    }
    Ok(())
}

/// The register that `number` names, if it may be touched. DR4 and DR5 are aliases.
fn debug_register(core: &mut Core, number: u8, gpr: u8, written: Option<u64>) -> Result<usize> {
    // VMX's exit comes before every check, and SVM's intercept after them all.
    let cause = Cause::MoveDr { number, gpr, write: written.is_some() };
    if core.is_vmx_guest() {
        core.intercept(cause)?;
    }
    core.arch.require_ring_0()?;
    let alias = matches!(number, 4 | 5);
    require(!alias || !core.arch.sys.cr4.has(Cr4::DE), Fault::InvalidOpcode)?;
    require(!core.arch.sys.dr7.has(Dr7::GD), Fault::GeneralDetect)?;
    require(number < 4 || written.is_none_or(|value| value >> 32 == 0), GP)?;
    core.intercept(cause)?;
    Ok(usize::from(if alias { number + 2 } else { number }))
}

fn read_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = match debug_register(core, op.src, op.dst, None)? {
        number @ 0..4 => core.arch.sys.dr[number],
        6 => core.arch.sys.dr6.0,
        _ => core.arch.sys.dr7.0,
    };
    core.arch.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = core.arch.gpr::<T>(op.src);
    match debug_register(core, op.dst, op.src, Some(value))? {
        number @ 0..4 => core.arch.sys.dr[number] = value,
        6 => core.arch.sys.dr6 = Dr6::written(value),
        _ => core.arch.sys.dr7 = Dr7::written(value),
    }
    core.breakpoints_changed();
    Ok(())
}
