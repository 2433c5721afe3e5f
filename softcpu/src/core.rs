//! One logical processor: its registers, its TLB and the instruction in flight.

use x86::{Attributes, Cr0, Efer, Gpr, Linear, Rflags, Sreg, State, System};

use crate::decode::missing::MissingInstruction;
use crate::exec::FloatUnit;
use crate::exit::{Limits, Reply, Request};
use crate::fault::{Fault, GP, Result, require};
use crate::memory::{Ram, Tlb};
use crate::op::{HIGH_BYTE, Op};
use crate::privilege::Privilege;
use crate::retired::{Retired, Trace};
use crate::run::Deadline;
use crate::status::Status;
use crate::translate::Frame;
use crate::traps::Debugger;
use crate::word::Word;

/// Indexes of [`Core::regs`] past the general registers.
pub(crate) const RIP: usize = 16;
pub(crate) const ZERO: usize = 17;

/// `T` is only ever anything but a [`Tlb`] while a core is being built.
#[repr(C)]
pub(crate) struct Core<T = Tlb> {
    pub frame: Frame,
    pub status: Status,
    /// RFLAGS without the status flags.
    pub rflags: Rflags,
    /// A power of two long, so that masking an index replaces checking it.
    pub regs: [u64; 32],
    pub privilege: Privilege,
    /// The default address size in bits.
    pub bitness: u8,
    /// Whether the last conditional branch was taken.
    pub taken: bool,
    /// Every access takes the slow path, where it is traced and checked.
    pub observed: bool,
    /// No block is running, so decoded code may be overwritten.
    pub stepping: bool,
    pub sys: System,
    pub fpu: FloatUnit,
    pub fault_address: Linear,
    pub flight: Flight,
    pub limits: Limits,
    pub deadline: Deadline,
    /// The interrupts and exceptions of this run.
    pub deliveries: u32,
    /// The iterations of REP string instructions in this run.
    pub iterations: u64,
    pub retired: Retired,
    /// The time-stamp counter, less the cycles in `retired`.
    pub tsc_base: u64,
    pub trace: Trace,
    /// The most accesses that translated code may add to the trace unchecked.
    pub access_room: usize,
    pub debugger: Debugger,
    pub missing: Option<MissingInstruction>,
    /// Held by the selected core, and empty in the others.
    pub ram: Ram,
    pub tlb: T,
}

/// What is known of an instruction that has begun and not retired.
#[derive(Default)]
pub(crate) struct Flight {
    /// The instruction that waits for a reply.
    pub waiting: Option<Op>,
    pub request: Option<Request>,
    /// The replies so far. Each attempt asks the same questions in the same order.
    pub replies: Vec<Reply>,
    pub replies_used: usize,
    /// A single-step trap follows the instruction.
    pub single_step: bool,
    /// The instruction is PAUSE.
    pub paused: bool,
    /// It follows a load of SS, and waits for a reply.
    pub after_ss: bool,
    /// A bit for each kind of access that it has traced.
    pub accessed: u8,
    /// The traced accesses from here on are dropped if it does not retire.
    pub first_access: usize,
}

impl Core {
    pub fn new() -> Box<Self> {
        let head = Core::<[Tlb; 0]> {
            regs: [0; 32],
            status: Status::default(),
            rflags: Rflags::NONE,
            frame: Frame::default(),
            privilege: Privilege::Kernel,
            bitness: 16,
            taken: false,
            observed: false,
            stepping: true,
            sys: System::default(),
            fpu: FloatUnit::default(),
            fault_address: Linear(0),
            flight: Flight::default(),
            limits: Limits::cycles(0),
            deadline: Deadline::default(),
            deliveries: 0,
            iterations: 0,
            retired: Retired::default(),
            tsc_base: 0,
            trace: Trace::default(),
            access_room: 0,
            debugger: Debugger::default(),
            missing: None,
            ram: Ram::default(),
            tlb: [],
        };
        // The TLB is too large for a stack, and its untouched pages should cost nothing.
        let mut core = Box::<Self>::new_zeroed();
        // SAFETY: both types are `repr(C)` and agree up to their last field, where `head` ends.
        // That field holds only integers, so zeroes are a value of it.
        let mut core = unsafe {
            core.as_mut_ptr().cast::<Core<[Tlb; 0]>>().write(head);
            core.assume_init()
        };
        core.tlb.finish_zeroed();
        core.set_state(&State::reset());
        core
    }

