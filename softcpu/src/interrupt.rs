//! The delivery of interrupts and exceptions through the IDT.

use x86::Gpr::RSP;
use x86::nested::{Injection, Interruption};
use x86::selector::{TI, without_rpl};
use x86::{
    Attributes, Cr0, DescriptorTable, Dr6, Dr7, Feature, Gate, Kind, Linear, Rflags, Segment,
    SelectorError, Shadow, Sreg, Vector, tss,
};

use crate::arch::RIP;
use crate::core::Core;
use crate::descriptor::bad_selector;
use crate::exit::Exit;
use crate::fault::{Fault, Result, require};
use crate::nested::{Cause, TaskSource};
use crate::privilege::Privilege;
use crate::retired::{Branch, BranchKind};
use crate::virtual_8086::DATA_SEGMENTS;
use crate::word::mask;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Interrupt,
    Nmi,
    /// The handler returns to the faulting instruction, with RF set.
    Fault,
    /// A debug exception, or any that a hypervisor injects.
    Exception,
    /// INT n.
    Int,
    Int1,
    /// INT3 and INTO.
    Trap,
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub vector: Vector,
    pub origin: Origin,
    pub error_code: Option<u32>,
    /// How far past RIP the handler returns, for an instruction's event that is injected.
    pub length: u64,
}

impl Event {
    pub const NMI: Self = Self::new(Vector::NMI, Origin::Nmi);
    pub const DEBUG: Self = Self::new(Vector::DB, Origin::Exception);

    pub const fn new(vector: Vector, origin: Origin) -> Self {
        Self { vector, origin, error_code: None, length: 0 }
    }

    pub fn interrupt(vector: Vector) -> Self {
        Self::new(vector, Origin::Interrupt)
    }

    pub fn injected(Injection { event, length }: Injection) -> Self {
        let origin = match event.kind() {
            Interruption::NMI => return Self::NMI,
            Interruption::EXCEPTION => Origin::Exception,
            Interruption::SOFTWARE_INTERRUPT => Origin::Int,
            Interruption::PRIVILEGED_SOFTWARE_EXCEPTION => Origin::Int1,
            Interruption::SOFTWARE_EXCEPTION => Origin::Trap,
            _ => Origin::Interrupt,
        };
        let plain = Self { error_code: event.error_code(), ..Self::new(event.vector(), origin) };
        if plain.is_instruction() { Self { length, ..plain } } else { plain }
    }

    /// For a hypervisor.
    pub fn describe(self) -> Interruption {
        let kind = match self.origin {
            Origin::Interrupt => Interruption::INTERRUPT,
            Origin::Nmi => Interruption::NMI,
            Origin::Fault | Origin::Exception => Interruption::EXCEPTION,
            Origin::Int => Interruption::SOFTWARE_INTERRUPT,
            Origin::Int1 => Interruption::PRIVILEGED_SOFTWARE_EXCEPTION,
            Origin::Trap => Interruption::SOFTWARE_EXCEPTION,
        };
        Interruption::new(kind, self.vector, self.error_code)
    }

    pub fn is_instruction(&self) -> bool {
        matches!(self.origin, Origin::Int | Origin::Int1 | Origin::Trap)
    }

    /// Whether the gate's DPL counts, and a fault on the way has no EXT bit.
    fn is_software(&self) -> bool {
        matches!(self.origin, Origin::Int | Origin::Trap)
    }

    /// `None` for what is not an exception.
    fn exception(fault: Fault) -> Option<Self> {
        let (vector, error_code) = match fault {
            Fault::DivideError => (Vector::DE, None),
            Fault::BoundRange => (Vector::BR, None),
            Fault::InvalidOpcode | Fault::MissingExtension => (Vector::UD, None),
            Fault::DeviceNotAvailable => (Vector::NM, None),
            Fault::Double => (Vector::DF, Some(0)),
            Fault::InvalidTss(code) => (Vector::TS, Some(code)),
            Fault::SegmentNotPresent(code) => (Vector::NP, Some(code)),
            Fault::Stack(code) => (Vector::SS, Some(code)),
            Fault::GeneralProtection(code) => (Vector::GP, Some(code)),
            Fault::NonCanonical => (Vector::GP, Some(0)),
            Fault::Page(code) => (Vector::PF, Some(code.0)),
            Fault::X87 => (Vector::MF, None),
            Fault::AlignmentCheck => (Vector::AC, Some(0)),
            Fault::Simd => (Vector::XM, None),
            Fault::GeneralDetect
            | Fault::Retry
            | Fault::LongString
            | Fault::Wait
            | Fault::Unfinished
            | Fault::VmExit
            | Fault::Unimplemented => return None,
        };
        Some(Self { error_code: error_code.map(u32::from), ..Self::new(vector, Origin::Fault) })
    }

