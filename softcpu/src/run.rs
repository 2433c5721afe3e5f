//! The run loop: events between instructions, then whole blocks while the limits allow.

use iced_x86::Mnemonic;
use x86::{Dr7, Physical, Shadow};

use crate::arch::RIP;
use crate::blocks::{Key, Variant};
use crate::core::Core;
use crate::cpu::Cpu;
use crate::exit::{Exit, Limits};
use crate::fault::Result;
use crate::interrupt::Event;
use crate::memory::Intent;
use crate::nested::{Cause, Fate};
use crate::observe::Observer;
use crate::op::Op;
use crate::retired::BranchKind;
use crate::step::Step;
use crate::translate::{MAX_OVERRUN, Next};
use crate::traps::Debugger;

/// The longest run, the longest that records a trace, and the longest whose trace is of legs.
const MAX_CYCLES: u64 = 1 << 19;
const MAX_TRACED_CYCLES: u64 = 1 << 14;
const MAX_LEG_CYCLES: u64 = 1 << 16;
/// A guest can fault for ever without retiring anything, so a run is also limited by that.
pub(crate) const MAX_DELIVERIES: u32 = 256;
/// A REP string instruction costs one cycle however long it is, so a run also ends with the
/// instruction that brings its iterations to this number. That one is always stepped.
pub(crate) const MAX_ITERATIONS: u64 = 1 << 20;

/// The instructions that translated code leaves to the interpreter in some runs.
pub(crate) mod interpreted {
    pub const STI: u8 = 1 << 0;
    /// And RDTSCP.
    pub const RDTSC: u8 = 1 << 1;
    pub const ALL: u8 = 1 << 2;
}

/// What decides how a processor runs, and when it stops.
pub(crate) struct Run {
    /// Every access takes the slow path, where it is traced and checked.
    pub checks_accesses: bool,
    pub has_observer: bool,
    /// How far translated code may next run ahead of the observer.
    pub lead: u64,
    /// No block is running, so decoded code may be overwritten.
    pub stepping: bool,
    pub limits: Limits,
    /// Bits of [`interpreted`].
    pub interpreted: u8,
    deadline: Deadline,
    /// Whether the run began in an outer ring.
    began_in_user: bool,
    /// The interrupts and exceptions of this run.
    pub deliveries: u32,
    /// Those since the last run that retired anything.
    pub fruitless_deliveries: u32,
    /// The iterations of REP string instructions in this run.
    pub iterations: u64,
    pub debugger: Debugger,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            checks_accesses: false,
            has_observer: false,
            lead: 0,
            stepping: true,
            limits: Limits::cycles(0),
            interpreted: 0,
            deadline: Deadline::default(),
            began_in_user: false,
            deliveries: 0,
            fruitless_deliveries: 0,
            iterations: 0,
            debugger: Debugger::default(),
        }
    }
}

impl Run {
    #[inline]
    pub fn makes_legs(&self) -> bool {
        self.limits.as_legs && self.limits.trace_branches && !self.has_observer
    }
}

/// The values of the retired cycles at which a run ends.
#[derive(Clone, Copy, Default)]
struct Deadline {
    total: u64,
    rings: [u64; 2],
}

impl Deadline {
    fn new(core: &Core) -> Self {
        let limits = &core.run.limits;
        let traced = limits.trace_branches || limits.trace_accesses && !core.run.has_observer;
        let is_brief = core.run.makes_legs() && !limits.trace_accesses;
        let longest = if is_brief { MAX_LEG_CYCLES } else { MAX_TRACED_CYCLES };
        let cycles = limits.cycles.min(if traced { longest } else { MAX_CYCLES });
        let spent = core.records.retired.rings.map(|ring| ring.cycles);
        let rings = [0, 1].map(|ring| spent[ring].saturating_add(limits.ring_cycles[ring].max(1)));
        Self { total: spent[0] + spent[1] + cycles, rings }
    }

    /// The cycles that the current ring has left.
    #[inline(always)]
    fn budget(&self, core: &Core) -> u64 {
        let spent = core.records.retired.rings.map(|ring| ring.cycles);
        let left = [0, 1].map(|ring| self.rings[ring].saturating_sub(spent[ring]));
        let in_total = self.total.saturating_sub(spent[0] + spent[1]);
        if left.contains(&0) { 0 } else { in_total.min(left[core.arch.privilege()]) }
    }
}

