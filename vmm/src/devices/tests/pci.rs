//! The PCI bus and the virtio transport.

use tempfile::TempDir;
use vm_memory::Bytes;
use zerocopy::IntoBytes;

use super::*;
use crate::devices::virtio::{Device, Disk, FileSystem, Virtio};
use crate::fuse::Server;

/// Of the device in slot 1.
pub const BAR: u64 = 0xE000_1000;
const STATUS: u64 = BAR + 0x14;
const NEEDS_RESET: u64 = 0x40;

const DESCRIPTORS: u64 = 0x1000;
const AVAILABLE: u64 = 0x3000;
const USED: u64 = 0x4000;
const REQUEST: u64 = 0x6000;
const REPLY: u64 = 0x7000;

pub fn board_with_share() -> (Board, TempDir) {
    let folder = TempDir::new().unwrap();
    let device = Virtio::new(FileSystem::new("tag", Server::new(folder.path(), false).unwrap()));
    let mut board = board(1);
    board.plug(Box::new(device));
    (board, folder)
}

/// Sets up the request queue, and submits a GETATTR of the root in these buffers.
fn submit(board: &mut Board, request: (u64, u64), reply: (u64, u64)) {
    const NEXT_IS_1: u64 = 0x0001_0001 << 32;
    const WRITABLE: u64 = 2 << 32;
    let registers =
        [(0x16, 2, 1), (0x20, 4, DESCRIPTORS), (0x28, 4, AVAILABLE), (0x30, 4, USED), (0x1C, 2, 1)];
    for (offset, size, value) in registers {
        board.mmio_write(0, 0, BAR + offset, size, value);
    }
    board.mmio_write(0, 0, STATUS, 1, 0xF);
    let put = |address, words: &[u64]| {
        board.peripherals.bus.memory.write_slice(words.as_bytes(), GuestAddress(address)).unwrap();
    };
    put(DESCRIPTORS, &[request.0, NEXT_IS_1 | request.1, reply.0, WRITABLE | reply.1]);
    put(AVAILABLE, &[1 << 16]);
    put(REQUEST, &[3 << 32 | 40, 77, 1]);
    board.mmio_write(0, 0, BAR + 0x100, 2, 1);
}

#[test]
fn the_device_is_found_and_its_bar_can_be_sized_and_moved() {
    let (mut board, _folder) = board_with_share();
    let mut config = |address: u32, value: Option<u32>| {
        board.port_write(0, 0xCF8, 4, 0x8000_0000 | address);
        value.into_iter().for_each(|value| board.port_write(0, 0xCFC, 4, value));
        board.port_read(0, 0xCFC, 4)
    };
    assert_eq!(config(0x0800, Some(0)), 0x105A_1AF4);
    assert_eq!([config(0x0900, None), config(0x1000, None)], [u32::MAX; 2]);
    assert_eq!(config(0x0810, Some(u32::MAX)), 0xFFFF_F000);
    config(0x0810, Some(0xE100_0000));
    assert_eq!(board.mmio_read(0, 0, 0xE100_0300, 4).to_le_bytes()[..4], *b"tag\0");
    assert_eq!(board.mmio_read(0, 0, 0xF000_8010, 4), 0xE100_0000);
}

#[test]
fn a_request_is_answered_at_once_and_interrupts_until_isr_is_read() {
    let (mut board, _folder) = board_with_share();
    board.redirect(17, 1 << 15 | 0x50);
    submit(&mut board, (REQUEST, 40), (REPLY, 200));
    let header: [u64; 2] = board.peripherals.bus.memory.read_obj(GuestAddress(REPLY)).unwrap();
    assert_eq!(header, [16 + 104, 77]);
    assert!(board.take_written().any(|range| range == (REPLY..REPLY + 120)));
    assert_eq!(board.serve(0), Some(0x50));
    assert_eq!(board.mmio_read(0, 0, BAR + 0x200, 1), 1);
    assert_eq!([board.serve(0), board.serve(0)], [Some(0x50), None]);
}

#[test]
fn a_buffer_outside_ram_stops_the_device_until_it_is_reset() {
    for (request, reply) in [
        ((u64::MAX - 8, 40), (REPLY, 200)),
        ((REQUEST, 0x7FFF_FFFF), (REPLY, 200)),
        ((REQUEST, 40), (APIC, 200)),
        ((REQUEST, 40), (u64::MAX - 8, 200)),
    ] {
        let (mut board, _folder) = board_with_share();
        submit(&mut board, request, reply);
        assert_eq!(board.mmio_read(0, 0, STATUS, 1), NEEDS_RESET | 0xF);
        board.mmio_write(0, 0, STATUS, 1, 0);
        submit(&mut board, (REQUEST, 40), (REPLY, 200));
        assert_eq!(board.mmio_read(0, 0, STATUS, 1), 0xF);
    }
}

#[test]
fn a_disk_takes_only_whole_sectors_that_it_has_and_may_write() {
    const OK: u8 = 0;
    const IOERR: u8 = 1;
    const UNSUPP: u8 = 2;
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(1024).unwrap();
    let ask = |writable, kind: u64, sector: u64, data: &[u8], room| {
        let (mut disk, mut reply) = (Disk::open(image.path(), writable, 0).unwrap(), Vec::new());
        disk.answer(0, &[[kind, sector].as_bytes(), data].concat(), room, &mut reply)
            .map(|()| reply)
    };
    assert_eq!(ask(true, 1, 1, &[7; 512], 1), Some(vec![OK]));
    assert_eq!(ask(true, 4, 0, &[], 1), Some(vec![OK]));
    assert_eq!(ask(false, 0, 1, &[], 513), Some([&[7; 512][..], &[OK]].concat()));
    for (writable, sector, length) in
        [(false, 0, 512), (true, 2, 512), (true, 1, 1024), (true, 0, 511), (true, 1 << 55, 512)]
    {
        assert_eq!(ask(writable, 1, sector, &vec![9; length], 1), Some(vec![IOERR]));
    }
    assert_eq!(ask(true, 0, u64::MAX, &[], 513).unwrap()[512], IOERR);
    assert_eq!(ask(true, 99, 0, &[], 1), Some(vec![UNSUPP]));
    assert_eq!([ask(true, 0, 0, &[], 0), ask(true, 0, 0, &[], 1 << 30)], [None, None]);
    assert_eq!(std::fs::read(image.path()).unwrap(), [[0; 512], [7; 512]].concat());
}
