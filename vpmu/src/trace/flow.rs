//! Which packets each change of flow gives (SDM 3C, "Packet Generation Scenarios").
//!
//! A run keeps to one ring, mode and address space. So its near branches are traced as they come, and
//! whatever ended it is traced once the context that follows is known.

use super::clock::Clock;
use super::packets::{NO_OUTCOMES, Packets, TNT_BITS, Target};
use super::registers::{Settings, Status};
use super::returns::{Calls, Level, NO_CALLS};
use crate::cpu::{Branch, BranchKind, Context, Effect};
use crate::legs::{End, Leg};

/// So many outcomes are gathered before any is written. With one more leg, they fill eight TNTs.
const GATHERED: u32 = 7 * TNT_BITS;
const SHORTEST_PSB_PERIOD: usize = 2048;

/// What a decoder needs of a transfer that stays within the trace.
#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    /// Nothing: its target is in the code.
    Direct,
    /// That it was taken.
    Conditional,
    /// Its target.
    Indirect,
    /// That, and this source.
    Event(u64),
}

#[derive(Clone, Debug)]
pub struct Flow {
    settings: Settings,
    bus_ratio: u8,
    packets: Packets,
    clock: Clock,
    /// The bytes since the last PSB, less those in `packets`.
    since_psb: isize,

    trigger_en: bool,
    context_en: bool,
    filter_en: bool,
    /// A TraceStop range has ended it.
    stopped: bool,

    /// As the last run left it, or the last far transfer.
    context: Context,
    last_ip: u64,
    /// The size of code that the decoder has been told, if any.
    told_bits: Option<u8>,
    /// The current run's far transfers and deliveries.
    far: Vec<Branch>,
    calls: Calls,
    level: Level,
}

impl Flow {
    /// Always with a PSB, so that a decoder can start at any context switch.
    pub fn begin(settings: Settings, bus_ratio: u8, context: &Context) -> Self {
        let mut flow = Self {
            settings,
            bus_ratio,
            packets: Packets::new(),
            clock: Clock::new(settings.control, context.tsc),
            since_psb: 0,
            trigger_en: true,
            context_en: settings.admits_context(context.user, context.cr3),
            filter_en: false,
            stopped: false,
            context: *context,
            last_ip: context.ip,
            told_bits: None,
            far: Vec::new(),
            calls: NO_CALLS,
            level: Level::FIRST,
        };
        flow.synchronize(context.ip);
        flow.transfer(Transfer::Direct, context.ip);
        flow
    }

    /// The last instruction has cleared TraceEn.
    pub fn end(&mut self) {
        if self.packet_en() {
            self.target(Target::Fup, self.last_ip);
            self.packets.disable();
        }
        self.trigger_en = false;
    }

    #[inline]
    pub fn is_triggered(&self) -> bool {
        self.trigger_en
    }

    #[inline]
    pub fn follows_branches(&self) -> bool {
        let control = self.settings.control;
        self.trigger_en && self.context_en && (control.branch_en() || control.uses_ranges())
    }

    #[inline]
    fn packet_en(&self) -> bool {
        self.trigger_en && self.context_en && self.filter_en && self.settings.control.branch_en()
    }

    /// `written` with the fields that the processor keeps.
    pub fn status(&self, written: Status) -> Status {
        written
            .with_trigger_en(self.trigger_en)
            .with_context_en(self.context_en)
            .with_filter_en(self.filter_en)
            .with_stopped(self.stopped)
            .with_packet_byte_count(self.bytes_since_psb().min(self.psb_period()))
    }

    /// Hands over the packets so far. Outcomes wait for more, unless the trace is over.
    pub fn drain<T>(&mut self, write: impl FnOnce(&[u8]) -> T) -> T {
        if self.trigger_en {
            self.packets.full_tnts()
        } else {
            self.packets.tnt()
        }
        let result = write(&self.packets.bytes);
        self.since_psb += self.packets.bytes.len() as isize;
        self.packets.bytes.clear();
        result
    }

    /// Takes in what has happened between two runs: time, and a debugger's or an INIT's changes.
    pub fn resume(&mut self, context: &Context) {
        self.clock.skip(context.tsc, &mut self.packets);
        let place = |it: &Context| (it.ip, it.user, it.cr3, it.code_bits);
        let before = std::mem::replace(&mut self.context, *context);
        if place(&before) != place(context) {
            self.transfer(Transfer::Event(before.ip), context.ip);
        }
        // Not at the end of a run, since `end` may yet name its last instruction.
        self.synchronize_if_due(context.ip);
    }

