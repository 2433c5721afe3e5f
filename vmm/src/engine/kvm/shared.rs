//! What the threads of the vCPUs share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use super::clock::Clock;
use super::rdpmc::Patches;
use super::signal::Kicker;
use super::vm::Support;
use crate::devices::Board;
use crate::engine::journal::Journal;
use crate::engine::rate::Rate;
use crate::host::Control;

pub struct Shared {
    pub devices: Mutex<Devices>,
    pub support: Support,
    pub rate: Rate,
    pub adjustable_tsc: bool,
    /// Writes to IA32_TSC_DEADLINE reach vmm.
    pub tsc_deadline: bool,
    pub control: Control,
    pub journal: Arc<Journal>,
    pub patches: Patches,
    pub kickers: Arc<[Kicker]>,
    /// Some processor has used its PMU, so all must catch RDPMC. Before that the guest's memory
    /// is left alone, since Linux is still patching its own code.
    pub pmu_in_use: AtomicBool,
    /// Every vCPU is to stop and hand its processor back.
    pub leaving: AtomicBool,
}

pub struct Devices {
    pub board: Board,
    /// Read when the lock was taken.
    pub clock: Clock,
}

impl Shared {
    #[inline]
    pub fn devices(&self) -> MutexGuard<'_, Devices> {
        let mut devices = self.devices.lock().unwrap();
        devices.clock.read();
        devices
    }

    /// Kicks the vCPUs whose bits are set.
    pub fn kick(&self, mut cpus: u64) {
        while cpus != 0 {
            self.kickers[cpus.trailing_zeros() as usize].kick();
            cpus &= cpus - 1;
        }
    }

    /// Called by vCPU `from`, to stop them all.
    pub fn leave(&self, from: usize) {
        if !self.leaving.swap(true, SeqCst) {
            let all = u64::MAX >> (u64::BITS as usize - self.kickers.len());
            self.kick(all & !(1 << from));
        }
    }
}
