//! What a device can reach beyond its own registers: RAM, interrupts and the power switch.

use std::ops::Range;

use vm_memory::GuestMemoryMmap;

use super::apic::Interrupts;
use crate::outcome::Outcome;

/// Past this many, written ranges are merged into one that covers them all.
const MAX_WRITTEN_RANGES: usize = 1 << 16;

pub struct Bus {
    memory: GuestMemoryMmap,
    pub(super) interrupts: Interrupts,
    written: Vec<Range<u64>>,
    outcome: Option<Outcome>,
}

impl Bus {
    pub(super) fn new(memory: GuestMemoryMmap, interrupts: Interrupts) -> Self {
        Self { memory, interrupts, written: Vec::new(), outcome: None }
    }

    /// Guest RAM. A device that writes it must say so with [`Self::wrote`].
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// Notes a write to guest RAM, so that the software CPU drops code it decoded from there.
    pub fn wrote(&mut self, mut range: Range<u64>) {
        if self.written.len() == MAX_WRITTEN_RANGES {
            let cover = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
            range = self.written.drain(..).fold(range, cover);
        }
        self.written.push(range);
    }

    /// Gives a pin of the I/O APIC one edge.
    pub fn pulse_irq(&mut self, pin: u8) {
        self.interrupts.set_line(pin, true);
        self.interrupts.set_line(pin, false);
    }

    /// Ends the run. The first outcome stands.
    pub fn finish(&mut self, outcome: Outcome) {
        self.outcome.get_or_insert(outcome);
    }

    pub(super) fn take_written(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.written.drain(..)
    }

    pub(super) fn take_outcome(&mut self) -> Option<Outcome> {
        // INIT sends the boot processor to the reset vector, which is to say into the firmware.
        let restarted = self.interrupts.local[0].waits_for_start_up();
        self.outcome.take().or(restarted.then_some(Outcome::Reboot))
    }
}