    /// Legs have neither the addresses that the filters need, nor the time of each branch.
    #[inline]
    pub fn takes_legs(&self) -> bool {
        let control = self.settings.control;
        self.packet_en() && !control.uses_ranges() && !control.cyc_en()
    }

    /// Most legs give no packet, and this loop is much of what tracing costs.
    #[inline(never)]
    pub fn legs(&mut self, legs: impl Iterator<Item = Leg>) {
        let compresses = !self.settings.control.dis_retc();
        let (mut outcomes, mut due) = (self.packets.outcomes, self.cycles_to_mtc());
        let mut level = self.level;
        for Leg { address, outcomes: new, count, end, cycles } in legs {
            outcomes = outcomes << count | u64::from(new);
            if cycles >= due {
                self.packets.outcomes = outcomes;
                self.pass(cycles);
                (outcomes, due) = (self.packets.outcomes, self.cycles_to_mtc());
            }
            if end == End::Call {
                level.push(&mut self.calls, address);
            } else if end == End::Return && compresses && level.pop(&self.calls, address) {
                outcomes = outcomes << 1 | 1;
            } else if matches!(end, End::Return | End::Jump) {
                level = self.tip(outcomes, level, address, cycles);
                outcomes = NO_OUTCOMES;
            }
            if outcomes >> GATHERED != 0 {
                outcomes = self.packets.gather(outcomes);
            }
        }
        (self.packets.outcomes, self.level) = (outcomes, level);
    }

    /// Never 0, which is what an open leg has.
    #[inline]
    fn cycles_to_mtc(&self) -> u32 {
        self.clock.next_mtc.saturating_sub(self.context.tsc).clamp(1, u32::MAX.into()) as u32
    }

    /// So many cycles of the run have passed.
    #[inline(never)]
    fn pass(&mut self, cycles: u32) {
        self.clock.advance(self.context.tsc.saturating_add(cycles.into()), &mut self.packets);
    }

    #[inline(never)]
    fn tip(&mut self, outcomes: u64, level: Level, to: u64, cycles: u32) -> Level {
        (self.packets.outcomes, self.level) = (outcomes, level);
        self.packets.target(Target::Tip, to);
        if self.is_psb_due() {
            self.pass(cycles);
            self.synchronize(to);
        }
        self.level
    }

    pub fn branch(&mut self, branch: &Branch) {
        use BranchKind::*;
        if matches!(branch.kind, Far | Interrupt) {
            return self.far.extend(branch.taken.then_some(branch));
        }
        if !self.trigger_en {
            return;
        }
        self.clock.advance(branch.tsc, &mut self.packets);
        // Code that calls the next instruction wants its own address, and never returns.
        let next = branch.from.wrapping_add(branch.length.into());
        if branch.kind == IndirectCall || branch.kind == Call && branch.to != next {
            self.level.push(&mut self.calls, next);
        }
        let compresses =
            !self.settings.control.dis_retc() && self.settings.admits_address(branch.to);
        match branch.kind {
            Conditional if !branch.taken => self.outcome(false),
            Conditional => self.transfer(Transfer::Conditional, branch.to),
            Jump | Call => self.transfer(Transfer::Direct, branch.to),
            Return if compresses && self.level.pop(&self.calls, branch.to) => {
                self.transfer(Transfer::Conditional, branch.to)
            }
            _ => self.transfer(Transfer::Indirect, branch.to),
        }
        self.synchronize_if_due(branch.to);
    }

    /// Traces what has ended a run.
    pub fn settle(&mut self, after: &Context, last_ip: u64) {
        let far = std::mem::take(&mut self.far);
        let next = far.first().map_or(after.ip, |branch| branch.from);
        (self.last_ip, self.context.code_bits) = (last_ip, after.code_bits);
        if self.trigger_en {
            self.clock.advance(after.tsc, &mut self.packets);
            match after.effect {
                Some(Effect::MoveToCr3) => self.load_cr3(after.cr3, next),
                Some(Effect::Ptwrite32(payload)) => self.ptwrite(payload.into(), 4),
                Some(Effect::Ptwrite64(payload)) => self.ptwrite(payload, 8),
                Some(Effect::SoftwareInterrupt) | None => {}
            }
        }
        let is_software = after.effect == Some(Effect::SoftwareInterrupt);
        for branch in &far {
            let has_source = is_software || branch.kind == BranchKind::Interrupt;
            self.context.user = branch.to_user;
            self.transfer(
                if has_source { Transfer::Event(branch.from) } else { Transfer::Indirect },
                branch.to,
            );
        }
        // Outside the context, no branch is reported.
        if std::mem::replace(&mut self.context, *after).user != after.user {
            self.transfer(Transfer::Indirect, after.ip);
        }
    }

