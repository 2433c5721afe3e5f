//! The caches and TLBs, and when they deliver.

use softcpu::{Access, AccessKind, Footprint, Trail};
use vpmu::Caches;
use vpmu::modelled::{Cache, LINE_SHIFT, Level, PAGE_SHIFT, Served, Signal, Tlb, Translation};

use crate::coherence::{Directory, Lookup};
use crate::figures::Figures;
use crate::ledger::{Ledger, Stall};
use crate::prefetch::{Expected, Prefetchers};

/// The bits in the number of a linear page.
const PAGE_NUMBER_BITS: u32 = 48 - PAGE_SHIFT;
/// No cache takes the number of a set from this bit of an address or above.
const COLOUR_SHIFT: u32 = 24;

/// What all processors have in common.
pub struct Shared {
    llc: Cache,
    /// If there are several.
    directory: Option<Directory>,
    /// How often a program has touched a line that another processor had written.
    pub handovers: u64,
    pub serves_baselines: bool,
}

impl Shared {
    pub fn new(caches: Caches, figures: &Figures, processors: usize) -> Self {
        let directory = || Directory::new(processors, figures.width, figures.other_cache);
        Self {
            llc: Cache::new(caches.l3.unwrap_or(caches.l2)),
            directory: (processors > 1).then(directory),
            handovers: 0,
            serves_baselines: false,
        }
    }

    /// What the caches call a line of data.
    #[inline(always)]
    fn line(&self, linear: u64, physical: u64) -> u64 {
        if self.serves_baselines {
            let frame = (physical >> PAGE_SHIFT) << COLOUR_SHIFT;
            (frame + linear % (1 << COLOUR_SHIFT)) >> LINE_SHIFT
        } else {
            physical >> LINE_SHIFT
        }
    }
}

/// A line on its way to the first level.
#[derive(Clone, Copy)]
struct Fill {
    line: u64,
    arrival: u64,
    level: Level,
}

/// When an access is made.
#[derive(Clone, Copy)]
pub struct When {
    /// The linear address of its instruction.
    pub ip: u64,
    pub issued: u64,
    /// Its address is known then.
    pub ready: u64,
}

/// One processor's. Latencies are in slots.
pub struct Memory {
    /// What to add to a time for the machine clock's.
    pub clock_offset: u64,
    number: usize,
    width: u64,
    l1d: Cache,
    l1i: Cache,
    l2: Option<Cache>,
    data_tlb: Tlb,
    code_tlb: Tlb,
    prefetchers: Prefetchers,
    /// Room for those of a trail.
    lines: Vec<u64>,
    fills: Box<[Fill]>,
    /// When the last of those arrives, and the last that a load waits for.
    filled: u64,
    loads_filled: u64,
    /// When the way from the last level is next free.
    bus: u64,
    /// By [`Level`].
    latencies: [u64; 4],
    line_times: [u64; 4],
    other_cache: u64,
    /// By [`Translation`].
    translations: [u64; 3],
}

impl Memory {
    pub fn new(number: usize, caches: Caches, figures: &Figures) -> Self {
        let slots = |cycles| cycles * figures.width;
        Self {
            clock_offset: 0,
            number,
            width: figures.width,
            l1d: Cache::new(caches.l1d),
            l1i: Cache::new(caches.l1i),
            l2: caches.l3.map(|_| Cache::new(caches.l2)),
            data_tlb: Tlb::new(),
            code_tlb: Tlb::new(),
            prefetchers: Prefetchers::new(),
            fills: vec![Fill { line: 0, arrival: 0, level: Level::L1 }; figures.fill_buffers]
                .into(),
            lines: Vec::new(),
            filled: 0,
            loads_filled: 0,
            bus: 0,
            latencies: [figures.l1, figures.l2, figures.llc, figures.memory].map(slots),
            line_times: [0, 0, figures.llc_line, figures.memory_line].map(slots),
            other_cache: slots(figures.other_cache),
            translations: [0, figures.second_tlb, figures.walk].map(slots),
        }
    }

