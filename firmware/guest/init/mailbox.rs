//! Init's end of the channel that `protocol` describes.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::linux::{self, Fd, Interest, O_NOCTTY, O_NONBLOCK, O_RDONLY, O_RDWR, POLLIN, POLLOUT};
use crate::protocol::{
    self, CAPACITY, Header, MAILBOX, PAGE, Reply, Request, SERIAL_PORT, Values, signal, wake,
};
use crate::text::Text;

/// The header up to its frames.
#[repr(C)]
struct Fields {
    kind: AtomicU32,
    length: AtomicU32,
    values: [AtomicU64; 3],
    asleep: AtomicU64,
}

const _: () = assert!(size_of::<Fields>() == offset_of!(Header, frames));

pub struct Mailbox {
    serial: Fd,
    /// The header's page frame number.
    frame: u64,
    fields: &'static Fields,
    data: *mut [u8; CAPACITY],
    attention: bool,
}

pub struct Answer {
    pub reply: Reply,
    pub length: usize,
    pub values: Values,
}

impl Mailbox {
    pub fn new() -> linux::Result<Self> {
        let serial = open_serial_port()?;
        linux::mount(c"proc", c"/proc", c"proc", 0, c"")
            .inspect_err(|_| transmit(&serial, signal::NO_PROC))?;
        let memory = immovable_memory(PAGE + CAPACITY)?;
        let frame = list_frames(memory).inspect_err(|_| transmit(&serial, signal::NO_PAGEMAP))?;
        let (header, data) = memory.split_at_mut(PAGE);
        // SAFETY: the page is aligned and lasts for good, and this is its only reference from now on.
        let fields = unsafe { &*header.as_mut_ptr().cast() };
        Ok(Self { serial, frame, fields, data: data.as_mut_ptr().cast(), attention: false })
    }

    /// Tells vmm where the mailbox is. No call may come before this.
    pub fn open(&self) {
        for place in (0..u64::BITS - self.frame.leading_zeros()).step_by(2).rev() {
            transmit(&self.serial, signal::DIGIT + (self.frame >> place & 3) as u8);
        }
        transmit(&self.serial, signal::OPEN);
    }

    pub fn data(&mut self) -> &mut [u8] {
        // SAFETY: the pages last for good, and vmm only touches them during `call`, which borrows us.
        unsafe { &mut *self.data }
    }

    pub fn send(&mut self, request: Request, values: &[u64], bytes: &[u8]) -> Answer {
        self.data()[..bytes.len()].copy_from_slice(bytes);
        self.call(request, values, bytes.len())
    }

    /// Sends the first `length` bytes of `data`. An answer with no data leaves all of it as it was.
    pub fn call(&mut self, request: Request, values: &[u64], length: usize) -> Answer {
        let fields = self.fields;
        fields.length.store(length as u32, SeqCst);
        for (field, value) in fields.values.iter().zip(protocol::values(values)) {
            field.store(value, SeqCst);
        }
        fields.kind.store(request as u32, SeqCst);
        transmit(&self.serial, signal::RING);
        // The serial port usually sends within the write, which saves a sleep and an interrupt.
        loop {
            if let Some(reply) = Reply::from_code(fields.kind.load(SeqCst)) {
                fields.asleep.store(0, SeqCst);
                let values = fields.values.each_ref().map(|field| field.load(SeqCst));
                return Answer { reply, length: fields.length.load(SeqCst) as usize, values };
            }
            // Look once more after saying so, since vmm may have answered just before.
            if fields.asleep.swap(1, SeqCst) == 1 {
                let _ = linux::poll(&mut [self.interest()]);
                self.listen();
            }
        }
    }

    pub fn interest(&self) -> Interest {
        self.serial.interest(POLLIN)
    }

    /// Takes in what vmm has sent to the serial port.
    pub fn listen(&mut self) {
        let mut bytes = [wake::ANSWERED; 256];
        let count = self.serial.read(&mut bytes).unwrap_or(0);
        self.attention |= bytes[..count].contains(&wake::ATTENTION);
    }

    pub fn take_attention(&mut self) -> bool {
        core::mem::take(&mut self.attention)
    }
}

fn open_serial_port() -> linux::Result<Fd> {
    const CLOCAL: u32 = 0o4000;
    let serial = Fd::open(SERIAL_PORT, O_RDWR | O_NOCTTY | O_NONBLOCK)?;
    let mut settings = linux::Termios::default();
    serial.ioctl(linux::TCGETS, &mut settings)?;
    (settings.input, settings.local) = (0, 0);
    settings.control |= CLOCAL;
    serial.ioctl(linux::TCSETS, &mut settings)?;
    Ok(serial)
}

/// Memory that keeps its page frames for good. Locked pages would not, since compaction moves them.
/// Every kernel has ramfs, whose dirty pages it can neither swap nor move (`fallback_migrate_folio`).
fn immovable_memory(size: usize) -> linux::Result<&'static mut [u8]> {
    linux::mount(c"ramfs", MAILBOX, c"ramfs", 0, c"")?;
    let path = Text::new(MAILBOX.to_bytes()).and(b"/pages");
    let memory = Fd::CWD.create(path.get(), 0)?.map_shared(size)?;
    // Gives each page a frame, and makes it dirty.
    memory.fill(0);
    linux::detach(MAILBOX)?;
    Ok(memory)
}

fn transmit(serial: &Fd, byte: u8) {
    while serial.write(&[byte]) == Err(linux::EAGAIN) {
        let _ = linux::poll(&mut [serial.interest(POLLOUT)]);
    }
}

/// Writes the data pages' frame numbers into the header, and returns the header's own.
fn list_frames(memory: &mut [u8]) -> linux::Result<u64> {
    const FRAME_NUMBER: u64 = (1 << 55) - 1;
    let pagemap = Fd::open(c"/proc/self/pagemap", O_RDONLY)?;
    let first_page = memory.as_ptr() as usize / PAGE;
    let frame = |page: usize| {
        let mut entry = [0; 8];
        pagemap.read_at(&mut entry, (first_page + page) * size_of::<u64>())?;
        Ok(u64::from_ne_bytes(entry) & FRAME_NUMBER)
    };
    let slots = memory[offset_of!(Header, frames)..size_of::<Header>()].as_chunks_mut().0;
    for (index, slot) in slots.iter_mut().enumerate() {
        *slot = frame(1 + index)?.to_ne_bytes();
    }
    frame(0)
}
