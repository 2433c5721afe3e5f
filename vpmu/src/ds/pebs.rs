//! Processor event-based sampling: record formats 0 to 4.
//!
//! A record describes the very instruction that overflowed the counter, with the registers as
//! it left them. The manual promises that only of its reduced-skid events: for the others it arms
//! PEBS at the overflow and records the next event, which Linux then fails to count.

use super::{Buffer, Descriptor, FIELD, Loss, read_fields};
use crate::counter::CounterId;
use crate::cpu::{Guest, Registers};
use crate::lbr::{Entry, Lbr};
use crate::model::PebsFormat;
use crate::registers::PebsDataCfg;
use crate::uarch::{Level, Served, Translation};

/// Where the counters' reset values begin in the management area, in [`CounterId::index`] order.
const RESET_VALUES: u64 = 0x40;
/// Formats 0 to 3 hold RAX, RBX, RCX, RDX, RSI, RDI, RBP and RSP: these registers by encoding.
const LEGACY_ORDER: [usize; 8] = [0, 3, 1, 2, 6, 7, 5, 4];
const RECORD_SIZE_SHIFT: u32 = 48;
const NO_TSX: u64 = 0;

/// The data address, source and latency fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryInfo([u64; 3]);

impl MemoryInfo {
    /// Or of a store, for the event that samples their latencies.
    pub fn of_load(load: &Served) -> Self {
        const STLB_MISS: u64 = 1 << 4;
        let source = match load.level {
            // Linux's pebs_data_source has this as a snoop that hit a modified line.
            _ if load.is_modified => 0x7,
            Level::L1 => 0x1,
            Level::L2 => 0x3,
            Level::Llc => 0x4,
            Level::Ram => 0xA,
        };
        let walked = load.translation == Translation::Walk;
        Self([load.linear, source | if walked { STLB_MISS } else { 0 }, load.latency])
    }

    pub fn of_store(store: &Served) -> Self {
        let l1_hit = store.level == Level::L1;
        Self([store.linear, l1_hit.into(), 0])
    }

    /// Splits the latency field into the instruction's latency and the cache's. The instruction is
    /// taken to need one cycle more than its access.
    pub fn with_instruction_latency(self) -> Self {
        let Self([address, source, latency]) = self;
        let field = |cycles: u64| cycles.min(u16::MAX.into());
        let split = if latency == 0 { 0 } else { field(latency) << 32 | field(latency + 1) };
        Self([address, source, split])
    }
}

/// Everything that goes into one record.
pub struct Sample<'a> {
    pub format: PebsFormat,
    /// The groups of an adaptive record.
    pub groups: PebsDataCfg,
    pub counter: CounterId,
    pub eventing_ip: u64,
    pub registers: Registers,
    pub memory: MemoryInfo,
    pub lbr: &'a Lbr,
}

/// What came of writing a record.
pub struct Written {
    pub reached_threshold: bool,
    /// The value from which the counter goes on.
    pub reset: u64,
}

impl Sample<'_> {
    pub fn write(&self, guest: &mut impl Guest, area: u64) -> Result<Written, Loss> {
        let mut buffer = Descriptor::read(guest, area, Buffer::Pebs)?;
        let [reset] = read_fields(guest, area, RESET_VALUES + FIELD * self.counter.index() as u64)?;
        let fields = match self.format {
            PebsFormat::Adaptive => self.adaptive_fields(),
            _ => self.legacy_fields(),
        };
        let record: Vec<u8> = fields.into_iter().flat_map(u64::to_le_bytes).collect();
        if buffer.room(record.len()) == 0 {
            return Err(Loss::Full);
        }
        Ok(Written { reached_threshold: buffer.append(guest, &record)?, reset })
    }

    /// The general registers that the running code can see, and zero for the rest.
    fn gprs(&self) -> [u64; 16] {
        let Registers { gprs, code_64, .. } = self.registers;
        if code_64 {
            return gprs;
        }
        std::array::from_fn(|n| if n < 8 { u64::from(gprs[n] as u32) } else { 0 })
    }

    fn legacy_fields(&self) -> Vec<u64> {
        let gprs = self.gprs();
        let mut fields = vec![self.registers.rflags, self.registers.rip];
        fields.extend(LEGACY_ORDER.map(|n| gprs[n]));
        fields.extend(&gprs[8..]);
        if self.format >= PebsFormat::LoadLatency {
            fields.push(self.counter.bit());
            fields.extend(self.memory.0);
        }
        if self.format >= PebsFormat::EventingIp {
            fields.extend([self.eventing_ip, NO_TSX]);
        }
        if self.format >= PebsFormat::Tsc {
            fields.push(self.registers.tsc);
        }
        fields
    }

    fn adaptive_fields(&self) -> Vec<u64> {
        let Self { groups, registers, .. } = self;
        let mut fields =
            vec![groups.into_bits(), self.eventing_ip, self.counter.bit(), registers.tsc];
        if groups.memory_info() {
            fields.extend(self.memory.0);
            fields.push(NO_TSX);
        }
        if groups.gprs() {
            fields.extend([registers.rflags, registers.rip]);
            fields.extend(self.gprs());
        }
        if groups.xmms() {
            fields.extend(registers.xmm.iter().flat_map(|&xmm| [xmm as u64, (xmm >> 64) as u64]));
        }
        if groups.lbrs() {
            let entries = self.lbr.newest_first().chain(std::iter::repeat(Entry::default()));
            let wanted = entries.take(usize::from(groups.lbr_entries()) + 1);
            fields.extend(wanted.flat_map(|entry| [entry.from, entry.to, entry.info]));
        }
        fields[0] |= (fields.len() as u64 * FIELD) << RECORD_SIZE_SHIFT;
        fields
    }
}
