//! Trying KVM and the host's counters with a tiny guest, before a real one relies on them.

use std::hint::black_box;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use kvm_ioctls::Kvm;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu::Counts;
use x86::{Attributes, Cr0, Cr4, Feature, Features, Gpr, Msr, Rflags, Segment, Sreg, State};

use super::clock::host_tsc;
use super::error::{During, Error};
use super::fd::{Exit, Fd};
use super::state;
use super::vm::{self, Support, Vm};
use crate::engine::counters::{Backing, KnownLoop, Obstacle};
use crate::engine::cpuid::{Cpuid, Identity};
use crate::engine::isa::InstructionSet;
use crate::engine::rate::Rate;
use crate::layout::PAGE_SIZE;

const IA32_PMC0: u32 = 0xC1;
/// Where each piece of code ends.
const PORT: u16 = 0x80;

const READ_TSC: &[u8] = &[
    0x0F, 0x32, // rdmsr
    0x0F, 0x31, // rdtsc
    0xE6, 0x80, // out 0x80, al
];
const WRITE_MSR: &[u8] = &[
    0x0F, 0x30, // wrmsr
    0xE6, 0x80, // out 0x80, al
];
const WRITE_XCR0: &[u8] = &[
    0x0F, 0x22, 0xE3, // mov cr4, ebx
    0x0F, 0x01, 0xD1, // xsetbv
    0xE6, 0x80, //       out 0x80, al
];
const READ_COUNTER: &[u8] = &[
    0x0F, 0x33, // rdpmc
    0xE6, 0x80, // out 0x80, al
];
/// ECX laps that miss every cache, then EBX laps of what a [`KnownLoop`] needs.
const LOOPS: &[u8] = &[
    0x0F, 0xAE, 0x3E, // 1: clflush [esi]
    0x0F, 0xAE, 0xF0, //    mfence
    0x8B, 0x06, //          mov eax, [esi]
    0x49, //                dec ecx
    0x75, 0xF5, //          jnz 1b
    0x01, 0x06, //       2: add [esi], eax
    0x8B, 0x06, //          mov eax, [esi]
    0x8B, 0x06, //          mov eax, [esi]
    0x89, 0xF7, //          mov edi, esi
    0xA7, //                cmpsd
    0x83, 0xEE, 0x04, //    sub esi, 4
    0x74, 0x02, //          jz 3f
    0xEB, 0x00, //          jmp 3f
    0x4B, //             3: dec ebx
    0x75, 0xED, //          jnz 2b
    0xE6, 0x80, //          out 0x80, al
];
const MISSING_LAPS: u64 = 100;
const MIXED_LAPS: u64 = 100_000;
const LOOP_COUNTS: Counts = Counts {
    cycles: 0,
    instructions: 5 * MISSING_LAPS + 10 * MIXED_LAPS,
    branches: MISSING_LAPS + 3 * MIXED_LAPS,
    conditional_branches: MISSING_LAPS + 2 * MIXED_LAPS,
    loads: MISSING_LAPS + 4 * MIXED_LAPS,
    stores: MIXED_LAPS,
};

/// Long enough for a guest TSC that stops between runs to fall behind.
const PAUSE: Duration = Duration::from_micros(100);
/// How far the TSCs of two host cores may be apart.
const TSC_SKEW: Duration = Duration::from_micros(10);

/// A host on which KVM works.
#[derive(Clone)]
pub struct Host {
    pub(super) kvm: Arc<Kvm>,
    pub support: Support,
    /// The instructions that both this KVM and the software CPU can run.
    pub features: Features,
    pub rate: Rate,
    pub(super) adjustable_tsc: bool,
    /// Writes to IA32_TSC_DEADLINE reach vmm.
    pub tsc_deadline: bool,
    /// KVM does not see XSETBV, and so undoes it at the next exit.
    pub loses_xsetbv: bool,
    pub backing: Backing,
    pub obstacle: Option<Obstacle>,
}

impl Host {
    /// What the machine clock reads at the start.
    pub fn first_tick(&self) -> u64 {
        if self.adjustable_tsc { 0 } else { host_tsc() }
    }

    pub fn probe() -> Result<Self, Error> {
        let kvm = Arc::new(vm::open()?);
        let support = Support::of_host();
        let features = vm::features(&kvm, support)?;
        let mut guest = Guest::new(&kvm, InstructionSet { features, cpuid_faulting: false })?;
        let khz = guest.fd.kvm.get_tsc_khz().ok().filter(|&khz| khz != 0);
        let khz = khz.ok_or_else(|| Error::Probe("it does not know the rate of the TSC".into()))?;
        let rate = Rate { hz: u64::from(khz) * 1000 };
        let adjustable_tsc = guest.check_msrs_and_tsc(rate)?;
        let tsc_deadline = guest.passes_on_tsc_deadline()?;
        let loses_xsetbv = features.has(Feature::XSAVE) && guest.loses_xsetbv()?;

        let mut failure = None;
        let run = &mut || failure = guest.run_loops().err().or(failure.take());
        let (backing, obstacle) = Backing::find(&mut KnownLoop { counts: LOOP_COUNTS, run }, true);
        failure.map_or(Ok(()), Err)?;

        // With no IDT, the #GP that vmm needs from RDPMC ends in a triple fault.
        guest.start(READ_COUNTER, 0, &[])?;
        guest.expect(Exit::Shutdown, "RDPMC")?;
        Ok(Self {
            kvm,
            support,
            features,
            rate,
            adjustable_tsc,
            tsc_deadline,
            loses_xsetbv,
            backing,
            obstacle,
        })
    }
}