    pub fn state(&self) -> State {
        State {
            gpr: std::array::from_fn(|i| self.regs[i]),
            rip: self.regs[RIP],
            rflags: self.full_rflags(),
            system: self.sys.clone(),
            fpu: self.fpu.0.clone(),
        }
    }

    pub fn set_state(&mut self, state: &State) {
        self.regs[..16].copy_from_slice(&state.gpr);
        self.regs[RIP] = state.rip;
        self.set_rflags(state.rflags);
        self.sys = state.system.clone();
        self.fpu.0 = state.fpu.clone();
        self.flight = Flight::default();
        self.tlb.flush_all();
        self.mode_changed();
    }

    /// A general register by its number in an [`Op`], zero-extended.
    #[inline(always)]
    pub fn gpr<T: Word>(&self, number: u8) -> u64 {
        let shift = if T::BYTES == 1 && number & HIGH_BYTE != 0 { 8 } else { 0 };
        self.regs[usize::from(number) % 32] >> shift & T::MASK
    }

    /// Writing 32 bits clears the upper half; writing 8 or 16 keeps the rest.
    #[inline(always)]
    pub fn set_gpr<T: Word>(&mut self, number: u8, value: u64) {
        let shift = if T::BYTES == 1 && number & HIGH_BYTE != 0 { 8 } else { 0 };
        let register = &mut self.regs[usize::from(number) % 32];
        let kept = if T::BYTES < 4 { *register & !(T::MASK << shift) } else { 0 };
        *register = kept | (value & T::MASK) << shift;
    }

    /// [`Self::set_gpr`] for a size in bytes that is known only at run time.
    #[inline(always)]
    pub fn set_gpr_sized(&mut self, number: Gpr, bytes: u8, value: u64) {
        match bytes {
            8 => self.set_gpr::<u64>(number as u8, value),
            4 => self.set_gpr::<u32>(number as u8, value),
            _ => self.set_gpr::<u16>(number as u8, value),
        }
    }

    pub fn full_rflags(&self) -> Rflags {
        self.rflags | self.status.to_rflags()
    }

    pub fn set_rflags(&mut self, value: Rflags) {
        self.status = Status::from_rflags(value);
        self.rflags = value & !Rflags::STATUS | Rflags::FIXED;
    }

    pub fn cpl(&self) -> u8 {
        self.sys.segments[Sreg::SS].dpl()
    }

    pub fn require_ring_0(&self) -> Result {
        require(!self.privilege.is_user(), GP)
    }

    pub fn protected_mode(&self) -> bool {
        self.sys.cr0.has(Cr0::PE)
    }

    /// 64-bit or compatibility mode.
    pub fn long_mode(&self) -> bool {
        self.sys.efer.has(Efer::LMA)
    }

    /// Call after changing CS, SS or EFER.LMA.
    pub fn mode_changed(&mut self) {
        let cs = &self.sys.segments[Sreg::CS];
        self.bitness = match (self.long_mode() && cs.has(Attributes::L), cs.has(Attributes::DB)) {
            (true, _) => 64,
            (false, true) => 32,
            (false, false) => 16,
        };
        self.privilege = Privilege::of_cpl(self.cpl());
    }

    /// The linear address of CS:RIP.
    #[inline(always)]
    pub fn linear_ip(&self) -> Linear {
        if self.bitness == 64 {
            Linear(self.regs[RIP])
        } else {
            (Linear(self.sys.segments[Sreg::CS].base) + self.regs[RIP]).wrapped_to_32_bits()
        }
    }

    /// Exact between blocks only.
    pub fn tsc(&self) -> u64 {
        let [kernel, user] = &self.retired.rings;
        self.tsc_base.wrapping_add(kernel.cycles).wrapping_add(user.cycles)
    }

    /// The embedder's reply. The first attempt ends in [`Fault::Wait`].
    pub fn ask(&mut self, request: Request) -> Result<Reply> {
        let Some(&reply) = self.flight.replies.get(self.flight.replies_used) else {
            self.flight.request = Some(request);
            return Err(Fault::Wait);
        };
        self.flight.replies_used += 1;
        require(reply != Reply::GeneralProtection, GP)?;
        Ok(reply)
    }

    pub fn ask_value(&mut self, request: Request) -> Result<u64> {
        Ok(if let Reply::Value(value) = self.ask(request)? { value } else { 0 })
    }
}