impl Cpu {
    pub(crate) fn run_to_limits(&mut self, observer: Option<&mut dyn Observer>) -> Exit {
        self.core.run.deadline = Deadline::new(&self.core);
        self.core.run.began_in_user = self.core.arch.privilege().is_user();
        (self.core.run.deliveries, self.core.run.iterations) = (0, 0);
        self.core.run.interpreted = self.core.choose_interpreted();
        self.core.records.effect = None;
        if let Some(vector) = self.core.arch.sys.interrupt.take()
            && let Some(exit) = self.core.deliver(Event::interrupt(vector))
        {
            return exit;
        }
        self.run_on(observer)
    }

    pub(crate) fn run_on(&mut self, mut observer: Option<&mut dyn Observer>) -> Exit {
        let deadline = self.core.run.deadline;
        loop {
            let core = &mut *self.core;
            let nested = if core.is_hypervisor() { core.take_nested_event() } else { None };
            if let Some(exit) = nested.or_else(|| core.take_nmi()) {
                return exit;
            }
            let has_moved = core.arch.privilege().is_user() != core.run.began_in_user;
            if core.run.limits.interrupt_window && core.interrupt_fate() == Fate::Taken
                || has_moved && core.run.limits.yield_on_ring_change
            {
                return Exit::Yield;
            }
            if core.arch.sys.halted {
                return Exit::Halted;
            }
            // That NMI may have been the last delivery that this run is allowed.
            let budget =
                if core.run.deliveries < MAX_DELIVERIES { deadline.budget(core) } else { 0 };
            if budget > 0 && core.run.debugger.stop.is_some() {
                return Exit::Stopped;
            }
            core.run.checks_accesses = core.run.limits.trace_accesses || core.checks_alignment();
            let exit = match &mut observer {
                _ if budget == 0 => None,
                Some(observer) => self.run_observed(budget, *observer),
                None => {
                    self.core.records.delivered = false;
                    self.run_blocks(budget)
                }
            };
            if let Some(exit) = exit {
                return exit;
            }
            if deadline.budget(&self.core) == 0
                || self.core.run.deliveries >= MAX_DELIVERIES
                || self.core.run.iterations >= MAX_ITERATIONS
            {
                return Exit::Yield;
            }
        }
    }

    /// Runs code in the current mode, until something happens that the outer loop must see.
    pub(crate) fn run_blocks(&mut self, budget: u64) -> Option<Exit> {
        let privilege = self.core.arch.privilege();
        let end = self.core.records.retired.rings[privilege].cycles + budget;
        let once = self.core.must_step_once();
        let mut variant = Variant::of(&self.core);
        let translatable = self.core.suits_translation() && !once;
        let armed = self.core.breakpoint_addresses().next().is_some();
        let mut next = Next::Far;
        loop {
            if armed && let Err(fault) = self.isolate_breakpoints() {
                return self.core.raise(fault);
            }
            let index = match self.block_at_rip(variant) {
                Ok(Some(index)) => index,
                Ok(None) => return self.step_uncached(),
                Err(fault) => return self.core.raise(fault),
            };
            let left = end - self.core.records.retired.rings[privilege].cycles;
            let bailed = next == Next::Interpreter;
            if !bailed
                && translatable
                && left > MAX_OVERRUN
                && let Some(after) = self.run_translated(index, left, next)
            {
                next = after;
                if next == Next::Interpreter {
                    // That may be because MXCSR has changed.
                    variant = Variant::of(&self.core);
                }
                continue;
            }
            let core = &mut *self.core;
            let (block, ops) = self.blocks.open(index, &core.ram);
            let Some(first) = ops.first() else { return self.step_uncached() };
            // Stepping is slow, so it goes no further than the instruction that bailed out.
            if block.alone || once || bailed && core.run.checks_accesses {
                return core.step_unless_trapped(first);
            }
            block.heat = block.heat.saturating_add(1);
            let (counts, from) = (block.counts(), core.arch.linear_ip());
            let fall_through = from + block.length.into();
            if counts.cycles >= left
                || core.run.checks_accesses
                || !core.can_fetch(block.length.into())
            {
                let exit = core.step_through(ops, end);
                block.taken =
                    block.taken.saturating_add((core.arch.linear_ip() != fall_through).into());
                return exit;
            }
            if let Err(done) = core.run_block(ops) {
                ops[..done]
                    .iter()
                    .for_each(|op| core.records.retired.rings[privilege] += op.counts());
                core.count_arithmetic(&ops[..done], privilege);
                return core.step(&ops[done]).exit();
            }
            core.records.retired.rings[privilege] += counts;
            core.count_arithmetic(ops, privilege);
            let to = core.arch.linear_ip();
            block.taken = block.taken.saturating_add((to != fall_through).into());
            let is_direct = !block.branch.is_some_and(BranchKind::is_computed);
            next = if is_direct && to.page() == from.page() { Next::Near } else { Next::Far };
            if core.run.limits.records_branches() {
                let last = &ops[ops.len() - 1];
                core.trace_branch(last, from + (block.length - last.length).into(), privilege);
            }
        }
    }