struct Guest {
    fd: Fd,
    _vm: Vm,
    memory: GuestMemoryMmap,
}

impl Guest {
    fn new(kvm: &Kvm, isa: InstructionSet) -> Result<Self, Error> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 2 * PAGE_SIZE as usize)]);
        let memory = memory.map_err(std::io::Error::other).during("mmap")?;
        let vm = Vm::new(kvm, memory.clone(), isa)?;
        let cpuid = Cpuid::new(&Identity::new(vpmu::Config::default(), isa, 1, 0), 0);
        Ok(Self { fd: vm.create_vcpu(0, &cpuid)?, _vm: vm, memory })
    }

    /// Says whether the TSC can be set.
    fn check_msrs_and_tsc(&mut self, rate: Rate) -> Result<bool, Error> {
        self.fd.set_tsc_offset(host_tsc().wrapping_neg())?;
        let offset = self.fd.tsc_offset()?;
        self.start(READ_TSC, 0, &[(Gpr::RCX, IA32_PMC0.into())])?;
        self.expect(Exit::ReadMsr(IA32_PMC0), "RDMSR")?;
        self.fd.reply_to_msr(Some(0));

        thread::sleep(PAUSE);
        let earliest = host_tsc() - rate.ticks(TSC_SKEW);
        self.expect(Exit::PortWrite(PORT), "RDTSC")?;
        let latest = host_tsc() + rate.ticks(TSC_SKEW);
        let regs = self.fd.registers().regs;
        if !(earliest..=latest).contains(&(regs.rdx << 32 | regs.rax).wrapping_sub(offset)) {
            return Err(Error::Probe("the guest's TSC does not keep step with the host's".into()));
        }
        Ok(offset != 0)
    }

    /// KVM's `handle_fastpath_wrmsr` comes before the MSR filter, and drops the value when the APIC
    /// is not its own: under VMX with the preemption timer, and from Linux 6.18 under SVM too.
    fn passes_on_tsc_deadline(&mut self) -> Result<bool, Error> {
        self.start(WRITE_MSR, 0, &[(Gpr::RCX, Msr::IA32_TSC_DEADLINE.0.into()), (Gpr::RAX, 1)])?;
        let passed_on = self.next_exit()? == Exit::WriteMsr(Msr::IA32_TSC_DEADLINE.0, 1);
        if passed_on {
            self.fd.reply_to_msr(Some(0));
        }
        Ok(passed_on)
    }

    /// The SVM of QEMU 7.2 does not intercept it.
    fn loses_xsetbv(&mut self) -> Result<bool, Error> {
        let all = self.fd.isa.features.components();
        self.start(WRITE_XCR0, 0, &[(Gpr::RBX, Cr4::OSXSAVE.0), (Gpr::RAX, all.0)])?;
        self.expect(Exit::PortWrite(PORT), "XSETBV")?;
        Ok(state::xcr0(&self.fd)? != all)
    }

    fn run_loops(&mut self) -> Result<(), Error> {
        // A counter that fails to leave the host out counts this too.
        (0..MIXED_LAPS / 2).for_each(|lap| _ = black_box(lap));
        self.start(
            LOOPS,
            3,
            &[(Gpr::RCX, MISSING_LAPS), (Gpr::RBX, MIXED_LAPS), (Gpr::RSI, PAGE_SIZE)],
        )?;
        self.expect(Exit::PortWrite(PORT), "a loop")
    }

    /// Sets up `code` in flat protected mode.
    fn start(&mut self, code: &[u8], ring: u8, registers: &[(Gpr, u64)]) -> Result<(), Error> {
        self.fd.run(true)?;
        self.memory.write_slice(code, GuestAddress(0)).expect("it is shorter than a page");
        let segment = |index: u16, descriptor| {
            let flat = Segment::from_descriptor(index << 3 | u16::from(ring), descriptor);
            Segment { attributes: flat.attributes | Attributes::of_dpl(ring), ..flat }
        };
        let mut state = State { rip: 0, rflags: Rflags::FIXED | Rflags::IOPL, ..State::reset() };
        state.system.segments = [segment(2, Segment::FLAT_DATA); 6];
        state.system.segments[Sreg::CS] = segment(1, Segment::FLAT_CODE_32);
        state.system.cr0 = Cr0::PE | Cr0::ET;
        state.system.idtr.limit = 0;
        registers.iter().for_each(|&(register, value)| state.gpr[register] = value);
        state::load(&mut self.fd, &state)
    }

    fn expect(&mut self, expected: Exit, what: &str) -> Result<(), Error> {
        match self.next_exit()? {
            exit if exit == expected => Ok(()),
            exit => Err(Error::Probe(format!("{what} gave {exit:x?}, not {expected:x?}"))),
        }
    }

    fn next_exit(&mut self) -> Result<Exit, Error> {
        loop {
            match self.fd.run(false)? {
                Exit::Interrupted => {}
                exit => return Ok(exit),
            }
        }
    }
}
