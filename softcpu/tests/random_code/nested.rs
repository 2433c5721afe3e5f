//! A hypervisor whose control block and nested page tables start out right and are then damaged.
//!
//! RAM lies between two ranges that the host cannot touch, so reaching past it ends the process.

use fastrand::Rng;
use softcpu::{Cpu, Crossing, Exit, Limits, Platform, Reply, Translation};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
use x86::svm::vmcb;
use x86::vmx::Field;
use x86::{Cr0, Cr4, Efer, Feature, Gpr, Linear, Msr, Physical, Segment, Sreg, State, Vector};

use super::transcript::{Step, Transcript};
use super::{machine, program};

const PAGE: u64 = 0x1000;
const RAM: usize = 64 * PAGE as usize;
const GUARD: usize = 1 << 32;

/// Four levels each, which map RAM to itself. Host and guest share the first.
const PAGE_TABLES: u64 = PAGE;
const NESTED_TABLES: u64 = 5 * PAGE;
const BLOCK: u64 = 9 * PAGE;
/// VM_HSAVE_PA, or the VMXON region.
const HOST_AREA: u64 = 10 * PAGE;
/// Three pages of zeros, for bitmaps and lists.
const MAPS: u64 = 11 * PAGE;
const GDT: u64 = 14 * PAGE;
const IDT: u64 = 15 * PAGE;
/// Pairs of a field and its value for the host to write, up to a field of 1.
const FIELDS: u64 = 16 * PAGE;
const HOST_CODE: u64 = 17 * PAGE;
const GUEST_CODE: u64 = 18 * PAGE;
const DATA: u64 = 32 * PAGE;

const CR0: Cr0 = Cr0::all(&[Cr0::PE, Cr0::ET, Cr0::NE, Cr0::PG]);
const LONG_MODE: Efer = Efer::all(&[Efer::LME, Efer::LMA, Efer::SCE, Efer::NXE]);
const RUNS_IN_A_ROUND: usize = 12;

const SVM_HOST: &[u8] = &[
    0x0F, 0x01, 0xD8, // vmrun
    0xF4, //             hlt
];
const VMX_HOST: &[u8] = &[
    0xF3, 0x0F, 0xC7, 0x37, //       vmxon [rdi]
    0x66, 0x0F, 0xC7, 0x77, 0x08, // vmclear [rdi + 8]
    0x0F, 0xC7, 0x77, 0x08, //       vmptrld [rdi + 8]
    0x48, 0x8B, 0x0E, //          1: mov rcx, [rsi]
    0x0F, 0x79, 0x4E, 0x08, //       vmwrite rcx, [rsi + 8]
    0x83, 0xC6, 0x10, //             add esi, 16
    0xFF, 0xC9, //                   dec ecx
    0x75, 0xF2, //                   jnz 1b
    0x0F, 0x01, 0xC2, //             vmlaunch
    0xF4, //                         hlt
];

/// What random bytes would rarely spell, after 0F.
#[rustfmt::skip]
const SYSTEM_INSTRUCTIONS: [&[u8]; 30] = [
    &[0x01, 0xC1], &[0x01, 0xC2], &[0x01, 0xC3], &[0x01, 0xC4], &[0x01, 0xD1], &[0x01, 0xD8],
    &[0x01, 0xD9], &[0x01, 0xDA], &[0x01, 0xDB], &[0x01, 0xDC], &[0x01, 0xDD], &[0x01, 0xDF],
    &[0x01, 0xF9], &[0x01, 0x38], &[0x01, 0xF0], &[0x78, 0xC8], &[0x79, 0x08], &[0xC7, 0x30],
    &[0x20, 0xD8], &[0x22, 0xD8], &[0x22, 0xC1], &[0x23, 0xF9], &[0x06], &[0x08], &[0x09], &[0x30],
    &[0x31], &[0x32], &[0x33], &[0xA2],
];

