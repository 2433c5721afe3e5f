//! vmm's end of the mailbox in init's memory. Every address and length in it is the guest's word.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use firmware::protocol::{self, CAPACITY, DATA_PAGES, Header, PAGE, Reply, Request, Values};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use crate::dma::{Dma, Slice};

pub struct Message {
    pub request: Request,
    pub values: Values,
    pub data: Vec<u8>,
}

pub struct Answer {
    pub reply: Reply,
    pub values: Values,
    /// How much data has been put in the mailbox.
    pub length: usize,
}

impl Answer {
    pub fn new(reply: Reply, values: &[u64]) -> Self {
        Self { reply, values: protocol::values(values), length: 0 }
    }
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::new(reply, &[])
    }
}

pub struct Mailbox {
    memory: Dma,
    header: u64,
    /// The data pages, with neighbours joined.
    runs: Vec<Range<u64>>,
}

/// `open` has checked that each page is RAM.
const IN_RAM: &str = "the mailbox is in RAM";

fn slice<'a>(memory: &'a Dma, range: &Range<u64>) -> Option<Slice<'a>> {
    memory.get_slice(GuestAddress(range.start), (range.end - range.start) as usize).ok()
}

impl Mailbox {
    /// Gives `None` unless the header and all the pages that it lists are RAM.
    pub fn open(memory: &Dma, frame: u64) -> Option<Self> {
        let page = |frame: u64| {
            let start = frame.checked_mul(PAGE as u64)?;
            Some(start..start.checked_add(PAGE as u64)?)
                .filter(|page| slice(memory, page).is_some())
        };
        let header = page(frame)?.start;
        let mut runs = Vec::<Range<u64>>::new();
        for index in 0..DATA_PAGES {
            let entry = header + (offset_of!(Header, frames) + index * size_of::<u64>()) as u64;
            let page = page(memory.read_obj(GuestAddress(entry)).ok()?)?;
            match runs.last_mut() {
                Some(run)
                    if run.end == page.start && slice(memory, &(run.start..page.end)).is_some() =>
                {
                    run.end = page.end;
                }
                _ => runs.push(page),
            }
        }
        Some(Self { memory: memory.clone(), header, runs })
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
        let mut filled = 0;
        for run in &self.runs {
            filled += slice(&self.memory, run).expect(IN_RAM).copy_to(&mut data[filled..]);
        }
        Some(Message { request, values, data })
    }

    /// Has `read` fill the data pages until it gives nothing, and returns how much it gave.
    pub fn fill<E>(&mut self, mut read: impl FnMut(Slice) -> Result<usize, E>) -> Result<usize, E> {
        let mut length = 0;
        for run in &self.runs {
            let mut rest = run.clone();
            while !rest.is_empty() {
                let count = read(slice(&self.memory, &rest).expect(IN_RAM))?;
                if count == 0 {
                    return Ok(length);
                }
                rest.start += count as u64;
                length += count;
            }
        }
        Ok(length)
    }

    /// Returns whether init must be woken to see it.
    pub fn write(&mut self, Answer { reply, values, length }: Answer) -> bool {
        self.memory.write_obj(length as u32, self.field(offset_of!(Header, length))).expect(IN_RAM);
        self.memory.write_obj(values, self.field(offset_of!(Header, values))).expect(IN_RAM);
        self.memory
            .store(reply as u32, self.field(offset_of!(Header, kind)), SeqCst)
            .expect(IN_RAM);
        let asleep = self.field(offset_of!(Header, asleep));
        self.memory.load::<u64>(asleep, SeqCst).expect(IN_RAM) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_page() -> Dma {
        Dma::new(&vm_memory::GuestMemoryMmap::from_ranges(&[(GuestAddress(0), PAGE)]).unwrap())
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
