//! The registers as gdb sees them: one list gives their description, their order and their values.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::LazyLock;

use gdbstub::arch::{Arch, RegId, Registers};
use x86::{Fpu, Sreg, State};

/// gdb takes one architecture for a whole session, so 16-bit and 32-bit code get these too.
pub enum X86_64 {}

impl Arch for X86_64 {
    type Usize = u64;
    type Registers = Image;
    type BreakpointKind = usize;
    type RegId = Place;

    fn target_description_xml() -> Option<&'static str> {
        static XML: LazyLock<String> = LazyLock::new(describe);
        Some(&XML)
    }
}

/// The bytes of every register, in the order of [`each_register`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image(pub Vec<u8>);

/// Where one register is in an [`Image`].
#[derive(Debug)]
pub struct Place(pub Range<usize>);

impl RegId for Place {
    fn from_raw_id(number: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        let mut sizes = Vec::new();
        each_register(&mut State::reset(), &mut |register, value| {
            sizes.push(register.bits / 8);
            value
        });
        let (size, start) = (*sizes.get(number)?, sizes[..number].iter().sum());
        Some((Self(start..start + size), NonZeroUsize::new(size)))
    }
}

impl Registers for Image {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.apply_to(State::reset()).map_or(0, |state| state.rip)
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.0.iter().copied().map(Some).for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.into();
        Ok(())
    }
}

impl Image {
    pub fn of(mut state: State) -> Self {
        let mut image = Vec::new();
        each_register(&mut state, &mut |register, value| {
            image.extend(&value.to_le_bytes()[..register.bits / 8]);
            value
        });
        Self(image)
    }

    /// `None` if the image has the wrong size.
    pub fn apply_to(&self, mut state: State) -> Option<State> {
        let mut rest = Some(&self.0[..]);
        each_register(&mut state, &mut |register, _| {
            let (bytes, after) =
                rest.and_then(|rest| rest.split_at_checked(register.bits / 8)).unzip();
            rest = after;
            bytes.unwrap_or_default().iter().rfold(0, |value, &byte| value << 8 | u128::from(byte))
        });
        rest?.is_empty().then_some(state)
    }
}

/// gdb finds the first four by name, and expects exactly these registers in them.
const CORE: &str = "org.gnu.gdb.i386.core";
const SSE: &str = "org.gnu.gdb.i386.sse";
const SEGMENTS: &str = "org.gnu.gdb.i386.segments";
const AVX: &str = "org.gnu.gdb.i386.avx";
const SYSTEM: &str = "vmm.system";

/// Each type of flags, with the names of its bits from bit 0 on.
#[rustfmt::skip]
const FLAGS: [(&str, &str); 5] = [
    ("eflags", "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID"),
    ("mxcsr", "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM - - FZ"),
    ("cr0", "PE MP EM TS ET NE - - - - - - - - - - WP - AM - - - - - - - - - - NW CD PG"),
    ("cr4", "- - TSD DE PSE PAE MCE PGE PCE OSFXSR OSXMMEXCPT - - - - - FSGSBASE - OSXSAVE"),
    ("efer", "SCE - - - - - - - LME - LMA NXE"),
];

/// The views of an XMM register: each one's name, and the type and number of its elements.
const VECTORS: [(&str, &str, u8); 6] = [
    ("v4_float", "ieee_single", 4),
    ("v2_double", "ieee_double", 2),
    ("v16_int8", "int8", 16),
    ("v8_int16", "int16", 8),
    ("v4_int32", "int32", 4),
    ("v2_int64", "int64", 2),
];

struct Register<'a> {
    feature: &'static str,
    name: &'a str,
    bits: usize,
    /// One of gdb's own types, or of [`FLAGS`], or `vec128`.
    kind: &'static str,
}

