//! The control instructions, and the images of the x87 state that they move to and from memory.
//! The selectors of the last instruction and operand are saved as zero, as on recent Intel CPUs.

use x86::xsave::{MXCSR, XMM};
use x86::{Cr0, Fpu};

use super::extended::{Class, Extended};
use super::words::{BUSY, CONTROL_FIXED, ES, EXCEPTIONS, INFINITY_CONTROL, PC, RC, SF};
use super::{FloatUnit, require_available, require_no_exception, require_ready};
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{MEMORY, Op};

/// An environment has seven fields, of two or four bytes each.
const FIELDS: usize = 7;
const STACK_BYTES: usize = 8 * Extended::BYTES;
const LARGEST_IMAGE: usize = 4 * FIELDS + STACK_BYTES;
const OPCODE_MASK: u32 = 0x7FF;

/// Values in the full tag word.
const VALID: u32 = 0;
const ZERO: u32 = 1;
const SPECIAL: u32 = 2;
const EMPTY: u32 = 3;

const FXSAVE_BYTES: usize = 512;

impl FloatUnit {
    /// Unmasking a flag that is set makes its exception pending.
    pub(in crate::exec) fn set_control(&mut self, control: u16) {
        self.control = control & (EXCEPTIONS | PC | RC | INFINITY_CONTROL) | CONTROL_FIXED;
        self.summarize();
    }

    fn initialize(&mut self) {
        self.0 =
            Fpu { ymm: self.ymm, registers: self.registers, mxcsr: self.mxcsr, ..Fpu::default() };
    }

    fn full_tags(&self) -> u32 {
        let tag = |i: usize| match Extended::from_bits(self.registers[i]).class() {
            _ if self.tags >> i & 1 == 0 => EMPTY,
            Class::Normal => VALID,
            Class::Zero => ZERO,
            _ => SPECIAL,
        };
        (0..8).map(|i| tag(i) << (2 * i)).sum()
    }

    /// The fields of the 32-bit layout. Those of the 16-bit layout are their low halves.
    fn environment(&self, protected: bool) -> [u32; FIELDS] {
        let word = |value: u32| 0xFFFF_0000 | value;
        let [control, status, opcode] =
            [self.control, self.status, self.last_opcode].map(u32::from);
        let (ip, dp) = (self.last_ip as u32, self.last_dp as u32);
        let [a, b, c, d] = if protected {
            [ip, opcode << 16, dp, word(0)]
        } else {
            [word(ip), ip >> 16 << 12 | opcode, word(dp), dp >> 16 << 12]
        };
        [word(control), word(status), word(self.full_tags()), a, b, c, d]
    }

    fn set_environment(&mut self, fields: [u32; FIELDS], protected: bool) {
        let [control, status, tags, a, b, c, d] = fields;
        let join = |low: u32, high: u32| low & 0xFFFF | high >> 12 << 16;
        let (ip, opcode, dp) =
            if protected { (a, b >> 16, c) } else { (join(a, b), b, join(c, d)) };
        (self.last_ip, self.last_dp) = (ip.into(), dp.into());
        self.last_opcode = (opcode & OPCODE_MASK) as u16;
        self.tags = (0..8).map(|i| u8::from(tags >> (2 * i) & EMPTY != EMPTY) << i).sum();
        self.status = status as u16;
        self.set_control(control as u16);
    }
}

/// WAIT.
pub fn wait(core: &mut Core, _: &Op) -> Result {
    let switched = Cr0::MP | Cr0::TS;
    require(!core.arch.sys.cr0.has(switched), Fault::DeviceNotAvailable)?;
    require_no_exception(core)
}

/// FNENI, FNDISI and FNSETPM, which meant something to the 8087 and 80287.
pub fn obsolete(core: &mut Core, _: &Op) -> Result {
    require_available(core)
}

/// FNINIT.
pub fn initialize(core: &mut Core, _: &Op) -> Result {
    require_available(core)?;
    core.arch.fpu.initialize();
    Ok(())
}

/// FNCLEX.
pub fn clear_exceptions(core: &mut Core, _: &Op) -> Result {
    require_available(core)?;
    core.arch.fpu.status &= !(EXCEPTIONS | SF | ES | BUSY);
    Ok(())
}

/// FLDCW.
pub fn load_control(core: &mut Core, op: &Op) -> Result {
    require_ready(core)?;
    let control = core.load(op)?;
    core.arch.fpu.set_control(control);
    Ok(())
}

