//! Points every memory access of a case into the window, or at an address that is sure to fault.
//! This is what keeps a case away from the test's own memory on the host.

use iced_x86::{CodeSize, InstructionInfoFactory, Mnemonic, OpKind, Register, UsedMemory};
use x86::Sreg;

use crate::case::Case;
use crate::layout::*;
use crate::values::Values;
use crate::xsave;

pub const NON_CANONICAL: u64 = 0x8000_0000_0000_0000;

#[derive(Default)]
pub struct Aim {
    /// A bit for each general register whose value is settled.
    pinned: u16,
}

impl Aim {
    pub fn pin(&mut self, case: &mut Case, register: Register, value: u64) {
        case.context.set(register, value);
        self.pinned |= 1 << register.full_register().number();
    }

    fn is_free(&self, register: Register) -> bool {
        register.is_gpr() && self.pinned & 1 << register.full_register().number() == 0
    }

    /// The linear addresses that the instruction accesses, unless one could not be made safe.
    pub fn memory(&mut self, case: &mut Case, values: &mut Values) -> Option<Vec<u64>> {
        let mut factory = InstructionInfoFactory::new();
        let mut accesses = factory.info(&case.instruction).used_memory().to_vec();
        // The stack goes first, since nothing but RSP can move it.
        accesses.sort_by_key(|access| is_operand(case, access));
        for access in &accesses {
            self.point(case, access, values);
        }
        let mut addresses = Vec::new();
        for access in factory.info(&case.instruction).used_memory() {
            let linear = linear(case, access);
            if is_operand(case, access) {
                case.operand = Some(linear);
            }
            addresses.push(is_safe(case, linear).then_some(linear)?);
        }
        (!copies_onto_an_alias(case, &addresses)).then_some(addresses)
    }

    fn point(&mut self, case: &mut Case, access: &UsedMemory, values: &mut Values) {
        let (base, index) = (access.base(), access.index());
        let by_base = self.is_free(base) && base.full_register() != index.full_register();
        let wide = access.address_size() == CodeSize::Code64;
        let relative = case.instruction.is_ip_rel_memory_operand() && !by_base;
        let window = match values.rng.u32(..64) {
            _ if wide && relative => case.context.rip - case.code_offset(),
            0 if wide && by_base => NON_CANONICAL,
            1..32 if wide && (by_base || case.displacement_size() == 8) => HIGH_WINDOW,
            _ => LOW_WINDOW,
        };
        let target = window + offset(case, window == NON_CANONICAL, values);
        if by_base {
            let distance = target.wrapping_sub(linear(case, access));
            self.pin(case, base, case.context.get(base).wrapping_add(distance));
        } else if is_operand(case, access) {
            for register in [base, index] {
                if self.is_free(register) {
                    self.pin(case, register, values.rng.i64(-0x400..0x400) as u64);
                }
            }
            case.add_to_displacement(target.wrapping_sub(linear(case, access)));
        }
    }
}

/// Whether this is the access that the ModRM byte or an absolute address describes.
fn is_operand(case: &Case, access: &UsedMemory) -> bool {
    let instruction = &case.instruction;
    let base = if instruction.is_ip_rel_memory_operand() {
        Register::None
    } else {
        instruction.memory_base()
    };
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && (access.base(), access.index()) == (base, instruction.memory_index())
        && access.memory_size() == instruction.memory_size()
}

fn linear(case: &Case, access: &UsedMemory) -> u64 {
    let value = |register: Register, _, _| match register {
        _ if register.is_segment_register() => {
            Some(case.segment_base(Sreg::ALL[register.number()]))
        }
        // A gather's indexes are chosen later, as distances from this address.
        _ if register.is_vector_register() => Some(0),
        _ => Some(case.context.get(register)),
    };
    let linear = access.virtual_address(0, value).expect("every register has a value");
    if case.bitness == 64 { linear } else { linear & 0xFFFF_FFFF }
}

/// Mostly in the writable pages, and often across the end of a page or a segment.
fn offset(case: &Case, aligned: bool, values: &mut Values) -> u64 {
    let size = case.instruction.memory_size().size().max(8) as u64;
    let reach = if case.repeat_counter().is_some() { 100 } else { size };
    let near = |edge: u64, values: &mut Values| values.rng.u64(edge - reach..=edge + reach / 2);
    let offset = match values.rng.u32(..16) {
        0 => near(values.pick(&[DATA.start, READ_ONLY, DATA.end]), values),
        1 => values.rng.u64(DATA.start - PAGE / 2..DATA.end + PAGE / 2),
        2..5 => near(MIDDLE, values),
        _ => values.rng.u64(DATA.start..READ_ONLY),
    };
    let aligned = aligned || is_locked(case) || values.rng.u32(..8) < if size < 16 { 2 } else { 7 };
    let alignment = match size {
        _ if xsave::is_member(case.instruction.code()) => values.pick(&[64, 64, 64, 64, 64, 16]),
        _ if !aligned => 1,
        32 => values.pick(&[32, 32, 32, 16]),
        _ => 16,
    };
    offset & !(alignment - 1)
}

/// Fast strings tell an overlap by the linear addresses, so Zen 5 misses one between the two windows.
fn copies_onto_an_alias(case: &Case, addresses: &[u64]) -> bool {
    let stores = case.instruction.op0_kind() == OpKind::MemoryESRDI;
    let is_apart = matches!(addresses, [one, other] if one.abs_diff(*other) >= WINDOW_SIZE);
    let are_mapped = addresses.iter().all(|&linear| window_offset(linear).is_some());
    case.repeat_counter().is_some() && stores && is_apart && are_mapped
}

fn is_locked(case: &Case) -> bool {
    case.instruction.has_lock_prefix() || case.instruction.mnemonic() == Mnemonic::Xchg
}

/// No instruction strays further from such an address than the unmapped space around the window.
fn is_safe(case: &Case, linear: u64) -> bool {
    // Hosts punish or forbid a locked access that spans two cache lines.
    let size = case.instruction.memory_size().size().max(1) as u64;
    let split_lock = is_locked(case) && !linear.is_multiple_of(size);
    let near_data = |offset| (DATA.start - PAGE..DATA.end + PAGE).contains(&offset);
    !split_lock
        && (window_offset(linear).is_some_and(near_data)
            || near_data(linear.wrapping_sub(NON_CANONICAL)))
}