/// Gives `visit` each register with its value, and stores what comes back.
fn each_register(state: &mut State, visit: &mut dyn FnMut(Register, u128) -> u128) {
    macro_rules! register {
        ($feature:expr, $name:expr, $bits:expr, $kind:expr, $place:expr) => {{
            let register = Register { feature: $feature, name: $name, bits: $bits, kind: $kind };
            $place = visit(register, $place.into()) as _;
        }};
    }
    let State { gpr, rip, rflags, system, fpu } = state;
    let named = ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp"];
    for (name, number) in named.into_iter().zip([0, 3, 1, 2, 6, 7, 5, 4]) {
        let kind = if matches!(name, "rbp" | "rsp") { "data_ptr" } else { "int64" };
        register!(CORE, name, 64, kind, gpr[number]);
    }
    for (number, value) in gpr.iter_mut().enumerate().skip(8) {
        register!(CORE, &format!("r{number}"), 64, "int64", *value);
    }
    register!(CORE, "rip", 64, "code_ptr", *rip);
    register!(CORE, "eflags", 32, "eflags", rflags.0);
    let numbers = [Sreg::CS, Sreg::SS, Sreg::DS, Sreg::ES, Sreg::FS, Sreg::GS];
    for (name, number) in ["cs", "ss", "ds", "es", "fs", "gs"].into_iter().zip(numbers) {
        register!(CORE, name, 32, "int32", system.segments[number].selector);
    }

    for i in 0..8 {
        let physical = fpu.physical(i);
        register!(CORE, &format!("st{i}"), 80, "i387_ext", fpu.registers[physical]);
    }
    register!(CORE, "fctrl", 32, "int32", fpu.control);
    register!(CORE, "fstat", 32, "int32", fpu.status);
    let mut tags = tag_word(fpu);
    register!(CORE, "ftag", 32, "int32", tags);
    fpu.tags = (0..8).map(|i| u8::from(tags >> (2 * i) & 3 != EMPTY) << i).sum();
    // As after FXSAVE64, the upper half of each pointer stands where its selector would.
    let pointers = [("fiseg", "fioff", &mut fpu.last_ip), ("foseg", "fooff", &mut fpu.last_dp)];
    for (segment, offset, pointer) in pointers {
        let (mut high, mut low) = ((*pointer >> 32) as u32, *pointer as u32);
        register!(CORE, segment, 32, "int32", high);
        register!(CORE, offset, 32, "int32", low);
        *pointer = u64::from(high) << 32 | u64::from(low);
    }
    register!(CORE, "fop", 32, "int32", fpu.last_opcode);

    for (number, [value, _]) in fpu.ymm.iter_mut().enumerate() {
        register!(SSE, &format!("xmm{number}"), 128, "vec128", *value);
    }
    register!(SSE, "mxcsr", 32, "mxcsr", fpu.mxcsr);
    register!(SEGMENTS, "fs_base", 64, "int64", system.segments[Sreg::FS].base);
    register!(SEGMENTS, "gs_base", 64, "int64", system.segments[Sreg::GS].base);
    for (number, [_, upper]) in fpu.ymm.iter_mut().enumerate() {
        register!(AVX, &format!("ymm{number}h"), 128, "uint128", *upper);
    }
    register!(SYSTEM, "k_gs_base", 64, "int64", system.kernel_gs_base);
    register!(SYSTEM, "cr0", 32, "cr0", system.cr0.0);
    register!(SYSTEM, "cr2", 64, "uint64", system.cr2);
    register!(SYSTEM, "cr3", 64, "uint64", system.cr3);
    register!(SYSTEM, "cr4", 32, "cr4", system.cr4.0);
    register!(SYSTEM, "efer", 32, "efer", system.efer.0);
}

/// The values of a field of the x87 tag word.
const VALID: u16 = 0;
const ZERO: u16 = 1;
const SPECIAL: u16 = 2;
const EMPTY: u16 = 3;

fn tag_word(fpu: &Fpu) -> u16 {
    let tag = |i: usize| match ((fpu.registers[i] >> 64) & 0x7FFF, fpu.registers[i] as u64) {
        _ if fpu.tags & 1 << i == 0 => EMPTY,
        (0, 0) => ZERO,
        (1..0x7FFF, significand) if significand >> 63 == 1 => VALID,
        _ => SPECIAL,
    };
    (0..8).map(|i| tag(i) << (2 * i)).sum()
}

/// The target description, in the format of the gdb manual's appendix of that name.
fn describe() -> String {
    let mut xml = String::from("<target><architecture>i386:x86-64</architecture>");
    for feature in [CORE, SSE, SEGMENTS, AVX, SYSTEM] {
        xml += &format!("<feature name='{feature}'>");
        let mut registers = String::new();
        if feature == SSE {
            xml += &vector_type();
        }
        each_register(&mut State::reset(), &mut |register, value| {
            let Register { name, bits, kind, .. } = register;
            if register.feature == feature {
                xml.extend(flags_type(kind, bits));
                // The x87's control registers all start with F, and belong with its stack.
                let x87 = feature == CORE && name.starts_with('f') && name != "fs";
                let group = if x87 { " group='float'" } else { "" };
                registers += &format!("<reg name='{name}' bitsize='{bits}' type='{kind}'{group}/>");
            }
            value
        });
        xml += &(registers + "</feature>");
    }
    xml + "</target>"
}

fn flags_type(kind: &str, bits: usize) -> Option<String> {
    let (_, names) = FLAGS.iter().find(|(id, _)| *id == kind)?;
    let named = names.split(' ').enumerate().filter(|&(_, name)| name != "-");
    let fields =
        named.map(|(bit, name)| format!("<field name='{name}' start='{bit}' end='{bit}'/>"));
    Some(format!("<flags id='{kind}' size='{}'>{}</flags>", bits / 8, String::from_iter(fields)))
}

fn vector_type() -> String {
    let vectors = VECTORS
        .map(|(id, kind, count)| format!("<vector id='{id}' type='{kind}' count='{count}'/>"));
    let fields = VECTORS.map(|(id, ..)| format!("<field name='{id}' type='{id}'/>"));
    let whole = "<field name='uint128' type='uint128'/>";
    format!("{}<union id='vec128'>{}{whole}</union>", vectors.concat(), fields.concat())
}
