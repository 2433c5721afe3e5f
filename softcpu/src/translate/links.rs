//! The direct jumps that have been pointed at a region in another page.
//!
//! They are kept so that they can be cut when another page takes that address, and so find its
//! region. A jump within a page needs no record, since both ends die together.

use super::arena::Arena;

/// A jump can be pointed at any number of regions in turn, so the arena does not bound the links.
const MAX_LINKS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Jump {
    /// Where it ends.
    pub site: u32,
    /// Where it goes while it is not linked.
    pub stub: u32,
}

/// The jumps to one region. It is one more than the place of the last.
#[derive(Clone, Copy, Default)]
pub(super) struct Chain(u32);

#[derive(Default)]
pub(super) struct Links(Vec<(Jump, Chain)>);

impl Links {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_LINKS
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, arena: &mut Arena, chain: &mut Chain, jump: Jump, entry: usize) {
        arena.patch_jump(jump.site as usize, entry);
        self.0.push((jump, *chain));
        *chain = Chain(self.0.len() as u32);
    }

    pub fn cut(&self, arena: &mut Arena, chain: &mut Chain) {
        while let Some(place) = chain.0.checked_sub(1) {
            let jump;
            (jump, *chain) = self.0[place as usize];
            arena.patch_jump(jump.site as usize, jump.stub as usize);
        }
    }
}
