//! Choosing the path that a region takes through the blocks of its page.

use iced_x86::Instruction;

use super::{MAX_REGION_CYCLES, system};
use crate::blocks::{Blocks, Key};
use crate::decode::decoder;
use crate::memory::{PAGE_OFFSET, PAGE_SIZE, Ram};
use crate::op::Op;
use crate::retired::BranchKind;

/// No further block joins a region that has this many instructions.
const ENOUGH: usize = 96;

/// One instruction of a region. Its addresses are offsets from the start of the page.
pub(super) struct Item {
    pub instruction: Instruction,
    pub op: Op,
}

/// What follows the last instruction, if that is not a branch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Region,
    /// An instruction that only the interpreter runs.
    Interpreter,
}

/// Fills `items` with the region that starts at `start`. It consists of existing blocks, so its
/// bytes are already watched for stores, and code that has never run is left out.
pub(super) fn region(start: Key, blocks: &mut Blocks, ram: &Ram, items: &mut Vec<Item>) -> End {
    let page = start.physical() & !PAGE_OFFSET;
    let mut next = blocks.find(start);
    let mut cycles = 0;
    items.clear();
    while let Some(index) = next {
        let block = blocks.get(index).0;
        let physical = block.key.physical();
        let mut bytes = [0; Blocks::MAX_BYTES];
        let bytes = &mut bytes[..block.length.into()];
        ram.read(physical, bytes);
        for instruction in decoder(64, bytes, physical & PAGE_OFFSET) {
            let op = blocks.maker.make(&instruction);
            if !is_translatable(&instruction, &op, start) {
                return End::Interpreter;
            }
            cycles += u64::from(op.cycles);
            if cycles > MAX_REGION_CYCLES {
                return End::Region;
            }
            items.push(Item { instruction, op });
        }
        let Some(last) = items.last().filter(|_| !bytes.is_empty()) else {
            return End::Interpreter;
        };
        next = successors(last)
            .into_iter()
            .flatten()
            .filter(|&offset| offset < PAGE_SIZE && items.len() < ENOUGH)
            .filter(|&offset| items.iter().all(|item| item.instruction.ip() != offset))
            .filter_map(|offset| {
                let index = blocks.find(Key::new(page + offset, start.variant()))?;
                let block = blocks.get(index).0;
                block.translation.is_none().then_some((index, block.heat))
            })
            .max_by_key(|&(_, heat)| heat)
            .map(|(index, _)| index);
    }
    End::Region
}

/// Where the path may go on. Of two that are as hot, the later is chosen.
fn successors(item: &Item) -> [Option<u64>; 2] {
    let (target, next) = (item.instruction.near_branch_target(), item.instruction.next_ip());
    match item.op.branch {
        None | Some(BranchKind::Call | BranchKind::IndirectCall) => [None, Some(next)],
        Some(BranchKind::Conditional) => [Some(target), Some(next)],
        Some(BranchKind::Jump) => [Some(target), None],
        Some(_) => [None, None],
    }
}

fn is_translatable(instruction: &Instruction, op: &Op, key: Key) -> bool {
    if op.is(Op::ALONE) {
        system::is_inlined(instruction, key.variant())
    } else {
        op.branch.is_none() || super::flow::is_translated(instruction, op)
    }
}
