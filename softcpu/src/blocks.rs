//! The cache of decoded blocks, by physical address and mode.
//!
//! A block runs to its first branch and lies within one page. A store to a line that holds
//! decoded code drops the blocks of that page. Ops take the most room, so they are evicted by
//! themselves, and a block that is still interpreted decodes its own again.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use iced_x86::{DecoderError, Instruction};
use x86::mxcsr::MASKS;
use x86::{Features, MAX_INSTRUCTION_LENGTH, PHYSICAL_BITS, Physical};

use crate::core::Core;
use crate::decode::{OpMaker, decoder};
use crate::memory::Ram;
use crate::observe::{Piece, Shape, Shapes};
use crate::op::{Op, flags_are_dead};
use crate::retired::{BranchKind, Counts};
use crate::translate::host_traps_simd;

const MAX_BLOCK_OPS: usize = 32;
/// 24 MiB of them.
const MAX_OPS: usize = 3 << 18;
const MAX_BLOCKS: usize = 3 << 18;
const RECENT_SLOTS: usize = 1 << 15;

/// All that a block and its translation depend on, apart from the bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Variant(u16);

impl Variant {
    const USER: u16 = 1 << 0;
    const TRACES_BRANCHES: u16 = 1 << 1;
    const TRACES_ACCESSES: u16 = 1 << 2;
    const COUNTS_ARITHMETIC: u16 = 1 << 3;
    const UNMASKED_SIMD: u16 = 1 << 4;
    /// Never without [`Self::TRACES_ACCESSES`].
    const HAS_OBSERVER: u16 = 1 << 5;
    const LEAVES_FOOTPRINTS: u16 = 1 << 6;
    const LEAVES_MARKS: u16 = 1 << 7;
    /// Never without [`Self::TRACES_BRANCHES`].
    const MAKES_LEGS: u16 = 1 << 8;
    /// From here on is how often 64 is halved to give the bitness.
    const BITNESS_SHIFT: u32 = 9;

    #[cfg(test)]
    pub fn all_in_64_bit_mode() -> impl Iterator<Item = Self> {
        (0..1 << Self::BITNESS_SHIFT).map(Self)
    }

    pub fn number(self) -> usize {
        self.0.into()
    }

    pub fn of(core: &Core) -> Self {
        let is_user = core.arch.privilege().is_user();
        // A kernel mostly runs under the MXCSR of some program, and has no use for it.
        let unmasked = core.arch.fpu.mxcsr & MASKS != MASKS && is_user && host_traps_simd();
        Self(
            (u16::from(is_user) * Self::USER)
                | (u16::from(core.run.has_observer) * Self::HAS_OBSERVER)
                | (u16::from(core.run.limits.footprints) * Self::LEAVES_FOOTPRINTS)
                | (u16::from(core.run.limits.marks) * Self::LEAVES_MARKS)
                | (u16::from(unmasked) * Self::UNMASKED_SIMD)
                | (u16::from(core.run.limits.trace_branches) * Self::TRACES_BRANCHES)
                | (u16::from(core.run.limits.trace_accesses) * Self::TRACES_ACCESSES)
                | (u16::from(core.run.limits.count_arithmetic) * Self::COUNTS_ARITHMETIC)
                | (u16::from(core.run.makes_legs()) * Self::MAKES_LEGS)
                | (core.arch.bitness().leading_zeros() as u16 - 1) << Self::BITNESS_SHIFT,
        )
    }

    pub fn is_user(self) -> bool {
        self.0 & Self::USER != 0
    }

    pub fn traces_branches(self) -> bool {
        self.0 & Self::TRACES_BRANCHES != 0
    }

    pub fn makes_legs(self) -> bool {
        self.0 & Self::MAKES_LEGS != 0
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

    pub fn has_unmasked_simd(self) -> bool {
        self.0 & Self::UNMASKED_SIMD != 0
    }

    pub fn has_observer(self) -> bool {
        self.0 & Self::HAS_OBSERVER != 0
    }

    pub fn leaves_footprints(self) -> bool {
        self.0 & Self::LEAVES_FOOTPRINTS != 0
    }

    pub fn leaves_marks(self) -> bool {
        self.0 & Self::LEAVES_MARKS != 0
    }

    pub fn bitness(self) -> u8 {
        64 >> (self.0 >> Self::BITNESS_SHIFT)
    }
}

/// A physical address and a variant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    /// No block has it.
    const NONE: Self = Self(u64::MAX);

    #[inline(always)]
    pub fn new(physical: Physical, variant: Variant) -> Self {
        Self(physical.0 | u64::from(variant.0) << PHYSICAL_BITS)
    }

    pub fn physical(self) -> Physical {
        Physical(self.0 % (1 << PHYSICAL_BITS))
    }

