//! The translator from guest x86-64 to host x86-64.
//!
//! A block that the interpreter has run often enough starts a *region*: a path through the blocks
//! of one page, with side exits. Most instructions are emitted as they are, with their registers
//! renamed and their memory operand behind an inline TLB check; the rest call the interpreter's
//! handler. Whatever is unusual, such as a fault, a device or an access that crosses pages, *bails
//! out*: the region is left just before that instruction, and the interpreter takes over.
//!
//! Translated code never ends a run. It is entered only while more than a whole region's cycles
//! are left, so the interpreter makes every stop, and the guest cannot tell the two apart.
//!
//! | host register | holds |
//! |---|---|
//! | R15 | the core, see [`layout`] |
//! | RAX, R11, XMM14 | scratch; R11 is the address of a memory operand |
//! | XMM15 | the tally: cycles left in the slice, and the other counts negated |
//! | XMM0 to XMM13 | copies of guest XMM registers, within a region |
//! | the other twelve | guest registers, see [`layout::HOST_REGISTERS`] |

/// Appends host instructions to a `Section`.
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
mod exits;
mod flags;
mod flow;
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
mod vector;

use std::io;

use crate::blocks::{AddressMap, Blocks, Key, Variant};
use crate::core::{Core, RIP};
use crate::memory::PAGE_OFFSET;
use crate::op::Op;
use crate::retired::Counts;
use arena::{Arena, Part};
use builder::Builder;
pub(crate) use layout::Frame;
use links::Links;
use plan::Plan;
use routines::{Routines, Stopped, stop};
use targets::Targets;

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

/// Where a region starts in the arena.
pub(crate) type Entry = std::num::NonZeroU32;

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

pub(crate) struct Translator {
    arena: Arena,
    routines: Routines,
    targets: Targets,
    links: Links,
    /// Where each [`Constant::Tally`] is, since regions share them.
    tallies: AddressMap<u64, usize>,
    plan: Plan,
    builder: Builder,
    pub threshold: u16,
}

impl Translator {
    pub fn new(translation: Translation) -> io::Result<Self> {
        let mut arena = Arena::new()?;
        let (routines, code) = Routines::assemble();
        arena.append(Part::Hot, &code);
        Ok(Self {
            links: Links::default(),
            tallies: AddressMap::default(),
            arena,
            routines,
            targets: Targets::new(),
            plan: Plan::default(),
            builder: Builder::new(routines),
            threshold: if translation == Translation::Eager { 0 } else { HOT },
        })
    }

    pub fn is_full(&self) -> bool {
        self.arena.is_full() || self.links.is_full()
    }

    /// Call once no block has a translation.
    pub fn clear(&mut self) {
        self.arena.clear();
        self.arena.append(Part::Hot, &Routines::assemble().1);
        self.tallies.clear();
    }

    /// Call for each block with a translation, when the blocks of its page are dropped.
    pub fn forget(&mut self, key: Key) {
        self.targets.remove(key);
        self.links.cut(&mut self.arena, key.physical() & !PAGE_OFFSET);
    }

    /// Translates the region at RIP, whose key this is, unless its first instruction is best left to
    /// the interpreter. The arena must not be full.
    pub fn translate(&mut self, key: Key, blocks: &mut Blocks, core: &Core) -> Option<Entry> {
        self.plan.make(key, blocks, core);
        if self.plan.items.is_empty() {
            return None;
        }
        self.builder.code.restart(self.arena.next(Part::Hot));
        self.builder.other_code.restart(self.arena.next(Part::Cold));
        self.builder.build(key.variant(), &self.plan);
        while let Some((site, constant)) = self.builder.constants.pop() {
            let place = self.place(constant);
            self.builder.code.aim(site, place);
        }
        self.arena.append(Part::Cold, &self.builder.other_code.ops);
        Entry::new(self.arena.append(Part::Hot, &self.builder.code.ops) as u32)
    }

    fn place(&mut self, constant: Constant) -> usize {
        match constant {
            Constant::Tally(packed) => *self.tallies.entry(packed).or_insert_with(|| {
                let lanes = packed.to_le_bytes().map(|count| [count, 0]);
                self.arena.append(Part::Constants, lanes.as_flattened())
            }),
            Constant::Op(op) => {
                // SAFETY: the fields of an `Op` add up to 32 bytes, so none is padding.
                let bytes = unsafe { std::mem::transmute::<Op, [u8; 32]>(op) };
                self.arena.append(Part::Constants, &bytes)
            }
        }
    }

    /// Runs from the region at RIP, whose key and entry these are. More than
    /// [`MAX_REGION_CYCLES`] of `budget` must be left, and some will remain.
    pub fn run(
        &mut self,
        core: &mut Core,
        blocks: &mut Blocks,
        (key, entry): (Key, Entry),
        budget: u64,
    ) -> Next {
        let slice = (budget - MAX_REGION_CYCLES - 1).min(MAX_SLICE);
        let code = self.arena.address(entry.get() as usize);
        self.targets.insert(key, code);
        core.frame.page = core.regs[RIP] & !PAGE_OFFSET;
        core.frame.targets = self.targets.address();
        core.frame.tsc = core.tsc();
        core.frame.tsc_at_slice_end = core.frame.tsc.wrapping_add(slice);
        let traced = key.variant().is_traced();
        if traced {
            core.open_trace((slice + MAX_REGION_CYCLES) as usize);
        }
        core.stepping = false;
        // SAFETY: the arena holds `routines` and, at `entry`, a region built for this core's ring
        // and tracing. Such code touches only the core, `targets`, the room just reserved in the
        // trace, and pages that the TLB vouches for.
        let stopped = unsafe { self.routines.enter(&self.arena, core, code, slice as u32) };
        core.stepping = true;
        if traced {
            // SAFETY: the regions have written a whole record for each place that they moved by.
            unsafe { core.close_trace() };
        }
        let mut tally = core.frame.tally.map(u16::wrapping_neg);
        tally[0] = tally[0].wrapping_add(slice as u16);
        core.retired.rings[core.ring % 2] += counts(tally.map(u64::from));

        if stopped.kind == stop::AT {
            core.regs[RIP] = stopped.value;
            return Next::Any;
        }
        core.regs[RIP] = core.frame.page.wrapping_add(stopped.value >> stop::OFFSET_SHIFT);
        if stopped.kind == stop::BAILED {
            core.retired.rings[core.ring % 2] += counts(stopped.value.to_le_bytes().map(u64::from));
            return Next::Interpreter;
        }
        self.link(&stopped, core, blocks, key.variant());
        Next::Any
    }

    /// Points the jump that has stopped to the region at RIP, if there is one yet.
    fn link(&mut self, stopped: &Stopped, core: &Core, blocks: &mut Blocks, variant: Variant) {
        let site = stopped.value as u32 as usize;
        if let Some(physical) = core.tlb.code[core.ring % 2].physical(core.regs[RIP], false)
            && let Some(index) = blocks.find(Key::new(physical, variant))
            && let Some(entry) = blocks.get(index).0.translation
        {
            match stopped.kind {
                stop::UNLINKED => self.arena.patch_jump(site, entry.get() as usize),
                _ => self.links.across(&mut self.arena, site, physical, entry),
            }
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
