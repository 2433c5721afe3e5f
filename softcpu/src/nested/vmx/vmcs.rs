//! The VMCS. All of it lives in its region of RAM, with eight bytes for each field.

use std::ops::RangeInclusive;

use x86::nested::Interruption;
use x86::vmx::{EntryControls, ExitControls, Field, PinControls, ProcessorControls, UNUSABLE};
use x86::{Attributes, Physical, Segment};

use crate::memory::Ram;

/// It changes with the layout.
pub(super) const REVISION: u32 = 1;
pub(super) const HIGHEST_INDEX: usize = Field::PREEMPTION_TIMER.index();

/// Offsets in the region. The first four bytes have the revision.
const ABORT_INDICATOR: u64 = 4;
const LAUNCHED: u64 = 8;
const FIRST_FIELD: u64 = 16;
/// Four widths of four kinds.
const SLOTS: usize = 16 * (HIGHEST_INDEX + 1);

/// Those that belong to no missing feature.
const SUPPORTED: [RangeInclusive<Field>; 18] = [
    Field::VPID..=Field::VPID,
    Field::GUEST_ES_SELECTOR..=Field::GUEST_TR_SELECTOR,
    Field::HOST_ES_SELECTOR..=Field::HOST_TR_SELECTOR,
    Field::IO_BITMAP_A..=Field::EXECUTIVE_VMCS_POINTER,
    Field::TSC_OFFSET..=Field::TSC_OFFSET,
    Field::EPT_POINTER..=Field::EPT_POINTER,
    Field::GUEST_PHYSICAL_ADDRESS..=Field::GUEST_PHYSICAL_ADDRESS,
    Field::LINK_POINTER..=Field::GUEST_PDPTE3,
    Field::HOST_PAT..=Field::HOST_PERF_GLOBAL_CTRL,
    Field::PIN_CONTROLS..=Field::ENTRY_INSTRUCTION_LENGTH,
    Field::SECONDARY_CONTROLS..=Field::SECONDARY_CONTROLS,
    Field::INSTRUCTION_ERROR..=Field::EXIT_INSTRUCTION_INFORMATION,
    Field::GUEST_ES_LIMIT..=Field::PREEMPTION_TIMER,
    Field::HOST_SYSENTER_CS..=Field::HOST_SYSENTER_CS,
    Field::CR0_MASK..=Field::CR4_READ_SHADOW,
    Field::EXIT_QUALIFICATION..=Field::GUEST_LINEAR_ADDRESS,
    Field::GUEST_CR0..=Field::GUEST_SYSENTER_EIP,
    Field::HOST_CR0..=Field::HOST_RIP,
];

fn slot(field: Field) -> usize {
    (4 * field.width() + field.kind()) * (HIGHEST_INDEX + 1) + field.index()
}

fn place(region: Physical, field: Field) -> Physical {
    region.page() + FIRST_FIELD + 8 * slot(field) as u64
}

/// A copy of all the fields, for a crossing.
pub(crate) struct Vmcs {
    pub region: Physical,
    fields: [[u8; 8]; SLOTS],
}

/// Single accesses to a region.
impl Vmcs {
    /// The field that an encoding names, and 32 if it names only the upper half.
    pub fn decode(encoding: u64) -> Option<(Field, u32)> {
        let encoding = u16::try_from(encoding).ok()?;
        let (field, is_high) = (Field(encoding & !1), encoding & 1 != 0);
        let is_supported = SUPPORTED.iter().any(|range| range.contains(&field));
        (is_supported && (!is_high || field.width() == 1))
            .then_some((field, 32 * u32::from(is_high)))
    }

    pub fn read_field(ram: &Ram, region: Physical, field: Field) -> u64 {
        ram.read_u64(place(region, field)) & field.mask()
    }

    pub fn write_field(ram: &mut Ram, region: Physical, field: Field, value: u64) {
        ram.write(place(region, field), &value.to_le_bytes());
    }

