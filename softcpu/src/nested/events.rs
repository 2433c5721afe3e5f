//! What happens between the instructions of a hypervisor or its guest, in the order of priority of
//! SDM 3C, "Other Causes of VM Exits", and APM 2, 15.21.

use x86::nested::{Controls, Guest, VmxControls};
use x86::svm::VirtualInterrupts;
use x86::vmx::PinControls;
use x86::{Dr6, Rflags, Shadow, Vector};

use super::Cause;
use crate::core::Core;
use crate::cpu::Cpu;
use crate::exit::Exit;
use crate::interrupt::{Event, Origin};

/// What would become of an interrupt, were it to arrive now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Held,
    Taken,
    Exits,
}

enum Due {
    Injection(Event),
    Trap,
    Exit(Cause),
}

impl Cpu {
    /// Whether a guest would exit for a maskable interrupt now. A run does so under
    /// [`Limits::interrupt_window`](crate::Limits::interrupt_window).
    pub fn exits_for_interrupt(&self) -> bool {
        self.core.interrupt_fate() == Fate::Exits
    }

    /// Lets the VMX-preemption timer see the time. Returns the cycles that it has left, if it runs.
    pub fn advance_preemption_timer(&mut self, now: u64) -> Option<u64> {
        let Controls::Vmx(controls) = &mut self.core.arch.sys.nested.guest.as_mut()?.controls
        else {
            return None;
        };
        let left = timer_left(controls, now)?;
        controls.timer_expired |= left == 0;
        Some(left).filter(|_| !controls.timer_expired)
    }

    /// Whether an INIT must wait, or go to [`Self::offer_init`], and not reset the processor.
    pub fn holds_init(&self) -> bool {
        let nested = &self.core.arch.sys.nested;
        nested.gif_clear || nested.vmxon_region.is_some() || self.core.intercepts(Cause::Init)
    }

    /// Has a guest exit for an INIT that is held. Returns whether that uses it up, as under VMX.
    pub fn offer_init(&mut self) -> bool {
        let is_intercepted = self.core.intercepts(Cause::Init);
        let Some(guest) = &mut self.core.arch.sys.nested.guest else { return false };
        // An injected event comes first, and its delivery may exit.
        guest.init = is_intercepted && guest.injection.is_none();
        guest.init && matches!(guest.controls, Controls::Vmx(_))
    }
}

pub(super) fn timer_left(controls: &VmxControls, now: u64) -> Option<u64> {
    let left = (controls.timer_deadline.wrapping_sub(now) as i64).max(0) as u64;
    controls.pin.has(PinControls::PREEMPTION_TIMER).then_some(left)
}

impl Core {
    #[inline]
    pub fn interrupt_fate(&self) -> Fate {
        let (sys, own_if) = (&self.arch.sys, self.arch.rflags.has(Rflags::IF));
        let exits = sys.nested.guest.is_some() && self.intercepts(Cause::Interrupt);
        let is_enabled = match sys.nested.guest.as_ref().map(|guest| &guest.controls) {
            Some(Controls::Svm(svm)) if svm.interrupts.has(VirtualInterrupts::V_INTR_MASKING) => {
                svm.host_if
            }
            Some(Controls::Vmx(_)) => exits || own_if,
            _ => own_if,
        };
        match is_enabled && sys.shadow == Shadow::None && !sys.nested.gif_clear {
            false => Fate::Held,
            true if exits => Fate::Exits,
            true => Fate::Taken,
        }
    }

    /// Under VMX's virtual NMIs, `nmi_blocked` is the guest's own blocking, and holds no real one.
    #[inline]
    pub fn has_open_nmi(&self) -> bool {
        let sys = &self.arch.sys;
        sys.nmi_pending
            && !sys.nested.gif_clear
            && (!sys.nmi_blocked || self.pin_controls().has(PinControls::VIRTUAL_NMIS))
    }

