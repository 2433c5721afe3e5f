//! Choosing the path that a region takes through the blocks of its page.

use iced_x86::{Instruction, OpKind};
use x86::{Linear, MAX_INSTRUCTION_LENGTH, PAGE_SIZE};

use super::cache::Cache;
use super::{MAX_REGION_CYCLES, flow, system};
use crate::arch::RIP;
use crate::blocks::{Blocks, Key};
use crate::core::Core;
use crate::decode::decoder;
use crate::memory::Intent;
use crate::op::Op;
use crate::retired::BranchKind;

/// No further block joins a region that has this many instructions.
const ENOUGH: usize = 96;

/// One instruction of a region. Its addresses are offsets from the start of the page.
pub(super) struct Item {
    pub instruction: Instruction,
    pub op: Op,
}

impl Item {
    /// Whether it names a memory operand, in any place.
    pub fn has_memory(&self) -> bool {
        self.instruction.op_kinds().any(|kind| kind == OpKind::Memory)
    }

    /// How many of its bytes lie in the next page.
    pub fn overhang(&self) -> usize {
        self.instruction.next_ip().saturating_sub(PAGE_SIZE) as usize
    }
}

/// What follows the last instruction, if that does not leave the region.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum End {
    #[default]
    Region,
    /// An instruction that only the interpreter runs.
    Interpreter,
}

#[derive(Default)]
pub(super) struct Plan {
    pub items: Vec<Item>,
    pub end: End,
    /// How the next page began, for an instruction that runs on into it.
    pub next_page: [u8; MAX_INSTRUCTION_LENGTH],
}

impl Plan {
    /// Plans the region at RIP, whose key is `start`. It consists of existing blocks, so its bytes
    /// are already watched for stores, and code that has never run is left out.
    pub fn make(&mut self, start: Key, blocks: &mut Blocks, cache: &Cache, core: &Core) {
        self.items.clear();
        self.end = self.follow(start, blocks, cache, core);
    }

    /// Leaves an item to the interpreter, and drops all that follows it.
    pub fn end_before(&mut self, item: usize) {
        self.items.truncate(item);
        self.end = End::Interpreter;
    }

    fn follow(&mut self, start: Key, blocks: &mut Blocks, cache: &Cache, core: &Core) -> End {
        let mut next = blocks.find(start);
        let mut cycles = 0;
        while let Some(index) = next {
            let block = blocks.get(index).0;
            let offset = block.key.physical().page_offset();
            let mut buffer = [0; Blocks::MAX_BYTES];
            let (bytes, most) = match usize::from(block.length) {
                0 => (self.read_overhanging(block.key, core, &mut buffer), 1),
                length => {
                    core.ram.read(block.key.physical(), &mut buffer[..length]);
                    (&buffer[..length], length)
                }
            };
            for instruction in decoder(core.features, 64, bytes, offset).into_iter().take(most) {
                let op = blocks.maker.make(&instruction);
                if !is_translatable(&instruction, &op, start)
                    || blocks.breakpoint_offsets.contains(&instruction.ip())
                {
                    return End::Interpreter;
                }
                cycles += u64::from(op.cycles);
                if cycles > MAX_REGION_CYCLES {
                    return End::Region;
                }
                if matches!(op.branch, Some(BranchKind::Call | BranchKind::IndirectCall)) {
                    cycles = 0;
                }
                self.items.push(Item { instruction, op });
            }
            next = self.hottest_successor(start, blocks, cache);
        }
        End::Region
    }

    /// The bytes of an instruction that runs on into the next page, cut short unless the code TLB
    /// has that page.
    fn read_overhanging<'a>(&mut self, key: Key, core: &Core, buffer: &'a mut [u8]) -> &'a [u8] {
        let in_page = MAX_INSTRUCTION_LENGTH.min(key.physical().left_in_page());
        core.ram.read(key.physical(), &mut buffer[..in_page]);
        let next_page = Linear(core.arch.regs[RIP]).page() + PAGE_SIZE;
        let Some(physical) = core.tlb.physical(next_page, Intent::Fetch, core.arch.privilege())
        else {
            return &buffer[..in_page];
        };
        core.ram.read(physical, &mut self.next_page);
        buffer[in_page..][..MAX_INSTRUCTION_LENGTH].copy_from_slice(&self.next_page);
        &buffer[..MAX_INSTRUCTION_LENGTH]
    }

    /// Of two that are as hot, it is the one that follows in memory.
    fn hottest_successor(&self, start: Key, blocks: &mut Blocks, cache: &Cache) -> Option<usize> {
        let last = self.items.last().filter(|_| self.items.len() < ENOUGH)?;
        let (target, next) = (last.instruction.near_branch_target(), last.instruction.next_ip());
        let successors: &[u64] = match last.op.branch {
            None | Some(BranchKind::Call | BranchKind::IndirectCall) => &[next],
            Some(BranchKind::Conditional) => &[target, next],
            Some(BranchKind::Jump) => &[target],
            Some(_) => &[],
        };
        let page = start.physical().page();
        let is_new = |offset| self.items.iter().all(|item| item.instruction.ip() != offset);
        let candidates = successors.iter().filter(|&&offset| offset < PAGE_SIZE && is_new(offset));
        let heats = candidates.filter_map(|&offset| {
            let index = blocks.find(Key::new(page + offset, start.variant()))?;
            (!cache.has(index)).then(|| (index, blocks.get(index).0.heat))
        });
        heats.max_by_key(|&(_, heat)| heat).map(|(index, _)| index)
    }
}

pub(super) fn is_translatable(instruction: &Instruction, op: &Op, key: Key) -> bool {
    if op.is(Op::ALONE) {
        system::is_inlined(instruction, key.variant())
    } else {
        u64::from(op.cycles) <= MAX_REGION_CYCLES
            && (op.branch.is_none() || flow::is_translated(instruction))
    }
}
