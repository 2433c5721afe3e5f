//! The slow path of an access by translated code.

use x86::{Linear, Physical};

use super::layout::WIDE_MISS;
use crate::core::Core;
use crate::memory::Intent;

/// What an access that has missed is to do.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Need {
    Load,
    Store,
    /// Its bytes are known, and are in `Frame::bounce`.
    StoreOfBounce,
}

/// The host address of the access that missed, or 0 if the interpreter must make it.
pub(super) extern "sysv64" fn reach(core: &mut Core, need: Need) -> usize {
    let write = need != Need::Load;
    let size = usize::from(core.frame.miss_size & !WIDE_MISS);
    let (linear, privilege) = (core.frame.miss_address, core.arch.privilege());
    let host = if core.is_watched(linear, size as u64, write) {
        None
    } else if size <= linear.left_in_page() {
        let physical = core.data_address(linear, write, privilege).ok();
        physical.and_then(|physical| in_ram(core, physical, size, write))
    } else {
        reach_two_pages(core, linear, size, need)
    };
    host.unwrap_or(0)
}

fn in_ram(core: &Core, physical: Physical, size: usize, write: bool) -> Option<usize> {
    core.ram.host_address(physical).filter(|_| !(write && core.ram.holds_code(physical, size)))
}

/// A run of pushes would reach the second page first, so neither is walked here.
fn reach_two_pages(core: &mut Core, linear: Linear, size: usize, need: Need) -> Option<usize> {
    let (in_page, write) = (linear.left_in_page(), need != Need::Load);
    let next = linear + in_page as u64;
    if core.arch.bitness() != 64 && next != next.wrapped_to_32_bits() {
        return None;
    }
    let mut piece = |at, size| {
        let intent = if write { Intent::Write } else { Intent::Read };
        let physical = core.tlb.physical(at, intent, core.arch.privilege())?;
        if write {
            core.ram.will_write(physical);
        }
        Some((physical, in_ram(core, physical, size, write)?))
    };
    let ((first, host), (second, next_host)) =
        (piece(linear, in_page)?, piece(next, size - in_page)?);
    if next_host == host + in_page {
        return Some(host);
    }
    // A trace takes its physical addresses from the host's.
    if need == Need::Store || core.run.limits.trace_accesses {
        return None;
    }
    let (head, tail) = core.frame.bounce.0[..size].split_at_mut(in_page);
    for (physical, bytes) in [(second, tail), (first, head)] {
        if write { core.ram.write(physical, bytes) } else { core.ram.read(physical, bytes) }
    }
    Some(core.frame.bounce.0.as_mut_ptr().expose_provenance())
}