/// One entry. Each pair is a place, which wraps around, and the bits to flip there.
#[derive(Clone, Debug, Default)]
pub struct Round {
    pub seed: u64,
    /// Fields of the control block.
    pub fields: Vec<(u8, u64)>,
    /// Entries of the nested page tables.
    pub tables: Vec<(u8, u64)>,
    /// Words of the control block and the host's area, once the guest runs.
    pub while_running: Vec<(u16, u64)>,
    /// The start of the guest's code.
    pub code: Vec<u8>,
}

impl Round {
    pub fn random(rng: &mut Rng) -> Self {
        fn some<T>(rng: &mut Rng, most: usize, place: fn(&mut Rng) -> T) -> Vec<(T, u64)> {
            let bits = |rng: &mut Rng| match rng.u8(..8) {
                0 => rng.u64(..),
                1 => 1 << rng.u32(..64),
                2 => 1 << 31 | rng.u64(..1 << 12),
                _ => 1 << rng.u32(..32),
            };
            (0..rng.usize(..=most)).map(|_| (place(rng), bits(rng))).collect()
        }
        let most = rng.choice([0, 1, 2, 4, 30]).unwrap();
        Self {
            seed: rng.u64(..),
            fields: some(rng, most, |rng| rng.u8(..)),
            tables: some(rng, most, |rng| rng.u8(..)),
            while_running: some(rng, 4 * (most / 4), |rng| rng.u16(..)),
            code: Vec::new(),
        }
    }
}

/// Answers that follow from the questions.
#[derive(Default)]
struct Outside(Vec<Crossing>);

impl Platform for Outside {
    fn read_msr(&mut self, Msr(msr): Msr) -> Option<u64> {
        (msr % 8 != 7).then_some(0)
    }

    fn accepts(&self, _: Msr, value: u64) -> bool {
        value >> 8 == 0
    }

    fn write_msr(&mut self, Msr(msr): Msr, _: u64) -> bool {
        msr % 8 != 7
    }

    fn acknowledge(&mut self) -> Option<Vector> {
        Some(Vector::FIRST_INTERRUPT)
    }

    fn note(&mut self, crossing: Crossing) {
        self.0.push(crossing);
    }

    fn now(&self) -> u64 {
        0
    }
}

struct Machine {
    cpu: Cpu,
    memory: GuestMemoryMmap,
    is_vmx: bool,
    _guards: MmapRegion,
}

impl Machine {
    fn new(is_vmx: bool, translation: Translation) -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let guards = MmapRegion::build(None, RAM + 2 * GUARD, libc::PROT_NONE, flags).unwrap();
        let (start, open) =
            (guards.as_ptr().wrapping_add(GUARD), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the range lies within `guards`, which is dropped after all that uses it.
        let region = unsafe {
            assert_eq!(libc::mprotect(start.cast(), RAM, open), 0);
            MmapRegion::build_raw(start, RAM, open, flags).unwrap()
        };
        let region = GuestRegionMmap::new(region, GuestAddress(0)).unwrap();
        let memory = GuestMemoryMmap::from_regions(vec![region]).unwrap();
        let mut cpu = Cpu::new(memory.clone(), 1);
        let extension = if is_vmx { Feature::VMX } else { Feature::SVM };
        cpu.set_features(machine::most_features().with(&[extension, Feature::VME]));
        cpu.set_translation(translation).unwrap();
        Self { cpu, memory, is_vmx, _guards: guards }
    }

    fn put(&mut self, at: u64, bytes: &[u8]) {
        self.cpu.write_physical(Physical(at), bytes).unwrap();
    }

    fn put_words(&mut self, at: u64, words: impl IntoIterator<Item = u64>) {
        self.put(at, &words.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>());
    }

    fn flip(&mut self, at: u64, bits: u64) {
        let old: u64 = self.memory.read_obj(GuestAddress(at)).unwrap();
        self.put_words(at, [old ^ bits]);
    }

