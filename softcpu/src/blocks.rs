//! The cache of decoded blocks, by physical address and mode.
//!
//! A block runs to its first branch and lies within one page. A store to a line that holds
//! decoded code drops the blocks of that page. When the cache is full it starts afresh.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use iced_x86::{DecoderError, Instruction};
use x86::{Features, MAX_INSTRUCTION_LENGTH, PHYSICAL_BITS, Physical};

use crate::core::Core;
use crate::decode::{OpMaker, decoder};
use crate::memory::Ram;
use crate::op::Op;
use crate::retired::Counts;

const MAX_BLOCK_OPS: usize = 32;
/// 24 MiB of them.
const MAX_OPS: usize = 3 << 18;
const MAX_BLOCKS: usize = MAX_OPS / 4;
const RECENT_SLOTS: usize = 1 << 15;

/// All that a block and its translation depend on, apart from the bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Variant(u64);

impl Variant {
    const USER: u64 = 1 << 0;
    const TRACES_BRANCHES: u64 = 1 << 1;
    const TRACES_ACCESSES: u64 = 1 << 2;
    /// Apart from the others, so that their keys can be made by one LEA.
    pub const COUNTS_ARITHMETIC: u64 = 1 << 55;
    /// Here is 64 less the bitness, so that the keys of 64-bit code are short.
    const BITNESS_SHIFT: u32 = 56;

    /// How many variants 64-bit code has.
    pub const IN_64_BIT_MODE: usize = 2 << Key::PHYSICAL_SHIFT;

    pub fn all_in_64_bit_mode() -> impl Iterator<Item = Self> {
        (0..1 << Key::PHYSICAL_SHIFT).flat_map(|low| [low, low | Self::COUNTS_ARITHMETIC]).map(Self)
    }

    /// Its place among those.
    pub fn number(self) -> usize {
        2 * usize::from(self.low_bits()) + usize::from(self.counts_arithmetic())
    }

    /// Those of its keys.
    pub fn low_bits(self) -> u8 {
        self.0 as u8
    }

    pub fn of(core: &Core) -> Self {
        Self(
            (u64::from(core.arch.privilege().is_user()) * Self::USER)
                | (u64::from(core.run.limits.trace_branches) * Self::TRACES_BRANCHES)
                | (u64::from(core.run.limits.trace_accesses) * Self::TRACES_ACCESSES)
                | (u64::from(core.run.limits.count_arithmetic) * Self::COUNTS_ARITHMETIC)
                | u64::from(64 - core.arch.bitness()) << Self::BITNESS_SHIFT,
        )
    }

    pub fn is_user(self) -> bool {
        self.0 & Self::USER != 0
    }

    pub fn traces_branches(self) -> bool {
        self.0 & Self::TRACES_BRANCHES != 0
    }

    pub fn traces_accesses(self) -> bool {
        self.0 & Self::TRACES_ACCESSES != 0
    }

    pub fn counts_arithmetic(self) -> bool {
        self.0 & Self::COUNTS_ARITHMETIC != 0
    }

    pub fn is_traced(self) -> bool {
        self.traces_branches() || self.traces_accesses()
    }

    fn bitness(self) -> u8 {
        64 - (self.0 >> Self::BITNESS_SHIFT) as u8
    }
}

/// A physical address and a variant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Key(pub u64);

impl Key {
    pub const PHYSICAL_SHIFT: u32 = 3;
    const PHYSICAL: u64 = ((1 << PHYSICAL_BITS) - 1) << Self::PHYSICAL_SHIFT;
    /// No block has it.
    pub const NONE: Self = Self(u64::MAX);

    #[inline(always)]
    pub fn new(physical: Physical, variant: Variant) -> Self {
        Self(physical.0 << Self::PHYSICAL_SHIFT | variant.0)
    }

    pub fn physical(self) -> Physical {
        Physical((self.0 & Self::PHYSICAL) >> Self::PHYSICAL_SHIFT)
    }

    pub fn variant(self) -> Variant {
        Variant(self.0 & !Self::PHYSICAL)
    }
}

/// One multiplication: keys are guest addresses, and collisions only slow that guest down.
#[derive(Default)]
pub(crate) struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("addresses are hashed whole");
    }

    #[inline(always)]
    fn write_u64(&mut self, address: u64) {
        self.0 = address.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(26);
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}

pub(crate) type AddressMap<K, V> = HashMap<K, V, BuildHasherDefault<AddressHasher>>;