    /// Whether [`Self::take_nested_event`] has anything that outranks a maskable interrupt.
    #[inline]
    pub fn has_nested_event(&self) -> bool {
        self.is_hypervisor() && (self.flight.crossing.is_some() || self.due().is_some())
    }

    fn due(&self) -> Option<Due> {
        let sys = &self.arch.sys;
        let guest = sys.nested.guest.as_ref();
        if let Some(injection) = guest.and_then(|guest| guest.injection) {
            return Some(Due::Injection(Event::injected(injection)));
        }
        if guest.is_some_and(|guest| guest.init) && !sys.nested.gif_clear {
            return Some(Due::Exit(Cause::Init));
        }
        if sys.nested.owed_trap != Dr6::NONE {
            return Some(Due::Trap);
        }
        let is_open = sys.shadow == Shadow::None;
        let nmi = (is_open && self.has_open_nmi(), Cause::Nmi);
        let conditions: &[_] = match &guest?.controls {
            Controls::Svm(_) => &[nmi],
            Controls::Vmx(vmx) => &[
                (vmx.timer_expired, Cause::PreemptionTimer),
                (is_open && !sys.nmi_blocked, Cause::NmiWindow),
                nmi,
                (is_open && !nmi.0 && self.arch.rflags.has(Rflags::IF), Cause::InterruptWindow),
            ],
        };
        let first = conditions.iter().find(|&&(holds, cause)| holds && self.intercepts(cause));
        first.map(|&(_, cause)| Due::Exit(cause))
    }

    /// SVM's, if the guest can take it now.
    pub fn virtual_interrupt(&self) -> Option<Vector> {
        let sys = &self.arch.sys;
        let Controls::Svm(svm) = &sys.nested.guest.as_ref()?.controls else { return None };
        let is_open = self.arch.rflags.has(Rflags::IF) && sys.shadow == Shadow::None;
        svm.interrupts.deliverable().filter(|_| is_open && !sys.nested.gif_clear)
    }

    /// Delivers what is due, or exits for it. Either ends the run.
    pub fn take_nested_event(&mut self) -> Option<Exit> {
        if self.flight.crossing.is_some() {
            return Some(Exit::Yield);
        }
        let exit = match self.due() {
            Some(Due::Injection(event)) => self.inject(event),
            Some(Due::Trap) => {
                let causes = std::mem::take(&mut self.arch.sys.nested.owed_trap);
                self.raise_debug(causes)
            }
            Some(Due::Exit(cause)) => self.exit_for(cause),
            None if self.arch.sys.nested.guest.is_none() => return None,
            // The run loop takes a real NMI or interrupt that is not intercepted.
            None if self.has_open_nmi() && self.arch.sys.shadow == Shadow::None => return None,
            None => match (self.run.limits.interrupt_window, self.interrupt_fate()) {
                (true, Fate::Taken) => return None,
                (true, Fate::Exits) => self.exit_for(Cause::Interrupt),
                _ => {
                    let vector = self.virtual_interrupt()?;
                    self.exit_for(Cause::InterruptWindow).or_else(|| self.take_virtual(vector))
                }
            },
        };
        exit.or(Some(Exit::Yield))
    }

    fn inject(&mut self, event: Event) -> Option<Exit> {
        let guest = self.arch.sys.nested.guest.as_mut()?;
        guest.injection = None;
        // SVM leaves the masking of injected NMIs to the hypervisor (APM 2, 15.20).
        self.arch.sys.nmi_blocked |=
            event.origin == Origin::Nmi && matches!(guest.controls, Controls::Vmx(_));
        self.deliver(event)
    }

    fn take_virtual(&mut self, vector: Vector) -> Option<Exit> {
        if let Some(Guest { controls: Controls::Svm(svm), .. }) = &mut self.arch.sys.nested.guest {
            svm.interrupts &= !VirtualInterrupts::V_IRQ;
        }
        self.deliver(Event::interrupt(vector))
    }
}
