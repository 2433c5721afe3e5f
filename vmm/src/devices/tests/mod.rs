//! The board as a guest sees it. Addresses and values are written out as the manuals give them.

mod apic;
mod pci;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::*;

const CLOCK_HZ: u64 = 3_000_000_000;
const APIC: u64 = 0xFEE0_0000;
const IO_APIC: u64 = 0xFEC0_0000;

/// Sends back to the guest whatever it is given, and whatever the guest sends.
#[derive(Clone, Default)]
struct Echo(Arc<Mutex<VecDeque<u8>>>);

impl Console for Echo {
    fn transmit(&mut self, byte: u8) {
        self.0.lock().unwrap().push_back(byte);
    }

    fn receive(&mut self) -> Option<u8> {
        self.0.lock().unwrap().pop_front()
    }
}

fn board_with(cpus: usize, is_intel: bool, console: Echo) -> Board {
    // Thursday 29 February 2024, 23:59:58.
    let date = SystemTime::UNIX_EPOCH + Duration::from_secs(1_709_251_198);
    let apic = ApicKind { pmi_masks_lvt: is_intel, extended: !is_intel };
    let config = BoardConfig { cpus, clock_hz: CLOCK_HZ, date, apic };
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap();
    Board::new(&config, Dma::new(&memory), Box::new(console))
}

fn board(cpus: usize) -> Board {
    board_with(cpus, true, Echo::default())
}

impl Board {
    fn out(&mut self, port: u16, value: u32) {
        self.port_write(0, port, 1, value);
    }

    fn write_apic(&mut self, cpu: usize, register: u64, value: u64) {
        self.mmio_write(cpu, 0, APIC + register, 4, value);
    }

    fn redirect(&mut self, pin: u64, entry: u64) {
        self.mmio_write(0, 0, IO_APIC, 4, 0x10 + 2 * pin);
        self.mmio_write(0, 0, IO_APIC + 0x10, 4, entry);
    }

    /// Takes an interrupt, if there is one, and ends it.
    fn serve(&mut self, cpu: usize) -> Option<u8> {
        let vector = self.apic(cpu).acknowledge()?;
        self.write_apic(cpu, 0xB0, 0);
        Some(vector)
    }
}

#[test]
fn each_way_of_ending_has_its_outcome() {
    for (port, size, value, outcome) in [
        (0x600, 1, 0x34, Some(Outcome::PowerOff)),
        (0x600, 1, 0x80, None),
        (0x64, 1, 0xFE, Some(Outcome::Reboot)),
        (0xCF9, 1, 0x02, None),
        (0xCF9, 1, 0x06, Some(Outcome::Reboot)),
        (0xCF8, 4, 0x8000_0400, None),
        (0xF4, 1, 0x1207, Some(Outcome::Exit(7))),
        (0xF4, 4, 0x100, Some(Outcome::Exit(255))),
    ] {
        let mut board = board(1);
        board.port_write(0, port, size, value);
        assert_eq!(board.take_outcome(), outcome, "{value:#x} to {port:#x}");
    }
}

#[test]
fn the_rtc_follows_the_machine_clock() {
    let mut board = board(1);
    let mut date = |seconds| {
        [0x32, 9, 8, 7, 6, 4, 2, 0].map(|register| {
            board.out(0x70, register);
            board.port_read(seconds * CLOCK_HZ, 0x71, 1)
        })
    };
    assert_eq!(date(0), [0x20, 0x24, 0x02, 0x29, 5, 0x23, 0x59, 0x58]);
    assert_eq!(date(2), [0x20, 0x24, 0x03, 0x01, 6, 0, 0, 0]);
}

#[test]
fn the_pit_counts_at_its_rate_while_the_gate_is_open() {
    const MILLISECOND: u64 = CLOCK_HZ / 1000;
    let mut board = board(1);
    for (port, value) in [(0x43, 0xB0), (0x42, 11_931 & 0xFF), (0x42, 11_931 >> 8)] {
        board.out(port, value);
    }
    board.port_write(5 * MILLISECOND, 0x61, 1, 1);
    let [low, high] = [(); 2].map(|()| board.port_read(6 * MILLISECOND, 0x42, 1));
    assert_eq!(high << 8 | low, 11_931 - 1193);
    assert_eq!(board.port_read(14 * MILLISECOND, 0x61, 1), 0x01);
    assert_eq!(board.port_read(15 * MILLISECOND, 0x61, 1), 0x21);
}

