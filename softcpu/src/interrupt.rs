//! The delivery of interrupts and exceptions through the IDT.

use crate::core::{Core, RIP};
use crate::debug::{dr6, dr7};
use crate::descriptor::{bad_selector, kind, without_rpl};
use crate::exit::Exit;
use crate::fault::{Fault, Result, require};
use crate::retired::{Branch, BranchKind};
use crate::state::gpr::RSP;
use crate::state::{Segment, rflags, sreg};
use crate::word::mask;

pub(crate) mod vector {
    pub const DEBUG: u8 = 1;
    pub const NMI: u8 = 2;
    pub const BREAKPOINT: u8 = 3;
    pub const OVERFLOW: u8 = 4;
    pub const DOUBLE_FAULT: u8 = 8;
    pub const PAGE_FAULT: u8 = 14;
}

/// Bits of a selector error code.
const EXT: u16 = 1 << 0;
const IDT: u16 = 1 << 1;

/// Offsets in a TSS.
const TSS_STACKS: u64 = 4;
const TSS_IST: u64 = 0x24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// INT n, INT3 and INTO.
    Software,
    /// An interrupt or a debug exception.
    External,
    /// The handler returns to the faulting instruction, with RF set.
    Fault,
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    vector: u8,
    origin: Origin,
    error_code: Option<u16>,
}

impl Event {
    pub fn software(vector: u8) -> Self {
        Self { vector, origin: Origin::Software, error_code: None }
    }

    pub fn external(vector: u8) -> Self {
        Self { vector, origin: Origin::External, error_code: None }
    }

    /// `None` for what is not an exception.
    fn exception(fault: Fault) -> Option<Self> {
        let (vector, error_code) = match fault {
            Fault::DivideError => (0, None),
            Fault::BoundRange => (5, None),
            Fault::InvalidOpcode | Fault::MissingExtension => (6, None),
            Fault::DeviceNotAvailable => (7, None),
            Fault::Double => (vector::DOUBLE_FAULT, Some(0)),
            Fault::InvalidTss(code) => (10, Some(code)),
            Fault::SegmentNotPresent(code) => (11, Some(code)),
            Fault::Stack(code) => (12, Some(code)),
            Fault::GeneralProtection(code) => (13, Some(code)),
            Fault::NonCanonical => (13, Some(0)),
            Fault::Page(code) => (vector::PAGE_FAULT, Some(code)),
            Fault::X87 => (16, None),
            Fault::AlignmentCheck => (17, Some(0)),
            Fault::Simd => (19, None),
            Fault::GeneralDetect
            | Fault::Retry
            | Fault::Wait
            | Fault::Unfinished
            | Fault::Unimplemented => return None,
        };
        Some(Self { vector, origin: Origin::Fault, error_code })
    }

    fn is_exception(&self, vector: u8) -> bool {
        self.origin == Origin::Fault && self.vector == vector
    }

    fn is_contributory(&self) -> bool {
        self.origin == Origin::Fault && matches!(self.vector, 0 | 10..=13)
    }

    /// Whether `second`, met while delivering this, makes a double fault.
    fn doubles_with(&self, second: &Self) -> bool {
        self.is_exception(vector::PAGE_FAULT) || self.is_contributory() && second.is_contributory()
    }
}

impl Fault {
    /// The same fault, met in delivering an event that is not INT n, INT3 or INTO.
    pub fn external(self) -> Self {
        match self {
            Self::InvalidTss(code) => Self::InvalidTss(code | EXT),
            Self::SegmentNotPresent(code) => Self::SegmentNotPresent(code | EXT),
            Self::Stack(code) => Self::Stack(code | EXT),
            Self::GeneralProtection(code) => Self::GeneralProtection(code | EXT),
            Self::NonCanonical => Self::GeneralProtection(EXT),
            _ => self,
        }
    }
}

/// The words that delivery pushes, in the order of their pushing.
#[derive(Default)]
struct Frame {
    words: [u64; 6],
    length: usize,
}

impl Frame {
    fn push(&mut self, word: u64) {
        self.words[self.length] = word;
        self.length += 1;
    }
}

impl Core {
    /// Delivers an exception, and returns the reason if the run must end.
    pub fn raise(&mut self, fault: Fault) -> Option<Exit> {
        match Event::exception(fault) {
            Some(event) => self.deliver(event),
            None => Some(self.unimplemented()),
        }
    }

