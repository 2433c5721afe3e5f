//! One logical processor, in its parts, and the instruction in flight.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use x86::{Features, Linear, Physical, State};

use crate::arch::Arch;
use crate::exit::{Reply, Request};
use crate::fault::{Fault, GP, Result, require};
use crate::interrupt::Event;
use crate::memory::{Displaced, Ram, Tlb};
use crate::nested::{Cause, Pending};
use crate::observe::{Footprints, Shape};
use crate::op::Op;
use crate::retired::Records;
use crate::run::Run;
use crate::translate::{CORE_ALIGNMENT, CORE_PHASE, Frame};

/// `T` is only ever anything but a [`Tlb`] while a core is being built.
#[repr(C)]
pub(crate) struct Core<T = Tlb> {
    /// All that the guest can see between two runs, but for the TLB and the time.
    pub arch: Arch,
    pub run: Run,
    pub features: Features,
    /// It has MSR_MISC_FEATURES_ENABLES, which no flag of CPUID announces.
    pub offers_cpuid_faulting: bool,
    pub flight: Flight,
    pub records: Records,
    /// Held by the selected core, and empty in the others. The TLB points into it.
    pub ram: Ram,
    /// What filling the data TLB has changed since a checkpoint.
    pub displaced: Vec<Displaced>,
    pub footprints: Footprints,
    pub frame: Frame,
    pub tlb: T,
}

/// A core on the heap, at the kind of address that translated code needs.
pub(crate) struct BoxedCore {
    memory: Box<[MaybeUninit<u8>]>,
    offset: usize,
}

impl Deref for BoxedCore {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        // SAFETY: `Core::boxed` has put a core there.
        unsafe { &*self.memory.as_ptr().add(self.offset).cast() }
    }
}

impl DerefMut for BoxedCore {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        // SAFETY: as above.
        unsafe { &mut *self.memory.as_mut_ptr().add(self.offset).cast() }
    }
}

impl Drop for BoxedCore {
    fn drop(&mut self) {
        // SAFETY: nothing else drops the core, or uses it after this.
        unsafe { std::ptr::drop_in_place::<Core>(&mut **self) }
    }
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
    /// Of its page fault, until delivery moves that to CR2.
    pub fault_address: Linear,
    /// Whether it is a conditional branch that was taken, or any other branch.
    pub taken: bool,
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
    /// Its shape and its address, if an observer is to see it.
    pub observed: (Shape, Physical),
    /// It follows a load of SS.
    pub follows_ss: bool,
    /// It is an IRET that has unblocked NMIs.
    pub unblocked_nmis: bool,
    /// The event that is on its way through the IDT.
    pub delivering: Option<Event>,
    /// The cause of the last [`Fault::VmExit`], with the vendor's code for it.
    pub exit: Option<(Cause, u64)>,
    /// It has led to a VM entry or exit, which comes before all else.
    pub crossing: Option<Pending>,
}

impl Core {
    pub fn boxed() -> BoxedCore {
        let head = Core::<[Tlb; 0]> {
            frame: Frame::default(),
            arch: Arch::new(&State::reset()),
            run: Run::default(),
            features: Features::V2,
            offers_cpuid_faulting: false,
            flight: Flight::default(),
            records: Records::default(),
            ram: Ram::default(),
            displaced: Vec::new(),
            footprints: Footprints::new(),
            tlb: [],
        };
        // The TLB is too large for a stack, and its untouched pages should cost nothing.
        let mut memory = Box::new_zeroed_slice(size_of::<Self>() + CORE_ALIGNMENT);
        let offset = CORE_PHASE.wrapping_sub(memory.as_ptr().addr()) % CORE_ALIGNMENT;
        const { assert!(CORE_PHASE.is_multiple_of(align_of::<Self>())) };
        // SAFETY: the place is aligned and has room. Both types are `repr(C)` and agree up to their
        // last field, where `head` ends. That field holds only integers, so zeroes are a value of it.
        unsafe { memory.as_mut_ptr().add(offset).cast::<Core<[Tlb; 0]>>().write(head) };
        let mut core = BoxedCore { memory, offset };
        core.tlb.finish_zeroed();
        core
    }

    pub fn set_state(&mut self, state: &State) {
        self.arch = Arch::new(state);
        (self.flight, self.records.delivered) = (Flight::default(), false);
        self.tlb.flush_all();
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