    fn lay_out(&mut self, round: &Round, rng: &mut Rng) {
        self.put(0, &vec![0; DATA as usize]);
        for root in [PAGE_TABLES, NESTED_TABLES] {
            (0..3).for_each(|level| {
                self.put_words(root + level * PAGE, [root + (level + 1) * PAGE + 7])
            });
            self.put_words(
                root + 3 * PAGE,
                (0..RAM as u64).step_by(PAGE as usize).map(|it| it | 7),
            );
        }
        for &(place, bits) in &round.tables {
            let (level, entry) = (u64::from(place / 64), u64::from(place % 64));
            self.flip(NESTED_TABLES + level * PAGE + if level == 3 { 8 * entry } else { 0 }, bits);
        }
        self.put_words(GDT, [0, Segment::FLAT_CODE_64, Segment::FLAT_DATA]);
        let gate = |handler: u64| [handler >> 16 << 48 | 0xEE00_0008_0000 | handler & 0xFFFF, 0];
        self.put_words(IDT, (0..256).flat_map(|vector| gate(GUEST_CODE + vector)));
        self.put(HOST_CODE, if self.is_vmx { VMX_HOST } else { SVM_HOST });

        // A loop that gets translated, with the instructions that translated code has to leave out.
        let mut code = vec![0x6A, 0x40, 0x59, 0x9C, 0x5A, 0xFB, 0x0F, 0x31, 0x8B, 0x03, 0xE2, 0xF7];
        code.truncate(if rng.bool() { code.len() } else { 0 });
        code.extend(&round.code);
        while code.len() < 400 {
            code.extend(match rng.u8(..3) {
                0 => [&[0x0F], rng.choice(SYSTEM_INSTRUCTIONS).unwrap()].concat(),
                _ => program::instruction(64, rng),
            });
        }
        self.put(GUEST_CODE, &code[..400]);
    }

    fn vmcb(&self, rng: &mut Rng) -> Vec<(u64, u64)> {
        let mut intercepts = || rng.u64(..) & rng.u64(..);
        let segment = |register: Sreg| vmcb::SEGMENTS + 16 * register as usize;
        let fields = [
            (vmcb::INTERCEPTS, intercepts()),
            (vmcb::INTERCEPTS + 8, intercepts()),
            (vmcb::INTERCEPTS + 16, intercepts() | 1),
            (vmcb::IOPM_BASE_PA, GUEST_CODE),
            (vmcb::MSRPM_BASE_PA, MAPS),
            (vmcb::TSC_OFFSET, intercepts()),
            (vmcb::GUEST_ASID, 1),
            (vmcb::V_INTR, intercepts()),
            (vmcb::INTERRUPT_SHADOW, 0),
            (vmcb::NP_ENABLE, 1),
            (vmcb::EVENTINJ, 0),
            (vmcb::N_CR3, NESTED_TABLES),
            (vmcb::NRIP, 0),
            (segment(Sreg::CS), 0xFFFF_FFFF_0A9B_0008),
            (segment(Sreg::CS) + 8, 0),
            (segment(Sreg::SS), 0xFFFF_FFFF_0C93_0010),
            (segment(Sreg::DS), 0xFFFF_FFFF_0C93_0010),
            (vmcb::GDTR, 0xFF << 32),
            (vmcb::GDTR + 8, GDT),
            (vmcb::IDTR, 0xFFF << 32),
            (vmcb::IDTR + 8, IDT),
            (vmcb::CPL - 3, 0),
            (vmcb::EFER, (LONG_MODE | Efer::SVME).0),
            (vmcb::CR4, (Cr4::PAE | Cr4::OSFXSR | Cr4::OSXSAVE).0),
            (vmcb::CR3, PAGE_TABLES),
            (vmcb::CR0, CR0.0),
            (vmcb::DR7, 0),
            (vmcb::DR6, 0),
            (vmcb::RFLAGS, 2),
            (vmcb::RIP, GUEST_CODE),
            (vmcb::RSP, RAM as u64),
            (vmcb::RAX, DATA),
            (vmcb::G_PAT, 6),
        ];
        fields.map(|(offset, value)| (BLOCK + offset as u64, value)).into()
    }

