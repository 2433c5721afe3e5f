//! The run loop under an observer.

use x86::{Linear, Physical};

use super::{Code, Observer, Shape, Source, Straight, Stretch};
use crate::blocks::Variant;
use crate::core::Core;
use crate::cpu::Cpu;
use crate::exit::Exit;
use crate::memory::Intent;
use crate::op::Op;
use crate::retired::{Access, AccessKind};
use crate::step::Step;
use crate::translate::{MAX_OVERRUN, Next};

/// The cycles for which translated code may run ahead. It starts short again once it has had to be
/// taken back, since a short period makes that happen often.
const LEADS: std::ops::RangeInclusive<u64> = 4 * MAX_OVERRUN..=1 << 13;

impl Cpu {
    /// What `run_blocks` does without one.
    pub(crate) fn run_observed(
        &mut self,
        budget: u64,
        observer: &mut dyn Observer,
    ) -> Option<Exit> {
        let privilege = self.core.arch.privilege();
        let end = self.core.records.retired.rings[privilege].cycles + budget;
        let once = self.core.must_step_once();
        let translatable = self.core.suits_translation() && !once;
        let mut next = Next::Far;
        loop {
            if let Err(fault) = self.isolate_breakpoints() {
                return self.core.raise(fault);
            }
            let index = match self.block_at_rip(Variant::of(&self.core)) {
                Ok(index) => index,
                Err(fault) => return self.core.raise(fault),
            };
            let left = end - self.core.records.retired.rings[privilege].cycles;
            if let Some(index) = index
                && next != Next::Interpreter
                && translatable
                && left > MAX_OVERRUN
            {
                match self.has_region(index, next) {
                    Some(true) => {
                        let Some(after) = self.stay(index, left, observer) else {
                            return Some(Exit::Yield);
                        };
                        next = after;
                        continue;
                    }
                    Some(false) => {}
                    None => continue,
                }
            }
            let is_single = once || next == Next::Interpreter;
            return match index.filter(|&index| self.blocks.get(index).length != 0) {
                Some(index) => self.step_block(index, is_single, end, observer),
                None => self.step_fetched(observer),
            };
        }
    }

    /// One stay in translated code, unless the run ends within it.
    fn stay(&mut self, index: usize, left: u64, observer: &mut dyn Observer) -> Option<Next> {
        let privilege = self.core.arch.privilege();
        let before = self.core.records.retired.rings[privilege];
        let lead = self.core.run.lead.clamp(*LEADS.start(), *LEADS.end());
        if observer.may_end_run() {
            self.begin_undo();
        }
        let next = self.run_region(index, left.min(lead));

        let (core, shapes) = (&mut *self.core, &self.blocks.shapes);
        let retired = core.records.retired.rings[privilege].instructions - before.instructions;
        let delivered = retired != 0 && std::mem::take(&mut core.records.delivered);
        let code = || {
            let (pieces, instructions) = (core.records.pieces.iter(), retired as usize);
            Code(Source::Translated { pieces, instructions, shapes, tlb: &core.tlb, privilege })
        };
        let stretch = Stretch {
            user: privilege.is_user(),
            delivered,
            unfinished: false,
            code: code(),
            accesses: &core.records.trace.accesses,
            next: core.arch.linear_ip().0,
        };
        let cycles = observer.observe(stretch).map(|instructions| {
            let shapes = code().flat_map(|straight| straight.shapes).take(instructions);
            shapes.map(|shape| u64::from(shape.cycles)).sum::<u64>()
        });
        let Some(cycles) = cycles else {
            core.run.lead = 2 * lead;
            core.forget_observed();
            self.commit();
            return Some(next);
        };
        core.run.lead = cycles;
        self.undo_exactly();
        let end = before.cycles + cycles;
        while let left @ 1.. = end - self.core.records.retired.rings[privilege].cycles {
            let exit = self.run_blocks(left);
            assert_eq!(exit, None, "these instructions have just retired without one");
        }
        self.core.forget_observed();
        None
    }

