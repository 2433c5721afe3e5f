//! Two processors in long mode, whose pages map to themselves. With no IDT, a fault ends the run.

use softcpu::{Cpu, Exit, Limits, Translation};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Cr0, Cr4, Efer, Gpr, Physical, Segment, Sreg, State};

pub const PAGE: u64 = 0x1000;
pub const MAIN: u64 = 0x1_0000;
const RAM_SIZE: u64 = 2 << 20;
const PAGE_TABLE: u64 = 3 * PAGE;
const USER_WRITABLE: u64 = 7;

pub struct Machine {
    pub cpu: Cpu,
    pub translation: Translation,
    memory: GuestMemoryMmap,
}

/// The address of the page-table entry for `linear`.
pub fn entry_of(linear: u64) -> u64 {
    PAGE_TABLE + linear / PAGE * 8
}

pub fn entry_for(frame: u64) -> u64 {
    frame | USER_WRITABLE
}

pub fn state(ring: u64, bitness: u32) -> State {
    let mut state = State::reset();
    let system = &mut state.system;
    (system.cr0, system.cr4) = (Cr0::PE | Cr0::PG | Cr0::WP, Cr4::PAE | Cr4::OSFXSR);
    system.efer = Efer::LME | Efer::LMA | Efer::SCE;
    system.idtr.limit = 0;
    system.segments = [Segment::from_descriptor(0x10, 0xCF_9300_0000_FFFF | ring << 45); 6];
    let code = if bitness == 64 { 0xAF_9B00_0000_FFFF } else { 0xCF_9B00_0000_FFFF };
    system.segments[Sreg::CS] = Segment::from_descriptor(8, code | ring << 45);
    (state.rip, state.gpr[Gpr::RSP]) = (MAIN, RAM_SIZE);
    state
}

impl Machine {
    pub fn new(translation: Translation) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        let upper = (0..PAGE_TABLE).step_by(PAGE as usize).map(|table| (table, table + PAGE));
        let pages = (0..RAM_SIZE).step_by(PAGE as usize).map(|page| (entry_of(page), page));
        for (entry, frame) in upper.chain(pages) {
            memory.write_obj(entry_for(frame), GuestAddress(entry)).unwrap();
        }
        let mut cpu = Cpu::new(memory.clone(), 2);
        cpu.set_translation(translation).unwrap();
        cpu.set_state(&state(0, 64));
        Self { cpu, translation, memory }
    }

    /// One machine for each way to run code.
    pub fn each() -> impl Iterator<Item = Self> {
        let ways = [Translation::Off, Translation::Eager, Translation::Hot];
        ways.into_iter().inspect(|way| println!("{way:?}")).map(Self::new)
    }

    pub fn put(&mut self, at: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(at)).unwrap();
        self.cpu.memory_changed(Physical(at)..Physical(at) + bytes.len() as u64);
    }

    pub fn ram(&self) -> Vec<u8> {
        let mut bytes = vec![0; RAM_SIZE as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        bytes
    }

    pub fn copy_ram_of(&mut self, other: &Self) {
        self.put(0, &other.ram());
    }

    /// Asserts that translated code has run, unless translation is off.
    #[track_caller]
    pub fn assert_translated(&self) {
        let statistics = self.cpu.statistics();
        assert_eq!(
            statistics.translated > 0,
            self.translation != Translation::Off,
            "{statistics:?}"
        );
        assert_eq!(statistics.refusals, 0);
    }

    /// Runs until something other than a limit ends the run.
    pub fn run(&mut self) -> Exit {
        let mut exits = (0..100).map(|_| self.cpu.run(&Limits::cycles(u64::MAX)));
        exits.find(|exit| *exit != Exit::Yield).expect("the program ends")
    }

    /// Runs to a HLT, and returns RAX. The program must be long enough to be translated.
    #[track_caller]
    pub fn result(&mut self) -> u64 {
        assert_eq!(self.run(), Exit::Halted);
        self.assert_translated();
        self.cpu.state().gpr[Gpr::RAX]
    }
}