#[test]
fn counter_0_interrupts_each_period_or_once() {
    const MILLISECOND: u64 = CLOCK_HZ / 1000;
    for (control, expected) in [(0x34, &[10, 20, 30][..]), (0x38, &[10])] {
        let mut board = board(1);
        board.redirect(2, 0x30);
        for (port, value) in [(0x43, control), (0x40, 11_931 & 0xFF), (0x40, 11_931 >> 8)] {
            board.out(port, value);
        }
        assert_eq!(board.next_deadline().map(|ticks| ticks.div_ceil(MILLISECOND)), Some(10));
        let interrupts = |&time: &u64| {
            board.advance(time * MILLISECOND);
            board.serve(0) == Some(0x30)
        };
        assert_eq!(Vec::from_iter((0..35).filter(interrupts)), expected);
    }
}

#[test]
fn fw_cfg_gives_the_number_of_cpus() {
    let mut board = board(3);
    board.port_write(0, 0x510, 2, 5);
    assert_eq!([(); 2].map(|()| board.port_read(0, 0x511, 1)), [3, 0]);
}

#[test]
fn input_outlasts_a_probe_and_is_named_in_iir_until_it_is_gone() {
    let input = Vec::from_iter(0..40);
    let mut board = board_with(1, true, Echo(Arc::new(Mutex::new(input.clone().into()))));
    board.redirect(4, 0x30);
    for port in [0x3FD, 0x3F8, 0x3FA, 0x3FE] {
        board.port_read(0, port, 1);
    }
    board.out(0x3F9, 1);
    assert_eq!(board.serve(0), Some(0x30));
    let mut received = Vec::new();
    while board.port_read(0, 0x3FA, 1) & 0xF == 4 {
        received.push(board.port_read(0, 0x3F8, 1) as u8);
    }
    assert_eq!(received, input);
}

#[test]
fn a_guest_that_polls_gets_input() {
    let mut board = board(1);
    board.out(0x3F8, 7);
    assert!((0..100).any(|_| board.port_read(0, 0x3FD, 1) & 1 != 0));
    assert_eq!(board.port_read(0, 0x3F8, 1), 7);
}

#[test]
fn enabling_the_transmit_interrupt_again_raises_it_again() {
    let mut board = board(1);
    board.redirect(4, 0x30);
    for _ in 0..2 {
        board.out(0x3F9, 2);
        assert_eq!(board.serve(0), Some(0x30));
        board.out(0x3F9, 0);
        assert_eq!(board.serve(0), None);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_access_panics_or_reads_more_bits_than_it_asked_for(
        accesses in prop::collection::vec(
            (
                prop_oneof![0x40..0x72u16, 0x3F8..0x400u16, 0x510..0x512u16, 0xCF8..0xD00u16],
                prop_oneof![
                    (0..0x40u64).prop_map(|register| APIC + 16 * register),
                    IO_APIC..IO_APIC + 0x41,
                    0xF000_8000..0xF000_9010u64,
                    pci::BAR..pci::BAR + 0x40,
                    pci::BAR + 0x100..pci::BAR + 0x330,
                ],
                prop::sample::select(&[1u8, 2, 4]),
                prop_oneof![any::<u32>(), 0..0x200u32],
                prop_oneof![any::<u64>(), 0..1000u64],
            ),
            1000,
        ),
    ) {
        let (mut board, _folder) = pci::board_with_share();
        for (port, address, size, value, now) in accesses {
            board.port_write(now, port, size, value);
            board.mmio_write(0, now, address, size, value.into());
            board.advance(now);
            board.apic(0).acknowledge();
            let bits = u64::from(board.port_read(now, port, size))
                | board.mmio_read(0, now, address, size);
            prop_assert_eq!(bits >> (8 * size), 0);
        }
    }
}
