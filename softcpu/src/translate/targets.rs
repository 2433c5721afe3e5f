//! The table in which translated code looks up a jump to a computed address.

use crate::blocks::Key;

pub(super) const SLOT_BITS: u32 = 16;
pub(super) const MULTIPLIER: u32 = 0x9E37_79B1;

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct Slot {
    key: Key,
    code: usize,
}

const EMPTY: Slot = Slot { key: Key::NONE, code: 0 };

/// A key is in its own slot, or else in the other slot of that pair.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Pair([Slot; 2]);

pub(super) struct Targets(Box<[Pair]>);

impl Default for Targets {
    fn default() -> Self {
        Self(vec![Pair([EMPTY; 2]); 1 << (SLOT_BITS - 1)].into())
    }
}

impl Targets {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.iter().flat_map(|pair| &pair.0).filter(|slot| slot.key != Key::NONE).count()
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    #[inline(always)]
    fn pair(&mut self, key: Key) -> (&mut [Slot; 2], usize) {
        let slot = ((key.0 as u32).wrapping_mul(MULTIPLIER) >> (32 - SLOT_BITS)) as usize;
        (&mut self.0[slot / 2].0, slot % 2)
    }

    #[inline(always)]
    pub fn insert(&mut self, key: Key, code: usize) {
        let (pair, own) = self.pair(key);
        if pair[0].key != key && pair[1].key != key {
            if pair[own].key != Key::NONE {
                pair[1 - own] = pair[own];
            }
            pair[own] = Slot { key, code };
        }
    }

    pub fn remove(&mut self, key: Key) {
        self.pair(key).0.iter_mut().filter(|slot| slot.key == key).for_each(|slot| *slot = EMPTY);
    }
}
