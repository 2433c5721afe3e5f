//! The x87 on the host's own unit, while the guest masks every exception.
//!
//! The first x87 instruction of a stay moves the registers, the tags and the status word there, and
//! they come back before Rust code next looks. The control word, the pointers and C0, C2 and C3
//! stay the core's, since hosts differ on when they change those.

use iced_x86::{Code, Instruction, Mnemonic};
use x86::Cr0;
use x86::x87::{BUSY, C0, C2, C3, CONTROL_FIXED, ES, EXCEPTIONS, INFINITY_CONTROL, PC, RC};

use super::builder::Builder;
use super::encode::Binary;
use super::exits::Cold;
use super::item::Item;
use super::layout::{CR0, GUEST_RAX, RAX, X87_CONTROL, X87_LAST_IP, X87_PLACE, X87_STATUS};
use super::memory::Demand;
use super::operands::{Usage, rename};
use super::section::Condition;
use crate::core::Core;
use crate::status::Status;

/// The condition codes that only a comparison or FXAM defines.
const CODES: u16 = C0 | C2 | C3;

/// Where the state is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Place {
    #[default]
    Core,
    Host,
    Image,
}

/// What FNSAVE writes (Intel SDM, volume 1, "Saving the x87 FPU's State").
#[derive(Default)]
#[repr(C)]
pub(super) struct Image {
    control: u32,
    status: u32,
    tags: u32,
    pointers: [u32; 4],
    stack: [[u8; 10]; 8],
}

const EMPTY: u32 = 3;

impl Core {
    pub(super) fn x87_suits_host(&self) -> bool {
        let fpu = &self.arch.fpu;
        fpu.control & EXCEPTIONS == EXCEPTIONS && fpu.status & (ES | BUSY) == 0
    }

    /// Call when translated code comes back to Rust.
    #[inline(always)]
    pub(super) fn take_back_x87(&mut self) {
        if std::mem::take(&mut self.frame.x87_place) == Place::Core {
            return;
        }
        let (fpu, image) = (&mut self.arch.fpu, &self.frame.x87_image);
        fpu.status = fpu.status & CODES | image.status as u16 & !CODES;
        fpu.tags = (0..8).map(|i| u8::from(image.tags >> (2 * i) & EMPTY != EMPTY) << i).sum();
        for (i, value) in image.stack.iter().enumerate() {
            let (mut bytes, physical) = ([0; 16], fpu.physical(i));
            bytes[..value.len()].copy_from_slice(value);
            fpu.registers[physical] = u128::from_le_bytes(bytes);
        }
    }
}

/// Fills the frame's image and returns 1, if the host can run the guest's x87 instructions.
pub(super) extern "sysv64" fn make_image(core: &mut Core) -> usize {
    if !core.x87_suits_host() || core.arch.sys.cr0.has_any(Cr0::EM | Cr0::TS) {
        return 0;
    }
    let fpu = &core.arch.fpu;
    let value = |i| *fpu.registers[fpu.physical(i)].to_le_bytes().first_chunk().expect("it fits");
    core.frame.x87_image = Image {
        control: fpu.control.into(),
        status: fpu.status.into(),
        tags: (0..8).filter(|i| fpu.tags >> i & 1 == 0).map(|i| EMPTY << (2 * i)).sum(),
        pointers: [0; 4],
        stack: std::array::from_fn(value),
    };
    1
}

/// The instructions that every host computes alike, by what they leave to see to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    SetsCodes,
    /// Hosts differ on C1, which is cleared.
    SetsFlags,
    ReadsFlags,
}

