//! vmm's end of the mailbox in init's memory. Every address and length in it is the guest's word.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use firmware::protocol::{CAPACITY, DATA_PAGES, Header, PAGE, Reply, Request};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub struct Message {
    pub request: Request,
    pub values: [u32; 2],
    pub data: Vec<u8>,
}

pub struct Answer {
    pub reply: Reply,
    pub values: [u32; 2],
    /// At most `CAPACITY` bytes.
    pub data: Vec<u8>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, values: [0; 2], data: Vec::new() }
    }
}

pub struct Mailbox {
    memory: GuestMemoryMmap,
    header: u64,
    pages: Vec<u64>,
    pub written: Vec<Range<u64>>,
}

/// `open` has checked that each page is RAM.
const IN_RAM: &str = "the mailbox is in RAM";

impl Mailbox {
    /// Gives `None` unless the header and all the pages that it lists are RAM.
    pub fn open(memory: &GuestMemoryMmap, frame: u64) -> Option<Self> {
        let page = |frame: u64| {
            let address = frame.checked_mul(PAGE as u64)?;
            memory.read_slice(&mut [0; PAGE], GuestAddress(address)).ok().map(|()| address)
        };
        let header = page(frame)?;
        let list = GuestAddress(header + offset_of!(Header, frames) as u64);
        let frames: [u64; DATA_PAGES] = memory.read_obj(list).ok()?;
        let pages = frames.into_iter().map(page).collect::<Option<_>>()?;
        Some(Self { memory: memory.clone(), header, pages, written: Vec::new() })
    }

    fn field(&self, offset: usize) -> GuestAddress {
        GuestAddress(self.header + offset as u64)
    }

    /// Gives `None` if there is no request, as when stray console output has rung the bell.
    pub fn read(&self) -> Option<Message> {
        let kind = self.memory.load(self.field(offset_of!(Header, kind)), SeqCst).expect(IN_RAM);
        let request = Request::from_code(kind)?;
        let length: u32 =
            self.memory.read_obj(self.field(offset_of!(Header, length))).expect(IN_RAM);
        let values = self.memory.read_obj(self.field(offset_of!(Header, values))).expect(IN_RAM);
        let mut data = vec![0; CAPACITY.min(length as usize)];
        for (chunk, &page) in data.chunks_mut(PAGE).zip(&self.pages) {
            self.memory.read_slice(chunk, GuestAddress(page)).expect(IN_RAM);
        }
        Some(Message { request, values, data })
    }

    pub fn write(&mut self, Answer { reply, values, data }: Answer) {
        for (chunk, &page) in data.chunks(PAGE).zip(&self.pages) {
            self.memory.write_slice(chunk, GuestAddress(page)).expect(IN_RAM);
            self.written.push(page..page + chunk.len() as u64);
        }
        let length = data.len() as u32;
        self.memory.write_obj(length, self.field(offset_of!(Header, length))).expect(IN_RAM);
        self.memory.write_obj(values, self.field(offset_of!(Header, values))).expect(IN_RAM);
        self.memory
            .store(reply as u32, self.field(offset_of!(Header, kind)), SeqCst)
            .expect(IN_RAM);
        self.written.push(self.header..self.field(offset_of!(Header, frames)).0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_page() -> GuestMemoryMmap {
        GuestMemoryMmap::from_ranges(&[(GuestAddress(0), PAGE)]).unwrap()
    }

    #[test]
    fn frames_outside_ram_are_refused() {
        let memory = one_page();
        assert!(Mailbox::open(&memory, 1).is_none());
        assert!(Mailbox::open(&memory, u64::MAX).is_none());
        memory.write_obj(1u64, GuestAddress(offset_of!(Header, frames) as u64)).unwrap();
        assert!(Mailbox::open(&memory, 0).is_none());
    }

    #[test]
    fn a_request_is_bounded_and_is_read_only_until_answered() {
        let memory = one_page();
        let mut mailbox = Mailbox::open(&memory, 0).unwrap();
        memory.write_obj([Request::Output as u32, u32::MAX], GuestAddress(0)).unwrap();
        assert_eq!(mailbox.read().unwrap().data.len(), CAPACITY);
        mailbox.write(Reply::Done.into());
        assert!(mailbox.read().is_none());
    }
}
