//! The one way into host code for an instruction whose encoding the guest has chosen.
//!
//! The gate sees the instruction as the host will run it, and trusts nothing that its caller has
//! worked out but the [`Grant`]. It admits only what it knows to be harmless, so a mistake in the
//! rest of the translator costs speed or a wrong guest result, and never the host's memory.

use iced_x86::{
    Code, ConditionCode, CpuidFeature, Encoder, EncodingKind, FlowControl, Instruction,
    InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory, UsedRegister,
};

use super::layout::{HOST_REGISTERS, R11, RAX, SCRATCH_VECTOR};
use super::memory::Checked;
use super::operands::host_register;
use super::section::Section;
use super::x87;

/// A set of the host's general and vector registers.
#[derive(Clone, Copy, Default)]
pub(super) struct Registers(u32);

impl Registers {
    pub const NONE: Self = Self(0);
    /// These alone can be lent. RSP, R15 and XMM15 are in no set that the gate accepts.
    pub const SCRATCH: Self =
        Self::general(RAX).with(Self::general(R11)).with(Self::vector(SCRATCH_VECTOR));
    /// Those that hold the guest's general registers, and copies of its vector registers.
    const GUEST: Self = {
        let (mut set, mut number) = (Self::NONE, 0);
        while number < 16 {
            if let Some(host) = HOST_REGISTERS[number as usize] {
                set = set.with(Self::general(host));
            }
            if number < SCRATCH_VECTOR {
                set = set.with(Self::vector(number));
            }
            number += 1;
        }
        let reserved = Self::general(4).with(Self::general(15)).with(Self::vector(15));
        assert!(set.0 & reserved.with(Self::SCRATCH).0 == 0);
        set
    };

    pub const fn general(number: u8) -> Self {
        Self(1 << number)
    }

    pub const fn vector(number: u8) -> Self {
        Self(1 << (16 + number))
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether `register` is one of these, or a part of one. No other kind of register ever is.
    fn holds(self, register: Register) -> bool {
        let whole = register.full_register() as u32;
        let bit =
            match [Register::RAX, Register::ZMM0].map(|first| whole.wrapping_sub(first as u32)) {
                [general @ 0..16, _] => general,
                [_, vector @ 0..16] => 16 + vector,
                _ => return false,
            };
        (self.0 >> bit) & 1 != 0
    }
}

/// What the code before an instruction has made ready for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant<'a> {
    pub memory: Option<&'a Checked>,
    /// The scratch registers that stand in for the guest's.
    pub lent: Registers,
    /// The host's MXCSR is the guest's, and masks every exception unless a trap will bail out.
    pub vectors_ready: bool,
    /// The host's x87 has the guest's state, and masks every exception.
    pub x87_ready: bool,
}

/// Why an instruction is left to the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// It is not known to be harmless.
    Unknown,
    Prefix,
    /// It could reach memory that has not been checked for that, or fault on it.
    Memory,
    /// It names a register that is neither the guest's nor lent, or uses one unnamed.
    Register,
    /// That of the x87, or of SSE and AVX.
    UnitNotReady,
    /// Its operands do not suit its opcode.
    Encoding,
    /// It passes every other check.
    HostLacksIt,
}

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}

pub(super) struct Gate {
    info: InstructionInfoFactory,
    encoder: Encoder,
}

impl Gate {
    pub fn new() -> Self {
        Self { info: InstructionInfoFactory::new(), encoder: Encoder::new(64) }
    }

    /// Appends `instruction` to `code`. After a refusal, `code` must be thrown away.
    pub fn emit(
        &mut self,
        code: &mut Section,
        instruction: &Instruction,
        grant: Grant,
    ) -> Result<(), Refusal> {
        self.check(instruction, grant)?;
        if has_bit_offset(instruction) {
            emit!(code ; and eax, 8 * instruction.memory_size().size() as i32 - 1);
        }
        self.encoder.set_buffer(std::mem::take(&mut code.ops));
        let encoded = self.encoder.encode(instruction, 0).is_ok();
        code.ops = self.encoder.take_buffer();
        require(encoded, Refusal::Encoding)?;
        require(host_has_all_of(instruction), Refusal::HostLacksIt)
    }