    /// When the data of a load or a store is in the first level, and what it has waited for.
    #[inline(always)]
    pub fn serve<const STORE: bool>(
        &mut self,
        access: &Access,
        when: When,
        shared: &mut Shared,
        ledger: &mut Ledger,
    ) -> (u64, Stall) {
        let line = shared.line(access.linear.0, access.physical.0);
        let translation = self.translate(access.linear.0, access.physical.0);
        let mut start = when.ready;
        if translation != Translation::FirstLevel {
            start += self.translations[translation as usize];
            ledger.note(translation.signal(STORE));
        }
        let is_modified = shared.directory.as_mut().is_some_and(|directory| {
            let now = self.clock_offset.wrapping_add(when.issued);
            let Lookup { is_stale, is_modified } = directory.look_up(self.number, line, STORE, now);
            shared.handovers += u64::from((is_stale || is_modified) && ledger.is_in_user_mode());
            is_modified
        });
        let (level, waits_for, arrival) = if self.l1d.touch(line) && !is_modified {
            ledger.count(Level::L1.signal(STORE, access.first));
            let fill = (when.issued < self.filled).then(|| self.fill_of(line)).flatten();
            let (level, arrival) = fill.map_or((Level::L1, 0), |fill| (fill.level, fill.arrival));
            (Level::L1, level, arrival.max(start + self.latency(Level::L1)))
        } else {
            let when = When { ready: start, ..when };
            let Fill { level, arrival, .. } =
                self.miss(access, STORE, is_modified, when, shared, ledger);
            (level, level, arrival)
        };
        if ledger.budget.describes_accesses && access.first {
            let latency = (arrival - when.ready) / self.width;
            let linear = access.linear.0;
            ledger.report.last[usize::from(STORE)] =
                Served { linear, level, translation, latency, is_modified };
            if !STORE && latency > ledger.budget.slow_above {
                ledger.note(Signal::SlowLoad);
            }
        }
        (arrival, [Stall::L1, Stall::L2, Stall::Llc, Stall::Ram][waits_for as usize])
    }

    #[inline(always)]
    fn translate(&mut self, linear: u64, physical: u64) -> Translation {
        // The frame is part of the tag, which keeps address spaces apart without any flush.
        let page = (linear >> PAGE_SHIFT) % (1 << PAGE_NUMBER_BITS);
        self.data_tlb.translate((physical >> PAGE_SHIFT) << PAGE_NUMBER_BITS | page)
    }

    /// Makes an access in no time.
    #[inline(always)]
    pub fn warm_up(&mut self, access: &Access, ip: u64, shared: &mut Shared) {
        let (linear, physical) = (access.linear.0, access.physical.0);
        if access.kind == AccessKind::Flush {
            return self.flush(access, shared);
        }
        self.translate(linear, physical);
        let line = shared.line(linear, physical);
        if !self.l1d.touch(line) {
            self.find(line, shared);
            self.prefetchers.expect(ip, linear, physical);
        }
    }

    /// Brings in these lines, in no time. They would have left the levels before `nearest` again by
    /// the time that the model next looks. Returns how many of a program's came from memory, other than
    /// in a stream.
    pub fn warm(
        &mut self,
        Trail { data, code }: &Trail,
        nearest: Level,
        shared: &mut Shared,
    ) -> u64 {
        self.lines.clear();
        self.lines.extend(data.iter().map(|it| shared.line(it.linear.0, it.physical.0)));
        self.lines.extend(code.iter().map(|physical| physical.0 >> LINE_SHIFT));
        shared.llc.prefetch(&self.lines);
        let (mut last, mut scattered) = (0, 0);
        for (place, &Footprint { linear, physical }) in data.iter().enumerate() {
            let (line, last) = (self.lines[place], std::mem::replace(&mut last, linear.0));
            if nearest != Level::Llc && (linear.0 ^ last) >> PAGE_SHIFT != 0 {
                self.translate(linear.0, physical.0);
            }
            let misses = match nearest {
                Level::Llc => !shared.llc.touch(line),
                Level::L1 if self.l1d.touch(line) => false,
                _ => self.find(line, shared) == Level::Ram,
            };
            let is_programs = linear.0.cast_signed() > 0;
            scattered +=
                u64::from(misses & is_programs & (linear.0.abs_diff(last) >> PAGE_SHIFT != 0));
        }
        for place in data.len()..self.lines.len() {
            let line = self.lines[place];
            match nearest {
                Level::Llc => _ = shared.llc.touch(line),
                Level::L1 if self.l1i.touch(line) => {}
                _ => _ = self.find(line, shared),
            }
        }
        scattered
    }

    #[inline(always)]
    pub fn latency(&self, level: Level) -> u64 {
        self.latencies[level as usize]
    }

    /// When all that is on its way has come.
    pub fn quiet_from(&self) -> u64 {
        self.filled.max(self.bus)
    }

    fn fill_of(&self, line: u64) -> Option<Fill> {
        self.fills.iter().copied().find(|fill| fill.line == line)
    }

