//! An interrupt on its way to local APICs.
//!
//! The ICR, a redirection entry and an LVT entry share the layout of their low bits.

use x86::apic::Message as Bits;

const DELIVERY_SHIFT: u32 = Bits::DELIVERY_MODE.0.trailing_zeros();
const LOGICAL: u32 = Bits::LOGICAL.0;
const ASSERT: u32 = Bits::ASSERT.0;
pub const LEVEL_TRIGGERED: u32 = Bits::LEVEL_TRIGGERED.0;
pub const MASKED: u32 = Bits::MASKED.0;
const SHORTHAND_SHIFT: u32 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Fixed,
    LowestPriority,
    Nmi,
    Init,
    StartUp,
    /// SMI, ExtINT, INIT de-assert or a reserved mode.
    Ignored,
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Physical(u8),
    Logical(u8),
    /// The shorthands, which name the sending CPU by its number.
    Only(u8),
    AllBut(u8),
    All,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub destination: Destination,
    pub delivery: Delivery,
    pub vector: u8,
    pub level_triggered: bool,
}

impl Message {
    /// An edge-triggered message with the vector and delivery mode in `bits`.
    pub fn new(bits: u32, destination: Destination) -> Self {
        let delivery = match bits >> DELIVERY_SHIFT & 0b111 {
            0b000 => Delivery::Fixed,
            0b001 => Delivery::LowestPriority,
            0b100 => Delivery::Nmi,
            0b101 => Delivery::Init,
            0b110 => Delivery::StartUp,
            _ => Delivery::Ignored,
        };
        Self { destination, delivery, vector: bits as u8, level_triggered: false }
    }

    pub fn from_icr([low, high]: [u32; 2], sender: u8) -> Self {
        let destination = match low >> SHORTHAND_SHIFT & 0b11 {
            0b00 => addressed(low & LOGICAL != 0, (high >> 24) as u8),
            0b01 => Destination::Only(sender),
            0b10 => Destination::All,
            _ => Destination::AllBut(sender),
        };
        let mut message = Self::new(low, destination);
        if message.delivery == Delivery::Init && low & (LEVEL_TRIGGERED | ASSERT) == LEVEL_TRIGGERED
        {
            message.delivery = Delivery::Ignored;
        }
        message
    }

    pub fn from_redirection([low, high]: [u32; 2]) -> Self {
        let destination = addressed(low & LOGICAL != 0, (high >> 24) as u8);
        Self { level_triggered: low & LEVEL_TRIGGERED != 0, ..Self::new(low, destination) }
    }
}

fn addressed(logical: bool, id: u8) -> Destination {
    match (logical, id) {
        (_, u8::MAX) => Destination::All,
        (true, _) => Destination::Logical(id),
        (false, _) => Destination::Physical(id),
    }
}
