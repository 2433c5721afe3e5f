//! The local APICs and the I/O APIC.

use super::*;

const TPR: u64 = 0x80;
const EOI: u64 = 0xB0;
const SVR: u64 = 0xF0;
const ICR: u64 = 0x300;
const LVT_TIMER: u64 = 0x320;
const LVTPC: u64 = 0x340;
const TO_SELF: u64 = 1 << 18;
const LOGICAL: u64 = 1 << 11;
const MASKED: u64 = 1 << 16;
const NMI: u64 = 0x400;

fn send(board: &mut Board, destination: u64, command: u64) {
    board.write_apic(0, 0x310, destination << 24);
    board.write_apic(0, ICR, command);
}

fn four_running_cpus() -> Board {
    let mut board = board(4);
    send(&mut board, 0, 0xC_4600);
    (0..4).for_each(|cpu| board.write_apic(cpu, SVR, 0x1FF));
    board.take_woken();
    board
}

#[test]
fn an_interrupt_waits_for_a_class_above_the_task_and_the_one_in_service() {
    let mut board = board(1);
    board.write_apic(0, TPR, 0x5F);
    for vector in [0x40, 0x51, 0x52] {
        board.write_apic(0, ICR, TO_SELF | vector);
    }
    assert_eq!((board.apic(0).cr8(), board.apic(0).has_interrupt()), (5, false));
    board.apic(0).set_cr8(4);
    assert_eq!(board.apic(0).acknowledge(), Some(0x52));
    assert_eq!(board.mmio_read(0, 0, APIC + 0xA0, 4), 0x50);
    assert!(!board.apic(0).has_interrupt());
    board.write_apic(0, ICR, TO_SELF | 0x60);
    assert_eq!(board.serve(0), Some(0x60));
    board.write_apic(0, EOI, 0);
    assert_eq!([board.serve(0), board.serve(0)], [Some(0x51), None]);
}

#[test]
fn an_ipi_reaches_the_cpus_that_it_names() {
    let mut board = four_running_cpus();
    let reached = |board: &mut Board, destination, command: u64| {
        send(board, destination, command | 0x40);
        let served: u64 = (0..4).map(|cpu| u64::from(board.serve(cpu).is_some()) << cpu).sum();
        assert_eq!(board.take_woken(), served);
        served
    };
    assert_eq!(reached(&mut board, 2, 0), 0b0100);
    assert_eq!(reached(&mut board, 0xFF, 0), 0b1111);
    let shorthands = [1, 2, 3].map(|shorthand| reached(&mut board, 2, shorthand << 18));
    assert_eq!(shorthands, [0b0001, 0b1111, 0b1110]);

    for (cpu, id) in [0x11, 0x12, 0x21, 0x22].into_iter().enumerate() {
        board.write_apic(cpu, 0xD0, id << 24);
    }
    assert_eq!(reached(&mut board, 0x12, LOGICAL), 0b1011);
    (0..4).for_each(|cpu| board.write_apic(cpu, 0xE0, 0x0FFF_FFFF));
    assert_eq!(reached(&mut board, 0x12, LOGICAL), 0b0010);
    board.write_apic(2, TPR, 0x10);
    assert_eq!(reached(&mut board, 0x23, LOGICAL | 0x100), 0b1000);
}

#[test]
fn a_cpu_starts_at_the_first_start_up_ipi_after_init() {
    let mut board = board(64);
    assert!(!board.apic(0).waits_for_start_up() && board.apic(63).waits_for_start_up());
    for (command, vector) in
        [(0xC500, None), (0x0609, Some(9)), (0x8500, None), (0x0608, None), (0x4500, None)]
    {
        send(&mut board, 63, command);
        assert_eq!(board.apic(63).take_start_up(), vector, "{command:#x}");
    }
    assert!(board.apic(63).waits_for_start_up());
    assert_eq!((board.take_woken(), board.take_outcome()), (1 << 63, None));
    send(&mut board, 0, 0x4500);
    assert_eq!(board.take_outcome(), Some(Outcome::Reboot));
}

