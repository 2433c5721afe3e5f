//! The public face of the CPU.

use std::io;
use std::ops::Range;

use vm_memory::GuestMemoryMmap;
use x86::{Features, Gpr, Linear, PAGE_SIZE, Physical, State, Vector};

use crate::arch::RIP;
use crate::blocks::Blocks;
use crate::core::{BoxedCore, Core};
use crate::exit::{Exit, Limits, Reply};
use crate::memory::{Intent, Ram};
use crate::nested::Fate;
use crate::observe::Observer;
use crate::retired::{Context, Retired, Trace};
use crate::rewind::Checkpoint;
use crate::statistics::Statistics;
use crate::translate::{Translation, Translator};

/// An address is not mapped to RAM with the rights needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unmapped;

/// The logical processors of one machine. They run one at a time, and share a code cache.
///
/// Most methods concern the selected processor.
pub struct Cpu {
    pub(crate) core: BoxedCore,
    /// The other processors, with a gap at the selected one.
    pub(crate) parked: Vec<Option<BoxedCore>>,
    pub(crate) selected: usize,
    pub(crate) blocks: Blocks,
    pub(crate) checkpoint: Option<Checkpoint>,
    pub(crate) translator: Option<Box<Translator>>,
    /// All but `interpreted`, which is what is left of the instructions that have retired.
    pub(crate) statistics: Statistics,
    /// The instructions that [`Self::take_retired`] has reported.
    reported: u64,
}

impl Cpu {
    /// Every processor starts in [`State::reset`] with [`Features::V2`], and number 0 is selected.
    pub fn new(memory: GuestMemoryMmap, processors: usize) -> Self {
        let mut core = Core::boxed();
        core.ram = Ram::new(memory);
        let parked = (0..processors).map(|number| (number != 0).then(Core::boxed)).collect();
        Self {
            core,
            parked,
            selected: 0,
            blocks: Blocks::new(),
            checkpoint: None,
            translator: None,
            statistics: Statistics::default(),
            reported: 0,
        }
    }

    /// Chooses when code is translated; at first, never. Fails if the host forbids executable
    /// memory, and the interpreter then runs everything.
    pub fn set_translation(&mut self, translation: Translation) -> io::Result<()> {
        self.drop_all_code();
        self.translator = None;
        if translation != Translation::Off {
            self.translator = Some(Box::new(Translator::new(translation)?));
        }
        Ok(())
    }

    /// Gives every processor these instructions, of which only [`IMPLEMENTED`](crate::IMPLEMENTED)
    /// and those of SVM or VMX can run. Any other raises #UD.
    pub fn set_features(&mut self, features: Features) {
        self.drop_all_code();
        self.blocks.maker.features = features;
        self.cores().for_each(|core| core.features = features);
    }

    /// Gives every processor MSR_MISC_FEATURES_ENABLES, with its one bit for CPUID faulting.
    pub fn offer_cpuid_faulting(&mut self) {
        self.cores().for_each(|core| core.offers_cpuid_faulting = true);
    }

    pub(crate) fn cores(&mut self) -> impl Iterator<Item = &mut BoxedCore> {
        self.parked.iter_mut().flatten().chain([&mut self.core])
    }

    /// Turns to another processor. The current one must not be waiting for a reply.
    pub fn select(&mut self, processor: usize) {
        if let Some(mut next) = self.parked[processor].take() {
            std::mem::swap(&mut next.ram, &mut self.core.ram);
            std::mem::swap(&mut next.records.trace, &mut self.core.records.trace);
            self.parked[self.selected] = Some(std::mem::replace(&mut self.core, next));
            self.selected = processor;
        }
    }

    pub fn state(&self) -> State {
        self.core.arch.state()
    }

    /// Whether the processor is in an outer ring.
    pub fn is_in_user_mode(&self) -> bool {
        self.core.arch.privilege().is_user()
    }

    /// The same as in [`Self::state`], at far less cost.
    pub fn register(&self, register: Gpr) -> u64 {
        self.core.arch.regs[register]
    }

    /// Likewise.
    pub fn rip(&self) -> u64 {
        self.core.arch.regs[RIP]
    }

