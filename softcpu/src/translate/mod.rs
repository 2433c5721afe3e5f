//! The translator from guest x86-64 to host x86-64.
//!
//! A block that the interpreter has run often enough starts a *region*: a path through the blocks
//! of one page, with side exits. Most instructions are emitted as they are, with their registers
//! renamed and their memory operand behind an inline TLB check; the rest call the interpreter's
//! handler. Whatever is unusual, such as a fault, a device or an access that crosses pages, *bails
//! out*: the region is left just before that instruction, and the interpreter takes over.
//!
//! Host code has two sources. An instruction whose encoding comes from the guest passes the
//! [`gate`]. A fixed sequence is written with `emit!`: it takes from the guest only numbers, and
//! registers by way of [`layout::HOST_REGISTERS`], and reaches guest memory only through
//! [`memory::Checked`]. A region with a refusal from either is never run.
//!
//! Translated code never ends a run. It is entered only while more than a whole region's cycles
//! are left, so the interpreter makes every stop, and the guest cannot tell the two apart.
//!
//! | host register | holds |
//! |---|---|
//! | R15 | the core, see [`layout`] |
//! | RAX, R11, XMM14 | scratch; R11 is the address of a memory operand |
//! | XMM15 | the tally: cycles left in the slice, and the other counts negated |
//! | YMM0 to YMM14 | [`copies`] of guest vector registers, within a region |
//! | the other twelve | guest registers, see [`layout::HOST_REGISTERS`] |

/// Appends fixed host instructions to a `Section`.
macro_rules! emit {
    ($code:expr $(; $($instructions:tt)*)?) => {{
        #[allow(unused_imports, reason = "only instructions with run-time operands need it")]
        use dynasmrt::DynasmApi;
        #[allow(clippy::useless_conversion, reason = "dynasm converts each register number")]
        let () = dynasmrt::dynasm!($code ; .arch x64 $(; $($instructions)*)?);
    }};
}

mod arena;
mod builder;
mod cache;
mod copies;
mod exits;
mod flags;
mod flow;
mod gate;
mod integer;
mod layout;
mod links;
mod memory;
mod operands;
mod plan;
mod routines;
mod section;
mod stack;
mod system;
mod targets;
#[cfg(test)]
mod tests;
mod vector;

use std::io;

use x86::Linear;

use crate::arch::RIP;
use crate::blocks::{Blocks, Key, Variant};
use crate::core::Core;
use crate::memory::Intent;
use crate::op::Op;
use crate::retired::Counts;
use crate::statistics::Statistics;
use builder::Builder;
use cache::Cache;
pub(crate) use layout::Frame;
use plan::Plan;
use routines::{Stopped, stop};

/// When code is translated. The guest sees no difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    /// Never: the interpreter runs everything.
    Off,
    /// Once it has run often enough to repay the cost.
    Hot,
    /// At first sight, which is slow but tests the translator.
    Eager,
}

/// No region retires more between two looks at the tally. The interpreter runs about this many
/// cycles before each stop.
pub(crate) const MAX_REGION_CYCLES: u64 = 64;
/// The cycles of one stay in translated code fit a signed lane of the tally.
const MAX_SLICE: u64 = i16::MAX as u64;
/// The interpreted runs of a block before it is hot.
const HOT: u16 = 24;

/// What should follow a stay in translated code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// The code at RIP, translated or not.
    Any,
    /// The interpreter, since the instruction at RIP bailed out.
    Interpreter,
}

/// Data that a region refers to.
enum Constant {
    /// What to subtract from the tally, as [`pack`] gives it.
    Tally(u64),
    Op(Op),
}

impl Constant {
    /// Two quadwords of 8.
    const WORD_IN_EACH_HALF: Self = Self::Tally(8 << 32 | 8);
}

/// It knows a block by its index in [`Blocks`].
pub(crate) struct Translator {
    cache: Cache,
    plan: Plan,
    builder: Builder,
    pub threshold: u16,
}

impl Translator {
    pub fn new(translation: Translation) -> io::Result<Self> {
        let cache = Cache::new()?;
        Ok(Self {
            plan: Plan::default(),
            builder: Builder::new(cache.routines()),
            cache,
            threshold: if translation == Translation::Eager { 0 } else { HOT },
        })
    }

    pub fn is_full(&self) -> bool {
        self.cache.is_full()
    }

    pub fn clear(&mut self) {
        self.cache.clear();
    }

