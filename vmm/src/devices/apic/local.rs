//! A local APIC in xAPIC mode, after the Intel SDM's chapter on the APIC.
//!
//! IPIs arrive at once, so the ICR is never busy. Nothing is wired to LINT0, LINT1 or the thermal
//! sensor. x2APIC mode is left out, and of AMD's extended registers all but the LVT's entries.

use std::mem;

use serde::{Deserialize, Serialize};
use x86::apic::{CURRENT_COUNT, DFR, DIVIDE_CONFIGURATION, EOI, ESR, ICR_HIGH, ICR_LOW, ID};
use x86::apic::{EXTENDED_FEATURES, EXTENDED_LVT};
use x86::apic::{INITIAL_COUNT, IRR, ISR, LDR, PPR, SVR, Svr, TMR, TPR, VERSION};
use x86::msr::ApicBase;

use super::REGISTER_STRIDE;
use super::lvtpc::PmiFate;
use super::message::{Delivery, Destination, MASKED, Message};
use super::timer::Timer;
use crate::layout::LOCAL_APIC;

/// The first entry of the local vector table.
const LVT: u64 = x86::apic::LVT_TIMER;

const LVT_TIMER: usize = 0;
const LVT_PMI: usize = 2;
const LVT_ERROR: usize = 5;
/// The first of AMD's extended entries.
const LVT_IBS: usize = LVT_WRITABLE.len();
const EXTENDED_ENTRIES: usize = 4;
const EXTENDED_LVT_END: u64 = EXTENDED_LVT + EXTENDED_ENTRIES as u64 * REGISTER_STRIDE;
/// This many PMIs ahead of one waiting interrupt are a storm. It is half of what Linux lets
/// through between two ticks at 1000 Hz, with the sample rate that our init sets.
const STORM: u32 = 5000;
/// Of the entries for the timer, thermal sensor, PMI, LINT0, LINT1 and errors.
const LVT_WRITABLE: [u32; 6] = [0x7_00FF, 0x1_07FF, 0x1_07FF, 0x1_A7FF, 0x1_A7FF, 0x1_00FF];

const VERSION_VALUE: u32 = (LVT_WRITABLE.len() as u32 - 1) << 16 | 0x14;
const VERSION_EXTENDED: u32 = 1 << 31;
const ID_SHIFT: u32 = 24;
const ICR_LOW_WRITABLE: u32 = 0x000C_CFFF;
const DFR_FLAT: u32 = u32::MAX;
const DFR_RESERVED: u32 = 0x0FFF_FFFF;
const SVR_RESET: u32 = 0xFF;
const SVR_ENABLE: u32 = Svr::SOFTWARE_ENABLE.0;
const SVR_WRITABLE: u32 = 0x3FF;
const ESR_SEND_ILLEGAL_VECTOR: u32 = 1 << 5;
const ESR_RECEIVE_ILLEGAL_VECTOR: u32 = 1 << 6;
const FIRST_LEGAL_VECTOR: u8 = 16;
/// The bits of a vector or a priority that give its class.
const CLASS: u8 = 0xF0;

const BASE_BSP: u64 = ApicBase::BSP.0;
const BASE_ENABLE: u64 = ApicBase::EN.0;
const BASE_ADDRESS: u64 = ApicBase::ADDRESS.0;

/// What sets one vendor's APIC apart.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ApicKind {
    /// Delivering a PMI masks LVTPC, as on Intel processors.
    pub pmi_masks_lvt: bool,
    /// It has AMD's extended LVT entries.
    pub extended: bool,
}

/// A reserved bit of IA32_APIC_BASE was set, which raises #GP.
#[derive(Debug, PartialEq, Eq)]
pub struct InvalidApicBase;

/// What a register write asks of the other APICs.
pub(super) enum Effect {
    Send(Message),
    LevelEoi(u8),
}

/// A bit for each vector.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Vectors([u32; 8]);

impl Vectors {
    fn set(&mut self, vector: u8, value: bool) {
        let (word, bit) = (&mut self.0[usize::from(vector / 32)], vector % 32);
        *word = *word & !(1 << bit) | u32::from(value) << bit;
    }

    fn contains(&self, vector: u8) -> bool {
        self.0[usize::from(vector / 32)] >> (vector % 32) & 1 != 0
    }