    fn load_cr3(&mut self, cr3: u64, next: u64) {
        self.context.cr3 = cr3;
        if self.settings.admits_context(false, cr3) {
            self.clock.count_cycles(&mut self.packets);
            self.packets.pip(cr3);
        }
        self.transfer(Transfer::Direct, next);
    }

    fn ptwrite(&mut self, payload: u64, size: usize) {
        let control = self.settings.control;
        if control.ptw_en() && self.context_en && self.filter_en {
            self.clock.count_cycles(&mut self.packets);
            self.packets.ptw(payload, size, control.fup_on_ptw());
            if control.fup_on_ptw() {
                self.packets.target(Target::Fup, self.last_ip);
            }
        }
    }

    /// Control has gone to `to`, in the current context. Only here do the filters change their minds.
    #[inline]
    fn transfer(&mut self, transfer: Transfer, to: u64) {
        if !self.trigger_en {
            return;
        }
        let was_on = self.packet_en();
        self.context_en = self.settings.admits_context(self.context.user, self.context.cr3);
        self.stopped = self.context_en && self.settings.stops_at(to);
        self.filter_en = !self.stopped && self.settings.admits_address(to);
        if let (true, Transfer::Event(source)) = (was_on, transfer) {
            self.target(Target::Fup, source);
        }
        match (was_on, self.packet_en(), transfer) {
            (false, false, _) | (true, true, Transfer::Direct) => {}
            (true, true, Transfer::Conditional) => self.outcome(true),
            (true, true, _) => self.enter(Target::Tip, to),
            (false, true, _) => {
                self.level.forget();
                self.enter(Target::Enable, to);
            }
            (true, false, _) if self.context_en && transfer != Transfer::Conditional => {
                self.target(Target::Disable, to);
            }
            (true, false, _) => {
                self.clock.count_cycles(&mut self.packets);
                self.packets.disable();
            }
        }
        if self.stopped {
            self.packets.trace_stop();
            self.trigger_en = false;
        }
    }

    /// A TNT's CYC has the time of its first outcome.
    #[inline]
    fn outcome(&mut self, taken: bool) {
        if !self.packet_en() {
            return;
        }
        self.packets.full_tnts();
        if self.packets.outcomes == NO_OUTCOMES {
            self.clock.count_cycles(&mut self.packets);
        }
        self.packets.outcomes = self.packets.outcomes << 1 | u64::from(taken);
    }

    #[inline]
    fn enter(&mut self, kind: Target, to: u64) {
        self.clock.count_cycles(&mut self.packets);
        if self.told_bits.replace(self.context.code_bits) != self.told_bits {
            self.packets.mode_exec(self.context.code_bits);
        }
        self.packets.target(kind, to);
    }

    fn target(&mut self, kind: Target, ip: u64) {
        self.clock.count_cycles(&mut self.packets);
        self.packets.target(kind, ip);
    }

    fn psb_period(&self) -> usize {
        SHORTEST_PSB_PERIOD << self.settings.control.psb_freq()
    }

    fn bytes_since_psb(&self) -> usize {
        self.packets.bytes.len().saturating_add_signed(self.since_psb)
    }

    #[inline]
    fn is_psb_due(&self) -> bool {
        self.bytes_since_psb() >= self.psb_period()
    }

    #[inline]
    fn synchronize_if_due(&mut self, ip: u64) {
        self.packets.full_tnts();
        if self.is_psb_due() && self.trigger_en {
            self.synchronize(ip);
        }
    }

    /// PSB+: all that a decoder needs to start at `ip`.
    #[cold]
    fn synchronize(&mut self, ip: u64) {
        self.packets.tnt();
        self.since_psb = -(self.packets.bytes.len() as isize);
        self.packets.psb();
        self.clock.stamp(&mut self.packets);
        if self.context_en && self.settings.control.os() {
            self.packets.pip(self.context.cr3);
        }
        self.packets.cbr(self.bus_ratio);
        self.level.forget();
        self.told_bits = self.packet_en().then_some(self.context.code_bits);
        if let Some(bits) = self.told_bits {
            self.packets.mode_exec(bits);
            self.packets.target(Target::Fup, ip);
        }
        self.packets.psb_end();
    }
}