    /// Steps through a block until this ring's cycles reach `end`.
    fn step_block(
        &mut self,
        index: usize,
        is_single: bool,
        end: u64,
        observer: &mut dyn Observer,
    ) -> Option<Exit> {
        let core = &mut *self.core;
        let (block, ops, shapes) = self.blocks.open_with_shapes(index, &core.ram, core.features);
        let fall_through = core.arch.linear_ip() + block.length.into();
        let mut physical = block.key.physical();
        block.heat = block.heat.saturating_add(1);
        for (op, &shape) in ops.iter().zip(shapes) {
            if core.is_trapped() {
                return Some(Exit::Stopped);
            }
            if let Step::Diverted(exit) = core.step_observed(op, shape, physical, observer) {
                return exit;
            }
            if is_single || core.must_leave_block(end) {
                return None;
            }
            physical = physical + op.length.into();
        }
        block.taken = block.taken.saturating_add((core.arch.linear_ip() != fall_through).into());
        None
    }

    /// For an instruction that runs on into another page, or is not in RAM.
    fn step_fetched(&mut self, observer: &mut dyn Observer) -> Option<Exit> {
        let core = &mut *self.core;
        let instruction = match core.fetch() {
            Ok((instruction, _)) => instruction,
            Err(fault) => return core.raise(fault),
        };
        if core.is_trapped() {
            return Some(Exit::Stopped);
        }
        let op = self.blocks.maker.make(&instruction);
        let shape = self.blocks.shapes.describe(&instruction, &op);
        let physical =
            core.tlb.physical(core.arch.linear_ip(), Intent::Fetch, core.arch.privilege());
        core.step_observed(&op, shape, physical.unwrap_or_default(), observer).exit()
    }
}

impl Core {
    /// Steps the instruction at RIP, which is at this physical address.
    pub fn step_observed(
        &mut self,
        op: &Op,
        shape: Shape,
        physical: Physical,
        observer: &mut dyn Observer,
    ) -> Step {
        let (linear, privilege) = (self.arch.linear_ip().0, self.arch.privilege());
        let instructions = self.records.retired.rings[privilege].instructions;
        let delivered = std::mem::take(&mut self.records.delivered);
        self.flight.observed = (shape, physical);
        let step = self.step(op);

        let retired = self.records.retired.rings[privilege].instructions != instructions;
        // A REP string instruction keeps the accesses of the iterations that it has done.
        let unfinished = !retired && !self.records.trace.accesses.is_empty();
        if !retired && !unfinished {
            self.records.delivered |= delivered;
            return step;
        }
        self.run.debugger.note_progress();
        self.end_accesses(op, 0);
        let stretch = Stretch {
            user: privilege.is_user(),
            delivered,
            unfinished,
            code: Code::single(Straight {
                linear,
                physical: physical.0,
                shapes: std::slice::from_ref(&shape),
            }),
            accesses: &self.records.trace.accesses,
            next: self.arch.linear_ip().0,
        };
        let ends = observer.observe(stretch).is_some();
        self.records.retired.last_ip = linear;
        self.forget_observed();
        match step {
            Step::Retired | Step::Diverted(None) if ends => Step::Diverted(Some(Exit::Yield)),
            step => step,
        }
    }

    /// Gives an instruction the records that its shape promises. Its own start at `first`.
    pub fn end_accesses(&mut self, op: &Op, first: usize) {
        let (user, accesses) = (self.arch.privilege().is_user(), &mut self.records.trace.accesses);
        if !op.is(Op::REACHES_MEMORY) {
            return accesses.truncate(first);
        }
        if accesses.len() == first {
            // No cache has that line.
            let (linear, physical, kind) = (Linear(0), Physical(1 << 63), AccessKind::Flush);
            accesses.push(Access { linear, physical, kind, user, first: true, last: true });
        }
        accesses.last_mut().expect("there is one").last = true;
    }

    fn forget_observed(&mut self) {
        self.records.pieces.clear();
        self.records.trace.accesses.clear();
    }
}
