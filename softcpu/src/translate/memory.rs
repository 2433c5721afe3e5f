//! Guest addresses, and the inline TLB check that turns one into a host address in R11.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, MemoryOperand, Register};
use x86::Gpr::RSP;
use x86::PAGE_SIZE;

use super::Constant;
use super::builder::Builder;
use super::exits::Cold;
use super::gate::{self, Registers};
use super::layout::{self, *};
use super::plan::Item;
use super::section::{Condition, Section};
use crate::arch::{RIP, ZERO};
use crate::memory::TableLayout;
use crate::op::Op;
use crate::retired::{Access, AccessKind};

/// Proof that the code just emitted has pointed R11 at guest RAM. Only the checks in this file make
/// one, and it holds until R11 changes.
#[must_use]
pub(super) struct Checked {
    size: usize,
    writable: bool,
    alignment: usize,
}

impl Checked {
    #[cfg(test)]
    pub fn pretend(size: usize, writable: bool, alignment: usize) -> Self {
        Self { size, writable, alignment }
    }

    pub fn covers(&self, offset: usize, size: usize, write: bool) -> bool {
        size > 0 && offset + size <= self.size && (self.writable || !write)
    }

    pub fn is_aligned_to(&self, alignment: usize) -> bool {
        self.alignment >= alignment
    }
}

/// How fixed sequences reach guest memory. Sizes are 4 or 8.
impl Builder {
    pub fn load(&mut self, host: u8, from: &Checked, offset: u8, size: usize) {
        self.require(host != R11 && from.covers(offset.into(), size, false));
        match size {
            8 => emit!(self.code ; mov Rq(host), [BYTE r11 + offset as i8]),
            4 => emit!(self.code ; mov Rd(host), [BYTE r11 + offset as i8]),
            _ => self.require(false),
        }
    }

    /// The value takes the place of its address.
    pub fn load_r11(&mut self, from: Checked, size: usize) {
        self.require(from.covers(0, size, false));
        match size {
            8 => emit!(self.code ; mov r11, [r11]),
            4 => emit!(self.code ; mov r11d, [r11]),
            _ => self.require(false),
        }
    }

    pub fn store(&mut self, to: &Checked, offset: u8, size: usize, host: u8) {
        self.require(host != R11 && to.covers(offset.into(), size, true));
        match size {
            8 => emit!(self.code ; mov [BYTE r11 + offset as i8], Rq(host)),
            4 => emit!(self.code ; mov [BYTE r11 + offset as i8], Rd(host)),
            _ => self.require(false),
        }
    }

    /// Stores 8 bytes.
    pub fn store_immediate(&mut self, to: &Checked, offset: u8, value: i32) {
        self.require(to.covers(offset.into(), 8, true));
        emit!(self.code ; mov QWORD [BYTE r11 + offset as i8], value);
    }
}

/// No check covers more, so an offset within one fits a signed byte.
const MAX_ACCESS: usize = 128;

impl Builder {
    /// Puts in R11 the linear address at an offset from the start of this page. Keeps the flags.
    pub fn address_in_page(&mut self, offset: u64) {
        emit!(self.code ; mov r11, [BYTE r15 + PAGE]);
        match i32::try_from(offset as i64) {
            Ok(0) => {}
            Ok(offset) => emit!(self.code ; lea r11, [r11 + offset]),
            Err(_) => emit!(self.code ; mov rax, QWORD offset as i64 ; lea r11, [r11 + rax]),
        }
    }

    /// The host register that has a guest register, which is `scratch` if it must be loaded.
    pub fn read_register(&mut self, number: u8, scratch: u8) -> u8 {
        HOST_REGISTERS[usize::from(number)].unwrap_or_else(|| {
            emit!(self.code ; mov Rq(scratch), [BYTE r15 + layout::register(number)]);
            scratch
        })
    }