/// FNSTCW.
pub fn store_control(core: &mut Core, op: &Op) -> Result {
    require_available(core)?;
    core.store(op, core.arch.fpu.control)
}

/// FNSTSW.
pub fn store_status(core: &mut Core, op: &Op) -> Result {
    require_available(core)?;
    if op.dst == MEMORY {
        return core.store(op, core.arch.fpu.status);
    }
    core.arch.set_gpr::<u16>(op.dst, core.arch.fpu.status.into());
    Ok(())
}

/// The size of a field, and of the whole operand, which [`Op::aux`] holds.
fn layout(op: &Op) -> (usize, usize) {
    let size = usize::from(op.aux);
    (size % STACK_BYTES / FIELDS, size)
}

/// FNSTENV and FNSAVE.
pub fn save(core: &mut Core, op: &Op) -> Result {
    require_available(core)?;
    let (width, size) = layout(op);
    let mut image = [0; LARGEST_IMAGE];
    let (environment, stack) = image[..size].split_at_mut(width * FIELDS);
    let fields = core.arch.fpu.environment(core.arch.protected_mode());
    for (bytes, field) in environment.chunks_mut(width).zip(fields) {
        bytes.copy_from_slice(&field.to_le_bytes()[..width]);
    }
    for (bytes, i) in stack.as_chunks_mut().0.iter_mut().zip(0..) {
        *bytes = core.arch.fpu.contents(i).to_bytes();
    }
    core.store_bytes(op, &image[..size])?;
    if size > STACK_BYTES {
        core.arch.fpu.initialize();
    } else {
        core.arch.fpu.set_control(core.arch.fpu.control | EXCEPTIONS);
    }
    Ok(())
}

/// FLDENV and FRSTOR.
pub fn restore(core: &mut Core, op: &Op) -> Result {
    require_ready(core)?;
    let (width, size) = layout(op);
    let mut image = [0; LARGEST_IMAGE];
    core.load_bytes(op, &mut image[..size])?;
    let (environment, stack) = image[..size].split_at(width * FIELDS);
    let fields = std::array::from_fn(|i| {
        let mut field = [0; 4];
        field[..width].copy_from_slice(&environment[i * width..][..width]);
        u32::from_le_bytes(field)
    });
    core.arch.fpu.set_environment(fields, core.arch.protected_mode());
    for (i, &bytes) in stack.as_chunks().0.iter().enumerate() {
        let physical = core.arch.fpu.physical(i);
        core.arch.fpu.registers[physical] = Extended::from_bytes(bytes).to_bits();
    }
    Ok(())
}

/// In an image without 64-bit pointers, their upper halves give way to selectors.
pub fn narrow_pointers(image: &mut [u8]) {
    image[12..16].fill(0);
    image[20..24].fill(0);
}

/// How many vector registers an image has in this mode.
pub fn vector_count(core: &Core) -> usize {
    if core.arch.bitness() == 64 { 16 } else { 8 }
}

/// FXSAVE, or with `WIDE` pointers FXSAVE64.
pub fn fxsave<const WIDE: bool>(core: &mut Core, op: &Op) -> Result {
    require_available(core)?;
    let linear = core.aligned_address(op, FXSAVE_BYTES, true)?;
    core.probe_write(linear, FXSAVE_BYTES)?;
    let mut image = core.arch.fpu.to_fxsave();
    if !WIDE {
        narrow_pointers(&mut image);
    }
    core.write_bytes(linear, &image[..XMM.start + 16 * vector_count(core)])
}

/// FXRSTOR, or with `WIDE` pointers FXRSTOR64.
pub fn fxrstor<const WIDE: bool>(core: &mut Core, op: &Op) -> Result {
    require_available(core)?;
    let mut image = [0; FXSAVE_BYTES];
    core.read_bytes(core.aligned_address(op, FXSAVE_BYTES, false)?, &mut image)?;
    let mxcsr = u32::from_le_bytes(image[MXCSR].as_chunks().0[0]);
    require(mxcsr & !x86::mxcsr::WRITABLE == 0, GP)?;
    if !WIDE {
        narrow_pointers(&mut image);
    }
    let mut fpu = FloatUnit(Fpu::from_fxsave(&image));
    let count = vector_count(core);
    for (i, (new, old)) in fpu.ymm.iter_mut().zip(core.arch.fpu.ymm).enumerate() {
        *new = if i < count { [new[0], old[1]] } else { old };
    }
    fpu.set_control(fpu.control);
    core.arch.fpu = fpu;
    Ok(())
}