    /// Delivers a #DB with these bits of DR6.
    pub fn raise_debug(&mut self, causes: u64) -> Option<Exit> {
        self.sys.dr6 = self.sys.dr6 & !dr6::BREAKPOINTS | causes;
        self.sys.dr7 &= !dr7::GD;
        match self.deliver(Event::external(vector::DEBUG)) {
            None | Some(Exit::Yield) => Some(Exit::DebugException),
            failure => failure,
        }
    }

    /// Delivers an event between instructions, or else what its delivery runs into.
    pub fn deliver(&mut self, mut event: Event) -> Option<Exit> {
        let (from, from_user) = (self.linear_ip(), self.ring != 0);
        self.deliveries = self.deliveries.saturating_add(1);
        self.debugger.note_step();
        self.sys.halted = false;
        // Delivery ends a shadow, and loses the traps that it has put off (Intel SDM 3A, 6.8.3).
        self.sys.interrupt_shadow = false;
        (self.flight.loaded_ss, self.flight.watchpoints) = (false, 0);
        loop {
            if event.is_exception(vector::PAGE_FAULT) {
                self.sys.cr2 = self.fault_address;
            }
            let Err(fault) = self.vector_to(event) else { break };
            let Some(second) = Event::exception(fault.external()) else {
                return Some(self.unimplemented());
            };
            if second.is_exception(vector::PAGE_FAULT) {
                self.sys.cr2 = self.fault_address;
            }
            if event.is_exception(vector::DOUBLE_FAULT) {
                return Some(Exit::Shutdown);
            }
            let doubled = event.doubles_with(&second).then_some(Fault::Double);
            event = doubled.and_then(Event::exception).unwrap_or(second);
        }
        self.limits.trace_branches.then(|| {
            self.trace.branches.push(Branch {
                from,
                to: self.linear_ip(),
                tsc: self.tsc(),
                kind: BranchKind::Interrupt,
                taken: true,
                length: 0,
                from_user,
                to_user: self.ring != 0,
            });
            Exit::Yield
        })
    }

    /// One attempt at delivery. The handler will return to RIP.
    pub fn vector_to(&mut self, event: Event) -> Result {
        if !self.protected_mode() {
            return self.vector_in_real_mode(event.vector);
        }
        let gate = self.gate(event)?;
        let gate_kind = (gate >> 40) as u16 & 0x1F;
        let selector = (gate >> 16) as u16;
        let target = self.descriptor(selector)?;
        let fits_mode = !self.long_mode() || target.has(Segment::L);
        require(target.dpl() <= self.cpl() && fits_mode, bad_selector(selector))?;
        let cpl = if target.is_conforming() { self.cpl() } else { target.dpl() };
        let code = self.code_segment(target, cpl)?;
        let word_size = match gate_kind {
            _ if self.long_mode() => 8,
            kind::INTERRUPT_GATE | kind::TRAP_GATE => 4,
            _ => 2,
        };
        let offset = (gate & 0xFFFF | gate >> 32 & !0xFFFF) as u64 & mask(word_size);
        let offset = self.entry_point(&code, offset)?;

        let (stack, pointer) = self.handler_stack(cpl, (gate >> 32) as u64 & 7)?;
        let mut frame = Frame::default();
        if self.long_mode() || cpl < self.cpl() {
            frame.push(self.sys.segments[sreg::SS].selector.into());
            frame.push(self.regs[RSP]);
        }
        frame.push(self.full_rflags() | if event.origin == Origin::Fault { rflags::RF } else { 0 });
        frame.push(self.sys.segments[sreg::CS].selector.into());
        frame.push(self.regs[RIP]);
        if let Some(error_code) = event.error_code {
            frame.push(error_code.into());
        }
        let pointer = self.write_frame(&frame, word_size, &stack, pointer)?;

        self.sys.segments[sreg::SS] = stack;
        self.enter_code(code, offset);
        self.set_stack_pointer(pointer);
        self.rflags &= !(rflags::TF | rflags::NT | rflags::RF | rflags::VM);
        if matches!(gate_kind, kind::INTERRUPT_GATE | kind::INTERRUPT_GATE_16) {
            self.rflags &= !rflags::IF;
        }
        Ok(())
    }