    /// Puts the effective address of the memory operand in a host register, in 4 or 8 bytes.
    /// Keeps the flags, and may use RAX and R11.
    pub fn effective_address(&mut self, item: &Item, host: u8, size: usize) {
        // The index of a gather is no general register.
        self.require(!item.instruction.is_vsib());
        let op = &item.op;
        let wide = size == 8 && op.address_size == 8;
        let mut operand = MemoryOperand::with_base(Register::R11);
        if usize::from(op.base) == RIP {
            self.address_in_page(item.instruction.memory_displacement64());
            if host == R11 && wide {
                return;
            }
        } else {
            let mut named = |number: u8, scratch| match usize::from(number) {
                ZERO => Register::None,
                _ => Register::RAX + u32::from(self.read_register(number, scratch)),
            };
            (operand.base, operand.index) = (named(op.base, R11), named(op.index, RAX));
            operand.scale = 1 << op.scale;
            operand.displacement = op.displacement.into();
            operand.displ_size = match operand.base {
                Register::None => 8,
                _ => u32::from(op.displacement != 0),
            };
        }
        let (code, first) =
            if wide { (Code::Lea_r64_m, Register::RAX) } else { (Code::Lea_r32_m, Register::EAX) };
        let lea = Instruction::with2(code, first + u32::from(host), operand);
        let scratch = Registers::general(RAX).with(Registers::general(R11));
        self.emit_gated(&lea.expect("LEA takes these operands"), None, scratch);
    }

    /// Puts the linear address of the memory operand in R11.
    pub fn linear_address(&mut self, item: &Item) {
        self.clobber_flags();
        let Op { base, index, scale, displacement, address_size, .. } = item.op;
        let in_core = |number: u8| HOST_REGISTERS.get(usize::from(number)) == Some(&None);
        if in_core(base)
            && (scale, displacement, address_size) == (0, 0, 8)
            && !item.instruction.is_vsib()
        {
            emit!(self.code ; mov r11, [BYTE r15 + layout::register(base)]);
            match HOST_REGISTERS.get(usize::from(index)) {
                Some(&Some(host)) => emit!(self.code ; add r11, Rq(host)),
                Some(None) => emit!(self.code ; add r11, [BYTE r15 + layout::register(index)]),
                None => {}
            }
        } else {
            self.effective_address(item, R11, 8);
        }
        if item.op.segment.keeps_base() {
            emit!(self.code ; add r11, [r15 + layout::segment_base(item.op.segment)]);
        }
    }

    /// [`Self::host_address`] for the instruction's own access, if it has a memory operand.
    pub fn memory_operand(&mut self, item: &Item) -> Option<Checked> {
        item.has_memory().then(|| self.host_address(item, item.op.traits))
    }

    /// Puts the host address of the memory operand in R11, or bails out.
    pub fn host_address(&mut self, item: &Item, traits: u8) -> Checked {
        self.linear_address(item);
        let alignment = gate::alignment(&item.instruction);
        if alignment > 1 {
            emit!(self.code ; test r11b, (alignment - 1) as i8);
            self.bail_if(Condition::NE);
        }
        let size = item.instruction.memory_size().size();
        let on_stack = item.op.base == RSP as u8 && usize::from(item.op.index) == ZERO;
        let checked = if on_stack {
            self.check_stack_access(size, traits)
        } else {
            self.check_access(size, traits)
        };
        Checked { alignment, ..checked }
    }

    /// [`Self::check_access`] for an address that is likely in the same page as the last such.
    /// That page is kept in the frame, so nothing waits for a look-up.
    pub fn check_stack_access(&mut self, size: usize, traits: u8) -> Checked {
        let checked = self.find_on_stack(size, traits);
        self.record_accesses(traits);
        checked
    }

    /// Likewise for the words of `count` pops, or of as many pushes if they are stored.
    pub fn check_stack_words(&mut self, count: usize, traits: u8) -> Checked {
        let checked = self.find_on_stack(8 * count, traits);
        if !self.variant.traces_accesses() {
            return checked;
        }
        let (first, count) = (self.progress.access_records, count as i32);
        for word in 0..count {
            if word > 0 {
                if self.vectors.wide {
                    emit!(self.code ; vpaddq xmm14, xmm14, [rip + 0]);
                } else {
                    emit!(self.code ; paddq xmm14, [rip + 0]);
                }
                self.refer_to(Constant::WORD_IN_EACH_HALF);
            }
            match traits {
                Op::STORES => self.record_access(first + count - 1 - word, AccessKind::Store),
                _ => self.record_access(first + word, AccessKind::Load),
            }
        }
        checked
    }