    pub fn has_revision(ram: &Ram, region: Physical) -> bool {
        ram.read_u64(region.page()) as u32 == REVISION
    }

    pub fn is_launched(ram: &Ram, region: Physical) -> bool {
        ram.read_u64(region.page() + LAUNCHED) != 0
    }

    pub fn set_launched(ram: &mut Ram, region: Physical, is_launched: bool) {
        ram.write(region.page() + LAUNCHED, &u64::from(is_launched).to_le_bytes());
    }

    pub(super) fn note_abort(&self, ram: &mut Ram, indicator: u32) {
        ram.write(self.region + ABORT_INDICATOR, &indicator.to_le_bytes());
    }
}

impl Vmcs {
    pub(super) fn read(ram: &Ram, region: Physical) -> Self {
        let mut vmcs = Self { region: region.page(), fields: [[0; 8]; SLOTS] };
        ram.read(vmcs.region + FIRST_FIELD, vmcs.fields.as_flattened_mut());
        vmcs
    }

    pub(super) fn write_back(&self, ram: &mut Ram) {
        ram.write(self.region + FIRST_FIELD, self.fields.as_flattened());
    }

    pub(super) fn get(&self, field: Field) -> u64 {
        u64::from_le_bytes(self.fields[slot(field)]) & field.mask()
    }

    pub(super) fn set(&mut self, field: Field, value: u64) {
        self.fields[slot(field)] = value.to_le_bytes();
    }

    pub(super) fn pin_controls(&self) -> PinControls {
        PinControls(self.get(Field::PIN_CONTROLS) as u32)
    }

    pub(super) fn processor_controls(&self) -> ProcessorControls {
        let primary = ProcessorControls(self.get(Field::PRIMARY_CONTROLS));
        let secondary = ProcessorControls(self.get(Field::SECONDARY_CONTROLS) << 32);
        primary | secondary.when(primary.has(ProcessorControls::SECONDARY_CONTROLS))
    }

    pub(super) fn exit_controls(&self) -> ExitControls {
        ExitControls(self.get(Field::EXIT_CONTROLS) as u32)
    }

    pub(super) fn entry_controls(&self) -> EntryControls {
        EntryControls(self.get(Field::ENTRY_CONTROLS) as u32)
    }

    pub(super) fn injection(&self) -> Option<Interruption> {
        let [information, code] = [0, 1].map(|n| self.get(Field::ENTRY_INTERRUPTION.nth(n)));
        Some(Interruption(code << 32 | information)).filter(|event| event.is_valid())
    }

    /// With its error code.
    pub(super) fn set_interruption(&mut self, field: Field, event: Interruption) {
        self.set(field, event.0);
        self.set(field.nth(1), event.0 >> 32);
    }

    pub(super) fn rights(&self, segment: usize) -> u64 {
        self.get(Field::GUEST_ES_RIGHTS.nth(segment))
    }

    pub(super) fn is_usable(&self, segment: usize) -> bool {
        self.rights(segment) & UNUSABLE == 0
    }

    /// One of the guest's, whether or not it is usable.
    pub(super) fn segment(&self, number: usize) -> Segment {
        Segment {
            selector: self.get(Field::GUEST_ES_SELECTOR.nth(number)) as u16,
            base: self.get(Field::GUEST_ES_BASE.nth(number)),
            limit: self.get(Field::GUEST_ES_LIMIT.nth(number)) as u32,
            attributes: Attributes(self.rights(number) as u16) & Attributes::DEFINED,
        }
    }

    pub(super) fn set_segment(&mut self, number: usize, segment: Segment) {
        let unusable = if segment.has(Attributes::P) { 0 } else { UNUSABLE };
        self.set(Field::GUEST_ES_SELECTOR.nth(number), segment.selector.into());
        self.set(Field::GUEST_ES_BASE.nth(number), segment.base);
        self.set(Field::GUEST_ES_LIMIT.nth(number), segment.limit.into());
        self.set(Field::GUEST_ES_RIGHTS.nth(number), u64::from(segment.attributes.0) | unusable);
    }
}