    fn is_exception(&self, vector: Vector) -> bool {
        matches!(self.origin, Origin::Fault | Origin::Exception) && self.vector == vector
    }

    fn is_contributory(&self) -> bool {
        let vectors = [Vector::DE, Vector::TS, Vector::NP, Vector::SS, Vector::GP];
        vectors.into_iter().any(|vector| self.is_exception(vector))
    }

    /// Whether `second`, met while delivering this, makes a double fault.
    fn doubles_with(&self, second: &Self) -> bool {
        self.is_exception(Vector::PF) || self.is_contributory() && second.is_contributory()
    }
}

impl Fault {
    /// The same fault, met in delivering an event that is not INT n, INT3 or INTO.
    pub fn external(self) -> Self {
        const EXT: u16 = SelectorError::EXT.0;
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
    words: [u64; 10],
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
            Some(event) => self.exit_for(Cause::Exception(event)).or_else(|| self.deliver(event)),
            None if fault == Fault::VmExit => Some(self.leave_guest()),
            None => Some(self.unimplemented()),
        }
    }

    /// What a #DB does to the debug registers.
    pub fn note_debug_causes(&mut self, causes: Dr6) {
        self.arch.sys.dr6 = self.arch.sys.dr6 & !Dr6::BREAKPOINTS | causes;
        self.arch.sys.dr7 &= !Dr7::GD;
    }

    /// Delivers a #DB with these bits of DR6.
    pub fn raise_debug(&mut self, causes: Dr6) -> Option<Exit> {
        if let Some(exit) = self.exit_for(Cause::Debug(causes)) {
            return Some(exit);
        }
        self.note_debug_causes(causes);
        match self.deliver(Event::DEBUG) {
            None | Some(Exit::Yield) => Some(Exit::DebugException),
            failure => failure,
        }
    }

    /// Delivers an event between instructions, or else what its delivery runs into.
    pub fn deliver(&mut self, mut event: Event) -> Option<Exit> {
        let (from, from_user) = (self.arch.linear_ip().0, self.arch.privilege().is_user());
        self.run.deliveries = self.run.deliveries.saturating_add(1);
        self.run.fruitless_deliveries = self.run.fruitless_deliveries.saturating_add(1);
        self.records.delivered = true;
        self.run.debugger.note_step();
        self.arch.sys.halted = false;
        // Delivery ends a shadow, and loses the traps that it has put off (Intel SDM 3A, 6.8.3).
        self.arch.sys.shadow = Shadow::None;
        self.arch.sys.pending_debug = Dr6::NONE;
        loop {
            if event.origin == Origin::Fault && event.vector == Vector::PF {
                self.arch.sys.cr2 = self.flight.fault_address.0;
            }
            let Err(fault) = self.vector_to(event) else { break };
            // To AMD, whose hypervisors look, no exception is external (APM 2, 8.4.1).
            let is_exception = matches!(event.origin, Origin::Fault | Origin::Exception);
            let is_internal =
                event.is_software() || is_exception && self.features.has(Feature::SVM);
            let fault = if is_internal { fault } else { fault.external() };
            let Some(second) = Event::exception(fault) else { return self.raise(fault) };
            if let Some(exit) = self.exit_for(Cause::Exception(second)) {
                return Some(exit);
            }
            self.flight.delivering = None;
            if second.is_exception(Vector::PF) {
                self.arch.sys.cr2 = self.flight.fault_address.0;
            }
            if event.is_exception(Vector::DF) {
                return self.exit_for(Cause::Shutdown).or(Some(Exit::Shutdown));
            }
            let doubled = event.doubles_with(&second).then_some(Fault::Double);
            event = doubled.and_then(Event::exception).unwrap_or(second);
            if doubled.is_some()
                && let Some(exit) = self.exit_for(Cause::Exception(event))
            {
                return Some(exit);
            }
        }
        self.leave_mark(if from_user { Privilege::User } else { Privilege::Kernel });
        if self.run.limits.trace_branches {
            self.records.trace.branches.push(Branch {
                from,
                to: self.arch.linear_ip().0,
                tsc: self.records.tsc(),
                kind: BranchKind::Interrupt,
                taken: true,
                length: 0,
                from_user,
                to_user: self.arch.privilege().is_user(),
            });
        }
        (self.run.limits.trace_branches || self.run.limits.yield_on_context).then_some(Exit::Yield)
    }

    /// One attempt at delivery. The handler will return to RIP.
    pub fn vector_to(&mut self, event: Event) -> Result {
        (self.flight.delivering, self.flight.unblocked_nmis) = (Some(event), false);
        if !self.arch.sys.cr0.has(Cr0::PE) {
            self.vector_in_real_mode(event, self.arch.sys.idtr)?;
            self.arch.rflags &= !Rflags::AC;
        } else if event.origin == Origin::Int && self.redirects(event.vector)? {
            self.vector_in_real_mode(event, DescriptorTable { base: 0, limit: u16::MAX })?;
        } else {
            self.vector_in_protected_mode(event)?;
        }
        self.flight.delivering = None;
        Ok(())
    }

    fn vector_in_protected_mode(&mut self, event: Event) -> Result {
        let gate = self.gate(event)?;
        let (gate_kind, selector) = (gate.attributes().kind(), gate.selector());
        let target = self.descriptor(selector)?;
        let fits_mode = !self.arch.long_mode() || target.has(Attributes::L);
        require(target.dpl() <= self.arch.cpl() && fits_mode, bad_selector(selector))?;
        let cpl = if target.is_conforming() { self.arch.cpl() } else { target.dpl() };
        let code = self.code_segment(target, cpl)?;
        let saved: &[_] = if self.arch.is_virtual_8086() { &DATA_SEGMENTS } else { &[] };
        require(saved.is_empty() || cpl == 0, bad_selector(selector))?;
        let word_size = match gate_kind {
            _ if self.arch.long_mode() => 8,
            Kind::INTERRUPT_GATE | Kind::TRAP_GATE => 4,
            _ => 2,
        };
        let offset = gate.offset() & mask(word_size);
        let offset = self.entry_point(&code, offset)?;

        let (stack, pointer) = self.handler_stack(cpl, gate.ist())?;
        let mut frame = Frame::default();
        for &register in saved.iter().rev() {
            frame.push(self.arch.sys.segments[register].selector.into());
        }
        if self.arch.long_mode() || cpl < self.arch.cpl() {
            frame.push(self.arch.sys.segments[Sreg::SS].selector.into());
            frame.push(self.arch.regs[RSP]);
        }
        frame.push((self.arch.full_rflags() | Rflags::RF.when(event.origin == Origin::Fault)).0);
        frame.push(self.arch.sys.segments[Sreg::CS].selector.into());
        frame.push(self.arch.regs[RIP].wrapping_add(event.length));
        if let Some(error_code) = event.error_code {
            frame.push(error_code.into());
        }
        let pointer = self.write_frame(&frame, word_size, &stack, pointer)?;

        saved.iter().for_each(|&register| self.arch.sys.segments[register] = Segment::null(0, 0));
        self.arch.sys.segments[Sreg::SS] = stack;
        self.enter_code(code, offset);
        self.set_stack_pointer(pointer);
        self.arch.rflags &= !(Rflags::TF | Rflags::NT | Rflags::RF | Rflags::VM);
        if matches!(gate_kind, Kind::INTERRUPT_GATE | Kind::INTERRUPT_GATE_16) {
            self.arch.rflags &= !Rflags::IF;
        }
        Ok(())
    }

    /// The event's interrupt or trap gate, if it may be used.
    fn gate(&mut self, event: Event) -> Result<Gate> {
        let code = u16::from(event.vector.0) << 3 | SelectorError::IDT.0;
        let size = Gate::size(self.arch.long_mode());
        let offset = u64::from(event.vector.0) * size;
        require(
            offset + size - 1 <= self.arch.sys.idtr.limit.into(),
            Fault::GeneralProtection(code),
        )?;
        let address = self.table_address(self.arch.sys.idtr.base, offset);
        let gate = Gate(if self.arch.long_mode() {
            self.read_system::<u128>(address)?
        } else {
            self.read_system::<u64>(address)?.into()
        });
        let rights = gate.attributes();
        let known = match rights.kind() {
            Kind::INTERRUPT_GATE | Kind::TRAP_GATE => true,
            Kind::INTERRUPT_GATE_16 | Kind::TRAP_GATE_16 | Kind::TASK_GATE => {
                !self.arch.long_mode()
            }
            _ => false,
        };
        let allowed = !event.is_software() || rights.dpl() >= self.arch.cpl();
        require(known && allowed, Fault::GeneralProtection(code))?;
        require(rights.has(Attributes::P), Fault::SegmentNotPresent(code))?;
        if rights.kind() == Kind::TASK_GATE {
            return self.switch_task(gate.selector(), TaskSource::Gate);
        }
        Ok(gate)
    }

    /// Checks the new TSS. Only a hypervisor can do the rest, for its guest.
    pub fn switch_task<T>(&mut self, selector: u16, source: TaskSource) -> Result<T> {
        let code = without_rpl(selector);
        let (wrong, [narrow, wide]) = match source {
            TaskSource::Iret => (Fault::InvalidTss(code), [Kind::BUSY_TSS_16, Kind::BUSY_TSS]),
            _ => (bad_selector(selector), [Kind::TSS_16, Kind::TSS]),
        };
        require(selector & TI == 0, wrong)?;
        let task = match self.descriptor(selector) {
            Err(Fault::GeneralProtection(_)) => return Err(wrong),
            task => task?,
        };
        require([narrow, wide].contains(&task.kind()), wrong)?;
        require(task.has(Attributes::P), Fault::SegmentNotPresent(code))?;
        let least_limit = if task.kind() == wide { 0x67 } else { 0x2B };
        require(task.limit >= least_limit, Fault::InvalidTss(code))?;
        self.intercept(Cause::TaskSwitch { selector, source }).and(Err(Fault::Unimplemented))
    }

    /// The stack on which a handler at `cpl` starts.
    fn handler_stack(&mut self, cpl: u8, ist: u64) -> Result<(Segment, u64)> {
        let inward = cpl < self.arch.cpl();
        let current = (self.arch.sys.segments[Sreg::SS], self.arch.regs[RSP]);
        let ring_stack = tss::STACKS + 8 * u64::from(cpl);
        if self.arch.long_mode() {
            let pointer = match ist {
                0 if !inward => current.1,
                0 => self.read_tss(ring_stack)?,
                _ => self.read_tss(tss::IST + 8 * (ist - 1))?,
            };
            let segment = if inward { Segment::null(cpl.into(), cpl) } else { current.0 };
            return Ok((segment, pointer & !0xF));
        }
        if !inward {
            return Ok(current);
        }
        require(self.arch.sys.tr.kind() != Kind::BUSY_TSS_16, Fault::Unimplemented)?;
        let pair = self.read_tss(ring_stack)?;
        match self.stack_segment((pair >> 32) as u16, cpl, false) {
            Err(Fault::GeneralProtection(code)) => Err(Fault::InvalidTss(code)),
            segment => Ok((segment?, pair & 0xFFFF_FFFF)),
        }
    }

    fn read_tss(&mut self, offset: u64) -> Result<u64> {
        let tss = self.arch.sys.tr;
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
        let linear = if self.arch.long_mode() {
            Linear(pointer)
        } else {
            let offset = pointer & mask(if stack.has(Attributes::DB) { 4 } else { 2 });
            require(stack.contains(offset, bytes.len()), Fault::Stack(0))?;
            self.table_address(stack.base, offset)
        };
        match self.write_system(linear, bytes, Privilege::of_cpl(stack.dpl())) {
            Err(Fault::NonCanonical) => Err(Fault::Stack(0)),
            written => written.map(|()| pointer),
        }
    }

    fn vector_in_real_mode(&mut self, event: Event, table: DescriptorTable) -> Result {
        let offset = 4 * u64::from(event.vector.0);
        require(offset + 3 <= table.limit.into(), crate::fault::GP)?;
        let target = self.read_system::<u32>(self.table_address(table.base, offset))?;
        let (code, stack) = (self.arch.sys.segments[Sreg::CS], self.arch.sys.segments[Sreg::SS]);
        let mut frame = Frame::default();
        let back = self.arch.regs[RIP].wrapping_add(event.length);
        for word in [self.arch.pushed_flags().0, code.selector.into(), back] {
            frame.push(word);
        }
        let pointer = self.write_frame(&frame, 2, &stack, self.arch.regs[RSP])?;
        self.set_stack_pointer(pointer);
        let enabling = if self.arch.is_iopl_sensitive() { Rflags::VIF } else { Rflags::IF };
        self.arch.rflags &= !(enabling | Rflags::TF | Rflags::RF);
        self.enter_code(code.in_real_mode((target >> 16) as u16), (target & 0xFFFF).into());
        Ok(())
    }
}