    /// A time and a place make one number, whose minimum takes the host no branch.
    fn first_free(&self) -> usize {
        let keys = self.fills.iter().zip(0..).map(|(fill, place)| fill.arrival << u8::BITS | place);
        usize::from(keys.fold(u64::MAX, u64::min) as u8)
    }

    fn find(&mut self, line: u64, shared: &mut Shared) -> Level {
        if self.l2.as_mut().is_some_and(|l2| l2.touch(line)) {
            Level::L2
        } else if shared.llc.touch(line) {
            Level::Llc
        } else {
            Level::Ram
        }
    }

    /// Misses overlap as far as there are buffers for them, and the way has room.
    #[inline(never)]
    fn miss(
        &mut self,
        access: &Access,
        is_store: bool,
        is_modified: bool,
        when: When,
        shared: &mut Shared,
        ledger: &mut Ledger,
    ) -> Fill {
        let line = shared.line(access.linear.0, access.physical.0);
        let source = self.find(line, shared);
        let expected = self.prefetchers.expect(when.ip, access.linear.0, access.physical.0);
        let (is_expected, is_paired) =
            (expected != Expected::No, expected == Expected::WithItsPair);
        let nearest = if self.l2.is_some() { Level::L2 } else { Level::Llc };
        let latency = match source {
            _ if is_modified => self.other_cache,
            _ => self.latencies[if is_expected { nearest } else { source } as usize],
        };
        // A line that is already on its way cannot be taken away before it has come.
        let own = self.fills.iter().position(|fill| fill.line == line);
        let earliest = own.filter(|_| is_modified).map_or(0, |place| self.fills[place].arrival);
        let place = own.unwrap_or_else(|| self.first_free());
        let buffer = &mut self.fills[place];
        let start = when.ready.max(buffer.arrival).max(earliest);
        let mut arrival = start + latency;
        if source > Level::L2 {
            self.bus = self.bus.max(when.issued) + self.line_times[source as usize];
            arrival = arrival.max(self.bus);
        }
        // A prefetcher that has fallen behind leaves the access waiting for the source after all.
        let is_prefetched =
            is_expected && arrival <= when.ready + self.latencies[Level::Llc as usize];
        let level = match source {
            _ if is_modified => Level::Llc,
            _ if (is_prefetched || is_paired) && source != nearest => {
                let is_in_llc = source == Level::Llc || is_paired;
                ledger.note(if is_in_llc { Signal::StreamedLlc } else { Signal::StreamedRam });
                nearest
            }
            _ => source,
        };
        ledger.note(level.signal(is_store, access.first));
        if is_modified && !is_store && access.first {
            ledger.note(Signal::LoadModified);
        }
        *buffer = Fill { line, arrival, level: level.max(source) };
        self.filled = self.filled.max(arrival);
        if !is_store {
            ledger.pending(arrival - start, arrival.saturating_sub(self.loads_filled.max(start)));
            self.loads_filled = self.loads_filled.max(arrival);
        }
        Fill { level, ..*buffer }
    }

    pub fn flush(&mut self, access: &Access, shared: &mut Shared) {
        let data = shared.line(access.linear.0, access.physical.0);
        let code = access.physical.0 >> LINE_SHIFT;
        for cache in [&mut self.l1d, &mut self.l1i, &mut shared.llc].into_iter().chain(&mut self.l2)
        {
            [data, code].into_iter().for_each(|line| cache.evict(line));
        }
    }

    /// For how long fetching a line of code holds up the front end.
    #[inline(always)]
    pub fn fetch(
        &mut self,
        linear: u64,
        physical: u64,
        is_next: bool,
        shared: &mut Shared,
        ledger: &mut Ledger,
    ) -> u64 {
        let translation = self.code_tlb.translate(linear >> PAGE_SHIFT);
        match translation {
            Translation::FirstLevel => {}
            Translation::SecondLevel => ledger.note(Signal::FetchStlbHit),
            Translation::Walk => ledger.note(Signal::FetchWalk),
        }
        let delay = self.translations[translation as usize];
        if self.l1i.touch(physical >> LINE_SHIFT) {
            ledger.count(Signal::FetchHit);
            return delay;
        }
        ledger.note(Signal::FetchMiss);
        // The predictor runs ahead of fetching, and the next line is asked for in any case.
        let level = self.find(physical >> LINE_SHIFT, shared);
        if level > Level::L2 {
            ledger.note(if level == Level::Llc { Signal::FetchLlc } else { Signal::FetchRam });
        }
        delay + self.latencies[level as usize] / if is_next { 4 } else { 2 }
    }
}
