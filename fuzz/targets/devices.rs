//! The board's ports and registers, and the virtio queues of a read-only share and a disk.

#![no_main]

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::SystemTime;

use arbitrary::Arbitrary;
use fuzz::{Number, Script};
use libfuzzer_sys::fuzz_target;
use tempfile::{NamedTempFile, TempDir};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm::devices::virtio::{Disk, FileSystem, Virtio};
use vmm::devices::{ApicKind, Board, BoardConfig};
use vmm::dma::Dma;
use vmm::fuse;
use vmm::host::Console;
use vmm::layout::{IO_APIC, LOCAL_APIC, PAGE_SIZE, PCI_ECAM, PCI_WINDOW, port};
use zerocopy::IntoBytes;

const CPUS: usize = 3;
/// The share is the first, and the disk the second.
const DEVICES: u8 = 2;
const DISK: u8 = 1;
const DISK_SIZE: u64 = 8 * 512;
const RAM_SIZE: usize = 0x4000;
/// Where `Op::StartQueue` puts the descriptors, the available ring and the used ring.
const RINGS: [u64; 3] = [0, 0x2000, 0x2800];
const REQUEST: u64 = 0x3C00;
const NOTIFY: u64 = 0x100;
/// A descriptor's flags and link, above its length.
const NEXT_IS_1: u64 = 0x0001_0001 << 32;
const WRITE: u64 = 2 << 32;
/// Of the local APIC, in units of 16 bytes.
const WRITABLE_REGISTERS: [u64; 16] = [
    0x02, 0x08, 0x0B, 0x0D, 0x0E, 0x0F, 0x28, 0x30, 0x31, 0x32, 0x33, 0x34, 0x35, 0x37, 0x38, 0x3E,
];

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
static IMAGE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Op {
    In(Port, Size),
    Out(Port, Size, Number),
    Read(Address, Size),
    Write(Address, Size, Number),
    Store(u16, u16),
    Wait(Number),
    WaitForTimer,
    Cpu(u8),
    TakeInterrupts,
    ApicBase(Number),
    TscDeadline(Number),
    Cr8(u8),
    Pmi,
    WithdrawPmi,
    /// The steps of a driver, each of several accesses.
    Redirect(u8, u32),
    WriteApic(u8, u32),
    Configure {
        slot: u8,
        register: u8,
        value: Option<u32>,
    },
    ReadClock(u8),
    /// A request in a sound chain of two buffers.
    Request {
        device: u8,
        opcode: u8,
        reply: Number,
        room: u8,
    },
    /// The same for the disk, with this many half sectors each way.
    Transfer {
        kind: u8,
        sector: Number,
        halves: [u8; 2],
        reply: Number,
    },
    StartQueue {
        device: u8,
        queue: bool,
        size_log: u8,
    },
    Describe {
        index: u8,
        address: Number,
        length: Number,
        flags: u8,
        next: u8,
    },
    Submit {
        device: u8,
        queue: bool,
        head: u8,
    },
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Size(u8);

impl Size {
    fn of_port(self) -> u8 {
        1 << (self.0 % 3)
    }

    /// An access that crosses a page comes in parts of any size.
    fn of_memory(self) -> u8 {
        1 + self.0 % 8
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Port(u8, u16);

impl Port {
    /// Mostly one that a device answers.
    fn get(self) -> u16 {
        use port::*;
        let singles = [
            PIC_MASTER_MASK,
            PIT_COUNTER_0,
            PIT_COUNTER_2,
            PIT_CONTROL,
            NMI_STATUS,
            KEYBOARD_COMMAND,
            RTC_INDEX,
            RTC_DATA,
            PIC_SLAVE_MASK,
            EXIT,
            FW_CFG_SELECTOR,
            FW_CFG_DATA,
            SLEEP,
        ];
        let mut known = (SERIAL..=SERIAL_LAST).chain(PCI_ADDRESS..=PCI_DATA_LAST).chain(singles);
        known.nth(usize::from(self.0 % 33)).unwrap_or(self.1)
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Address {
    ApicRegister(u8),
    Apic(u16),
    IoApic(u8),
    Config { slot: u8, offset: u8 },
    Bar { device: u8, structure: u8, offset: u8 },
    Any(Number),
}

impl Address {
    fn get(self) -> u64 {
        match self {
            Self::ApicRegister(number) => LOCAL_APIC + 16 * u64::from(number % 64),
            Self::Apic(offset) => LOCAL_APIC + u64::from(offset) % PAGE_SIZE,
            Self::IoApic(offset) => IO_APIC + u64::from(offset),
            Self::Config { slot, offset } => {
                PCI_ECAM.start + (u64::from(slot % 4) << 15) + u64::from(offset)
            }
            Self::Bar { device, structure, offset } => {
                bar(device) + 0x100 * u64::from(structure % 4) + u64::from(offset % 64)
            }
            Self::Any(address) => address.get(),
        }
    }
}

fn bar(device: u8) -> u64 {
    PCI_WINDOW.start + PAGE_SIZE * u64::from(1 + device % DEVICES)
}

/// Sends each byte back twice, so that the FIFO fills.
struct Echo(VecDeque<u8>);

impl Console for Echo {
    fn transmit(&mut self, byte: u8) {
        self.0.extend([byte; 2]);
    }

    fn receive(&mut self) -> Option<u8> {
        self.0.pop_front()
    }
}

struct Guest {
    board: Board,
    memory: GuestMemoryMmap,
    /// What RAM holds, by the guest's stores and what the devices say that they wrote.
    known: Vec<u8>,
    cpu: usize,
    now: u64,
}

impl Guest {
    fn new(is_intel: bool) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
        let share = FileSystem::new("tag", fuse::Server::new(FOLDER.path(), false).unwrap());
        [0, DISK_SIZE].into_iter().for_each(|size| IMAGE.as_file().set_len(size).unwrap());
        let (clock_hz, date) = (3_000_000_000, SystemTime::UNIX_EPOCH);
        let apic = ApicKind { pmi_masks_lvt: is_intel, extended: !is_intel };
        let config = BoardConfig { cpus: CPUS, clock_hz, date, apic };
        let console = Box::new(Echo(VecDeque::new()));
        let mut board = Board::new(&config, Dma::new(&memory), console);
        board.plug(Box::new(Virtio::new(share)));
        board.plug(Box::new(Virtio::new(Disk::open(IMAGE.path(), true, 0).unwrap())));
        Self { board, memory, known: vec![0; RAM_SIZE], cpu: 0, now: 0 }
    }

    fn store(&mut self, address: u64, bytes: &[u8]) {
        let length = self.memory.write(bytes, GuestAddress(address)).unwrap_or(0);
        self.known[address as usize..][..length].copy_from_slice(&bytes[..length]);
    }

    fn write(&mut self, address: u64, size: u8, value: u64) {
        self.board.mmio_write(self.cpu, self.now, address, size, value);
    }

    fn perform(&mut self, op: Op) {
        let Self { ref mut board, cpu, now, .. } = *self;
        match op {
            Op::In(port, size) => {
                let value = board.port_read(now, port.get(), size.of_port());
                assert_eq!(u64::from(value) >> (8 * size.of_port()), 0);
            }
            Op::Out(port, size, value) => {
                board.port_write(now, port.get(), size.of_port(), value.get() as u32);
            }
            Op::Read(address, size) => {
                let value = board.mmio_read(cpu, now, address.get(), size.of_memory());
                assert_eq!(u128::from(value) >> (8 * size.of_memory()), 0);
            }
            Op::Write(address, size, value) => {
                self.write(address.get(), size.of_memory(), value.get());
            }
            Op::Store(address, word) => {
                self.store(u64::from(address) % RAM_SIZE as u64, word.as_bytes())
            }
            Op::Wait(ticks) => self.advance(now.saturating_add(ticks.get())),
            Op::WaitForTimer => {
                let deadline = board.next_deadline().unwrap_or(now);
                self.advance(deadline.max(now));
            }
            Op::Cpu(number) => self.cpu = usize::from(number) % CPUS,
            Op::TakeInterrupts => {
                assert_eq!(board.take_woken() >> CPUS, 0);
                let apic = board.apic(cpu);
                let _ = (apic.take_nmi(), apic.take_start_up());
                let (expected, vector) = (apic.has_interrupt(), apic.acknowledge());
                assert_eq!(vector.is_some(), expected);
                assert!(vector.is_none_or(|vector| vector >> 4 > apic.cr8()));
            }
            Op::ApicBase(value) => drop(board.apic(cpu).set_base(value.get())),
            Op::TscDeadline(deadline) => {
                board.apic(cpu).set_tsc_deadline(now, deadline.get());
                assert!([0, deadline.get()].contains(&board.apic(cpu).tsc_deadline(now)));
            }
            Op::Cr8(value) => board.apic(cpu).set_cr8(value % 16),
            Op::Pmi => board.apic(cpu).raise_pmi(),
            Op::WithdrawPmi => board.apic(cpu).withdraw_pmi(),
            Op::Redirect(pin, entry) => {
                self.write(IO_APIC, 4, 0x10 + 2 * u64::from(pin % 24));
                self.write(IO_APIC + 0x10, 4, entry.into());
            }
            Op::WriteApic(number, value) => {
                let register = WRITABLE_REGISTERS[usize::from(number) % WRITABLE_REGISTERS.len()];
                self.write(LOCAL_APIC + 16 * register, 4, value.into());
            }
            Op::Configure { slot, register, value } => {
                let address = 1 << 31 | u32::from(slot % 4) << 11 | u32::from(register);
                board.port_write(now, port::PCI_ADDRESS, 4, address);
                value.into_iter().for_each(|value| board.port_write(now, port::PCI_DATA, 4, value));
                board.port_read(now, port::PCI_DATA, 4);
            }
            Op::ReadClock(register) => {
                board.port_write(now, port::RTC_INDEX, 1, register.into());
                board.port_read(now, port::RTC_DATA, 1);
            }
            Op::Request { device, opcode, reply, room } => {
                let chain = [REQUEST, NEXT_IS_1 | 80, reply.get(), WRITE | u64::from(room)];
                self.store(RINGS[0], chain.as_bytes());
                self.store(REQUEST, [u64::from(opcode % 64) << 32, 0, 1].as_bytes());
                self.perform(Op::Submit { device, queue: true, head: 0 });
            }
            Op::Transfer { kind, sector, halves, reply } => {
                let [input, output] = halves.map(|halves| 256 * u64::from(halves % 4));
                let chain = [REQUEST, NEXT_IS_1 | (16 + input), reply.get(), WRITE | (output + 1)];
                self.store(RINGS[0], chain.as_bytes());
                self.store(REQUEST, [u64::from(kind % 16), sector.get()].as_bytes());
                self.perform(Op::Submit { device: DISK, queue: false, head: 0 });
            }
            Op::StartQueue { device, queue, size_log } => {
                let [desc, available, used] = RINGS;
                let (select, size) = (queue.into(), 1 << (size_log % 10));
                let queue = [(0x16, 2, select), (0x18, 2, size), (0x1C, 2, 1)];
                let rings = [(0x20, 8, desc), (0x28, 8, available), (0x30, 8, used)];
                for (offset, size, value) in [&queue[..], &rings, &[(0x14, 1, 0xF)]].concat() {
                    self.write(bar(device) + offset, size, value);
                }
            }
            Op::Describe { index, address, length, flags, next } => {
                let rest = u64::from(next) << 48 | u64::from(flags) << 32;
                let descriptor = [address.get(), rest | length.get() & 0xFFFF_FFFF];
                self.store(RINGS[0] + 16 * u64::from(index), descriptor.as_bytes());
            }
            Op::Submit { device, queue, head } => {
                let index: u16 = self.memory.read_obj(GuestAddress(RINGS[1] + 2)).unwrap();
                self.store(RINGS[1] + 4 + 2 * u64::from(index % 512), &[head, 0]);
                self.store(RINGS[1] + 2, index.wrapping_add(1).as_bytes());
                self.write(bar(device) + NOTIFY, 2, queue.into());
            }
        }
        self.board.take_outcome();
        for range in self.board.take_written() {
            let [start, end] = [range.start, range.end].map(|at| at.min(RAM_SIZE as u64));
            let _ = self.memory.read(&mut self.known[start as _..end as _], GuestAddress(start));
        }
    }

    fn advance(&mut self, now: u64) {
        self.now = now;
        self.board.advance(now);
        let is_due = self.board.next_deadline().is_some_and(|deadline| deadline <= now);
        assert!(!is_due || now == u64::MAX, "an engine would spin on this timer");
    }
}

fuzz_target!(|input: (bool, Script<Op>)| {
    let (is_intel, ops) = input;
    let mut guest = Guest::new(is_intel);
    guest.perform(Op::StartQueue { device: 0, queue: true, size_log: 9 });
    guest.perform(Op::StartQueue { device: DISK, queue: false, size_log: 9 });
    ops.iter().for_each(|&op| guest.perform(op));
    let mut actual = vec![0; RAM_SIZE];
    guest.memory.read_slice(&mut actual, GuestAddress(0)).unwrap();
    assert!(actual == guest.known, "a device wrote RAM and did not say so");
    assert_eq!(IMAGE.as_file().metadata().unwrap().len(), DISK_SIZE);
});
