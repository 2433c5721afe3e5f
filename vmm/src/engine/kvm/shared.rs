//! What the threads of the vCPUs share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use super::clock::Clock;
use super::rdpmc::Patches;
use super::signal::Kicker;
use super::vm::Support;
use crate::devices::{Board, Peripherals};
use crate::engine::journal::Journal;
use crate::engine::rate::Rate;
use crate::host::Control;

pub struct Shared {
    /// Every exit needs this lock, so nothing waits for the host while it is held.
    pub board: Arc<Mutex<Board>>,
    pub peripherals: Arc<Peripherals>,
    pub clock: Mutex<Clock>,
    pub support: Support,
    pub rate: Rate,
    pub adjustable_tsc: bool,
    /// Writes to IA32_TSC_DEADLINE reach vmm.
    pub tsc_deadline: bool,
    pub loses_xsetbv: bool,
    pub control: Control,
    pub journal: Arc<Journal>,
    pub patches: Arc<Patches>,
    pub kickers: Arc<[Kicker]>,
    /// Some processor has used its PMU, so all must catch RDPMC. Before that the guest's memory
    /// is left alone, since Linux is still patching its own code.
    pub pmu_in_use: AtomicBool,
    /// Every vCPU is to stop and hand its processor back.
    pub leaving: AtomicBool,
}

pub struct Devices<'a> {
    pub board: MutexGuard<'a, Board>,
    /// The machine clock when the lock was taken.
    pub now: u64,
}

impl Shared {
    #[inline]
    pub fn devices(&self) -> Devices<'_> {
        let board = self.board.lock().unwrap();
        Devices { board, now: self.read_clock().now() }
    }

    #[inline]
    pub fn read_clock(&self) -> MutexGuard<'_, Clock> {
        let mut clock = self.clock.lock().unwrap();
        clock.read();
        clock
    }

    pub fn port_read(&self, port: u16, size: u8) -> u32 {
        if Peripherals::has_port(port) {
            return self.peripherals.port_read(port, size);
        }
        let Devices { mut board, now } = self.devices();
        board.port_read(now, port, size)
    }

    pub fn port_write(&self, port: u16, size: u8, value: u32) {
        if Peripherals::has_port(port) {
            let now = self.read_clock().now();
            return self.peripherals.port_write(now, port, size, value);
        }
        let Devices { mut board, now } = self.devices();
        board.port_write(now, port, size, value);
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
