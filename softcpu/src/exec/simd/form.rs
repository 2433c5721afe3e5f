//! Where a vector instruction's operands are, in the same terms for every encoding.

use std::collections::HashMap;
use std::sync::LazyLock;

use iced_x86::{EncodingKind, Instruction, Mnemonic, OpKind};

use crate::op::Op;

/// [`Op::aux`] holds the source's place in its low four bits, and the destination's above them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Xmm,
    Mm,
    Gpr32,
    Gpr64,
    Immediate,
    Memory8,
    Memory16,
    Memory32,
    Memory64,
    Memory128,
    Aligned128,
    Ymm,
    Memory256,
    Aligned256,
}
use Place::*;

impl Place {
    fn of(instruction: &Instruction, mnemonic: Mnemonic, operand: u32) -> Self {
        let register = instruction.op_register(operand);
        match instruction.op_kind(operand) {
            OpKind::Register if register.is_xmm() => Xmm,
            OpKind::Register if register.is_ymm() => Ymm,
            OpKind::Register if register.is_mm() => Mm,
            OpKind::Register if register.is_gpr64() => Gpr64,
            OpKind::Register => Gpr32,
            OpKind::Immediate8 => Immediate,
            _ => match (instruction.memory_size().size(), needs_alignment(instruction, mnemonic)) {
                (1, _) => Memory8,
                (2, _) => Memory16,
                (4, _) => Memory32,
                (8, _) => Memory64,
                (16, false) => Memory128,
                (16, true) => Aligned128,
                (_, false) => Memory256,
                (_, true) => Aligned256,
            },
        }
    }

    #[inline(always)]
    fn from_number(number: u8) -> Self {
        match number {
            0 => Xmm,
            1 => Mm,
            2 => Gpr32,
            3 => Gpr64,
            4 => Immediate,
            5 => Memory8,
            6 => Memory16,
            7 => Memory32,
            8 => Memory64,
            9 => Memory128,
            10 => Aligned128,
            11 => Ymm,
            12 => Memory256,
            _ => Aligned256,
        }
    }

    #[inline(always)]
    pub fn is_wide(self) -> bool {
        matches!(self, Ymm | Memory256 | Aligned256)
    }
}

/// Whether a whole vector in memory must lie on a multiple of its size (SDM 1, 14.9).
fn needs_alignment(instruction: &Instruction, mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    match mnemonic {
        Movaps | Movapd | Movdqa | Movntps | Movntpd | Movntdq | Movntdqa => true,
        Movups | Movupd | Movdqu | Lddqu | Maskmovdqu => false,
        Pcmpistri | Pcmpestri | Pcmpestri64 | Pcmpistrm | Pcmpestrm | Pcmpestrm64 => false,
        _ => instruction.encoding() == EncodingKind::Legacy,
    }
}

/// The places of the destination and the source.
#[inline(always)]
pub(super) fn places(op: &Op) -> [Place; 2] {
    [op.aux >> 4, op.aux & 0xF].map(Place::from_number)
}

#[inline(always)]
pub(super) fn are_both(op: &Op, place: Place) -> bool {
    op.aux == (place as u8) << 4 | place as u8
}

#[inline(always)]
pub(super) fn is_mmx(op: &Op) -> bool {
    places(op).contains(&Mm)
}

pub(super) fn is_wide(op: &Op) -> bool {
    places(op).into_iter().any(Place::is_wide)
}

/// What bytes 4 to 6 of [`Op::imm`] say.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub vex: bool,
    /// The registers that [`Inputs`](super::operand::Inputs) of these names come from.
    pub a: u8,
    pub c: u8,
    /// The upper half's part of the immediate starts at this bit.
    pub imm_step: u8,
    /// The upper half's part of a source of 128 bits or fewer starts at this byte.
    pub source_step: u8,
}

