//! A random machine that is sound enough to run for a while: most of each table is what a kernel
//! would write, and the rest is anything at all.

use std::ops::Range;

use fastrand::Rng;
use x86::{
    Attributes, Cr0, Cr4, DescriptorTable, Dr7, Efer, Features, Gpr, Rflags, Segment, Sreg, State,
    Xcr0,
};

use crate::program;

/// All of it lies within a real-mode segment.
const RAM_SIZE: usize = 0x1_0000;
const PAGE: u64 = 0x1000;
const CODE: Range<u64> = 0x1000..0x3000;
const STACKS: Range<u64> = 0x6000..0x9000;
const IDT: u64 = 0xA000;
const GDT: u64 = 0xB000;
const TSS: u64 = 0xB800;
/// Four tables, of which the last maps pages.
const PAGE_TABLES: u64 = 0xC000;

/// The GDT has a code and a data segment for each ring, then random descriptors.
const SOUND_DESCRIPTORS: u64 = 9;
const DESCRIPTORS: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Paging {
    Off,
    Legacy,
    Pae,
    Long,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mode {
    pub protected: bool,
    paging: Paging,
    pub bitness: u32,
}

impl Mode {
    pub const ALL: [Self; 12] = [
        Self { protected: false, paging: Paging::Off, bitness: 16 },
        Self::protected(Paging::Off, 16),
        Self::protected(Paging::Off, 32),
        Self::protected(Paging::Legacy, 16),
        Self::protected(Paging::Legacy, 32),
        Self::protected(Paging::Pae, 16),
        Self::protected(Paging::Pae, 32),
        Self::protected(Paging::Long, 16),
        Self::protected(Paging::Long, 32),
        Self::protected(Paging::Long, 64),
        Self::protected(Paging::Long, 64),
        Self::protected(Paging::Long, 64),
    ];

    const fn protected(paging: Paging, bitness: u32) -> Self {
        Self { protected: true, paging, bitness }
    }

    pub fn of(State { system, .. }: &State) -> Self {
        let paging = match () {
            () if system.efer.has(Efer::LMA) => Paging::Long,
            () if !system.cr0.has(Cr0::PG) => Paging::Off,
            () if system.cr4.has(Cr4::PAE) => Paging::Pae,
            () => Paging::Legacy,
        };
        // The L and D bits.
        let bitness = match system.segments[Sreg::CS].attributes.0 >> 13 & 3 {
            1 if paging == Paging::Long => 64,
            0 | 1 => 16,
            _ => 32,
        };
        Self { protected: system.cr0.has(Cr0::PE), paging, bitness }
    }

    fn is_long(self) -> bool {
        self.paging == Paging::Long
    }
}

/// Mostly an address in RAM, or a selector, and otherwise something near an edge.
pub fn value(rng: &mut Rng) -> u64 {
    let near = rng.i64(-16..16) as u64;
    match rng.u8(..16) {
        0 => rng.u64(..),
        1 => near.wrapping_add(1u64.unbounded_shl(rng.choice([16, 31, 32, 47, 63, 64]).unwrap())),
        2 | 3 => rng.u64(..8 * DESCRIPTORS),
        4 => rng.u64(CODE),
        5 => near.wrapping_add(PAGE * rng.u64(..=RAM_SIZE as u64 / PAGE)),
        // EFER and the other MSRs that the CPU holds.
        6 => rng.choice([0xC000_0080, 0xC000_0100, 0x174]).unwrap() + rng.u64(..5),
        _ => rng.u64(CODE.end..STACKS.start),
    }
}

/// All that the CPU has, if the host is able to run that.
pub fn most_features() -> Features {
    let able = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    if able { softcpu::IMPLEMENTED } else { Features::V2 }
}

/// Half a vector register: random bits, or numbers that are special in either precision.
pub fn vector(rng: &mut Rng) -> u128 {
    let quadword = |rng: &mut Rng| match rng.u8(..8) {
        0 => value(rng),
        1 => rng.u64(..) | 0x7FF0_0000_7F80_0000,
        2 => f64::from(rng.i8(..)).to_bits(),
        _ => rng.u64(..),
    };
    u128::from(quadword(rng)) << 64 | u128::from(quadword(rng))
}

/// `sound`, with one bit flipped now and then.
fn worn(sound: u64, rng: &mut Rng) -> u64 {
    if rng.u8(..24) == 0 { sound ^ 1 << rng.u32(..64) } else { sound }
}

fn code_selector(ring: u64) -> u64 {
    8 + 16 * ring + ring
}

fn data_selector(ring: u64) -> u64 {
    code_selector(ring) + 8
}

fn flat_descriptor(code: bool, ring: u64, bitness: u32) -> u64 {
    let size = match bitness {
        64 if code => 0xA0,
        16 => 0x80,
        _ => 0xC0,
    };
    let access = if code { 0x9A } else { 0x92 } | ring << 5;
    0x000F_0000_0000_FFFF | size << 48 | access << 40
}

fn gate(selector: u64, access: u64, rng: &mut Rng) -> u64 {
    rng.u64(CODE) | selector << 16 | access << 40
}

/// A present descriptor of any type, which points into RAM.
fn any_descriptor(rng: &mut Rng) -> u64 {
    let access = 0x80 | rng.u64(..0x80);
    match rng.u8(..4) {
        0 => gate(code_selector(rng.u64(..4)), access & !0x10, rng) | rng.u64(..4) << 32,
        1 => rng.u64(..0x100) | TSS << 16 | (access & !0x10) << 40,
        2 => rng.u64(..=0xFFFF) | rng.u64(..0x100) << 16 | access << 40 | rng.u64(..0x100) << 48,
        _ => value(rng),
    }
}

struct Image(Vec<u8>);

impl Image {
    fn put(&mut self, at: u64, size: u64, value: u64) {
        self.0[at as usize..][..size as usize]
            .copy_from_slice(&value.to_le_bytes()[..size as usize]);
    }

    fn descriptor_tables(&mut self, mode: Mode, rng: &mut Rng) {
        let handler_bitness = if mode.is_long() { 64 } else { mode.bitness };
        for ring in 0..4 {
            let bitness = if ring == 0 { handler_bitness } else { mode.bitness };
            self.put(GDT + (code_selector(ring) & !7), 8, flat_descriptor(true, ring, bitness));
            self.put(GDT + (data_selector(ring) & !7), 8, flat_descriptor(false, ring, bitness));
        }
        for index in SOUND_DESCRIPTORS..DESCRIPTORS {
            self.put(GDT + 8 * index, 8, any_descriptor(rng));
        }
        // The stacks of the inner rings and, in long mode, the interrupt stacks.
        for slot in 0..11 {
            let ss = if mode.is_long() { 0 } else { data_selector(slot % 4) << 32 };
            self.put(TSS + 4 + 8 * slot, 8, worn(ss | rng.u64(STACKS), rng));
        }
        self.put(TSS + 102, 2, rng.u64(..0x100));
        for vector in 0..256 {
            let access = rng
                .choice([0x8E, 0x8E, 0x8F, 0xEE, if mode.is_long() { 0xEF } else { 0x86 }])
                .unwrap();
            let stack = if rng.bool() { rng.u64(..8) << 32 } else { 0 };
            let gate = worn(gate(code_selector(0), access, rng) | stack, rng);
            match mode {
                Mode { protected: false, .. } => self.put(IDT + 4 * vector, 4, gate & 0xFFFF),
                Mode { paging: Paging::Long, .. } => {
                    self.put(IDT + 16 * vector, 8, gate);
                    self.put(IDT + 16 * vector + 8, 8, worn(0, rng));
                }
                _ => self.put(IDT + 8 * vector, 8, gate),
            }
        }
    }

    /// RAM is mapped to itself, and again and again all over the address space.
    fn page_tables(&mut self, mode: Mode, rng: &mut Rng) {
        const OPEN: u64 = 7;
        const LARGE: u64 = 1 << 7;
        let size = if mode.paging == Paging::Legacy { 4 } else { 8 };
        for level in 0..4 {
            let table = PAGE_TABLES + level * PAGE;
            for index in 0..PAGE / size {
                let page = index * PAGE % RAM_SIZE as u64;
                let entry = match level {
                    1 if mode.paging == Paging::Pae => (table + PAGE) | 1,
                    3 if index * PAGE < RAM_SIZE as u64 => worn(page | OPEN, rng),
                    3 => worn(page | rng.u64(..0x200) | 1, rng),
                    _ if index == 0 && level == 2 && rng.u8(..4) == 0 => LARGE | OPEN,
                    _ if index == 0 => (table + PAGE) | OPEN,
                    _ if rng.u8(..4) == 0 => value(rng),
                    _ => rng.choice([table + PAGE, table, LARGE]).unwrap() | OPEN,
                };
                self.put(table + size * index, size, entry);
            }
        }
    }
}

/// The contents of RAM.
pub fn image(mode: Mode, rng: &mut Rng) -> Vec<u8> {
    let mut image = Image(vec![0; RAM_SIZE]);
    let word = u64::from(mode.bitness / 8);
    for at in (0..PAGE_TABLES).step_by(word as usize) {
        image.put(at, word, value(rng));
    }
    // Exceptions in long mode are handled by 64-bit code, whatever these bytes were meant as.
    program::fill(&mut image.0[CODE.start as usize..CODE.end as usize], mode.bitness, rng);
    image.descriptor_tables(mode, rng);
    image.page_tables(mode, rng);
    image.0
}

/// A state in any ring of the mode, which a guest could have reached.
pub fn state(mode: Mode, rng: &mut Rng) -> State {
    let mut state = State::reset();
    state.gpr = state.gpr.map(|_| value(rng));
    state.gpr[Gpr::RSP] = rng.u64(STACKS);
    state.rip = rng.u64(CODE);
    state.fpu.ymm = [0; 16].map(|_| [vector(rng), vector(rng)]);
    // Each bit one time in eight.
    let mut some = |bits: u64| bits & rng.u64(..) & rng.u64(..) & rng.u64(..);
    state.rflags |= Rflags(some(
        (Rflags::STATUS | Rflags::TF | Rflags::DF | Rflags::IOPL | Rflags::NT | Rflags::AC).0,
    ));
    state.rflags |= Rflags::IF & !Rflags(some(Rflags::IF.0));
    state.rflags |= Rflags(some((Rflags::VM | Rflags::VIF | Rflags::VIP).0));
    state.fpu.mxcsr ^= some(0xFFFF) as u32;
    state.fpu.control ^= some(0x0F3F) as u16;
    let system = &mut state.system;
    system.cr0 = Cr0::ET | Cr0::NE | Cr0(some((Cr0::MP | Cr0::EM | Cr0::TS | Cr0::WP | Cr0::AM).0));
    system.cr4 = Cr4::OSFXSR
        ^ Cr4(some(
            (Cr4::TSD | Cr4::DE | Cr4::PSE | Cr4::PGE | Cr4::PCE | Cr4::OSFXSR | Cr4::OSXMMEXCPT).0,
        ));
    system.cr4 |= (Cr4::VME | Cr4::PVI) & !Cr4(some(u64::MAX));
    system.cr4 |= (Cr4::OSXSAVE | Cr4::FSGSBASE) & !Cr4(some(u64::MAX));
    system.xcr0 = Xcr0::X87 | Xcr0::SSE | Xcr0::AVX & !Xcr0(some(u64::MAX));
    system.efer = (Efer::SCE | Efer::NXE) ^ Efer(some((Efer::SCE | Efer::NXE).0));
    system.dr7 |= Dr7(some(0xFF) & some(0xFF) | some(0xFFFF_0000));
    system.fmask = some(0xFFFF_FFFF);
    system.dr = system.dr.map(|_| value(rng));
    system.star = code_selector(0) << 32 | code_selector(rng.u64(..4)) << 48;
    (system.lstar, system.cstar, system.sysenter_eip) =
        (rng.u64(CODE), rng.u64(CODE), rng.u64(CODE));
    (system.sysenter_cs, system.sysenter_esp) = (code_selector(0), rng.u64(STACKS));
    system.gdtr = DescriptorTable { base: GDT, limit: 8 * DESCRIPTORS as u16 - 1 };
    system.idtr = DescriptorTable { base: IDT, limit: 0xFFF };
    system.tr = Segment { selector: 0, base: TSS, limit: 0x1FF, attributes: Attributes(0x8B) };
    system.ldtr = Segment { selector: 0, base: GDT + 8, limit: 0x7F, attributes: Attributes(0x82) };
    system.segments[Sreg::CS] = Segment { selector: 0, base: 0, ..system.segments[Sreg::CS] };
    if mode.protected {
        system.cr0 |= Cr0::PE;
        let ring = rng.choice([0, 0, 0, 1, 2, 3, 3, 3]).unwrap();
        let load = |selector: u64, code| {
            Segment::from_descriptor(selector as u16, flat_descriptor(code, ring, mode.bitness))
        };
        system.segments = [load(data_selector(ring), false); 6];
        system.segments[Sreg::CS] = load(code_selector(ring), true);
    }
    let (levels, pae, long) = match mode.paging {
        Paging::Off => return state,
        Paging::Legacy => (2, Cr4::NONE, Efer::NONE),
        Paging::Pae => (3, Cr4::PAE, Efer::NONE),
        Paging::Long => (4, Cr4::PAE, Efer::LME | Efer::LMA),
    };
    system.cr0 |= Cr0::PG;
    system.cr3 = PAGE_TABLES + (4 - levels) * PAGE;
    system.cr4 |= pae;
    system.efer |= long;
    state
}