    #[inline]
    pub fn context(&self) -> Context {
        let arch = &self.core.arch;
        let (user, effect) = (arch.privilege().is_user(), self.core.records.effect);
        Context { ip: arch.linear_ip(), user, bitness: arch.bitness(), cr3: arch.sys.cr3, effect }
    }

    /// Replaces the state, and flushes the TLB. Any state is safe to run.
    ///
    /// Unless an instruction waits for a reply, [`Self::state`], the time-stamp counter and the
    /// TLB are all of a processor that its guest can see.
    pub fn set_state(&mut self, state: &State) {
        self.core.set_state(state);
    }

    /// RDTSC gives `tsc` plus the cycles that retire from now on.
    pub fn set_tsc(&mut self, tsc: u64) {
        self.core.records.set_tsc(tsc);
    }

    /// Runs until a limit is reached or the embedder is needed.
    ///
    /// # Panics
    ///
    /// If an instruction is waiting for [`Self::reply`].
    pub fn run(&mut self, limits: &Limits) -> Exit {
        self.run_before(None, limits)
    }

    /// Likewise, and an observer may end the run sooner. It takes the place of a trace of accesses
    /// and of footprints, and the time is asked for. Give [`Self::reply_before`] and
    /// [`Self::resume`] the same one.
    pub fn run_before(&mut self, observer: Option<&mut dyn Observer>, limits: &Limits) -> Exit {
        assert!(self.core.flight.waiting.is_none(), "an instruction is waiting for a reply");
        let run = &mut self.core.run;
        run.has_observer = observer.is_some();
        run.limits = Limits {
            trace_accesses: limits.trace_accesses || run.has_observer,
            footprints: limits.footprints && !run.has_observer,
            ..*limits
        };
        self.run_to_limits(observer)
    }

    /// Answers an [`Exit::Request`] and goes on with that instruction, but with no other.
    ///
    /// # Panics
    ///
    /// If no instruction is waiting.
    pub fn reply(&mut self, reply: Reply) -> Exit {
        self.reply_before(None, reply)
    }

    pub fn reply_before(&mut self, observer: Option<&mut dyn Observer>, reply: Reply) -> Exit {
        let op = self.core.flight.waiting.take().expect("an instruction is waiting for a reply");
        self.core.flight.replies.push(reply);
        let (shape, physical) = self.core.flight.observed;
        let step = match observer {
            Some(observer) => self.core.step_observed(&op, shape, physical, observer),
            None => self.core.step(&op),
        };
        step.exit().unwrap_or(Exit::Yield)
    }

    /// What has retired since the last call.
    pub fn take_retired(&mut self) -> Retired {
        self.core.records.tsc_base = self.core.records.tsc();
        let instructions = instructions(&self.core.records.retired);
        self.reported += instructions;
        self.core.run.fruitless_deliveries *= u32::from(instructions == 0);
        std::mem::take(&mut self.core.records.retired)
    }

    /// Whether the processor has gone from fault to fault for long, and retired nothing. That takes
    /// no cycles, so the embedder must let time pass. Call it after [`Self::take_retired`].
    #[inline]
    pub fn take_fault_storm(&mut self) -> bool {
        let deliveries = &mut self.core.run.fruitless_deliveries;
        *deliveries >= crate::run::MAX_DELIVERIES && std::mem::take(deliveries) != 0
    }

    /// Whether the kernel has written CR3 or run WRFSBASE since the last call, as it does to switch
    /// tasks, and no SYSCALL has followed.
    pub fn take_switch(&mut self) -> bool {
        std::mem::take(&mut self.core.records.switched)
    }

    pub fn statistics(&self) -> Statistics {
        let cores = self.parked.iter().flatten().chain([&self.core]);
        let retired =
            self.reported + cores.map(|core| instructions(&core.records.retired)).sum::<u64>();
        Statistics { interpreted: retired - self.statistics.translated, ..self.statistics }
    }

    /// The records so far, for the embedder to drain.
    pub fn trace(&mut self) -> &mut Trace {
        &mut self.core.records.trace
    }

    /// Latches an NMI, which a run delivers as soon as it can.
    pub fn nmi(&mut self) {
        self.core.arch.sys.nmi_pending = true;
    }

