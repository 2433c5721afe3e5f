//! The translator from 64-bit and flat 32-bit guest code to host x86-64.
//!
//! A block that the interpreter has run often enough starts a *region*: a path through the blocks
//! of one page, with side exits. Most instructions are emitted as they are, with their registers
//! renamed and their memory operand behind an inline TLB check; the rest call the interpreter's
//! handler. Whatever is unusual, such as a fault, a device or a watchpoint, *bails
//! out*: the region is left just before that instruction, and the interpreter takes over.
//!
//! Host code has two sources. An instruction whose encoding comes from the guest passes the
//! [`gate`]. A fixed sequence is written with `emit!` or [`encode`]: it takes from the guest only numbers, and
//! registers by way of [`layout::HOST_REGISTERS`], and reaches guest memory only through
//! [`memory::Checked`]. A region with a refusal from either is never run.
//!
//! Translated code never ends a run. It stops some cycles short, so the interpreter makes every
//! stop, and the guest cannot tell the two apart.
//!
//! | host register | holds |
//! |---|---|
//! | R15 | the core, see [`layout`] |
//! | RAX, R11, XMM14 | scratch; the first two make up the address of a [`memory`] operand |
//! | XMM15 | the [`tally`] |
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

mod address;
mod arena;
mod basic;
mod builder;
mod cache;
mod copies;
mod encode;
mod estimates;
mod exits;
mod flags;
mod flow;
mod footprints;
mod gate;
mod integer;
mod item;
mod layout;
mod legs;
mod links;
mod marks;
mod memory;
mod operands;
mod plan;
mod reach;
mod routines;
mod section;
mod simd_traps;
mod stack;
mod stop;
mod system;
mod tally;
mod targets;
#[cfg(test)]
mod tests;
mod vector;
mod x87;

use std::io;

use crate::arch::RIP;
use crate::blocks::{Block, Blocks};
use crate::core::Core;
use crate::op::{FLAGS_HORIZON, Op};
use crate::retired::Counts;
use crate::statistics::Statistics;
use builder::Builder;
use cache::Cache;
pub(crate) use layout::{CORE_ALIGNMENT, CORE_PHASE, Frame};
use plan::{Plan, Start};
use routines::SHADOW_FRAME;
pub(crate) use simd_traps::host_traps_simd;
use stop::Reason;
pub(crate) use tally::Tally;
use tally::{Charge, MAX_SLICE, MAX_UNCHECKED};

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

/// A slice ends so many cycles before the run. Translated code may overrun it, and may stop with
/// stale flags before a block that ignores them, so the interpreter needs time to replace those.
pub(crate) const MAX_OVERRUN: u64 = MAX_UNCHECKED + FLAGS_HORIZON as u64 + 1;
/// The interpreted runs of a block before it is hot.
const HOT: u16 = 24;
/// Hot code that does not fit would only displace other hot code. So the cache starts afresh only
/// once so many blocks have been interpreted for want of room, which takes as long as filling it.
const PATIENCE: u32 = 20_000_000;

/// How control has come to the code at RIP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// By a direct jump within its page, or by none.
    Near,
    Far,
    /// It has bailed out, so the interpreter must run it.
    Interpreter,
}

/// Data that a region refers to.
enum Constant {
    Charge(Charge),
    Op(Op),
}

/// It knows a block by its index in [`Blocks`].
pub(crate) struct Translator {
    cache: Cache,
    plan: Plan,
    builder: Builder,
    pub threshold: u16,
    /// What is left of [`PATIENCE`].
    patience: u32,
}

impl Start {
    #[inline(always)]
    fn of(index: usize, Block { key, page, .. }: &Block) -> Self {
        let offset = key.physical().page_offset();
        Self { block: index, variant: key.variant(), page: *page, offset }
    }
}

impl Translator {
    pub fn new(translation: Translation) -> io::Result<Self> {
        let cache = Cache::new()?;
        Ok(Self {
            plan: Plan::default(),
            builder: Builder::new(cache.routines()),
            cache,
            threshold: if translation == Translation::Eager { 0 } else { HOT },
            patience: PATIENCE,
        })
    }

