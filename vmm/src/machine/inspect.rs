//! Looking into a machine that stands still.

use std::fmt;

use softcpu::{Cpu, MissingInstruction};
use vpmu::Pmu;

use super::Machine;
use crate::engine::stats::{CacheUse, Stats};
use crate::memory::Ram;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    NotStarted,
    Halted,
    Running,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NotStarted => "not started",
            Self::Halted => "halted",
            Self::Running => "running",
        })
    }
}

impl Machine {
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    pub fn cpus(&self) -> usize {
        self.processors.len()
    }

    /// The processor that ran last on the software CPU.
    pub fn current(&self) -> usize {
        self.soft.current
    }

    pub fn cpu(&self) -> &Cpu {
        &self.soft.cpu
    }

    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.soft.cpu
    }

    pub fn activity(&self, number: usize) -> Activity {
        if self.board().waits_for_start_up(number) {
            Activity::NotStarted
        } else if self.soft.state(number).system.halted {
            Activity::Halted
        } else {
            Activity::Running
        }
    }

    /// A copy of a processor's PMU, as of its last instruction.
    pub fn pmu(&mut self, number: usize) -> Pmu {
        self.soft.current_pmu(&self.processors[number])
    }

    /// The last few instructions that the software CPU lacked, newest first.
    pub fn missing_instructions(&self) -> impl Iterator<Item = &MissingInstruction> {
        self.soft.missing.iter()
    }

    pub fn stats(&self, boot_cache: CacheUse) -> Stats {
        Stats {
            kvm: self.mover.as_ref().map(|mover| mover.progress.stats.clone()),
            soft_time: self.soft.time,
            soft_instructions: self.soft.instructions,
            timed_instructions: self.soft.timing.instructions,
            restored_instructions: self.restored_instructions,
            soft: self.soft.cpu.statistics(),
            boot_cache,
            pmis: self.processors.iter().map(|processor| processor.pmis).sum(),
            vm_exits: self.soft.nesting.as_ref().map(|nesting| nesting.exits),
            uses: self.journal.uses(),
        }
    }

    /// Prints a digest of the clock, the registers and RAM, if a test has asked for it.
    pub fn tell_digest(&self) {
        self.soft.tell_digest(self.ram.memory(), self.cpus());
    }
}