    fn highest(&self) -> Option<u8> {
        let word = self.0.iter().rposition(|&word| word != 0)?;
        Some(word as u8 * 32 + self.0[word].ilog2() as u8)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LocalApic {
    cpu: u8,
    kind: ApicKind,
    base: u64,
    id: u8,
    tpr: u8,
    logical_id: u8,
    dfr: u32,
    svr: u32,
    isr: Vectors,
    tmr: Vectors,
    irr: Vectors,
    esr: u32,
    /// Errors that the next write to the ESR makes visible.
    errors: u32,
    icr: [u32; 2],
    lvt: [u32; LVT_WRITABLE.len() + EXTENDED_ENTRIES],
    timer: Timer,
    /// LVTPC is masked because a PMI was delivered, and not because software asked.
    pmi_in_service: bool,
    pmi_held: bool,
    pmi_fate: Option<PmiFate>,
    /// PMIs that have gone ahead of a waiting interrupt since the processor last took one.
    overtaking_pmis: u32,
    had_storm: bool,
    nmi: bool,
    /// The processor is not to be reset yet, and whether an INIT waits for that.
    holds_init: bool,
    has_held_init: bool,
    waits_for_start_up: bool,
    start_up: Option<u8>,
    woken: bool,
}

/// What the processor sees of its APIC.
impl LocalApic {
    /// Whether an interrupt outranks the processor's priority.
    pub fn has_interrupt(&self) -> bool {
        self.deliverable().is_some()
    }

    /// Puts the highest deliverable interrupt in service, and gives its vector.
    pub fn acknowledge(&mut self) -> Option<u8> {
        let vector = self.deliverable()?;
        self.overtaking_pmis = 0;
        self.irr.set(vector, false);
        self.isr.set(vector, true);
        Some(vector)
    }

    pub fn take_nmi(&mut self) -> bool {
        mem::take(&mut self.nmi)
    }

    /// The processor must not run: it has had no start-up IPI since power-on or the last INIT.
    pub fn waits_for_start_up(&self) -> bool {
        self.waits_for_start_up
    }

    /// The vector of the start-up IPI that ended the wait. The processor starts afresh from it.
    pub fn take_start_up(&mut self) -> Option<u8> {
        self.start_up.take()
    }

    /// Keeps INITs from taking effect, or lets one that has waited do so.
    pub fn hold_init(&mut self, holds: bool) {
        self.holds_init = holds;
        if self.has_held_init && !holds {
            self.init();
        }
    }

    pub fn has_held_init(&self) -> bool {
        self.has_held_init
    }

    pub fn drop_held_init(&mut self) {
        self.has_held_init = false;
    }

    pub fn cr8(&self) -> u8 {
        self.tpr >> 4
    }

    pub fn set_cr8(&mut self, value: u8) {
        self.tpr = value << 4;
    }

    /// IA32_APIC_BASE.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn set_base(&mut self, value: u64) -> Result<(), InvalidApicBase> {
        if value & !(BASE_ADDRESS | BASE_ENABLE | BASE_BSP) != 0 {
            return Err(InvalidApicBase);
        }
        self.base = value;
        if value & BASE_ENABLE == 0 {
            self.reset();
            self.id = self.cpu;
        }
        Ok(())
    }

    /// Whether the timer is in TSC-deadline mode.
    pub fn awaits_tsc_deadline(&self) -> bool {
        self.timer.awaits_tsc_deadline()
    }

    /// IA32_TSC_DEADLINE, on the machine clock.
    pub fn tsc_deadline(&mut self, now: u64) -> u64 {
        self.advance(now);
        self.timer.tsc_deadline()
    }

    pub fn set_tsc_deadline(&mut self, now: u64, deadline: u64) {
        self.advance(now);
        self.timer.set_tsc_deadline(deadline);
        self.advance(now);
    }

    /// Signals a performance-monitoring interrupt through LVTPC.
    ///
    /// Linux restarts the counters before it clears the mask that the last PMI set. A PMI in that
    /// gap is held until then: were it dropped, its event would never be sampled again.
    pub fn raise_pmi(&mut self) {
        if self.lvt[LVT_PMI] & MASKED != 0 {
            let hold = self.pmi_in_service && !self.pmi_held;
            self.pmi_held |= hold;
            self.pmi_fate = Some(if hold { PmiFate::Held } else { PmiFate::Dropped });
            return;
        }
        self.watch_for_storm();
        self.pmi_fate = Some(if self.raise(LVT_PMI) { PmiFate::Sent } else { PmiFate::Dropped });
        if self.kind.pmi_masks_lvt {
            self.lvt[LVT_PMI] |= MASKED;
            self.pmi_in_service = true;
        }
    }

    /// Signals a sample of IBS, which masks nothing.
    pub fn raise_ibs(&mut self) {
        if self.raise(LVT_IBS) {
            self.watch_for_storm();
        }
    }

    fn watch_for_storm(&mut self) {
        self.overtaking_pmis = self.overtaking_pmis.saturating_add(self.has_interrupt().into());
        self.had_storm |= self.overtaking_pmis == STORM;
    }

    /// Drops a held PMI, because the guest has acknowledged its cause.
    pub fn withdraw_pmi(&mut self) {
        if mem::take(&mut self.pmi_held) {
            self.pmi_fate = Some(PmiFate::Dropped);
        }
    }

    /// What last became of a PMI, once.
    pub fn take_pmi_fate(&mut self) -> Option<PmiFate> {
        self.pmi_fate.take()
    }

    /// The name of the entry at `address`, if the PMU interrupts through it.
    pub fn pmu_entry_at(&self, address: u64) -> Option<&'static str> {
        match address.wrapping_sub(self.page()?) {
            x86::apic::LVT_PERFORMANCE => Some("LVTPC"),
            EXTENDED_LVT if self.kind.extended => Some("EILVT0"),
            _ => None,
        }
    }