#[test]
fn the_timer_fires_once_periodically_or_at_a_deadline() {
    const TICKS_PER_APIC_CLOCK: u64 = 4;
    const PERIOD: u64 = 100 * 16 * TICKS_PER_APIC_CLOCK;
    let mut board = board(1);
    board.write_apic(0, 0x3E0, 0b0011);
    for (mode, next) in [(0, None), (1 << 17, Some(3 * PERIOD))] {
        board.write_apic(0, LVT_TIMER, mode | 0x40);
        board.write_apic(0, 0x380, 100);
        assert_eq!(board.mmio_read(0, PERIOD / 4, APIC + 0x390, 4), 75);
        board.advance(PERIOD - 1);
        assert_eq!((board.serve(0), board.next_deadline()), (None, Some(PERIOD)));
        board.advance(2 * PERIOD + 1);
        assert_eq!((board.serve(0), board.next_deadline()), (Some(0x40), next));
    }
    board.write_apic(0, LVT_TIMER, 2 << 17 | 0x40);
    assert_eq!(board.next_deadline(), None);
    board.apic(0).set_tsc_deadline(0, 500);
    assert_eq!([499, 500].map(|now| board.apic(0).tsc_deadline(now)), [500, 0]);
    assert_eq!(board.serve(0), Some(0x40));
}

#[test]
fn a_pmi_masks_its_entry_on_intel_only() {
    for (masks, entry) in [(true, MASKED | 0x20), (false, 0x20)] {
        let mut board = board_with(1, masks, Echo::default());
        board.write_apic(0, LVTPC, 0x20);
        board.apic(0).raise_pmi();
        assert_eq!(board.serve(0), Some(0x20));
        assert_eq!(board.mmio_read(0, 0, APIC + LVTPC, 4), entry);
    }
}

#[test]
fn only_amd_has_extended_entries_and_ibs_leaves_its_own_open() {
    for (is_intel, expected) in [(true, [0; 4]), (false, [1, 4 << 16, NMI, MASKED])] {
        let mut board = board_with(1, is_intel, Echo::default());
        board.write_apic(0, 0x500, NMI);
        board.apic(0).raise_ibs();
        assert_eq!(board.apic(0).take_nmi(), !is_intel);
        let [version, features, first, last] =
            [0x30, 0x400, 0x500, 0x530].map(|offset| board.mmio_read(0, 0, APIC + offset, 4));
        assert_eq!([version >> 31, features, first, last], expected);
    }
}

#[test]
fn a_pmi_is_held_behind_the_last_one_but_not_behind_a_mask_set_by_software() {
    let mut board = board(1);
    let raise_and_unmask = |board: &mut Board| {
        board.apic(0).raise_pmi();
        assert!(!board.apic(0).take_nmi());
        board.write_apic(0, LVTPC, NMI);
        board.apic(0).take_nmi()
    };
    board.write_apic(0, LVTPC, MASKED | NMI);
    assert!(!raise_and_unmask(&mut board));
    board.apic(0).raise_pmi();
    assert!(board.apic(0).take_nmi());
    assert!(raise_and_unmask(&mut board));
}

#[test]
fn a_disabled_apic_leaves_the_address_space_and_x2apic_mode_is_refused() {
    let mut board = board(1);
    assert_eq!(board.apic(0).base(), 0xFEE0_0900);
    assert!(board.apic(0).set_base(0xFEE0_0D00).is_err());
    board.write_apic(0, 0x20, 7 << 24);
    board.apic(0).set_base(0xFEE0_0100).unwrap();
    assert_eq!(board.mmio_read(0, 0, APIC + SVR, 4), 0xFFFF_FFFF);
    board.apic(0).set_base(0xFEE0_0900).unwrap();
    assert_eq!(board.mmio_read(0, 0, APIC + SVR, 4), 0xFF);
    assert_eq!(board.mmio_read(0, 0, APIC + 0x20, 4), 0);
}

#[test]
fn a_level_interrupts_after_each_eoi_and_an_edge_once() {
    for (trigger, again) in [(1 << 15, Some(0x50)), (0, None)] {
        let mut board = board(1);
        board.redirect(17, trigger | 0x50);
        board.chipset.interrupts.set_line(17, true);
        assert_eq!(board.serve(0), Some(0x50));
        board.chipset.interrupts.set_line(17, false);
        assert_eq!([board.serve(0), board.serve(0)], [again, None]);
    }
}
