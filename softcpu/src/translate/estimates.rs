//! RCPPS, RSQRTPS and their kin. Hosts estimate differently, so these are correctly rounded.
//!
//! They must ignore MXCSR and raise nothing, but changing MXCSR is slow. So the host divides under
//! the guest's where that cannot show: the operands are ordinary, the rounding is to nearest, and
//! the precision flag is masked and already set.

use iced_x86::{EncodingKind, Mnemonic};
use x86::mxcsr::{DAZ, FTZ, MASKS, MASKS_SHIFT, PE, RC};

use super::builder::Builder;
use super::copies::Part;
use super::item::Item;
use super::layout::{HALF_VECTOR, SCRATCH, SCRATCH_VECTOR, VECTOR_READY, ready};
use super::section::{Condition, Section};

/// The routines change XMM13 too.
const OTHER_SCRATCH: u8 = 13;

/// Assembles a routine that turns four floats in XMM14 into their reciprocals, or those of their
/// square roots. It keeps R11, and may leave upper halves in use.
pub(super) fn assemble(code: &mut Section, of_root: bool) -> usize {
    /// From the least normal number up to 2^126, whose reciprocal that is.
    const ORDINARY: std::ops::Range<u32> = 0x0080_0000..0x7E80_0000;
    const HARMLESS: u32 = PE | PE << MASKS_SHIFT;
    let mut constant = |bytes: &[u8]| {
        let start = code.here();
        code.ops.extend(bytes.repeat(32 / bytes.len()));
        start
    };
    // Adding the bias makes a signed comparison tell whether a number is in the range.
    let bias = (1 << 31) - ORDINARY.start;
    let [bias, last] = [bias, bias + ORDINARY.end - 1].map(|word| constant(&word.to_le_bytes()));
    let ones = if of_root { constant(&1f64.to_le_bytes()) } else { constant(&1f32.to_le_bytes()) };
    let neutral = constant(&(MASKS | DAZ | FTZ).to_le_bytes());
    let compute = |code: &mut Section| {
        emit!(code ; vmovups ymm13, [rip + 0]);
        code.aim(code.site(), ones);
        if of_root {
            emit!(code
                ; vcvtps2pd ymm14, xmm14
                ; vsqrtpd ymm14, ymm14
                ; vdivpd ymm14, ymm13, ymm14
                ; vcvtpd2ps xmm14, ymm14
            );
        } else {
            emit!(code ; vdivps xmm14, xmm13, xmm14);
        }
    };

    let start = code.here();
    emit!(code ; test BYTE [BYTE r15 + VECTOR_READY], ready::INEXACT as i8);
    let unknown = code.jump(Condition::E);
    match of_root {
        true => emit!(code ; vmovdqa xmm13, xmm14),
        false => emit!(code ; vpslld xmm13, xmm14, 1 ; vpsrld xmm13, xmm13, 1),
    }
    emit!(code ; vpaddd xmm13, xmm13, [rip + 0]);
    code.aim(code.site(), bias);
    emit!(code ; vpcmpgtd xmm13, xmm13, [rip + 0]);
    code.aim(code.site(), last);
    emit!(code ; vtestps xmm13, xmm13);
    let unusual = code.jump(Condition::NE);
    compute(code);
    emit!(code ; ret);

    code.land(unknown);
    code.land(unusual);
    emit!(code ; vstmxcsr [BYTE r15 + SCRATCH] ; vldmxcsr [rip + 0]);
    code.aim(code.site(), neutral);
    compute(code);
    emit!(code
        ; vldmxcsr [BYTE r15 + SCRATCH]
        ; mov eax, [BYTE r15 + SCRATCH]
        ; and eax, (HARMLESS | RC) as i32
        ; cmp eax, HARMLESS as i32
    );
    let matters = code.jump(Condition::NE);
    emit!(code ; or BYTE [BYTE r15 + VECTOR_READY], ready::INEXACT as i8);
    code.land(matters);
    emit!(code ; ret);
    start
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn estimate(&mut self, item: &Item, following: &[Item]) -> bool {
        use Mnemonic::*;
        let instruction = &item.instruction;
        let (of_root, is_scalar) = match instruction.mnemonic() {
            _ if !is_x86_feature_detected!("avx") => return false,
            Rcpps | Vrcpps => (false, false),
            Rcpss | Vrcpss => (false, true),
            Rsqrtps | Vrsqrtps => (true, false),
            Rsqrtss | Vrsqrtss => (true, true),
            _ => return false,
        };
        let is_vex = instruction.encoding() == EncodingKind::VEX;
        let is_ymm = instruction.op0_register().is_ymm();
        let number = |operand| instruction.op_register(operand).number() as u8;
        let taken = 1 << SCRATCH_VECTOR | 1 << OTHER_SCRATCH;

        self.ready_vectors(is_vex);
        self.clobber_flags();
        let memory = self.memory_operand(item, following).map(|checked| self.free_rax(checked));
        self.vacate(SCRATCH_VECTOR);
        self.vacate(OTHER_SCRATCH);
        let source = match memory {
            Some(checked) => {
                self.require(checked.covers(
                    0,
                    if is_scalar { 4 } else { 16 << u8::from(is_ymm) },
                    false,
                ));
                None
            }
            None => {
                let part = if is_ymm { Part::Whole } else { Part::Lower };
                Some(self.copy_of(number(instruction.op_count() - 1), part, taken, following))
            }
        };
        let routine = self.routines.estimates[usize::from(of_root)];
        if is_ymm {
            match source {
                Some(host) => emit!(self.code ; vextractf128 xmm14, Ry(host), 1),
                None => emit!(self.code ; vmovups xmm14, [r11 + 16]),
            }
            self.code.call_to(routine);
            emit!(self.code ; vmovups [r15 + HALF_VECTOR], xmm14);
        }
        match (source, is_scalar) {
            (Some(host), true) => emit!(self.code ; vpshufd xmm14, Rx(host), 0),
            (Some(host), false) => emit!(self.code ; vmovaps xmm14, Rx(host)),
            (None, true) => emit!(self.code ; vbroadcastss xmm14, DWORD [r11]),
            (None, false) => emit!(self.code ; vmovups xmm14, [r11]),
        }
        self.code.call_to(routine);
        self.vectors.wide = true;

        let rest =
            is_scalar.then(|| self.copy_of(number(is_vex.into()), Part::Lower, taken, following));
        let taken = rest.map_or(taken, |host| taken | 1 << host);
        let result = self.copy_of(number(0), Part::None, taken, following);
        if !is_vex {
            self.narrow_vectors();
        }
        match rest {
            Some(host) => emit!(self.code ; vmovss Rx(result), Rx(host), xmm14),
            None if is_ymm => {
                emit!(self.code ; vinsertf128 Ry(result), ymm14, [r15 + HALF_VECTOR], 1)
            }
            None => emit!(self.code ; vmovaps Rx(result), xmm14),
        }
        self.vectors.note_written(result, if is_vex { Part::Whole } else { Part::Lower });
        true
    }
}