impl Form {
    #[inline(always)]
    pub fn of(op: &Op) -> Self {
        let [.., vex, registers, steps, _] = op.imm.to_le_bytes();
        let (a, c) = (registers & 0xF, registers >> 4);
        Self { vex: vex != 0, a, c, imm_step: steps >> 4, source_step: steps & 0xF }
    }

    fn store(self, op: &mut Op) {
        let mut bytes = op.imm.to_le_bytes();
        bytes[4] = self.vex.into();
        bytes[5] = (self.c << 4) | (self.a & 0xF);
        bytes[6] = (self.imm_step << 4) | self.source_step;
        op.imm = u64::from_le_bytes(bytes);
    }
}

/// The mnemonic without its V, if this is the VEX form of an older instruction.
pub(super) fn sse_mnemonic(instruction: &Instruction) -> Mnemonic {
    static WITHOUT_V: LazyLock<Vec<Mnemonic>> = LazyLock::new(|| {
        let name = |mnemonic: Mnemonic| format!("{mnemonic:?}").to_ascii_lowercase();
        let by_name: HashMap<_, _> = Mnemonic::values().map(|one| (name(one), one)).collect();
        let older = |mnemonic| by_name.get(name(mnemonic).strip_prefix('v')?).copied();
        Mnemonic::values().map(|mnemonic| older(mnemonic).unwrap_or(mnemonic)).collect()
    });
    match instruction.encoding() {
        EncodingKind::VEX => WITHOUT_V[instruction.mnemonic() as usize],
        _ => instruction.mnemonic(),
    }
}

/// Notes the places and the [`Form`] in `op`, if this is a vector instruction with operands.
/// [`Op::src`] becomes the source that may be in memory, whichever operand that is.
pub(super) fn decode(instruction: &Instruction, mnemonic: Mnemonic, op: &mut Op) -> Option<()> {
    use Mnemonic::*;
    let registers = [instruction.op0_register(), instruction.op1_register()];
    if !registers.iter().any(|register| register.is_vector_register() || register.is_mm())
        && !matches!(mnemonic, Cvtss2si | Cvtsd2si | Cvttss2si | Cvttsd2si)
    {
        return None;
    }
    let vex = instruction.encoding() == EncodingKind::VEX;
    let shifts = matches!(
        mnemonic,
        Psllw | Pslld | Psllq | Pslldq | Psrlw | Psrld | Psrlq | Psrldq | Psraw | Psrad
    );
    let has_two_sources =
        instruction.op_count() > 2 && (shifts || instruction.op2_kind() != OpKind::Immediate8);
    let a = if has_two_sources { op.src } else { op.dst };
    if has_two_sources {
        op.src = if vex { op.third() } else { instruction.op2_register().number() as u8 };
    }
    let [destination, source] = [0, 1 + u32::from(has_two_sources)]
        .map(|operand| Place::of(instruction, mnemonic, operand) as u8);
    op.aux = destination << 4 | source;
    let c = match mnemonic {
        _ if !vex => 0,
        Pblendvb | Blendvps | Blendvpd => instruction.op3_register().number() as u8,
        _ => op.dst,
    };
    let imm_step = match mnemonic {
        Blendpd | Shufpd | Vpermilpd => 2,
        Mpsadbw => 3,
        Blendps | Vpblendd => 4,
        _ => 0,
    };
    // Other narrow sources, such as shift counts, serve both halves whole.
    let widens = matches!(mnemonic, Cvtps2pd | Cvtdq2pd | Vcvtph2ps)
        || matches!(mnemonic, Pmovsxbw | Pmovsxbd | Pmovsxbq | Pmovsxwd | Pmovsxwq | Pmovsxdq)
        || matches!(mnemonic, Pmovzxbw | Pmovzxbd | Pmovzxbq | Pmovzxwd | Pmovzxwq | Pmovzxdq);
    let source_step = if widens { instruction.memory_size().size() as u8 / 2 } else { 0 };
    Form { vex, a, c, imm_step, source_step }.store(op);
    Some(())
}
