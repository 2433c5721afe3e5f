//! When each instruction issues, starts and retires.
//!
//! Instructions issue and retire in order, a micro-op in each slot. One starts once it has issued and
//! its operands and its unit are ready. Issue waits for room in the window, so whatever lies within a
//! window of a slow instruction and does not depend on it costs nothing. The time between two
//! retirements is the cost of the second.

use softcpu::{Access, AccessKind, BranchKind, Shape, Stretch, Trail};
use vpmu::Caches;
use vpmu::modelled::{LINE_SHIFT, Level};

use crate::bursts::Bursts;
use crate::costs::{self, Cost, Costs, Unit};
use crate::figures::Figures;
use crate::ledger::{Ledger, Resolved, Stall};
use crate::memory::{Memory, Shared, When};
use crate::predictor::Predictor;

/// The rings of times are longer than any window and any store buffer.
const RETIREMENTS: usize = 512;
const COMMITS: usize = 128;
/// Stores are told apart by so many words of eight bytes.
const FORWARDS: usize = 1 << 10;

/// What changes with nearly every instruction, and so is kept in the host's registers.
#[derive(Clone, Copy, Default)]
struct Front {
    issued: u64,
    retired: u64,
    /// The ledger's time, in which each instruction has its weight.
    charged: u64,
    count: usize,
    micro_ops: u64,
    /// The linear line that is being decoded.
    line: u64,
}

/// All times are in slots.
pub struct Pipeline {
    pub ledger: Ledger,
    memory: Memory,
    predictor: Predictor,
    bursts: Bursts,
    figures: Figures,
    costs: Costs,
    front: Front,
    /// When each register has its value.
    ready: [u64; Shape::REGISTERS],
    /// When each unit and port is next free, if instructions came to it as they issue.
    units: [u64; Unit::COUNT],
    load_port: u64,
    load_interval: u64,
    store_interval: u64,
    last_taken: u64,
    retirements: [u64; RETIREMENTS],
    /// When the latest stores reach the cache.
    commits: [u64; COMMITS],
    stores: usize,
    /// When the data of the last store to each word is known. One more takes what goes nowhere.
    forwards: [u64; FORWARDS + 1],
}

/// What an instruction's accesses mean for it.
struct Accessed {
    /// It has its data then.
    loaded: u64,
    /// It cannot retire before.
    held: u64,
    stall: Stall,
    forward: usize,
}

impl Pipeline {
    pub fn new(number: usize, caches: Caches, figures: &Figures) -> Self {
        Self {
            ledger: Ledger::new(figures.width),
            memory: Memory::new(number, caches, figures),
            predictor: Predictor::new(),
            bursts: Bursts::default(),
            figures: *figures,
            costs: costs::of(figures),
            front: Front::default(),
            ready: [0; _],
            units: [0; _],
            load_port: 0,
            load_interval: figures.width / figures.load_ports,
            store_interval: figures.width / figures.store_ports,
            last_taken: 0,
            retirements: [0; _],
            commits: [0; _],
            stores: 0,
            forwards: [0; _],
        }
    }

    /// Call once the ledger has begun a run. Weighted time runs ahead of the pipeline's, so doing this
    /// for each stretch would show where the translator ends them.
    pub fn set_clock(&mut self) {
        self.memory.clock_offset = self.ledger.machine_slots().wrapping_sub(self.front.retired);
    }

