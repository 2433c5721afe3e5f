//! Running a machine's processors on KVM, until any of them needs the software CPU.
//!
//! Each vCPU has a thread, and the first one's is the caller's. Any vCPU can make them all hand
//! their processors back.

mod clock;
mod error;
mod fd;
mod probe;
mod rdpmc;
mod shared;
mod signal;
mod state;
mod vcpu;
mod vm;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use vm_memory::GuestMemoryMmap;
use vpmu::Pmu;
use x86::{Cr4, Efer, Shadow, State};

use super::counters::Backing;
use super::journal::Journal;
use super::processor::Processor;
use crate::devices::{Board, LocalApic};
use crate::host::Control;
use clock::Clock;
use error::During;
pub use error::Error;
use fd::Fd;
pub use probe::Host;
use rdpmc::Patches;
use shared::Shared;
use signal::Kicker;
use vcpu::Vcpu;
pub use vcpu::{End, Order, Report};
pub use vm::Support;
use vm::Vm;

pub struct Kvm {
    first: Vcpu,
    workers: Vec<Worker>,
    /// What the host can still count for each processor.
    backings: Vec<Backing>,
    shared: Arc<Shared>,
    vm: Vm,
}

impl Kvm {
    /// It must stay on the thread that makes it.
    pub fn new(
        host: &Host,
        memory: &GuestMemoryMmap,
        board: Arc<Mutex<Board>>,
        processors: &[Processor],
        control: Control,
        journal: Arc<Journal>,
    ) -> Result<Self, Error> {
        let vm = Vm::new(&host.kvm, memory.clone(), processors[0].cpuid.isa)?;
        let create = |processor: &Processor| {
            let fd = vm.create_vcpu(processor.number, &processor.cpuid)?;
            Ok::<_, Error>(Fd { loses_xsetbv: host.loses_xsetbv, ..fd })
        };
        let mut fds = processors.iter().map(create).collect::<Result<Vec<_>, _>>()?.into_iter();

        let kickers: Arc<[Kicker]> = processors.iter().map(|_| Kicker::default()).collect();
        let for_events = kickers.clone();
        control.on_wake(move || for_events[0].kick());
        let peripherals = board.lock().unwrap().peripherals();
        let shared = Arc::new(Shared {
            board,
            peripherals,
            clock: Mutex::new(Clock::new(host.rate, host.adjustable_tsc)),
            support: host.support,
            rate: host.rate,
            adjustable_tsc: host.adjustable_tsc,
            tsc_deadline: host.tsc_deadline,
            loses_xsetbv: host.loses_xsetbv,
            control,
            journal,
            patches: Arc::new(Patches::new(memory.clone())),
            kickers,
            pmu_in_use: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
        });

        let fd = fds.next().expect("there is a CPU");
        let first = Vcpu::new(0, fd, shared.clone(), host.backing.clone())?;
        let spawn = |(number, fd)| Worker::spawn(number, fd, shared.clone(), host.backing.clone());
        let workers = (1..).zip(fds).map(spawn).collect::<Result<_, _>>()?;
        Ok(Self {
            first,
            workers,
            backings: vec![host.backing.clone(); processors.len()],
            shared,
            vm,
        })
    }

    /// Has the machine clock go on from `now`.
    pub fn set_clock(&self, now: u64) -> Result<(), Error> {
        self.shared.clock.lock().unwrap().resume(now)
    }

    pub fn now(&self) -> u64 {
        self.shared.read_clock().now()
    }

    /// Takes an order for each processor, in order. The board must not be locked.
    pub fn run(&mut self, mut orders: impl Iterator<Item = Order>) -> Vec<Report> {
        self.shared.leaving.store(false, SeqCst);
        let order = orders.next().expect("there is a CPU");
        for (worker, order) in self.workers.iter().zip(orders) {
            worker.orders.send(order).expect("a vCPU's thread has panicked");
        }
        let mut reports = vec![self.first.run(order)];
        let others = self.workers.iter().map(|worker| worker.reports.recv());
        reports.extend(others.map(|report| report.expect("a vCPU's thread has panicked")));
        self.backings = reports.iter().map(|report| report.backing.clone()).collect();
        reports
    }

    /// Whether the host can serve all that this processor's PMU has armed.
    pub fn can_count(&self, number: usize, pmu: &Pmu) -> bool {
        self.backings[number].covers(pmu)
    }

    pub fn can_run(&self, processor: &Processor, state: &State, apic: &LocalApic) -> bool {
        let State { rflags, ref system, .. } = *state;
        // KVM cannot be given the trap that a shadow holds back, and without it VMX refuses the
        // entry (Intel SDM, "Checks on Guest Non-Register State").
        let may_owe_a_trap = system.shadow != Shadow::None && state::may_trap(rflags, system.dr7);
        let limits_xcr0 = system.cr4.has(Cr4::OSXSAVE)
            && system.xcr0 != processor.cpuid.isa.features.components();
        self.can_count(processor.number, &processor.pmu)
            && !(limits_xcr0 && self.shared.loses_xsetbv)
            && (!processor.uses_pmu || system.efer.has(Efer::LMA))
            && (processor.tsc_adjust == 0 || self.shared.adjustable_tsc)
            && (!apic.awaits_tsc_deadline() || self.shared.tsc_deadline)
            && !may_owe_a_trap
    }

    /// Call it when something else may have written the guest's page tables.
    pub fn forget_page_tables(&self) -> Result<(), Error> {
        if self.shared.support.shadow_mmu { self.vm.flush_shadow_mmu() } else { Ok(()) }
    }
}

/// Stops the other vCPUs when a thread ends, so that a panic does not become a hang.
struct Leave(Arc<Shared>, usize);

impl Drop for Leave {
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

/// The thread of any vCPU but the first. It ends when this is dropped.
struct Worker {
    orders: Sender<Order>,
    reports: Receiver<Report>,
}

impl Worker {
    fn spawn(number: usize, fd: Fd, shared: Arc<Shared>, backing: Backing) -> Result<Self, Error> {
        let ((orders, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let (started, start) = mpsc::channel();
        let work = move || match Vcpu::new(number, fd, shared.clone(), backing) {
            Ok(mut vcpu) => {
                drop(started);
                let _unwinding = Leave(shared, number);
                _ = inbox.iter().try_for_each(|order| outbox.send(vcpu.run(order)).map_err(drop));
            }
            Err(error) => _ = started.send(error),
        };
        let thread = thread::Builder::new().name(format!("vcpu {number}"));
        thread.spawn(work).during("starting a thread")?;
        start.recv().map_or(Ok(Self { orders, reports }), Err)
    }
}