    /// It must then be cleared before it translates or runs again.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.cache.is_full() || self.patience == 0
    }

    /// Whether a hot block can be translated. If not, it must be interpreted.
    pub fn has_room(&mut self) -> bool {
        let has_room = self.cache.takes_regions();
        if !has_room {
            self.patience = if self.threshold == 0 { 0 } else { self.patience - 1 };
        }
        has_room
    }

    pub fn clear(&mut self) {
        self.patience = PATIENCE;
        self.cache.clear();
    }

    /// Whether a region starts with this block.
    #[inline(always)]
    pub fn has(&self, block: usize) -> bool {
        self.cache.has(block)
    }

    /// Translates the region that starts with the block at RIP, unless its first instruction is
    /// left to the interpreter.
    pub fn translate(
        &mut self,
        index: usize,
        arrival: Next,
        blocks: &mut Blocks,
        core: &Core,
        statistics: &mut Statistics,
    ) -> bool {
        self.plan.make(Start::of(index, blocks.get(index)), blocks, &self.cache, core);
        while !self.plan.items.is_empty() {
            match self.builder.build(&self.plan, arrival == Next::Far, self.cache.origins()) {
                Ok(region) => {
                    self.cache.insert(index, region);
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

    /// Runs from the block at RIP, which has a region. The budget must be more than
    /// [`MAX_OVERRUN`], and some of it will remain.
    pub fn run(
        &mut self,
        index: usize,
        block: &Block,
        core: &mut Core,
        budget: u64,
        statistics: &mut Statistics,
    ) -> Next {
        let (start, linear) = (Start::of(index, block), core.arch.linear_ip());
        let (variant, privilege) = (start.variant, core.arch.privilege());
        if self.cache.wants_far_entry(index, linear, variant) {
            self.add_far_entry(start);
        }
        self.cache.supply(&start, linear);
        core.tlb.bind(linear, privilege, block.page);

        let slice = (budget - MAX_OVERRUN).min(MAX_SLICE);
        core.frame.tally = Tally::new(slice as i64, Counts::default()).0;
        core.frame.tsc = core.records.tsc();
        core.frame.tsc_at_slice_end =
            core.frame.tsc.wrapping_add(slice).wrapping_add(core.tsc_offset());
        core.frame.canonical_bound = if variant.is_user() { 1 << 47 } else { u64::MAX << 47 };
        if variant.is_traced() {
            core.open_trace((slice + MAX_UNCHECKED) as usize);
        }
        if variant.leaves_marks() {
            core.open_marks((slice + MAX_UNCHECKED) as usize);
        }
        core.run.stepping = false;
        // SAFETY: the block is at RIP, so its variant is this core's, and the rest has just been
        // seen to. Regions touch only the trace's room, the core, the cache, and bytes of RAM that
        // the TLB or `reach` vouches for.
        let (next, reason) =
            simd_traps::expecting(|| unsafe { self.cache.enter(core, index, variant) });
        core.take_back_x87();
        core.run.stepping = true;
        if variant.is_traced() {
            // SAFETY: the regions have written a whole record for each place that they moved by.
            unsafe { core.close_trace() };
        }
        if variant.leaves_marks() {
            // SAFETY: as above.
            unsafe { core.close_marks() };
        }
        core.arch.regs[RIP] = next.0;

        let calls =
            core.frame.shadow_base.wrapping_sub(core.frame.shadow_top) as i64 / SHADOW_FRAME;
        let mut counts =
            Tally(core.frame.tally).counts(slice as i64 - calls * MAX_UNCHECKED as i64);
        if let Some(Reason::Bailed(uncharged)) = reason {
            counts += tally::unpack(uncharged);
            statistics.bailouts += 1;
        }
        core.records.retired.rings[privilege] += counts;
        statistics.translated += counts.instructions;
        match reason {
            Some(Reason::Bailed(_)) => Next::Interpreter,
            Some(Reason::Spent | Reason::Unlinked(_)) => Next::Near,
            _ => Next::Far,
        }
    }

    #[cold]
    fn add_far_entry(&mut self, start: Start) {
        let near = self.cache.near_entry(start.block).expect("it has a region");
        let entry = self.builder.build_far_entry(start, near as usize, self.cache.origins());
        self.cache.insert(start.block, entry);
    }
}
