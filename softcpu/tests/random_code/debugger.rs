//! A debugger that sets random traps near what the processor is doing, and looks around at each.

use fastrand::Rng;
use softcpu::{Cpu, Exit, Limits, Observer, Reply, Stop, Traps, Watchpoint};
use x86::{Linear, Physical};

use crate::observer::Digester;

/// The default one does nothing.
#[derive(Default)]
pub struct Debugger {
    rng: Option<Rng>,
    /// Chooses the runs that start with empty caches of code.
    forgetting: Option<Rng>,
    /// Chooses how far a run looks ahead first.
    rewinding: Option<Rng>,
    pub observer: Option<Digester>,
    /// At breakpoints, at watchpoints and after steps.
    pub stops: [u64; 3],
}

impl Debugger {
    pub fn new(seed: u64) -> Self {
        Self { rng: Some(Rng::with_seed(!seed)), ..Self::default() }
    }

    /// One that sets no traps, and now and then has the CPU drop all its code.
    pub fn forgetful(seed: u64) -> Self {
        Self { forgetting: Some(Rng::with_seed(seed)), ..Self::default() }
    }

    /// One that sets no traps, and takes back a run before each that counts.
    pub fn rewinding(seed: u64) -> Self {
        Self { rewinding: Some(Rng::with_seed(seed)), ..Self::default() }
    }

    pub fn observing(self) -> Self {
        Self { observer: Some(Digester::default()), ..self }
    }

    fn observer(&mut self) -> Option<&mut dyn Observer> {
        self.observer.as_mut().map(|observer| observer as _)
    }

    pub fn reply(&mut self, cpu: &mut Cpu, reply: Reply) -> Exit {
        cpu.reply_before(self.observer(), reply)
    }

    /// One run, however often it stops.
    pub fn run(&mut self, cpu: &mut Cpu, limits: &Limits) -> Exit {
        if self.forgetting.as_mut().is_some_and(|rng| rng.u8(..8) == 0) {
            cpu.memory_changed(Physical(0)..Physical(u64::MAX));
        }
        if let Some(rng) = &mut self.rewinding {
            assert!(cpu.checkpoint());
            cpu.run(&Limits { cycles: rng.u64(1..3000), footprints: false, ..*limits });
            cpu.rewind();
        }
        self.meddle(cpu);
        let mut exit = cpu.run_before(self.observer(), limits);
        while exit == Exit::Stopped {
            assert!(self.meddle(cpu), "a stop has a reason");
            exit = cpu.resume(self.observer());
        }
        exit
    }

    /// Whether the processor had stopped.
    fn meddle(&mut self, cpu: &mut Cpu) -> bool {
        let Some(rng) = &mut self.rng else { return false };
        let stop = cpu.take_stop();
        match stop {
            Some(Stop::Breakpoint(_)) => self.stops[0] += 1,
            Some(Stop::Watchpoint(_)) => self.stops[1] += 1,
            Some(Stop::Step) => self.stops[2] += 1,
            None => {}
        }
        let state = cpu.state();
        let mut near_register = || Linear(state.gpr[rng.usize(..16)].wrapping_sub(rng.u64(..32)));
        let (looked_at, address) = (near_register(), near_register());
        cpu.peek(0, looked_at, &mut [0; 64]);
        if rng.u8(..4) == 0 {
            let (reads, writes) = (rng.u8(..4) == 0, rng.u8(..4) != 0);
            let watchpoints = vec![Watchpoint { address, length: rng.u64(1..64), reads, writes }];
            let near_rip = |_| Linear(state.rip.wrapping_sub(50)) + rng.u64(..200);
            let breakpoints = (0..4).map(near_rip).collect();
            cpu.set_traps(&[Traps { breakpoints, watchpoints, step: rng.u8(..4) == 0 }]);
        }
        stop.is_some()
    }
}
