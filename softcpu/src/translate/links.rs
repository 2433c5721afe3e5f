//! Direct jumps between regions, which are patched in once both exist.
//!
//! A link within a page dies with the page. A link across pages first compares the code TLB's
//! frame with one that is patched in too, and is cut by making that comparison fail.

use x86::{PHYSICAL_BITS, Physical};

use super::arena::Arena;
use crate::blocks::AddressMap;

/// The comparison takes four bytes of the physical address, from this one on.
pub(super) const FRAME_BYTE: i32 = PHYSICAL_BITS as i32 / 8 - 4;
/// Those bytes of no page's address.
pub(super) const NO_PAGE: u32 = u32::MAX;
/// The bytes from the end of that comparison to the end of the jump.
pub(super) const FRAME_TO_JUMP: usize = 11;
/// A jump can be pointed at any number of frames in turn, so the arena does not bound the links.
const MAX_LINKS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Links {
    /// For each page, the frame comparisons that have been pointed at it.
    incoming: AddressMap<Physical, Vec<u32>>,
    count: usize,
}

impl Links {
    pub fn is_full(&self) -> bool {
        self.count == MAX_LINKS
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.count
    }

    /// Links the jump that ends at `site` to the region at `physical` in another page.
    pub fn across(&mut self, arena: &mut Arena, site: usize, physical: Physical, entry: usize) {
        if self.is_full() {
            return;
        }
        let (page, comparison) = (physical.page(), site - FRAME_TO_JUMP);
        arena.patch_jump(site, entry);
        if arena.patch(comparison, (page.0 >> (8 * FRAME_BYTE)) as u32) {
            let incoming = self.incoming.entry(page).or_default();
            if !incoming.contains(&(comparison as u32)) {
                incoming.push(comparison as u32);
                self.count += 1;
            }
        }
    }

    pub fn cut(&mut self, arena: &mut Arena, page: Physical) {
        for comparison in self.incoming.remove(&page).unwrap_or_default() {
            arena.patch(comparison as usize, NO_PAGE);
            self.count -= 1;
        }
    }
}
