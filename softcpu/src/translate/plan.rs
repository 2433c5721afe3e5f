//! Choosing the path that a region takes through the blocks of its page.

use iced_x86::{Instruction, Register};
use x86::{MAX_INSTRUCTION_LENGTH, PAGE_SIZE, Physical};

use super::cache::Cache;
use super::flags::fate_before;
use super::item::{Fate, Item, Successor};
use super::operands::names_vectors;
use super::tally::MAX_UNCHECKED;
use super::{flow, system};
use crate::blocks::{Blocks, CodePage, Key, Variant};
use crate::core::Core;
use crate::decode::decoder;
use crate::memory::Intent;
use crate::observe::Piece;
use crate::op::Op;
use crate::retired::BranchKind;

/// No further block joins a region that has this many instructions.
const ENOUGH: usize = 256;
/// Nor does one that a smaller share of the region's runs would reach.
const LEAST_SHARE: f32 = 0.2;
/// A loop is worth two copies if it has at most so many instructions, or uses vector registers.
const SHORT_LAP: usize = 24;

/// What follows the last instruction, if that does not leave the region.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum End {
    #[default]
    Region,
    /// An instruction that only the interpreter runs.
    Interpreter,
}

/// Where a region starts.
#[derive(Clone, Copy, Default)]
pub(super) struct Start {
    pub block: usize,
    pub variant: Variant,
    pub page: CodePage,
    pub offset: u64,
}

#[derive(Default)]
pub(super) struct Plan {
    pub start: Start,
    /// Its page.
    pub frame: Physical,
    pub items: Vec<Item>,
    pub end: End,
    /// If the guest has unmasked an x87 exception, calling the interpreter beats bailing out.
    pub x87_unmasked: bool,
    /// How the next page began, for an instruction that runs on into it.
    pub next_page: [u8; MAX_INSTRUCTION_LENGTH],
    /// The blocks of the items.
    blocks: Vec<usize>,
}

impl Plan {
    /// Plans the region at RIP. It consists of existing blocks, so its bytes are already watched for
    /// stores, and code that has never run is left out.
    pub fn make(&mut self, start: Start, blocks: &mut Blocks, cache: &Cache, core: &Core) {
        (self.start, self.x87_unmasked) = (start, !core.x87_suits_host());
        self.frame = blocks.get(start.block).key.physical().page();
        self.items.clear();
        self.blocks.clear();
        self.end = self.follow(blocks, cache, core);
        self.annotate();
    }

    /// Leaves an item to the interpreter, and drops all that follows it.
    pub fn end_before(&mut self, item: usize) {
        self.items.truncate(item);
        self.end = End::Interpreter;
        self.annotate();
    }

    /// Works out what depends on the items around each.
    pub fn annotate(&mut self) {
        let mut unchecked = 0;
        for (number, item) in self.items.iter_mut().enumerate() {
            let cycles = u64::from(item.op.cycles);
            item.checks_tally |= number == 0 || unchecked + cycles > MAX_UNCHECKED;
            unchecked = if item.checks_tally { cycles } else { unchecked + cycles };
            if item.op.branch.is_some_and(BranchKind::is_call) {
                unchecked = 0;
            }
        }
        let loops = self.items.iter().any(|item| item.starts_lap);
        let mut fate = if loops { Fate::Used } else { Fate::Saved };
        for item in self.items.iter_mut().rev() {
            fate = fate_before(item, fate);
            item.fate = fate;
        }
    }

    fn follow(&mut self, blocks: &mut Blocks, cache: &Cache, core: &Core) -> End {
        let (mut index, mut share, mut unchecked) = (self.start.block, 1.0, 0);
        loop {
            let first = self.items.len();
            let is_whole = self.add_block(index, blocks, core);
            if let Some(item) = self.items.get_mut(first)
                && self.start.variant.has_observer()
            {
                item.piece = Some(piece(index, item, blocks, core));
            }
            let block = blocks.get(index);
            // A stop within a block would start a new one there, so the tally is looked at sooner.
            if let Some(item) = self.items.get_mut(first) {
                unchecked += block.counts().cycles;
                item.ignores_flags = block.ignores_flags;
                item.checks_tally = unchecked > MAX_UNCHECKED;
                if item.checks_tally {
                    unchecked = block.counts().cycles;
                }
            }
            if !is_whole {
                return End::Interpreter;
            }
            if block.branch.is_some_and(BranchKind::is_call) {
                unchecked = 0;
            }
            self.blocks.push(index);
            let [taken, next] = self.find_successors(index, blocks, cache);
            // Of two that are as likely, it is the one that follows in memory.
            let candidates = [taken, next].into_iter().flatten();
            let by_share =
                |(_, one): &(usize, f32), (_, other): &(usize, f32)| one.total_cmp(other);
            if candidates.clone().max_by(by_share).is_some_and(|(to, _)| to == self.start.block)
                && self.copy_lap()
            {
                return End::Region;
            }
            let is_new = |(to, _): &(usize, f32)| !self.blocks.contains(to) && !cache.has(*to);
            let Some((to, part)) = candidates.filter(is_new).max_by(by_share) else {
                return End::Region;
            };
            (index, share) = (to, share * part);
            if share < LEAST_SHARE || self.items.len() >= ENOUGH {
                return End::Region;
            }
        }
    }