    fn find_on_stack(&mut self, size: usize, traits: u8) -> Checked {
        self.require((1..=MAX_STACK_ACCESS).contains(&size));
        let write = traits & Op::STORES != 0;
        let routine =
            self.routines.stack_miss[usize::from(self.variant.is_user())][usize::from(write)];
        emit!(self.code
            ; sub r11, [BYTE r15 + STACK_PAGE]
            ; cmp r11, [BYTE r15 + if write { STACK_WRITABLE } else { STACK_READABLE }]
        );
        self.detour(Condition::AE, |resume, start| Cold::Miss {
            routine,
            size: size as u8,
            resume,
            start,
        });
        self.finish_access(
            |code| emit!(code ; paddq xmm14, [BYTE r15 + STACK_PAGE]),
            |code| emit!(code ; vpaddq xmm14, xmm14, [BYTE r15 + STACK_PAGE]),
            |code| emit!(code ; add r11, [BYTE r15 + STACK_HOST]),
        );
        Checked { size, writable: write, alignment: 1 }
    }

    /// Turns the linear address in R11 into the host address of `size` bytes within one page of
    /// guest RAM, or bails out. `traits` says whether they are loaded, stored or both.
    pub fn check_access(&mut self, size: usize, traits: u8) -> Checked {
        self.require((1..=MAX_ACCESS).contains(&size) && traits & (Op::LOADS | Op::STORES) != 0);
        let size = size as u8;
        let tlb = TlbPlace::data(self.variant.is_user());
        let (write, resume) = (traits & Op::STORES != 0, self.code.here());
        let routine =
            self.routines.data_miss[usize::from(self.variant.is_user())][usize::from(write)];
        tlb.look_up(&mut self.code, write);
        emit!(self.code ; cmp r11, PAGE_SIZE as i32 - i32::from(size));
        self.branch_to_cold(Condition::A, Cold::Miss { routine, size, resume, start: self.start });
        self.finish_access(
            |code| emit!(code ; paddq xmm14, [r15 + rax + tlb.tag(false)]),
            |code| emit!(code ; vpaddq xmm14, xmm14, [r15 + rax + tlb.tag(false)]),
            |code| emit!(code ; add r11, [r15 + rax + tlb.host()]),
        );
        self.record_accesses(traits);
        Checked { size: size.into(), writable: write, alignment: 1 }
    }

    /// R11 is an offset in a page. `add_addresses` adds the page's linear and physical address to
    /// the halves of XMM14, as does its VEX form, and `add_host` its host address to R11.
    fn finish_access(
        &mut self,
        add_addresses: impl FnOnce(&mut Section),
        add_addresses_by_vex: impl FnOnce(&mut Section),
        add_host: impl FnOnce(&mut Section),
    ) {
        const { assert!(TableLayout::PHYSICAL == TableLayout::TAG + 8) };
        const { assert!(offset_of!(Access, linear) == 0 && offset_of!(Access, physical) == 8) };
        if !self.variant.traces_accesses() {
            return add_host(&mut self.code);
        }
        if self.vectors.wide {
            emit!(self.code ; vmovq xmm14, r11 ; vpunpcklqdq xmm14, xmm14, xmm14);
            add_addresses_by_vex(&mut self.code);
        } else {
            emit!(self.code ; movq xmm14, r11 ; punpcklqdq xmm14, xmm14);
            add_addresses(&mut self.code);
        }
        add_host(&mut self.code);
        emit!(self.code ; mov rax, [BYTE r15 + NEXT_ACCESS]);
    }

    fn record_accesses(&mut self, traits: u8) {
        for (wanted, kind) in [(Op::LOADS, AccessKind::Load), (Op::STORES, AccessKind::Store)] {
            if self.variant.traces_accesses() && traits & wanted != 0 {
                self.record_access(self.progress.access_records, kind);
            }
        }
    }

    /// Writes the addresses in XMM14 to one of the records that RAX points to.
    fn record_access(&mut self, number: i32, kind: AccessKind) {
        const TAIL: usize = offset_of!(Access, kind);
        let mut tail = [0; 4];
        tail[0] = kind as u8;
        tail[offset_of!(Access, user) - TAIL] = self.variant.is_user().into();
        tail[offset_of!(Access, first) - TAIL] = true.into();
        let record = number * size_of::<Access>() as i32;
        self.progress.access_records += 1;
        if self.vectors.wide {
            emit!(self.code ; vmovdqu [rax + record], xmm14);
        } else {
            emit!(self.code ; movdqu [rax + record], xmm14);
        }
        emit!(self.code ; mov DWORD [rax + record + TAIL as i32], i32::from_le_bytes(tail));
    }
}
