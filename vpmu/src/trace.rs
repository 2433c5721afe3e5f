//! Intel Processor Trace (SDM 3C, "Intel Processor Trace").
//!
//! `flow` turns what the CPU does into `packets`, to which `clock` adds the time. They reach guest
//! memory through `output` at the end of each run, so no internal buffer ever overflows.

mod clock;
mod flow;
mod output;
mod packets;
pub mod registers;
mod returns;

use crate::activity::Records;
use crate::cpu::{Branch, Guest};
use crate::legs::Leg;
use flow::Flow;
pub use output::Failure;
use output::Output;
use registers::{Control, Settings, Status, TraceRegister};

/// What a model has, and its embedder offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub bus_ratio: u8,
    pub ptwrite: bool,
}

impl Offer {
    /// Leaves 0x14 and 0x15.
    pub fn cpuid(self, leaf: u32, subleaf: u32) -> [u32; 4] {
        /// CR3 filtering, PSB periods and CYC, IP filtering, and MTC.
        const FEATURES: u32 = 0xF;
        /// Tables of several entries, a single range, and linear addresses in packets.
        const OUTPUT: u32 = 1 << 31 | 0b111;
        use registers::{CYC_THRESHOLDS, MTC_PERIODS, PSB_PERIODS, RANGES};
        match (leaf, subleaf) {
            (0x14, 0) => [1, FEATURES | u32::from(self.ptwrite) << 4, OUTPUT, 0],
            (0x14, 1) => {
                [MTC_PERIODS << 16 | RANGES as u32, PSB_PERIODS << 16 | CYC_THRESHOLDS, 0, 0]
            }
            (0x15, _) => [1, clock::TICKS_PER_CRYSTAL as u32, 0, 0],
            _ => [0; 4],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    settings: Settings,
    /// Its writable fields.
    status: Status,
    output: Output,
    /// TraceEn has been set, and where that was is not yet known.
    is_starting: bool,
    /// From the start, until TriggerEn has fallen and the last packets are in memory.
    flow: Option<Box<Flow>>,
    /// Bytes since the last [`Report`].
    bytes: Records,
    stalled: u64,
}

/// What has become of the packets, when something has happened to their buffer or they have ended.
pub struct Report {
    pub bytes: Records,
    pub stalled: u64,
    pub failure: Option<Failure>,
}

impl Trace {
    pub fn read(&self, register: TraceRegister) -> u64 {
        match register {
            TraceRegister::Status => match self.running() {
                Some(flow) => flow.status(self.status),
                None => self.status.with_trigger_en(self.is_starting),
            }
            .into_bits(),
            TraceRegister::OutputBase => self.output.base(),
            TraceRegister::OutputMaskPtrs => self.output.mask_and_offset(),
            TraceRegister::Control => self.settings.control.into_bits(),
            TraceRegister::Cr3Match => self.settings.cr3,
            TraceRegister::Address(number) => self.settings.ranges.as_flattened()[number],
        }
    }

    /// Whether a write faults for being made while tracing.
    pub fn is_locked(&self, register: TraceRegister, value: u64) -> bool {
        let (old, new) = (self.settings.control, Control::from_bits(value));
        old.trace_en() && (register != TraceRegister::Control || new.trace_en() && new != old)
    }

    pub fn write(&mut self, register: TraceRegister, value: u64) {
        match register {
            TraceRegister::Status => self.status = (value & Status::WRITABLE).into(),
            TraceRegister::OutputBase => self.output.set_base(value),
            TraceRegister::OutputMaskPtrs => self.output.set_mask_and_offset(value),
            TraceRegister::Cr3Match => self.settings.cr3 = value,
            TraceRegister::Address(number) => {
                self.settings.ranges.as_flattened_mut()[number] = value
            }
            TraceRegister::Control => {
                let was_on = self.settings.control.trace_en();
                self.settings.control = value.into();
                if !self.settings.control.trace_en() {
                    self.is_starting = false;
                    self.flow.iter_mut().for_each(|flow| flow.end());
                } else if !was_on {
                    self.is_starting = !self.status.stopped() && !self.status.error();
                }
            }
        }
    }

    fn running(&self) -> Option<&Flow> {
        self.flow.as_deref().filter(|flow| flow.is_triggered())
    }

    /// Whether it is on, or still has packets to write.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_starting || self.flow.is_some()
    }

    /// Whether it needs the next run's branches. Outside its context, the run's end says enough.
    #[inline]
    pub fn follows_branches(&self) -> bool {
        self.running().is_some_and(Flow::follows_branches)
    }

    /// A limit on a run's cycles, so that its PMI comes soon after a region is full.
    pub fn limit(&self) -> u64 {
        /// Twenty times the usual, though a loop of indirect jumps can exceed it.
        const BYTES_PER_CYCLE: u64 = 4;
        const SKID: u64 = 64;
        self.output.room() / BYTES_PER_CYCLE + SKID
    }

    /// Before a run.
    pub fn sync(&mut self, offer: Offer, guest: &mut impl Guest) -> Option<Report> {
        let context = guest.context();
        if std::mem::take(&mut self.is_starting) {
            self.flow = Some(Box::new(Flow::begin(self.settings, offer.bus_ratio, &context)));
            self.output.open(self.settings.control, guest);
        } else if let Some(flow) = self.flow.as_mut().filter(|flow| flow.is_triggered()) {
            flow.resume(&context);
        }
        self.flush(guest)
    }

    #[inline]
    pub fn branches(&mut self, branches: impl Iterator<Item = Branch>) {
        if let Some(flow) = self.flow.as_mut().filter(|flow| flow.follows_branches()) {
            branches.for_each(|branch| flow.branch(&branch));
        }
    }

    #[inline]
    pub fn takes_legs(&self) -> bool {
        self.running().is_some_and(Flow::takes_legs)
    }

    #[inline]
    pub fn legs(&mut self, legs: impl Iterator<Item = Leg>) {
        if let Some(flow) = self.flow.as_mut().filter(|flow| flow.takes_legs()) {
            flow.legs(legs);
        }
    }

    /// After a run.
    pub fn retire(&mut self, last_ip: u64, guest: &mut impl Guest) -> Option<Report> {
        let context = guest.context();
        self.flow.as_mut()?.settle(&context, last_ip);
        self.flush(guest)
    }

    /// The ticks for which the CPU must wait for the buffer's reader.
    pub fn take_stall(&mut self) -> u64 {
        let stall = std::mem::take(&mut self.output.stall);
        self.stalled += stall;
        stall
    }

    fn flush(&mut self, guest: &mut impl Guest) -> Option<Report> {
        let flow = self.flow.as_mut()?;
        let failure = flow.drain(|bytes| self.output.write(bytes, guest, &mut self.bytes)).err();
        let is_over = failure.is_some() || !flow.is_triggered();
        if is_over {
            self.status = (flow.status(self.status).into_bits() & Status::WRITABLE).into();
            match failure {
                Some(Failure::Stop) => self.status.set_stopped(true),
                Some(_) => self.status.set_error(true),
                None => {}
            }
            self.flow = None;
        }
        (is_over || self.bytes.reached_threshold).then(|| Report {
            bytes: std::mem::take(&mut self.bytes),
            stalled: std::mem::take(&mut self.stalled),
            failure,
        })
    }
}