    /// Whether a region starts with this block.
    #[inline(always)]
    pub fn has(&self, block: usize) -> bool {
        self.cache.has(block)
    }

    /// Call for each block of a page whose blocks are dropped.
    pub fn forget(&mut self, block: usize, key: Key) {
        self.cache.forget(block, key);
    }

    /// Translates the region that starts with the block at RIP, unless its first instruction is
    /// left to the interpreter. The translator must not be full.
    pub fn translate(
        &mut self,
        block: usize,
        blocks: &mut Blocks,
        core: &Core,
        statistics: &mut Statistics,
    ) -> bool {
        let key = blocks.get(block).0.key;
        self.plan.make(key, blocks, &self.cache, core);
        while !self.plan.items.is_empty() {
            match self.builder.build(key.variant(), &self.plan, self.cache.origins()) {
                Ok(region) => {
                    self.cache.insert(block, region);
                    statistics.regions += 1;
                    return true;
                }
                Err(refused) => {
                    self.plan.end_before(refused);
                    statistics.refusals += 1;
                }
            }
        }
        false
    }

    /// Runs from the block at RIP, which has a region. More than [`MAX_REGION_CYCLES`] of `budget`
    /// must be left, and some will remain.
    pub fn run(
        &mut self,
        block: usize,
        blocks: &mut Blocks,
        core: &mut Core,
        budget: u64,
        statistics: &mut Statistics,
    ) -> Next {
        let slice = (budget - MAX_REGION_CYCLES - 1).min(MAX_SLICE);
        let key = blocks.get(block).0.key;
        core.frame.page = Linear(core.arch.regs[RIP]).page();
        core.frame.tsc = core.records.tsc();
        core.frame.tsc_at_slice_end = core.frame.tsc.wrapping_add(slice);
        let traced = key.variant().is_traced();
        if traced {
            core.open_trace((slice + MAX_REGION_CYCLES) as usize);
        }
        core.run.stepping = false;
        // SAFETY: the block is at RIP, so its key has this core's ring and tracing, and the trace
        // has just been given room. Regions touch only that room, the core, the cache, and pages
        // that the TLB vouches for.
        let stopped = unsafe { self.cache.enter(core, block, key, slice as u32) };
        core.run.stepping = true;
        if traced {
            // SAFETY: the regions have written a whole record for each place that they moved by.
            unsafe { core.close_trace() };
        }
        let mut tally = core.frame.tally.map(u16::wrapping_neg);
        tally[0] = tally[0].wrapping_add(slice as u16);
        let retired = &mut core.records.retired.rings[core.arch.privilege()];
        let mut retire = |lanes| {
            let counts = counts(lanes);
            *retired += counts;
            statistics.translated += counts.instructions;
        };
        retire(tally.map(u64::from));

        if stopped.kind == stop::AT {
            core.arch.regs[RIP] = stopped.value;
            return Next::Any;
        }
        core.arch.regs[RIP] = (core.frame.page + (stopped.value >> stop::OFFSET_SHIFT)).0;
        if stopped.kind == stop::BAILED {
            retire(stopped.value.to_le_bytes().map(u64::from));
            statistics.bailouts += 1;
            return Next::Interpreter;
        }
        self.link(&stopped, core, blocks, key.variant());
        Next::Any
    }

    /// Points the jump that has stopped to the region at RIP, if there is one yet.
    fn link(&mut self, stopped: &Stopped, core: &Core, blocks: &mut Blocks, variant: Variant) {
        let site = stopped.value as u32 as usize;
        if let Some(physical) =
            core.tlb.physical(Linear(core.arch.regs[RIP]), Intent::Fetch, core.arch.privilege())
            && let Some(block) = blocks.find(Key::new(physical, variant))
        {
            self.cache.link(site, block, (stopped.kind != stop::UNLINKED).then_some(physical));
        }
    }
}

/// A region's counts, a byte each, in the order of the tally's lanes.
fn pack(counts: Counts) -> u64 {
    let Counts { cycles, instructions, branches, conditional_branches, loads, stores } = counts;
    let lanes = [cycles, instructions, branches, conditional_branches, loads, stores];
    lanes.iter().rfold(0, |packed, count| packed << 8 | count)
}

#[inline(always)]
fn counts(lanes: [u64; 8]) -> Counts {
    let [cycles, instructions, branches, conditional_branches, loads, stores, ..] = lanes;
    Counts { cycles, instructions, branches, conditional_branches, loads, stores }
}