    fn vmcs(&self, rng: &mut Rng) -> Vec<(u64, u64)> {
        let mut controls = |optional: u64| optional & rng.u64(..) & rng.u64(..);
        let cr4 = (Cr4::PAE | Cr4::OSFXSR | Cr4::OSXSAVE | Cr4::VMXE).0;
        let mut fields = vec![
            (Field::PIN_CONTROLS, 0x3E | controls(0x41)),
            (Field::PRIMARY_CONTROLS, 0x8400_6172 | controls(0x5399_9A88)),
            (Field::SECONDARY_CONTROLS, 0x82 | controls(0x48)),
            (Field::EXIT_CONTROLS, 0x3_6FFB | controls(0x1C_9004)),
            (Field::ENTRY_CONTROLS, 0x13FB | controls(0xE004)),
            (Field::EXCEPTION_BITMAP, controls(u64::MAX)),
            (Field::TSC_OFFSET, controls(u64::MAX)),
            (Field::PREEMPTION_TIMER, controls(0x3FF)),
            (Field::CR0_MASK, controls(u64::MAX)),
            (Field::IO_BITMAP_A, GUEST_CODE),
            (Field::EPT_POINTER, NESTED_TABLES | 0x1E | controls(0x40)),
            (Field::ENTRY_INSTRUCTION_LENGTH, 2),
            (Field::LINK_POINTER, u64::MAX),
            (Field::GUEST_EFER, LONG_MODE.0),
            (Field::GUEST_CR0, CR0.0),
            (Field::GUEST_CR3, PAGE_TABLES),
            (Field::GUEST_CR4, cr4),
            (Field::GUEST_GDTR_BASE, GDT),
            (Field::GUEST_GDTR_LIMIT, 0xFF),
            (Field::GUEST_IDTR_BASE, IDT),
            (Field::GUEST_IDTR_LIMIT, 0xFFF),
            (Field::GUEST_RSP, RAM as u64),
            (Field::GUEST_RIP, GUEST_CODE),
            (Field::GUEST_RFLAGS, 2 | controls(0x200)),
            (Field::HOST_CR0, CR0.0),
            (Field::HOST_CR3, PAGE_TABLES),
            (Field::HOST_CR4, cr4),
            (Field::HOST_ES_SELECTOR.nth(Sreg::CS as usize), 8),
            (Field::HOST_TR_SELECTOR, 0x18),
            (Field::HOST_RIP, HOST_CODE + VMX_HOST.len() as u64 - 1),
        ];
        for (number, rights) in [0xC093, 0xA09B, 0xC093, 0xC093, 1 << 16, 0xC093, 1 << 16, 0x808B]
            .into_iter()
            .enumerate()
        {
            fields.push((Field::GUEST_ES_RIGHTS.nth(number), rights));
            fields.push((Field::GUEST_ES_LIMIT.nth(number), u32::MAX.into()));
        }
        let lists = [
            Field::EXIT_MSR_STORE_ADDRESS,
            Field::EXIT_MSR_LOAD_ADDRESS,
            Field::ENTRY_MSR_LOAD_ADDRESS,
        ];
        fields.extend(lists.into_iter().chain([Field::MSR_BITMAPS]).map(|field| (field, MAPS)));
        let zeros = [
            Field::EXIT_MSR_STORE_COUNT,
            Field::EXIT_MSR_LOAD_COUNT,
            Field::ENTRY_MSR_LOAD_COUNT,
            Field::ENTRY_INTERRUPTION,
            Field::ENTRY_INTERRUPTION,
            Field::INTERRUPTIBILITY,
            Field::ACTIVITY_STATE,
            Field::PENDING_DEBUG,
            Field::GUEST_DR7,
            Field::GUEST_PDPTE0,
            Field::GUEST_ES_BASE.nth(1),
            Field::GUEST_ES_SELECTOR.nth(2),
            Field::HOST_GS_BASE,
        ];
        fields.extend(zeros.map(|field| (field, 0)));
        fields.into_iter().map(|(Field(encoding), value)| (encoding.into(), value)).collect()
    }