    /// Adds a block's instructions up to any that is left to the interpreter, and tells if none is.
    fn add_block(&mut self, index: usize, blocks: &mut Blocks, core: &Core) -> bool {
        let block = blocks.get(index);
        let (physical, length) = (block.key.physical(), usize::from(block.length));
        let variant = self.start.variant;
        // A debugger could stop in the shadow of STI, which translated code does not keep.
        let is_stepped = block.alone && !blocks.breakpoint_offsets.is_empty();
        if is_stepped || blocks.is_breakpoint(physical) || length == 0 && variant.bitness() != 64 {
            return false;
        }
        let mut buffer = [0; Blocks::MAX_BYTES];
        let (bytes, overhanging);
        let ops = if length == 0 {
            bytes = self.read_overhanging(block.key, core, &mut buffer);
            let instruction = decoder(core.features, 64, bytes, physical.page_offset()).decode();
            overhanging = [blocks.maker.make(&instruction)];
            &overhanging
        } else {
            core.ram.read(physical, &mut buffer[..length]);
            bytes = &buffer[..length];
            blocks.open(index, &core.ram).1
        };
        let instructions = decoder(core.features, variant.bitness(), bytes, physical.page_offset());
        let items =
            ops.iter().zip(instructions).map(|(&op, instruction)| Item::new(instruction, op));
        let before = self.items.len();
        self.items.extend(items.take_while(|item| is_translatable(item, variant)));
        self.items.len() - before == ops.len()
    }

    /// The bytes of an instruction that runs on into the next page, cut short unless the code TLB
    /// has that page.
    fn read_overhanging<'a>(&mut self, key: Key, core: &Core, buffer: &'a mut [u8]) -> &'a [u8] {
        let in_page = MAX_INSTRUCTION_LENGTH.min(key.physical().left_in_page());
        core.ram.read(key.physical(), &mut buffer[..in_page]);
        let next_page = core.arch.linear_ip().page() + PAGE_SIZE;
        let Some(physical) = core.tlb.physical(next_page, Intent::Fetch, core.arch.privilege())
        else {
            return &buffer[..in_page];
        };
        core.ram.read(physical, &mut self.next_page);
        buffer[in_page..][..MAX_INSTRUCTION_LENGTH].copy_from_slice(&self.next_page);
        &buffer[..MAX_INSTRUCTION_LENGTH]
    }

    /// Describes them in the last item, which ends this block. Returns the blocks with which the
    /// region could go on, and their shares.
    fn find_successors(
        &mut self,
        index: usize,
        blocks: &mut Blocks,
        cache: &Cache,
    ) -> [Option<(usize, f32)>; 2] {
        use BranchKind::{Call, Conditional, IndirectCall, Jump};
        let last = self.items.last_mut().expect("a whole block has an instruction");
        let block = blocks.get(index);
        let (key, branch) = (block.key, last.op.branch);
        let taken = match branch {
            Some(Conditional) if block.heat == 0 => 0.5,
            Some(Conditional) => f32::from(block.taken.min(block.heat)) / f32::from(block.heat),
            _ => f32::from(branch == Some(Jump)),
        };
        let mut find = |offset: u64, share, is_possible: bool| {
            let key = || Key::new(key.physical().page() + offset, key.variant());
            let found = (is_possible && offset < PAGE_SIZE).then(|| blocks.find(key())).flatten();
            let entry = found.and_then(|index| cache.near_entry(index));
            let ignores_flags = found.is_some_and(|index| blocks.get(index).ignores_flags);
            (Successor { share, entry, ignores_flags }, found.map(|index| (index, share)))
        };
        let comes_back = matches!(branch, None | Some(Conditional | Call | IndirectCall));
        let (target, next);
        (last.taken, target) =
            find(last.target(), taken, branch.is_some_and(|kind| !kind.is_computed()));
        (last.next, next) = find(last.instruction.next_ip(), 1.0 - taken, comes_back);
        [target.filter(|_| branch != Some(Call)), next]
    }

    /// The items are a loop. Its second copy starts with what the first has left in the host's
    /// registers and flags, and so need not load or save them in each lap.
    pub fn copy_lap(&mut self) -> bool {
        let lap = self.items.len();
        let has_vectors = |item: &Item| names_vectors(&item.instruction);
        let is_worth_it = (lap <= SHORT_LAP || self.items.iter().any(has_vectors))
            && !self.items.iter().any(|item| item.op.branch.is_some_and(BranchKind::is_call));
        if is_worth_it {
            self.items.extend_from_within(..);
            (self.items[lap].starts_lap, self.items[lap].checks_tally) = (true, true);
        }
        is_worth_it
    }
}

/// That of a block which starts with `item`.
fn piece(index: usize, item: &Item, blocks: &mut Blocks, core: &Core) -> Piece {
    if item.overhang() == 0 {
        return blocks.piece(index, &core.ram, core.features);
    }
    let first = blocks.shapes.add([(item.instruction, &item.op)].into_iter());
    Piece::new(first, 1, blocks.get(index).page, blocks.get(index).key.physical())
}

pub(super) fn is_translatable(item: &Item, variant: Variant) -> bool {
    let Item { instruction, op, .. } = item;
    if op.is(Op::ALONE) {
        return system::is_inlined(instruction, variant);
    }
    u64::from(op.cycles) <= MAX_UNCHECKED
        && (op.branch.is_none()
            || flow::is_translated(instruction, variant) && has_plain_address(item, variant))
}

/// Whether an `Address` says all about its memory operand, if it has one.
pub(super) fn has_plain_address(item: &Item, variant: Variant) -> bool {
    let is_short = |instruction: &Instruction| {
        instruction.memory_base().is_ip()
            || instruction.memory_displacement64() == i64::from(item.op.displacement) as u64
    };
    match (variant.bitness(), item.op.address_size) {
        _ if !item.has_memory => true,
        (64, 8) => is_short(&item.instruction),
        (64, _) => true,
        // Only these are known to be flat.
        (_, 4) => {
            matches!(item.instruction.memory_segment(), Register::DS | Register::SS | Register::ES)
        }
        _ => false,
    }
}