    pub fn variant(self) -> Variant {
        Variant((self.0 >> PHYSICAL_BITS) as u16)
    }
}

/// The number of a page that has blocks. The page gets another when those are dropped, and no
/// number is used again until the cache starts afresh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct CodePage(pub u16);

impl CodePage {
    pub const LIMIT: usize = 1 << u16::BITS;

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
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
    /// Where its ops start, or [`EVICTED`].
    first_op: u32,
    /// Where their shapes start, or [`EVICTED`] until those are first needed.
    first_shape: u32,
    pub page: CodePage,
    cycles: u16,
    /// How often the interpreter has run it, and how often its last instruction then branched.
    pub heat: u16,
    pub taken: u16,
    /// Zero if the first instruction runs on into the next page.
    instructions: u8,
    loads: u8,
    stores: u8,
    /// In bytes.
    pub length: u8,
    pub branch: Option<BranchKind>,
    /// It is one instruction that must be stepped, or none.
    pub alone: bool,
    /// See [`flags_are_dead`].
    pub ignores_flags: bool,
    /// The translator has turned it down.
    pub untranslatable: bool,
}

const EVICTED: u32 = u32::MAX;

impl Block {
    #[inline(always)]
    pub fn counts(&self) -> Counts {
        Counts {
            cycles: self.cycles.into(),
            instructions: self.instructions.into(),
            branches: self.branch.is_some().into(),
            conditional_branches: (self.branch == Some(BranchKind::Conditional)).into(),
            loads: self.loads.into(),
            stores: self.stores.into(),
        }
    }
}

/// A page that has blocks.
struct Page {
    number: CodePage,
    blocks: Vec<u32>,
}