    /// Leaves the host just before its entry.
    fn prepare(&mut self, round: &Round, rng: &mut Rng) {
        self.lay_out(round, rng);
        let mut fields = if self.is_vmx { self.vmcs(rng) } else { self.vmcb(rng) };
        let count = fields.len();
        round.fields.iter().for_each(|&(place, bits)| fields[usize::from(place) % count].1 ^= bits);

        let mut state = State { gpr: [DATA; 16], rip: HOST_CODE, ..State::reset() };
        let system = &mut state.system;
        (system.cr0, system.cr3, system.cr4) = (CR0, PAGE_TABLES, Cr4::PAE);
        system.segments[Sreg::CS] = Segment::from_descriptor(8, Segment::FLAT_CODE_64);
        system.idtr.limit = 0;
        if self.is_vmx {
            (system.efer, system.cr4) = (LONG_MODE, Cr4::PAE | Cr4::VMXE);
            [BLOCK, HOST_AREA].into_iter().for_each(|region| self.put_words(region, [1]));
            self.put_words(DATA, [HOST_AREA, BLOCK]);
            let words = fields.into_iter().flat_map(<[u64; 2]>::from);
            self.put_words(FIELDS, words.chain([1]));
            state.gpr[Gpr::RSI] = FIELDS;
        } else {
            (system.efer, system.nested.host_save_area) =
                (LONG_MODE | Efer::SVME, Physical(HOST_AREA));
            fields.into_iter().for_each(|(at, value)| self.put_words(at, [value]));
            state.gpr[Gpr::RAX] = BLOCK;
        }
        self.cpu.set_state(&state);
    }

    /// One run, with what an embedder does before and after it.
    fn run(&mut self, outside: &mut Outside, rng: &mut Rng) -> Step {
        let cpu = &mut self.cpu;
        match (rng.u8(..24), cpu.side()) {
            (0, softcpu::Side::Guest) => cpu.nmi(),
            (1, softcpu::Side::Guest) => _ = cpu.offer_init(),
            (2, softcpu::Side::Guest) if cpu.interruptible() => cpu.interrupt(Vector(rng.u8(..))),
            (3, _) if cpu.write_linear(Linear(rng.u64(DATA..RAM as u64)), &[1]).is_err() => {
                cpu.exit_for_last_access();
            }
            _ => _ = cpu.advance_preemption_timer(rng.u64(..4000)),
        }
        let is_guest = cpu.side() == softcpu::Side::Guest;
        let limits =
            Limits { interrupt_window: is_guest && rng.u8(..8) == 0, ..Limits::cycles(3000) };
        let mut exit = cpu.run(&limits);
        for _ in 0..100 {
            let Exit::Request(_) = exit else { break };
            exit = cpu.reply(Reply::Value(rng.u64(..)));
        }
        if cpu.must_cross() {
            exit = cpu.cross(outside);
        }
        Step::after(exit, &limits, cpu)
    }
}

pub fn play(
    is_vmx: bool,
    rounds: &[Round],
    translation: Translation,
) -> (Transcript, Vec<Crossing>) {
    let (mut machine, mut outside) = (Machine::new(is_vmx, translation), Outside::default());
    let mut steps = Vec::new();
    for round in rounds {
        let rng = &mut Rng::with_seed(round.seed);
        machine.prepare(round, rng);
        machine.cpu.set_tsc(0);
        let mut damage = &round.while_running[..];
        for _ in 0..RUNS_IN_A_ROUND {
            let step = machine.run(&mut outside, rng);
            let goes_on = matches!(step.exit, Exit::Yield | Exit::DebugException);
            steps.push(step);
            if !goes_on {
                break;
            }
            if machine.cpu.side() == softcpu::Side::Guest {
                for &(place, bits) in std::mem::take(&mut damage) {
                    machine.flip(BLOCK + 8 * u64::from(place) % (2 * PAGE), bits);
                }
            }
        }
    }
    let mut memory = vec![0; RAM];
    machine.memory.read_slice(&mut memory, GuestAddress(0)).unwrap();
    (Transcript { steps, memory, statistics: machine.cpu.statistics() }, outside.0)
}

/// The crossings, which are the same interpreted and translated, and the instructions translated.
pub fn agreed(is_vmx: bool, rounds: &[Round]) -> (Vec<Crossing>, u64) {
    let [(interpreted, crossings), (translated, others)] =
        [Translation::Off, Translation::Eager].map(|way| play(is_vmx, rounds, way));
    interpreted.assert_same(&translated, "translated");
    assert_eq!(crossings, others);
    (crossings, translated.statistics.translated)
}
