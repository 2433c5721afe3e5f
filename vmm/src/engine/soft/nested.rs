//! What `--nested` adds to a processor's turn: VM entries and exits, held INITs, and the
//! VMX-preemption timer.

use softcpu::{Crossing, Exit, Platform, Side};
use timing::Incident;
use x86::{Msr, Vector};

use super::report::View;
use super::{Parts, Soft};
use crate::devices::{Board, LocalApic};
use crate::engine::processor::Processor;

#[derive(Default)]
pub struct Nesting {
    pub exits: u64,
    /// A bit for each processor that has halted with its preemption timer running.
    dozing: u64,
    /// When the first of those timers expires.
    alarm: Option<u64>,
}

impl Nesting {
    /// The processors to wake now.
    pub(super) fn take_woken(&mut self, now: u64) -> u64 {
        self.alarm.take_if(|alarm| *alarm <= now).map_or(0, |_| std::mem::take(&mut self.dozing))
    }

    pub(super) fn earlier_of(&self, deadline: Option<u64>) -> Option<u64> {
        self.alarm.into_iter().chain(deadline).min()
    }

    pub(super) fn wake_at(&mut self, number: usize, time: u64) {
        self.dozing |= 1 << number;
        self.alarm = self.earlier_of(Some(time));
    }
}

impl Soft {
    /// Before a run: gives the time at which the current processor must next be looked at.
    pub(super) fn attend_to_nested(&mut self, parts: &mut Parts) -> Option<u64> {
        let processor = &mut parts.processors[self.current];
        self.follow_side(processor, parts.board);
        let timer = self.cpu.advance_preemption_timer(self.now);
        let apic = parts.board.apic(self.current);
        if apic.has_held_init() && self.cpu.offer_init() {
            apic.drop_held_init();
        }
        // Any instruction may let it through.
        let init = (apic.has_held_init() && !self.cpu.halted()).then_some(1);
        init.or(timer).map(|cycles| self.now.saturating_add(cycles))
    }

    /// Tells the current processor's PMU and APIC where it stands.
    pub(super) fn follow_side(&self, processor: &mut Processor, board: &mut Board) {
        let side = self.cpu.side();
        processor.pmu.set_side(side == Side::Host, side == Side::Guest);
        processor.tracer.iter_mut().for_each(|tracer| tracer.side = Some(side));
        board.apic(self.current).hold_init(self.cpu.holds_init());
    }

    /// After a run has been accounted for: makes the entries and exits that it has led to.
    pub(super) fn cross(&mut self, parts: &mut Parts) -> Exit {
        let processor = &mut parts.processors[self.current];
        let (now, tsc) = (self.now, processor.tsc(self.now));
        let counted = processor.pmu.wants_timing();
        while self.cpu.must_cross() {
            let apic = parts.board.apic(self.current);
            let mut boundary = Boundary { processor, apic, now, exits: 0 };
            let exit = self.cpu.cross(&mut boundary);
            self.nesting.iter_mut().for_each(|nesting| nesting.exits += boundary.exits);
            if exit != Exit::Yield {
                return exit;
            }
            self.follow_side(processor, parts.board);
            (parts.watch)(self.current, &processor.pmu);
            if self.cpu.side() == Side::Guest {
                processor.pmu.write_held_records(&mut View { cpu: &mut self.cpu, tsc });
                processor.pass_on(parts.board.apic(self.current));
            }
        }
        // To the timing model, a counter of one side starts and stops here.
        if processor.pmu.wants_timing() != counted {
            self.timing.note(self.current, Incident::Programming { counts: !counted });
        }
        Exit::Yield
    }
}

struct Boundary<'a> {
    processor: &'a mut Processor,
    apic: &'a mut LocalApic,
    now: u64,
    exits: u64,
}

impl Platform for Boundary<'_> {
    fn read_msr(&mut self, Msr(msr): Msr) -> Option<u64> {
        let of_pmu = self.processor.pmu.read_msr(msr).ok();
        of_pmu.or_else(|| self.processor.read_other_msr(msr, self.apic, self.now).ok())
    }

    fn accepts(&self, Msr(msr): Msr, value: u64) -> bool {
        self.processor.pmu.check_write(msr, value).is_ok()
    }

    fn write_msr(&mut self, Msr(msr): Msr, value: u64) -> bool {
        self.processor.load_msr(msr, value, self.apic, self.now).is_ok()
    }

    fn acknowledge(&mut self) -> Option<Vector> {
        self.apic.acknowledge().map(Vector)
    }

    fn note(&mut self, crossing: Crossing) {
        self.exits += u64::from(matches!(crossing, Crossing::Exit { .. }));
        self.processor.note_crossing(crossing);
    }

    fn now(&self) -> u64 {
        self.now
    }
}
