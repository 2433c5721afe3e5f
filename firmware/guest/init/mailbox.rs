//! Init's end of the channel that `protocol` describes.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::linux::{self, Fd, Interest, O_NOCTTY, O_NONBLOCK, O_RDONLY, O_RDWR, POLLIN, POLLOUT};
use crate::protocol::{CAPACITY, Header, PAGE, Reply, Request, SERIAL_PORT, signal, wake};

pub struct Mailbox {
    serial: Fd,
    /// The header up to its frames.
    fields: &'static [AtomicU32; offset_of!(Header, frames) / 4],
    data: *mut [u8; CAPACITY],
    attention: bool,
}

pub struct Answer {
    pub reply: Reply,
    pub length: usize,
    pub values: [u32; 2],
}

impl Mailbox {
    pub fn open() -> linux::Result<Self> {
        let serial = open_serial_port()?;
        let _ = linux::make_directory(c"/proc");
        linux::mount(c"proc", c"/proc", c"proc", 0, c"")
            .inspect_err(|_| transmit(&serial, signal::NO_PROC))?;
        let memory = linux::allocate(PAGE + CAPACITY)?;
        linux::pin(memory)?;
        let frame = list_frames(memory).inspect_err(|_| transmit(&serial, signal::NO_PAGEMAP))?;
        for place in (0..u64::BITS - frame.leading_zeros()).step_by(2).rev() {
            transmit(&serial, signal::DIGIT + (frame >> place & 3) as u8);
        }
        transmit(&serial, signal::OPEN);
        let (header, data) = memory.split_at_mut(PAGE);
        // SAFETY: the page is aligned and lasts for good, and this is its only reference from now on.
        let fields = unsafe { &*header.as_mut_ptr().cast() };
        Ok(Self { serial, fields, data: data.as_mut_ptr().cast(), attention: false })
    }

    pub fn data(&mut self) -> &mut [u8] {
        // SAFETY: the pages last for good, and vmm only touches them during `call`, which borrows us.
        unsafe { &mut *self.data }
    }

    pub fn send(&mut self, request: Request, values: [u32; 2], bytes: &[u8]) -> Answer {
        self.data()[..bytes.len()].copy_from_slice(bytes);
        self.call(request, values, bytes.len())
    }

    /// Sends the first `length` bytes of `data`.
    pub fn call(&mut self, request: Request, values: [u32; 2], length: usize) -> Answer {
        let [kind, length_field, first, second] = self.fields;
        length_field.store(length as u32, SeqCst);
        first.store(values[0], SeqCst);
        second.store(values[1], SeqCst);
        kind.store(request as u32, SeqCst);
        transmit(&self.serial, signal::RING);
        // The serial port usually sends within the write, and then there is no need to sleep.
        loop {
            if let Some(reply) = Reply::from_code(kind.load(SeqCst)) {
                let values = [first.load(SeqCst), second.load(SeqCst)];
                return Answer { reply, length: length_field.load(SeqCst) as usize, values };
            }
            let _ = linux::poll(&mut [self.interest()]);
            self.listen();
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
