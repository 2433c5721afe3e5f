//! Guest registers and addresses, as host code gets at them.

use x86::Gpr::RSP;
use x86::Sreg;

use super::builder::Builder;
use super::encode::{Binary, Rm, Sum};
use super::item::Item;
use super::layout::{self, HOST_REGISTERS, R11, RAX};
use crate::arch::{RIP, ZERO};

/// How a linear address is made from the guest's registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address {
    /// As in an `Op`, but RIP stands for the start of the page.
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub displacement: i64,
    /// In bytes.
    pub size: u8,
    /// FS or GS, in 64-bit code.
    pub segment: Option<Sreg>,
    /// A register and its size, whose value moves the address as BT's second operand does.
    pub bit_offset: Option<(u8, u8)>,
}

impl Address {
    /// That of the memory operand.
    pub fn of(Item { instruction, op, .. }: &Item) -> Self {
        let from = if usize::from(op.base) == RIP { instruction.next_ip() as i64 } else { 0 };
        Self {
            base: op.base,
            index: op.index,
            scale: op.scale,
            displacement: from + i64::from(op.displacement),
            size: op.address_size,
            segment: Some(op.segment).filter(|segment| segment.keeps_base()),
            bit_offset: None,
        }
    }

    pub fn based(base: u8, displacement: i64, size: usize) -> Self {
        let (index, size) = (ZERO as u8, size as u8);
        Self { base, index, scale: 0, displacement, size, segment: None, bit_offset: None }
    }

    /// A bit for each of its registers.
    pub fn registers(&self) -> u16 {
        (1u32 << self.base | 1 << self.index) as u16
    }

    /// How far this lies beyond `other`, if the registers cannot change that while both are in one
    /// page.
    pub fn distance_from(&self, other: &Self) -> Option<i64> {
        let wraps_within_page = self.segment.is_some() && self.size != 8;
        (*other == Self { displacement: other.displacement, ..*self }
            && self.bit_offset.is_none()
            && !wraps_within_page)
            .then(|| self.displacement - other.displacement)
    }
}

/// Where a guest register is.
pub(super) fn home(guest: u8) -> Rm {
    let spilled = || Rm::Core(layout::spilled(guest).into());
    HOST_REGISTERS[usize::from(guest)].map_or_else(spilled, Rm::Register)
}

/// All of these but [`Builder::linear_address`] keep the flags.
impl Builder {
    /// The bytes in an address, and in a word of the stack.
    pub fn word(&self) -> usize {
        usize::from(self.variant.bitness()) / 8
    }

    pub fn on_stack(&self, displacement: i64) -> Address {
        Address::based(RSP as u8, displacement, self.word())
    }

    /// The host register that has a guest register, which is `scratch` if it must be loaded.
    pub fn read_register(&mut self, guest: u8, scratch: u8) -> u8 {
        HOST_REGISTERS[usize::from(guest)].unwrap_or_else(|| {
            self.code.onto_register(Binary::Mov, 8, scratch, home(guest));
            scratch
        })
    }

    /// Sets all 64 bits of a guest register from a host register.
    pub fn write_register(&mut self, guest: u8, from: u8) {
        self.code.with_register(Binary::Mov, 8, home(guest), from);
    }

    /// Puts in a host register the linear address at an offset from the start of this page.
    pub fn address_in_page(&mut self, host: u8, offset: u64) {
        self.offset_in_page(host, offset as i64, self.word());
    }

    fn offset_in_page(&mut self, host: u8, offset: i64, size: usize) {
        let base = self.page_base();
        emit!(self.code ; mov Rq(host), [r15 + base]);
        self.add_constant(host, host, offset, size);
    }

    /// The constant is within a few GiB of zero.
    pub fn add_constant(&mut self, host: u8, from: u8, constant: i64, size: usize) {
        let part = constant.clamp(i32::MIN.into(), i32::MAX.into());
        self.code.lea(size, host, Sum::of(from, part as i32));
        if part != constant {
            self.add_constant(host, host, constant - part, size);
        }
    }

    /// Puts an effective address in a host register, in 4 or 8 bytes. Uses R11 only if its base and
    /// its index are both spilled, or `host` is one of them.
    pub fn effective_address(&mut self, address: &Address, host: u8, size: usize) {
        let size = size.min(address.size.into());
        if usize::from(address.base) == RIP {
            return self.offset_in_page(host, address.displacement, size);
        }
        let mut scratch = [host, R11].into_iter().skip(self.names_host(address, host).into());
        let [base, index] = [address.base, address.index].map(|guest| {
            let resident = *HOST_REGISTERS.get(usize::from(guest))?;
            resident.or_else(|| Some(self.read_register(guest, scratch.next()?)))
        });
        let displacement = address.displacement as i32;
        self.code.lea(size, host, Sum { base, index, scale: address.scale, displacement });
    }

    fn names_host(&self, address: &Address, host: u8) -> bool {
        let is_it = |guest: u8| HOST_REGISTERS.get(usize::from(guest)) == Some(&Some(host));
        is_it(address.base) || is_it(address.index)
    }

    /// Puts a linear address in RAX. May use R11.
    pub fn linear_address(&mut self, address: &Address) {
        self.effective_address(address, RAX, 8);
        if let Some((guest, size)) = address.bit_offset {
            match size {
                8 => self.code.onto_register(Binary::Mov, 8, R11, home(guest)),
                _ => self.code.widen(true, 8, R11, 4, home(guest)),
            }
            let scale = size.ilog2() as u8;
            emit!(self.code ; sar r11, 3 + scale as i8);
            let sum = Sum { index: Some(R11), scale, ..Sum::of(RAX, 0) };
            self.code.lea(address.size.into(), RAX, sum);
        }
        if let Some(segment) = address.segment {
            emit!(self.code ; add rax, [r15 + layout::segment_base(segment)]);
        }
    }
}
