//! SVM's instructions (APM 3, chapter 4).

use iced_x86::{Code, Instruction, Mnemonic};
use x86::Gpr::RAX;
use x86::{Efer, Physical};

use super::alone;
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::nested::{Pending, Vmcb};
use crate::op::{Handler, Op};
use crate::word::mask;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let handler: Handler = match instruction.mnemonic() {
        Vmrun => vmrun,
        Vmload => vmload,
        Vmsave => vmsave,
        Stgi => |core, _| begin(core, Stgi).map(|()| core.arch.sys.nested.gif_clear = false),
        Clgi => |core, _| begin(core, Clgi).map(|()| core.arch.sys.nested.gif_clear = true),
        // The TLB has nothing of another ASID, so all of it will do.
        Invlpga => |core, _| begin(core, Invlpga).map(|()| core.tlb.flush_all()),
        Vmmcall => |core, _| core.intercept_instruction(Vmmcall).and(Err(Fault::InvalidOpcode)),
        Skinit => super::invalid_opcode,
        _ => return None,
    };
    op.address_size = match instruction.code() {
        Code::Vmrunw | Code::Vmloadw | Code::Vmsavew => 2,
        Code::Vmrund | Code::Vmloadd | Code::Vmsaved => 4,
        _ => 8,
    };
    Some(alone(op, handler))
}

fn begin(core: &mut Core, mnemonic: Mnemonic) -> Result {
    require_svm(core)?;
    core.intercept_instruction(mnemonic)
}

fn require_svm(core: &Core) -> Result {
    let is_enabled = core.arch.sys.efer.has(Efer::SVME) && core.arch.protected_mode();
    require(is_enabled, Fault::InvalidOpcode)?;
    core.arch.require_ring_0()
}

/// The VMCB that rAX names.
fn block(core: &mut Core, op: &Op, mnemonic: Mnemonic) -> Result<Physical> {
    require_svm(core)?;
    let address = Physical(core.arch.regs[RAX] & mask(op.address_size));
    require(address.is_frame(), GP)?;
    core.intercept_instruction(mnemonic).map(|()| address)
}

fn vmrun(core: &mut Core, op: &Op) -> Result {
    let block = block(core, op, Mnemonic::Vmrun)?;
    require(core.arch.sys.nested.host_save_area != Physical(0), GP)?;
    core.cross_next(Pending::Vmrun(block));
    Ok(())
}

fn vmload(core: &mut Core, op: &Op) -> Result {
    let block = block(core, op, Mnemonic::Vmload)?;
    Vmcb::read(&core.ram, block).vmload(&mut core.arch.sys);
    Ok(())
}

fn vmsave(core: &mut Core, op: &Op) -> Result {
    let block = block(core, op, Mnemonic::Vmsave)?;
    let mut vmcb = Vmcb::read(&core.ram, block);
    vmcb.vmsave(&mut core.arch.sys);
    vmcb.write_back(&mut core.ram);
    Ok(())
}