pub(super) fn kind(instruction: &Instruction) -> Option<Kind> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        Fld | Fild | Fldz | Fld1 | Fst | Fstp | Fist | Fistp | Fisttp | Fxch => Kind::Plain,
        Fadd | Faddp | Fiadd | Fsub | Fsubp | Fisub | Fsubr | Fsubrp | Fisubr => Kind::Plain,
        Fmul | Fmulp | Fimul | Fdiv | Fdivp | Fidiv | Fdivr | Fdivrp | Fidivr => Kind::Plain,
        Fsqrt | Frndint | Fabs | Fchs => Kind::Plain,
        Fcom | Fcomp | Fcompp | Ficom | Ficomp | Fucom | Fucomp | Fucompp => Kind::SetsCodes,
        Ftst | Fxam => Kind::SetsCodes,
        Fcomi | Fcomip | Fucomi | Fucomip => Kind::SetsFlags,
        Fcmovb | Fcmove | Fcmovbe | Fcmovu | Fcmovnb | Fcmovne | Fcmovnbe | Fcmovnu => {
            Kind::ReadsFlags
        }
        _ => return None,
    })
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn x87(&mut self, item: &Item, following: &[Item]) -> bool {
        match (item.instruction.code(), kind(&item.instruction)) {
            _ if !self.x87_on_host => return false,
            (_, Some(kind)) => return self.numeric(item, kind, following),
            (Code::Wait, _) => self.ready_x87(),
            (Code::Fldcw_m2byte, _) => self.load_control(item),
            (Code::Fnstcw_m2byte, _) => self.store_control(item),
            (Code::Fnstsw_AX, _) => {
                self.ready_x87();
                self.clobber_flags();
                emit!(self.code
                    ; fnstsw ax
                    ; and eax, (!CODES).into()
                    ; movzx r11d, WORD [r15 + X87_STATUS]
                    ; and r11d, CODES.into()
                    ; or eax, r11d
                    ; mov Rw(GUEST_RAX), ax
                );
            }
            _ => return false,
        }
        true
    }

    /// Bails out unless the host's unit can have the guest's state.
    fn ready_x87(&mut self) {
        if !std::mem::replace(&mut self.x87_ready, true) {
            self.clobber_flags();
            let routine = self.routines.ready_x87;
            emit!(self.code ; cmp BYTE [BYTE r15 + X87_PLACE], Place::Host as i8);
            self.detour(Condition::NE, |resume, start| Cold::Unit { routine, resume, start });
        }
    }

    fn numeric(&mut self, item: &Item, kind: Kind, following: &[Item]) -> bool {
        let Some(renamed) = rename(item, Usage::READ) else { return false };
        self.ready_x87();
        let memory = self.provide_operands(item, &renamed, following);
        if item.instruction.code() == Code::Fld_sti {
            // Hosts differ on C1 if the stack overflows and underflows at once, so the overflow is
            // looked for first.
            self.clobber_flags();
            emit!(self.code ; fldz ; fucomi st0, st0);
            let overflows = self.code.jump(Condition::P);
            emit!(self.code ; fstp st0);
            self.emit_renamed(&renamed, memory);
            let done = self.code.jump(Condition::ALWAYS);
            self.code.land(overflows);
            emit!(self.code ; fincstp ; fldz);
            self.code.land(done);
        } else {
            self.emit_renamed(&renamed, memory);
        }
        match kind {
            Kind::Plain => {}
            Kind::SetsCodes => emit!(self.code ; fnstsw ax ; mov [r15 + X87_STATUS], ax),
            Kind::SetsFlags | Kind::ReadsFlags => emit!(self.code ; fincstp ; fdecstp),
        }
        if kind == Kind::SetsFlags {
            const SET: u16 = Status::ZF | Status::PF | Status::CF;
            self.note_written(SET, Status::ALL & !SET);
        }
        // The pointer can wait for a next instruction that cannot bail out.
        let is_certain = |next: &Item| {
            self::kind(&next.instruction).is_some() && !next.has_memory && !next.is_guarded()
        };
        if !following.first().is_some_and(is_certain) {
            self.address_in_page(RAX, item.instruction.ip());
            emit!(self.code ; mov [r15 + X87_LAST_IP], rax);
        }
        true
    }

    /// The interpreter loads a word that unmasks an exception.
    fn load_control(&mut self, item: &Item) {
        self.ready_x87();
        let memory = self.check(Demand::of(item));
        let word = self.within(&memory, 0, 2, false);
        self.code.widen(false, 4, RAX, 2, word);
        emit!(self.code ; mov r11d, eax ; not r11d ; test r11d, EXCEPTIONS.into());
        self.bail_if(Condition::NE);
        emit!(self.code
            ; and eax, (EXCEPTIONS | PC | RC | INFINITY_CONTROL).into()
            ; or eax, CONTROL_FIXED.into()
            ; mov [r15 + X87_CONTROL], ax
            ; fldcw [r15 + X87_CONTROL]
        );
    }

    /// Much code that has no other use for the x87 reads the rounding mode here.
    fn store_control(&mut self, item: &Item) {
        self.bail_if_set(CR0, (Cr0::EM | Cr0::TS).0 as i8);
        let memory = self.check(Demand::of(item));
        let memory = self.free_rax(memory);
        let word = self.within(&memory, 0, 2, true);
        emit!(self.code ; movzx eax, WORD [r15 + X87_CONTROL]);
        self.code.with_register(Binary::Mov, 2, word, RAX);
    }
}