    /// The event's interrupt or trap gate, if it may be used.
    fn gate(&mut self, event: Event) -> Result<u128> {
        let code = u16::from(event.vector) << 3 | IDT;
        let size = if self.long_mode() { 16 } else { 8 };
        let offset = u64::from(event.vector) * size;
        require(offset + size - 1 <= self.sys.idtr.limit.into(), Fault::GeneralProtection(code))?;
        let address = self.table_address(self.sys.idtr.base, offset);
        let gate = if self.long_mode() {
            self.read_system::<u128>(address)?
        } else {
            self.read_system::<u64>(address)?.into()
        };
        let rights = Segment::from_descriptor(0, gate as u64);
        let known = match rights.kind() {
            kind::INTERRUPT_GATE | kind::TRAP_GATE => true,
            kind::INTERRUPT_GATE_16 | kind::TRAP_GATE_16 | kind::TASK_GATE => !self.long_mode(),
            _ => false,
        };
        let allowed = event.origin != Origin::Software || rights.dpl() >= self.cpl();
        require(known && allowed, Fault::GeneralProtection(code))?;
        require(rights.has(Segment::P), Fault::SegmentNotPresent(code))?;
        require(rights.kind() != kind::TASK_GATE, Fault::Unimplemented)?;
        Ok(gate)
    }

    /// The stack on which a handler at `cpl` starts.
    fn handler_stack(&mut self, cpl: u8, ist: u64) -> Result<(Segment, u64)> {
        let inward = cpl < self.cpl();
        let current = (self.sys.segments[sreg::SS], self.regs[RSP]);
        let ring_stack = TSS_STACKS + 8 * u64::from(cpl);
        if self.long_mode() {
            let pointer = match ist {
                0 if !inward => current.1,
                0 => self.read_tss(ring_stack)?,
                _ => self.read_tss(TSS_IST + 8 * (ist - 1))?,
            };
            let segment = if inward { Segment::null(cpl.into(), cpl) } else { current.0 };
            return Ok((segment, pointer & !0xF));
        }
        if !inward {
            return Ok(current);
        }
        require(self.sys.tr.kind() != kind::BUSY_TSS_16, Fault::Unimplemented)?;
        let pair = self.read_tss(ring_stack)?;
        match self.stack_segment((pair >> 32) as u16, cpl, false) {
            Err(Fault::GeneralProtection(code)) => Err(Fault::InvalidTss(code)),
            segment => Ok((segment?, pair & 0xFFFF_FFFF)),
        }
    }

    fn read_tss(&mut self, offset: u64) -> Result<u64> {
        let tss = self.sys.tr;
        require(offset + 7 <= tss.limit.into(), Fault::InvalidTss(without_rpl(tss.selector)))?;
        self.read_system(self.table_address(tss.base, offset))
    }

    /// Writes the frame below `pointer`, and returns the new stack pointer.
    fn write_frame(&mut self, frame: &Frame, size: u8, stack: &Segment, top: u64) -> Result<u64> {
        let size = usize::from(size);
        let mut bytes = [0; 48];
        let bytes = &mut bytes[..frame.length * size];
        for (slot, word) in bytes.rchunks_mut(size).zip(frame.words) {
            slot.copy_from_slice(&word.to_le_bytes()[..size]);
        }
        let pointer = top.wrapping_sub(bytes.len() as u64);
        let linear = if self.long_mode() {
            pointer
        } else {
            let offset = pointer & mask(if stack.has(Segment::DB) { 4 } else { 2 });
            require(stack.contains(offset, bytes.len()), Fault::Stack(0))?;
            self.table_address(stack.base, offset)
        };
        match self.write_system(linear, bytes, usize::from(stack.dpl() != 0)) {
            Err(Fault::NonCanonical) => Err(Fault::Stack(0)),
            written => written.map(|()| pointer),
        }
    }

    fn vector_in_real_mode(&mut self, vector: u8) -> Result {
        let offset = 4 * u64::from(vector);
        require(offset + 3 <= self.sys.idtr.limit.into(), crate::fault::GP)?;
        let target = self.read_system::<u32>(self.table_address(self.sys.idtr.base, offset))?;
        let (code, stack) = (self.sys.segments[sreg::CS], self.sys.segments[sreg::SS]);
        let mut frame = Frame::default();
        for word in [self.full_rflags(), code.selector.into(), self.regs[RIP]] {
            frame.push(word);
        }
        let pointer = self.write_frame(&frame, 2, &stack, self.regs[RSP])?;
        self.set_stack_pointer(pointer);
        self.rflags &= !(rflags::IF | rflags::TF | rflags::AC | rflags::RF);
        self.enter_code(code.in_real_mode((target >> 16) as u16), (target & 0xFFFF).into());
        Ok(())
    }
}