    /// Runs the region that starts with this block, if it has or now deserves one.
    #[inline(always)]
    fn run_translated(&mut self, index: usize, budget: u64, arrival: Next) -> Option<Next> {
        match self.has_region(index, arrival) {
            Some(has) => has.then(|| self.run_region(index, budget)),
            None => Some(arrival),
        }
    }

    /// Whether this block has a region, or now gets one. `None` if all blocks have been dropped.
    #[inline(always)]
    pub(crate) fn has_region(&mut self, index: usize, arrival: Next) -> Option<bool> {
        let Some(translator) = self.translator.as_mut() else { return Some(false) };
        if translator.is_full() {
            self.flush_full_caches();
            return None;
        }
        if translator.has(index) {
            return Some(true);
        }
        let block = self.blocks.get(index);
        if block.heat < translator.threshold || block.untranslatable || !translator.has_room() {
            return Some(false);
        }
        let (blocks, statistics) = (&mut self.blocks, &mut self.statistics);
        let is_translated = translator.translate(index, arrival, blocks, &self.core, statistics);
        blocks.get_mut(index).untranslatable = !is_translated;
        Some(is_translated)
    }

    #[inline(always)]
    pub(crate) fn run_region(&mut self, index: usize, budget: u64) -> Next {
        let translator = self.translator.as_mut().expect("the block has a region");
        translator.run(index, self.blocks.get(index), &mut self.core, budget, &mut self.statistics)
    }

    /// Sees to it that each instruction breakpoint in the page of RIP is at a block of its own.
    pub(crate) fn isolate_breakpoints(&mut self) -> Result {
        let core = &mut *self.core;
        if !core.arch.sys.dr7.has_any(Dr7::ENABLES) {
            return Ok(());
        }
        let ip = core.arch.linear_ip();
        for address in core.breakpoint_addresses().filter(|address| address.page() == ip.page()) {
            let page = core.physical_address(ip, Intent::Fetch, core.arch.privilege())?.page();
            if self.blocks.add_breakpoint(page + address.page_offset()) {
                core.ram.forget_code(page);
            }
        }
        self.drop_stale_code();
        Ok(())
    }

    /// The block at RIP, unless that is outside RAM.
    #[inline(always)]
    pub(crate) fn block_at_rip(&mut self, variant: Variant) -> Result<Option<usize>> {
        let core = &mut *self.core;
        let physical =
            core.physical_address(core.arch.linear_ip(), Intent::Fetch, core.arch.privilege())?;
        // A page walk may have set a bit within decoded code.
        self.drop_stale_code();
        let key = Key::new(physical, variant);
        Ok(self.blocks.find(key).or_else(|| self.decode_block(key)))
    }

    #[cold]
    fn decode_block(&mut self, key: Key) -> Option<usize> {
        self.core.ram.host_address(key.physical())?;
        if self.blocks.is_full() {
            self.flush_full_caches();
        }
        let is_first = !self.core.ram.is_code_page(key.physical());
        let index = self.blocks.decode(key, &mut self.core.ram);
        if is_first {
            let page = self.blocks.get(index).page;
            for core in self.cores() {
                core.tlb.untag_writes();
                core.tlb.unbind(page);
            }
        }
        Some(index)
    }