    fn check(&mut self, instruction: &Instruction, grant: Grant) -> Result<(), Refusal> {
        let place = grant.memory.map(Checked::place).unwrap_or_default();
        let addressing = [place.base, place.index].into_iter().flatten().map(Registers::general);
        let addressing = addressing.fold(Registers::NONE, Registers::with);
        let lent = Registers(grant.lent.0 & Registers::SCRATCH.0 & !addressing.0);
        let is_x87 = x87::kind(instruction).is_some();
        let is_usable = |register: Register| {
            Registers::GUEST.with(lent).holds(register) || is_x87 && register.is_st()
        };
        let (mut has_memory, mut has_vectors) = (false, false);
        for operand in 0..instruction.op_count() {
            use OpKind::*;
            match instruction.op_kind(operand) {
                Register => {
                    let register = instruction.op_register(operand);
                    require(is_usable(register), Refusal::Register)?;
                    has_vectors |= register.is_vector_register();
                }
                Memory => has_memory = true,
                Immediate8 | Immediate16 | Immediate32 | Immediate64 | Immediate8to16
                | Immediate8to32 | Immediate8to64 | Immediate32to64 => {}
                _ => return Err(Refusal::Unknown),
            }
        }
        require(is_x87 || is_known(instruction, has_vectors), Refusal::Unknown)?;
        require(!has_vectors || grant.vectors_ready, Refusal::UnitNotReady)?;
        require(!is_x87 || grant.x87_ready, Refusal::UnitNotReady)?;
        // A REP can make it another instruction, FS and GS are the host's, and a host may punish
        // or kill for a LOCK across cache lines.
        let prefixed = instruction.has_rep_prefix()
            || instruction.has_repne_prefix()
            || instruction.has_lock_prefix()
            || instruction.has_segment_prefix();
        require(!prefixed, Refusal::Prefix)?;

        // These include the operands that it does not name.
        let info = self.info.info(instruction);
        match (info.used_memory(), grant.memory) {
            ([], _) if !has_memory => {}
            ([access], Some(checked))
                if has_memory && stays_within(instruction, access, checked) => {}
            _ => return Err(Refusal::Memory),
        }
        let is_allowed = |used: &UsedRegister| {
            is_usable(used.register())
                || addressing.holds(used.register()) && used.access() == OpAccess::Read
        };
        require(info.used_registers().iter().all(is_allowed), Refusal::Register)
    }
}

/// Whether the gate knows the features that `instruction` needs, and the host has them.
pub(super) fn host_has_all_of(instruction: &Instruction) -> bool {
    instruction.cpuid_features().iter().all(|&feature| host_has(feature) == Some(true))
}

/// Whether the host has a feature, if it is one that the gate knows.
fn host_has(feature: CpuidFeature) -> Option<bool> {
    use CpuidFeature::*;
    Some(match feature {
        INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 | X64 | CMOV | SSE | SSE2 => true,
        FPU | FPU387 => true,
        SSE3 => is_x86_feature_detected!("sse3"),
        SSSE3 => is_x86_feature_detected!("ssse3"),
        SSE4_1 => is_x86_feature_detected!("sse4.1"),
        SSE4_2 => is_x86_feature_detected!("sse4.2"),
        POPCNT => is_x86_feature_detected!("popcnt"),
        AVX => is_x86_feature_detected!("avx"),
        AVX2 => is_x86_feature_detected!("avx2"),
        BMI1 => is_x86_feature_detected!("bmi1"),
        BMI2 => is_x86_feature_detected!("bmi2"),
        FMA => is_x86_feature_detected!("fma"),
        F16C => is_x86_feature_detected!("f16c"),
        LZCNT => is_x86_feature_detected!("lzcnt"),
        MOVBE => is_x86_feature_detected!("movbe"),
        ADX => is_x86_feature_detected!("adx"),
        AES => is_x86_feature_detected!("aes"),
        PCLMULQDQ => is_x86_feature_detected!("pclmulqdq"),
        SHA => is_x86_feature_detected!("sha"),
        _ => return None,
    })
}