    /// When the timer next interrupts.
    pub fn next_deadline(&self) -> Option<u64> {
        self.timer.expiry().filter(|_| self.lvt[LVT_TIMER] & MASKED == 0)
    }
}

/// What the board sees.
impl LocalApic {
    /// As firmware leaves it: the boot processor's is enabled, and the others await start-up.
    pub(super) fn new(cpu: u8, kind: ApicKind) -> Self {
        let base = LOCAL_APIC | BASE_ENABLE;
        let mut apic = Self { cpu, id: cpu, kind, base, ..Self::default() };
        apic.reset();
        if cpu == 0 {
            apic.base |= BASE_BSP;
            apic.svr |= SVR_ENABLE;
        } else {
            apic.waits_for_start_up = true;
        }
        apic
    }

    /// Where its registers are, unless it is disabled.
    pub(super) fn page(&self) -> Option<u64> {
        (self.base & BASE_ENABLE != 0).then_some(self.base & BASE_ADDRESS)
    }

    pub(in crate::devices) fn advance(&mut self, now: u64) {
        if self.timer.advance(now) {
            self.raise(LVT_TIMER);
        }
    }

    pub(in crate::devices) fn take_storm(&mut self) -> bool {
        mem::take(&mut self.had_storm)
    }

    pub(in crate::devices) fn take_woken(&mut self) -> bool {
        mem::take(&mut self.woken)
    }

    pub(super) fn read(&mut self, now: u64, offset: u64) -> u32 {
        self.advance(now);
        match offset {
            ID => u32::from(self.id) << ID_SHIFT,
            VERSION if self.kind.extended => VERSION_VALUE | VERSION_EXTENDED,
            VERSION => VERSION_VALUE,
            TPR => self.tpr.into(),
            PPR => self.ppr().into(),
            LDR => u32::from(self.logical_id) << ID_SHIFT,
            DFR => self.dfr,
            SVR => self.svr,
            ISR..TMR => self.isr.0[index(offset, ISR)],
            TMR..IRR => self.tmr.0[index(offset, TMR)],
            IRR..ESR => self.irr.0[index(offset, IRR)],
            ESR => self.esr,
            ICR_LOW => self.icr[0],
            ICR_HIGH => self.icr[1],
            LVT..INITIAL_COUNT => self.lvt[index(offset, LVT)],
            INITIAL_COUNT => self.timer.initial_count(),
            CURRENT_COUNT => self.timer.current_count(now),
            DIVIDE_CONFIGURATION => self.timer.divide_configuration(),
            _ if !self.kind.extended => 0,
            EXTENDED_FEATURES => (EXTENDED_ENTRIES as u32) << 16,
            EXTENDED_LVT..EXTENDED_LVT_END => self.lvt[LVT_IBS + index(offset, EXTENDED_LVT)],
            _ => 0,
        }
    }

    pub(super) fn write(&mut self, now: u64, offset: u64, value: u32) -> Option<Effect> {
        self.advance(now);
        match offset {
            ID => self.id = (value >> ID_SHIFT) as u8,
            TPR => self.tpr = value as u8,
            EOI => return self.end_of_interrupt(),
            LDR => self.logical_id = (value >> ID_SHIFT) as u8,
            DFR => self.dfr = value | DFR_RESERVED,
            SVR => {
                self.svr = value & SVR_WRITABLE;
                if !self.enabled() {
                    self.lvt = self.lvt.map(|entry| entry | MASKED);
                }
            }
            ESR => self.esr = mem::take(&mut self.errors),
            ICR_LOW => return self.send(value),
            ICR_HIGH => self.icr[1] = value >> ID_SHIFT << ID_SHIFT,
            LVT..INITIAL_COUNT => self.write_lvt(index(offset, LVT), value),
            INITIAL_COUNT => self.timer.set_initial_count(now, value),
            DIVIDE_CONFIGURATION => self.timer.set_divide_configuration(now, value),
            EXTENDED_LVT..EXTENDED_LVT_END if self.kind.extended => {
                self.write_lvt(LVT_IBS + index(offset, EXTENDED_LVT), value);
            }
            _ => {}
        }
        None
    }