pub(crate) struct Blocks {
    ops: Vec<Op>,
    blocks: Vec<Block>,
    by_key: AddressMap<Key, u32>,
    by_page: AddressMap<Physical, Page>,
    pages_numbered: usize,
    /// A direct-mapped front to `by_key`, whose entries are checked against the block.
    recent: Box<[u32; RECENT_SLOTS]>,
    pub maker: OpMaker,
    pub shapes: Shapes,
    /// An instruction at one of these offsets in any page is a block of its own, to be stepped.
    pub breakpoint_offsets: Vec<u64>,
    /// So is one at any of these addresses.
    breakpoints: Vec<Physical>,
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
            pages_numbered: 0,
            recent: Box::new([0; RECENT_SLOTS]),
            maker: OpMaker::new(Features::V2),
            shapes: Shapes::new(),
            breakpoint_offsets: Vec::new(),
            breakpoints: Vec::new(),
        }
    }

    #[inline(always)]
    fn recent_slot(key: Key) -> usize {
        (key.0 ^ key.0 >> 15 ^ key.0 >> (PHYSICAL_BITS - 9)) as usize % RECENT_SLOTS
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
    pub fn get(&self, index: usize) -> &Block {
        &self.blocks[index]
    }

    /// A block and its ops. No code may be stale.
    #[inline(always)]
    pub fn open(&mut self, index: usize, ram: &Ram) -> (&mut Block, &[Op]) {
        if self.blocks[index].first_op == EVICTED {
            self.decode_again(index, ram);
        }
        let block = &mut self.blocks[index];
        let ops = &self.ops[block.first_op as usize..][..block.instructions.into()];
        (block, ops)
    }

    /// What translated code records of a block. No code may be stale.
    pub fn piece(&mut self, index: usize, ram: &Ram, features: Features) -> Piece {
        self.open(index, ram);
        let block = &mut self.blocks[index];
        let (physical, count) = (block.key.physical(), usize::from(block.instructions));
        if block.first_shape == EVICTED {
            let bytes = &mut [0; Self::MAX_BYTES][..block.length.into()];
            ram.read(physical, bytes);
            let instructions = decoder(features, block.key.variant().bitness(), bytes, 0);
            let ops = &self.ops[block.first_op as usize..][..count];
            block.first_shape = self.shapes.add(instructions.into_iter().zip(ops));
        }
        Piece::new(block.first_shape, count, block.page, physical)
    }

    pub fn open_with_shapes(
        &mut self,
        index: usize,
        ram: &Ram,
        features: Features,
    ) -> (&mut Block, &[Op], &[Shape]) {
        let piece = self.piece(index, ram, features);
        let block = &mut self.blocks[index];
        let ops = &self.ops[block.first_op as usize..][..block.instructions.into()];
        (block, ops, self.shapes.of(piece))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> &mut Block {
        &mut self.blocks[index]
    }

    pub fn is_full(&self) -> bool {
        self.blocks.len() == MAX_BLOCKS
            || self.pages_numbered == CodePage::LIMIT
            || self.shapes.is_full()
    }

    pub fn is_breakpoint(&self, physical: Physical) -> bool {
        self.breakpoint_offsets.contains(&physical.page_offset())
            || self.breakpoints.contains(&physical)
    }

    /// Has the instruction at this address stepped from now on, and returns false if it was already.
    /// Otherwise the code of its page must be dropped.
    pub fn add_breakpoint(&mut self, physical: Physical) -> bool {
        /// More than four debug registers can cover. One that is forgotten is added again in time.
        const KEPT: usize = 64;
        let is_new = !self.breakpoints.contains(&physical);
        self.breakpoints.retain(|&other| other != physical);
        self.breakpoints.truncate(KEPT - 1);
        self.breakpoints.insert(0, physical);
        is_new
    }

    /// Adds the block at `key`, which lies in RAM. The cache must not be full.
    pub fn decode(&mut self, key: Key, ram: &mut Ram) -> usize {
        let index = self.blocks.len();
        let page = self.by_page.entry(key.physical().page()).or_insert_with(|| {
            self.pages_numbered += 1;
            self.shapes.frames.push(key.physical().page());
            Page { number: CodePage((self.pages_numbered - 1) as u16), blocks: Vec::new() }
        });
        page.blocks.push(index as u32);
        let number = page.number;
        let block = self.read(key, number, MAX_BLOCK_OPS, ram);
        let length =
            if block.length == 0 { key.physical().left_in_page() } else { block.length.into() };
        ram.mark_code(key.physical(), length);
        self.blocks.push(block);
        self.by_key.insert(key, index as u32);
        index
    }

    /// Decoding costs as much as many runs, so it brings the block's translation nearer.
    #[cold]
    fn decode_again(&mut self, index: usize, ram: &Ram) {
        const RUNS: u16 = 4;
        let Block { key, page, instructions, .. } = self.blocks[index];
        let Block { first_op, instructions: found, .. } =
            self.read(key, page, instructions.into(), ram);
        assert_eq!(found, instructions, "a block's bytes do not change");
        let block = &mut self.blocks[index];
        block.first_op = first_op;
        [block.heat, block.taken] =
            [block.heat, block.taken].map(|count| count.saturating_mul(RUNS));
    }

    /// Decodes a block of at most so many instructions, and keeps its ops.
    fn read(&mut self, key: Key, page: CodePage, most: usize, ram: &Ram) -> Block {
        if self.ops.len() + MAX_BLOCK_OPS > MAX_OPS {
            self.ops.clear();
            self.blocks.iter_mut().for_each(|block| block.first_op = EVICTED);
        }
        let (start, offset) = (key.physical(), key.physical().page_offset());
        let mut bytes = [0; Self::MAX_BYTES];
        let available = bytes.len().min(start.left_in_page());
        ram.read(start, &mut bytes[..available]);
        let mut decoder =
            decoder(self.maker.features, key.variant().bitness(), &bytes[..available], offset);

        let first_op = self.ops.len();
        let (mut counts, mut length, mut alone, mut branch) = (Counts::default(), 0, true, None);
        let mut instruction = Instruction::default();
        while self.ops.len() - first_op < most {
            decoder.decode_out(&mut instruction);
            if decoder.last_error() == DecoderError::NoMoreBytes {
                break;
            }
            let op = self.maker.make(&instruction);
            let is_stepped = op.is(Op::ALONE) || self.is_breakpoint(start + u64::from(length));
            if is_stepped && length != 0 {
                break;
            }
            self.ops.push(op);
            counts += op.counts();
            (length, alone, branch) = (length + op.length, is_stepped, op.branch);
            if alone || branch.is_some() {
                break;
            }
        }
        Block {
            key,
            first_op: first_op as u32,
            first_shape: EVICTED,
            page,
            cycles: counts.cycles as u16,
            heat: 0,
            taken: 0,
            instructions: counts.instructions as u8,
            loads: counts.loads as u8,
            stores: counts.stores as u8,
            length,
            branch,
            alone,
            // An observer can end a run at any instruction.
            ignores_flags: !alone
                && !key.variant().has_observer()
                && flags_are_dead(&self.ops[first_op..]),
            untranslatable: false,
        }
    }

    /// Returns the number that the page had.
    pub fn drop_page(&mut self, page: Physical) -> Option<CodePage> {
        let Page { number, blocks } = self.by_page.remove(&page)?;
        for index in blocks {
            let key = std::mem::replace(&mut self.blocks[index as usize].key, Key::NONE);
            self.by_key.remove(&key);
        }
        Some(number)
    }

    /// Every page must have been dropped, and nothing may know a block's index or a page's number.
    pub fn start_afresh(&mut self) {
        self.ops.clear();
        self.blocks.clear();
        self.shapes.clear();
        self.pages_numbered = 0;
    }

    /// The pages that have blocks.
    pub fn pages(&self) -> impl ExactSizeIterator<Item = Physical> {
        self.by_page.keys().copied()
    }
}