/// Whether it changes nothing but its operands and the status flags, reads no state of the host's,
/// and can fault only on its memory operand or by an unmasked SIMD exception.
fn is_known(instruction: &Instruction, has_vectors: bool) -> bool {
    use CpuidFeature::{AES, AVX, AVX2, BMI1, BMI2, F16C, FMA, PCLMULQDQ, SHA};
    use CpuidFeature::{SSE, SSE2, SSE3, SSE4_1, SSE4_2, SSSE3};
    use Mnemonic::*;
    let (&[feature] | &[feature, AVX]) = instruction.cpuid_features() else { return false };
    let listed = match instruction.mnemonic() {
        Mov | Movnti | Movzx | Movsx | Xchg | Xadd | Cmpxchg | Bswap => true,
        Add | Adc | Sub | Sbb | Inc | Dec | Neg | Cmp | Mul | Imul | Popcnt | Crc32 => true,
        And | Or | Xor | Not | Test | Bt | Bts | Btr | Btc | Clc | Stc | Cmc => true,
        Rol | Ror | Shl | Sal | Shr | Sar | Shld | Shrd => true,
        Movbe | Lzcnt | Adcx | Adox => true,
        Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo => true,
        // Vendors differ on how much the 16-bit form reads.
        Movsxd => instruction.code() != Code::Movsxd_r16_rm16,
        _ => match feature {
            // Those with no vector operand, such as LDMXCSR, act on the host's own state.
            SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2 | AVX | AVX2 => has_vectors,
            FMA | F16C | AES | PCLMULQDQ | SHA => has_vectors,
            BMI1 | BMI2 => true,
            // CMOVcc and SETcc.
            _ => {
                instruction.condition_code() != ConditionCode::None
                    && instruction.flow_control() == FlowControl::Next
            }
        },
    };
    listed && host_has(feature).is_some()
}

fn stays_within(instruction: &Instruction, access: &UsedMemory, checked: &Checked) -> bool {
    let size = access.memory_size().size();
    let writes = !matches!(access.access(), OpAccess::Read | OpAccess::CondRead);
    let locks_lines = instruction.mnemonic() == Mnemonic::Xchg && size > 1;
    let offset_is_cut = instruction.op1_register().full_register() == Register::RAX;
    let place = checked.place();
    let named = |host: Option<u8>| host.map_or(Register::None, |host| host_register(host, 8));
    (access.base(), access.index(), access.scale()) == (named(place.base), named(place.index), 1)
        && access.displacement() == i64::from(place.displacement) as u64
        && checked.covers(0, size, writes)
        && checked.is_aligned_to(alignment(instruction))
        && !locks_lines
        && (offset_is_cut || !has_bit_offset(instruction))
}

/// A bit offset in a register reaches far beyond the memory operand. The gate takes one only in
/// RAX, and cuts it down to the operand's size, at the cost of the host's flags.
fn has_bit_offset(instruction: &Instruction) -> bool {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc)
        && (instruction.op0_kind(), instruction.op1_kind()) == (OpKind::Memory, OpKind::Register)
}

/// The alignment of the memory operand without which the host may fault (Intel SDM, volume 2,
/// "Exception Classification": types 1, 2 and 4).
pub(super) fn alignment(instruction: &Instruction) -> usize {
    use Mnemonic::*;
    let size = instruction.memory_size().size();
    let strict = match instruction.mnemonic() {
        _ if size < 16 => false,
        Movups | Movupd | Movdqu | Lddqu | Pcmpistri => false,
        Vmovaps | Vmovapd | Vmovdqa | Vmovntps | Vmovntpd | Vmovntdq | Vmovntdqa => true,
        _ => instruction.encoding() != EncodingKind::VEX,
    };
    if strict { size } else { 1 }
}