    pub(super) fn is_target(&self, destination: Destination) -> bool {
        let addressed = match destination {
            Destination::Physical(id) => id == self.id,
            Destination::Logical(set) if self.dfr == DFR_FLAT => set & self.logical_id != 0,
            Destination::Logical(set) => {
                set >> 4 == self.logical_id >> 4 && set & self.logical_id & 0xF != 0
            }
            Destination::Only(cpu) => cpu == self.cpu,
            Destination::AllBut(cpu) => cpu != self.cpu,
            Destination::All => true,
        };
        addressed && self.page().is_some()
    }

    /// The target with the least of these takes a lowest-priority interrupt.
    pub(super) fn arbitration_key(&self) -> impl Ord + use<> {
        (!self.enabled(), self.ppr())
    }

    pub(super) fn accept(&mut self, message: Message) {
        match message.delivery {
            Delivery::Fixed | Delivery::LowestPriority if self.enabled() => {
                if message.vector < FIRST_LEGAL_VECTOR {
                    return self.report(ESR_RECEIVE_ILLEGAL_VECTOR);
                }
                self.irr.set(message.vector, true);
                self.tmr.set(message.vector, message.level_triggered);
            }
            Delivery::Nmi if !self.waits_for_start_up => self.nmi = true,
            Delivery::Init if self.holds_init => self.has_held_init = true,
            Delivery::Init => self.init(),
            Delivery::StartUp if self.waits_for_start_up => {
                (self.waits_for_start_up, self.start_up) = (false, Some(message.vector));
            }
            _ => return,
        }
        self.woken = true;
    }

    fn init(&mut self) {
        self.reset();
        self.waits_for_start_up = true;
    }

    fn reset(&mut self) {
        *self = Self {
            cpu: self.cpu,
            kind: self.kind,
            base: self.base,
            id: self.id,
            dfr: DFR_FLAT,
            svr: SVR_RESET,
            lvt: [MASKED; _],
            ..Self::default()
        };
    }

    fn enabled(&self) -> bool {
        self.svr & SVR_ENABLE != 0
    }

    fn ppr(&self) -> u8 {
        self.tpr.max(self.isr.highest().unwrap_or(0) & CLASS)
    }

    fn deliverable(&self) -> Option<u8> {
        self.irr.highest().filter(|vector| vector & CLASS > self.ppr())
    }

    fn end_of_interrupt(&mut self) -> Option<Effect> {
        let vector = self.isr.highest()?;
        self.isr.set(vector, false);
        self.tmr.contains(vector).then_some(Effect::LevelEoi(vector))
    }

    fn send(&mut self, command: u32) -> Option<Effect> {
        self.icr[0] = command & ICR_LOW_WRITABLE;
        let message = Message::from_icr(self.icr, self.cpu);
        let has_vector = matches!(message.delivery, Delivery::Fixed | Delivery::LowestPriority);
        if has_vector && message.vector < FIRST_LEGAL_VECTOR {
            self.report(ESR_SEND_ILLEGAL_VECTOR);
        }
        Some(Effect::Send(message))
    }

    fn write_lvt(&mut self, entry: usize, value: u32) {
        let writable = LVT_WRITABLE[if entry < LVT_IBS { entry } else { LVT_PMI }];
        self.lvt[entry] = value & writable | if self.enabled() { 0 } else { MASKED };
        if entry == LVT_TIMER {
            self.timer.set_mode(value);
        } else if entry == LVT_PMI {
            self.pmi_in_service = false;
            if mem::take(&mut self.pmi_held) {
                self.raise_pmi();
            }
        }
    }

    /// Says whether the entry let the interrupt through.
    fn raise(&mut self, entry: usize) -> bool {
        let message = Message::new(self.lvt[entry], Destination::Only(self.cpu));
        let open = self.lvt[entry] & MASKED == 0
            && matches!(message.delivery, Delivery::Fixed | Delivery::Nmi);
        if open {
            self.accept(message);
        }
        open
    }

    /// Only a new error interrupts, which also ends the recursion of an illegal error vector.
    fn report(&mut self, error: u32) {
        if self.errors & error == 0 {
            self.errors |= error;
            self.raise(LVT_ERROR);
        }
    }
}

/// Which register of the array that starts at `first` lies at `offset`.
fn index(offset: u64, first: u64) -> usize {
    ((offset - first) / REGISTER_STRIDE) as usize
}