    /// Translated code is entered only in a page that is bound, so it is dropped too.
    #[inline(always)]
    fn drop_stale_code(&mut self) {
        while let Some(page) = self.core.ram.stale_pages.pop() {
            if let Some(page) = self.blocks.drop_page(page) {
                self.cores().for_each(|core| core.tlb.unbind(page));
            }
        }
    }

    #[cold]
    fn flush_full_caches(&mut self) {
        self.statistics.flushes += 1;
        self.drop_all_code();
    }

    pub(crate) fn drop_all_code(&mut self) {
        self.memory_changed(Physical(0)..Physical(u64::MAX));
        self.drop_stale_code();
        self.blocks.start_afresh();
        self.translator.iter_mut().for_each(|translator| translator.clear());
    }

    fn step_uncached(&mut self) -> Option<Exit> {
        match self.core.fetch() {
            Ok((instruction, _)) => {
                self.core.step_unless_trapped(&self.blocks.maker.make(&instruction))
            }
            Err(fault) => self.core.raise(fault),
        }
    }
}

impl Core {
    #[inline(always)]
    pub fn suits_translation(&self) -> bool {
        (self.arch.bitness() == 64 || self.arch.is_flat())
            && !self.checks_alignment()
            && self.run.interpreted & interpreted::ALL == 0
    }

    /// Translated code has no intercepts, and does not keep the shadow of STI, which an exit shows.
    #[inline]
    fn choose_interpreted(&self) -> u8 {
        if self.arch.sys.nested.guest.is_none() {
            return u8::from(self.run.limits.interrupt_window) * interpreted::STI;
        }
        let exits = |mnemonic| self.intercepts(Cause::Instruction(mnemonic));
        let rdtsc = exits(Mnemonic::Rdtsc) || exits(Mnemonic::Rdtscp) || !self.has_tsc_aux();
        interpreted::STI
            | (u8::from(rdtsc) * interpreted::RDTSC)
            | (u8::from(exits(Mnemonic::Pushf)) * interpreted::ALL)
    }

    #[inline(always)]
    fn take_nmi(&mut self) -> Option<Exit> {
        if !self.has_open_nmi() || self.arch.sys.shadow != Shadow::None {
            return None;
        }
        (self.arch.sys.nmi_pending, self.arch.sys.nmi_blocked) = (false, true);
        self.deliver(Event::NMI)
    }

    /// Runs a whole block with no checks. If an instruction cannot finish, leaves RIP there and
    /// tells how many came before; stepping it then finds out why.
    #[inline(always)]
    fn run_block(&mut self, ops: &[Op]) -> std::result::Result<(), usize> {
        self.run.stepping = false;
        let mut rip = self.arch.regs[RIP];
        let mask = self.arch.rip_mask();
        let failed = ops.iter().position(|op| {
            let ip = self.run.limits.footprints.then(|| self.arch.linear_ip());
            rip = rip.wrapping_add(op.length.into()) & mask;
            self.arch.regs[RIP] = rip;
            if let Some(ip) = ip {
                self.leave_footprints(op, ip);
            }
            (op.handler)(self, op).is_err()
        });
        self.run.stepping = true;
        let Some(done) = failed else { return Ok(()) };
        self.arch.regs[RIP] = rip.wrapping_sub(ops[done].length.into()) & mask;
        Err(done)
    }

    /// Steps through a block until this ring's cycles reach `end`.
    fn step_through(&mut self, ops: &[Op], end: u64) -> Option<Exit> {
        for op in ops {
            if let Step::Diverted(exit) = self.step(op) {
                return exit;
            }
            if self.must_leave_block(end) {
                break;
            }
        }
        None
    }

    #[inline(always)]
    pub fn must_leave_block(&self, end: u64) -> bool {
        self.records.retired.rings[self.arch.privilege()].cycles >= end
            || self.run.iterations >= MAX_ITERATIONS
            || !self.ram.stale_pages.is_empty()
            || self.run.debugger.stop.is_some()
    }
}