    /// Whether only a new interrupt can make the processor do anything.
    pub fn halted(&self) -> bool {
        let core = &self.core;
        core.arch.sys.halted
            && core.arch.sys.interrupt.is_none()
            && !core.has_open_nmi()
            && !core.has_nested_event()
            && core.virtual_interrupt().is_none()
    }

    /// Whether [`Self::interrupt`] may be called.
    pub fn interruptible(&self) -> bool {
        let core = &self.core;
        core.interrupt_fate() == Fate::Taken
            && !core.has_open_nmi()
            && !core.has_nested_event()
            && core.arch.sys.interrupt.is_none()
            && core.flight.waiting.is_none()
    }

    /// Takes a maskable interrupt, which the next run delivers before all else.
    pub fn interrupt(&mut self, vector: Vector) {
        self.core.arch.sys.interrupt = Some(vector);
    }

    /// Reads RAM through the page tables, with supervisor rights.
    pub fn read_linear(&mut self, address: Linear, bytes: &mut [u8]) -> Result<(), Unmapped> {
        let read =
            self.core.for_each_ram_page(address, bytes.len(), Intent::Read, |core, at, part| {
                core.ram.read(at, &mut bytes[part]);
            });
        read.ok_or(Unmapped)
    }

    /// Writes RAM through the page tables, with supervisor rights: all of `bytes` or none.
    pub fn write_linear(&mut self, address: Linear, bytes: &[u8]) -> Result<(), Unmapped> {
        let (core, size) = (&mut self.core, bytes.len());
        if size > address.left_in_page() {
            core.for_each_ram_page(address, size, Intent::Write, |_, _, _| ()).ok_or(Unmapped)?;
        }
        core.for_each_ram_page(address, size, Intent::Write, |core, at, part| {
            core.ram.write(at, &bytes[part]);
        })
        .ok_or(Unmapped)?;
        core.run.debugger.note_access(address, size, true);
        Ok(())
    }

    /// Reads RAM at a physical address.
    pub fn read_physical(&self, address: Physical, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.pages_of(address, bytes.len())?
            .for_each(|(at, part)| self.core.ram.read(at, &mut bytes[part]));
        Ok(())
    }

    /// Writes RAM at a physical address: all of `bytes` or none.
    pub fn write_physical(&mut self, address: Physical, bytes: &[u8]) -> Result<(), Unmapped> {
        self.pages_of(address, bytes.len())?
            .for_each(|(at, part)| self.core.ram.write(at, &bytes[part]));
        Ok(())
    }

    /// The address and the part of `size` bytes in each page, if all are RAM.
    fn pages_of(
        &self,
        address: Physical,
        size: usize,
    ) -> Result<impl Iterator<Item = (Physical, Range<usize>)> + use<>, Unmapped> {
        let end = address.0.checked_add(size as u64).ok_or(Unmapped)?;
        let pages = (address.page().0..end).step_by(PAGE_SIZE as usize).map(move |page| {
            let [first, last] = [page.max(address.0), end.min(page.saturating_add(PAGE_SIZE))];
            (Physical(first), (first - address.0) as usize..(last - address.0) as usize)
        });
        let is_ram = pages.clone().all(|(at, _)| self.core.ram.host_address(at).is_some());
        is_ram.then_some(pages).ok_or(Unmapped)
    }

    /// Drops decoded code in a range of RAM that something else has written.
    pub fn memory_changed(&mut self, physical: Range<Physical>) {
        let ram = &mut self.core.ram;
        let pages = physical.start.page().0..physical.end.0;
        if pages.end.saturating_sub(pages.start) / PAGE_SIZE < self.blocks.pages().len() as u64 {
            pages.step_by(PAGE_SIZE as usize).for_each(|page| ram.forget_code(Physical(page)));
        } else {
            let changed = self.blocks.pages().filter(|page| pages.contains(&page.0));
            changed.for_each(|page| ram.forget_code(page));
        }
    }
}

fn instructions(retired: &Retired) -> u64 {
    retired.rings.iter().map(|ring| ring.instructions).sum()
}