pub(crate) struct Block {
    pub key: Key,
    /// Empty if the first instruction runs on into the next page.
    ops: Range<u32>,
    pub counts: Counts,
    /// In bytes.
    pub length: u16,
    /// It is one instruction that must be stepped, or none.
    pub alone: bool,
    /// How often the interpreter has run it, until it is offered to the translator.
    pub heat: u16,
}

pub(crate) struct Blocks {
    ops: Vec<Op>,
    blocks: Vec<Block>,
    by_key: AddressMap<Key, u32>,
    by_page: AddressMap<Physical, Vec<u32>>,
    /// A direct-mapped front to `by_key`, whose entries are checked against the block.
    recent: Box<[u32; RECENT_SLOTS]>,
    pub maker: OpMaker,
    /// An instruction at one of these offsets in its page is a block of its own, to be stepped.
    pub breakpoint_offsets: Vec<u64>,
}

impl Blocks {
    /// The most code that one block covers.
    pub const MAX_BYTES: usize = 8 * MAX_INSTRUCTION_LENGTH;

    pub fn new() -> Self {
        Self {
            ops: Vec::with_capacity(MAX_OPS),
            blocks: Vec::with_capacity(MAX_BLOCKS),
            by_key: AddressMap::default(),
            by_page: AddressMap::default(),
            recent: Box::new([0; RECENT_SLOTS]),
            maker: OpMaker::new(Features::V2),
            breakpoint_offsets: Vec::new(),
        }
    }

    #[inline(always)]
    fn recent_slot(key: Key) -> usize {
        (key.0 >> Key::PHYSICAL_SHIFT ^ key.0 >> 18 ^ key.0 << 12) as usize % RECENT_SLOTS
    }

    #[inline(always)]
    pub fn find(&mut self, key: Key) -> Option<usize> {
        let recent = &mut self.recent[Self::recent_slot(key)];
        if self.blocks.get(*recent as usize).is_none_or(|block| block.key != key) {
            *recent = *self.by_key.get(&key)?;
        }
        Some(*recent as usize)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> (&Block, &[Op]) {
        let block = &self.blocks[index];
        (block, &self.ops[block.ops.start as usize..block.ops.end as usize])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> &mut Block {
        &mut self.blocks[index]
    }

    pub fn is_full(&self) -> bool {
        self.ops.len() + MAX_BLOCK_OPS > MAX_OPS || self.blocks.len() == MAX_BLOCKS
    }

    /// Decodes the block at `key`, which lies in RAM.
    pub fn decode(&mut self, key: Key, ram: &mut Ram) -> usize {
        let offset = key.physical().page_offset();
        let mut bytes = [0; Self::MAX_BYTES];
        let available = bytes.len().min(key.physical().left_in_page());
        ram.read(key.physical(), &mut bytes[..available]);
        let mut decoder =
            decoder(self.maker.features, key.variant().bitness(), &bytes[..available], offset);

        let start = self.ops.len() as u32;
        let mut block = Block {
            key,
            ops: start..start,
            counts: Counts::default(),
            length: 0,
            alone: true,
            heat: 0,
        };
        let mut instruction = Instruction::default();
        while block.ops.len() < MAX_BLOCK_OPS {
            decoder.decode_out(&mut instruction);
            if decoder.last_error() == DecoderError::NoMoreBytes {
                break;
            }
            let op = self.maker.make(&instruction);
            let alone = op.is(Op::ALONE) || self.breakpoint_offsets.contains(&instruction.ip());
            if alone && !block.ops.is_empty() {
                break;
            }
            self.ops.push(op);
            block.ops.end += 1;
            block.counts += op.counts();
            block.length += u16::from(op.length);
            block.alone = alone;
            if block.alone || op.branch.is_some() {
                break;
            }
        }
        ram.mark_code(
            key.physical(),
            if block.length == 0 { available } else { block.length.into() },
        );

        let index = self.blocks.len();
        self.blocks.push(block);
        self.by_key.insert(key, index as u32);
        self.by_page.entry(key.physical().page()).or_default().push(index as u32);
        index
    }

    /// Calls `dropped` with the index and key of each block.
    pub fn drop_page(&mut self, page: Physical, mut dropped: impl FnMut(usize, Key)) {
        for index in self.by_page.remove(&page).unwrap_or_default() {
            let block = &mut self.blocks[index as usize];
            let key = std::mem::replace(&mut block.key, Key::NONE);
            self.by_key.remove(&key);
            dropped(index as usize, key);
        }
        if self.by_page.is_empty() {
            self.ops.clear();
            self.blocks.clear();
        }
    }

    /// The pages that have blocks.
    pub fn pages(&self) -> impl ExactSizeIterator<Item = Physical> {
        self.by_page.keys().copied()
    }
}