    pub fn observe(&mut self, mut stretch: Stretch, shared: &mut Shared) -> Option<usize> {
        self.ledger.open(stretch.user);
        let mut front =
            Front { micro_ops: 0, charged: self.ledger.now + self.ledger.pay(), ..self.front };
        let (first, mut accesses) = (front.count, stretch.accesses.iter());
        if stretch.delivered {
            front.issued = front.retired + self.figures.interrupt * self.figures.width;
        }
        let (mut current, mut ends) = (stretch.code.next(), false);
        'stretch: while let Some(straight) = current {
            current = stretch.code.next();
            let next = current.map_or(stretch.next, |next| next.linear);
            let mut ip = straight.linear;
            for shape in straight.shapes {
                let end = ip.wrapping_add(shape.length.into());
                let last = end.wrapping_sub(1);
                let mut stall = Stall::Core;
                if last >> LINE_SHIFT != front.line {
                    let physical = straight.physical + last.wrapping_sub(straight.linear);
                    stall = self.fetch(&mut front, last, physical, shared);
                }
                let cost = self.costs[shape.class as usize];
                let (mut done, mut stall) =
                    self.execute(&mut front, shape, cost, ip, stall, &mut accesses, shared);
                let mut mispredicted = false;
                if let Some(kind) = shape.branch {
                    (done, stall, mispredicted) =
                        self.branch(&mut front, kind, end, next, done, stall);
                }
                self.retire(&mut front, cost, done, stall);
                if self.ledger.budget.describes_branches && shape.branch.is_some() {
                    let tsc = self.ledger.tsc_at(front.charged);
                    self.ledger.branches.push(Resolved { tsc, mispredicted });
                }
                if shared.serves_baselines && shape.branch.is_some() && next != end {
                    self.ledger.note_milestone(front.count.wrapping_sub(first), front.charged);
                }
                if front.charged >= self.ledger.limit {
                    ends = true;
                    break 'stretch;
                }
                ip = end;
            }
        }
        self.front = front;
        self.ledger.close(front.charged, front.micro_ops);
        let count = front.count.wrapping_sub(first);
        self.ledger.instructions += if stretch.unfinished { 0 } else { count as u64 };
        ends.then_some(count)
    }

    #[inline(always)]
    fn fetch(
        &mut self,
        front: &mut Front,
        linear: u64,
        physical: u64,
        shared: &mut Shared,
    ) -> Stall {
        let is_next = linear >> LINE_SHIFT == front.line + 1;
        front.line = linear >> LINE_SHIFT;
        let delay = self.memory.fetch(linear, physical, is_next, shared, &mut self.ledger);
        front.issued += delay;
        if delay == 0 { Stall::Core } else { Stall::FetchLatency }
    }

    /// Returns when the instruction can retire, and why it may be late.
    #[inline(always)]
    #[allow(clippy::too_many_arguments, reason = "they are the loop's own variables")]
    fn execute(
        &mut self,
        front: &mut Front,
        shape: &Shape,
        cost: Cost,
        ip: u64,
        mut stall: Stall,
        accesses: &mut std::slice::Iter<Access>,
        shared: &mut Shared,
    ) -> (u64, Stall) {
        let room = self.retirements[front.count.wrapping_sub(self.figures.window) % RETIREMENTS];
        front.issued = (front.issued + u64::from(cost.micro_ops)).max(room);
        if cost.drains {
            std::hint::cold_path();
            front.issued = front.issued.max(front.retired);
        }
        let ready = |register: u8| self.ready[usize::from(register) % Shape::REGISTERS];
        let operands = shape.reads.map(ready).into_iter().fold(0, u64::max);
        let mut start = operands.max(front.issued);
        if cost.occupancy != 0 {
            let unit = &mut self.units[cost.unit as usize];
            let turn = front.issued.max(*unit);
            (*unit, start) = (turn + u64::from(cost.occupancy), start.max(turn));
        }
        let mut held = 0;
        if shape.reaches_memory {
            let address = shape.address.map(ready).into_iter().fold(front.issued, u64::max);
            let when = When { ip, issued: front.issued, ready: address };
            let accessed = self.access(when, cost, accesses, &mut front.line, shared);
            if stall == Stall::Core && accessed.loaded.max(accessed.held) > start {
                stall = accessed.stall;
            }
            (start, held) = (start.max(accessed.loaded), accessed.held);
            self.forwards[accessed.forward] = start + u64::from(cost.latency);
        }
        let done = start + u64::from(cost.latency);
        for register in shape.writes {
            self.ready[usize::from(register) % Shape::REGISTERS] = done;
        }
        if cost.drains {
            std::hint::cold_path();
            front.issued = done;
        }
        (done.max(held), stall)
    }

    #[inline(always)]
    fn access(
        &mut self,
        mut when: When,
        cost: Cost,
        accesses: &mut std::slice::Iter<Access>,
        fetched_line: &mut u64,
        shared: &mut Shared,
    ) -> Accessed {
        let mut accessed = Accessed { loaded: 0, held: 0, stall: Stall::Core, forward: FORWARDS };
        for access in accesses {
            let word = (access.physical.0 / 8) as usize % FORWARDS;
            match access.kind {
                AccessKind::Load => {
                    self.load_port = self.load_port.max(when.issued) + self.load_interval;
                    let when =
                        When { ready: when.ready.max(self.load_port - self.load_interval), ..when };
                    let (arrival, stall) =
                        self.memory.serve::<false>(access, when, shared, &mut self.ledger);
                    let forwarded = self.forwards[word] + self.memory.latency(Level::L1);
                    accessed.loaded = accessed.loaded.max(arrival).max(forwarded);
                    accessed.stall = stall;
                }
                AccessKind::Store => {
                    let (arrival, _) =
                        self.memory.serve::<true>(access, when, shared, &mut self.ledger);
                    let commit = |age| self.commits[self.stores.wrapping_sub(age) % COMMITS];
                    let (previous, room) = (commit(1), commit(self.figures.store_buffer));
                    self.commits[self.stores % COMMITS] =
                        arrival.max(previous + self.store_interval);
                    self.stores = self.stores.wrapping_add(1);
                    if room > accessed.loaded.max(when.ready) {
                        accessed.stall = Stall::Stores;
                    }
                    (accessed.held, accessed.forward) = (room.max(when.ready), word);
                }
                AccessKind::Flush => {
                    self.memory.flush(access, shared);
                    // It may have been the line that is running.
                    *fetched_line = 0;
                }
            }
            if access.last {
                break;
            }
            when.ready += u64::from(cost.pace);
        }
        accessed
    }

    /// Returns when the branch can retire, why it may be late, and whether it was mispredicted.
    #[inline(always)]
    fn branch(
        &mut self,
        front: &mut Front,
        kind: BranchKind,
        end: u64,
        next: u64,
        done: u64,
        stall: Stall,
    ) -> (u64, Stall, bool) {
        if let Some(signal) = self.predictor.resolve(kind, end, next) {
            self.ledger.note(signal);
            front.issued = done + self.figures.misprediction * self.figures.width;
            return (front.issued, Stall::Misprediction, true);
        }
        if next == end {
            return (done, stall, false);
        }
        // No more than one branch is taken in a cycle.
        let earliest = self.last_taken + self.figures.width;
        front.issued = front.issued.max(earliest);
        self.last_taken = front.issued;
        if earliest > done {
            (earliest, Stall::FetchBandwidth, false)
        } else {
            (done, stall, false)
        }
    }

    #[inline(always)]
    fn retire(&mut self, front: &mut Front, cost: Cost, done: u64, stall: Stall) {
        let earliest = front.retired + u64::from(cost.micro_ops);
        front.retired = earliest.max(done);
        self.retirements[front.count % RETIREMENTS] = front.retired;
        front.count = front.count.wrapping_add(1);

        // An instruction that is skimmed is charged its first micro-op too, so that has no weight.
        let (weight, first) = (self.ledger.weight, u64::from(cost.micro_ops != 0));
        let micro_ops = first + weight * (u64::from(cost.micro_ops) - first);
        let stalled = weight * (front.retired - earliest);
        self.ledger.stall(stall, stalled);
        front.micro_ops += micro_ops;
        front.charged += micro_ops + stalled;
    }

    /// Trains all that has a memory, in no time.
    pub fn warm_up(&mut self, mut stretch: Stretch, shared: &mut Shared) {
        let (mut current, mut accesses) = (stretch.code.next(), stretch.accesses.iter());
        while let Some(straight) = current {
            current = stretch.code.next();
            let mut ip = straight.linear;
            for shape in straight.shapes {
                for access in
                    accesses.by_ref().take(if shape.reaches_memory { usize::MAX } else { 0 })
                {
                    self.memory.warm_up(access, ip, shared);
                    if access.last {
                        break;
                    }
                }
                ip = ip.wrapping_add(shape.length.into());
                let last = ip.wrapping_sub(1);
                if last >> LINE_SHIFT != self.front.line {
                    self.front.line = last >> LINE_SHIFT;
                    let physical = straight.physical + last.wrapping_sub(straight.linear);
                    self.memory.fetch(last, physical, false, shared, &mut self.ledger);
                }
            }
            if let Some(kind) = straight.shapes.last().and_then(|shape| shape.branch) {
                self.predictor.resolve(kind, ip, current.map_or(stretch.next, |next| next.linear));
            }
        }
    }

    /// Makes up for so many cycles that it has not seen. Returns whether a burst of misses began there.
    pub fn catch_up(
        &mut self,
        trail: &Trail,
        cycles: u64,
        nearest: Level,
        shared: &mut Shared,
    ) -> bool {
        self.predictor.forget_returns();
        let (misses, latency) =
            (self.memory.warm(trail, nearest, shared), self.memory.latency(Level::Ram));
        let begins = self.bursts.begins(cycles, misses, latency, self.ledger.now);
        if begins {
            // Nothing says how far they overlapped.
            self.ledger.owe(misses, misses * latency / 2);
        }
        begins
    }

    pub fn forget_branches(&mut self) {
        self.predictor = Predictor::new();
    }

    /// Other code has run unseen, for long enough that no access is still outstanding.
    pub fn settle(&mut self) {
        let committed = self.commits[self.stores.wrapping_sub(1) % COMMITS];
        let quiet = self.front.retired.max(self.memory.quiet_from()).max(committed);
        (self.front.issued, self.front.retired) = (quiet, quiet);
    }
}
