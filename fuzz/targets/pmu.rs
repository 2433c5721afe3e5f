//! The PMU's registers, the DS area and the table of Processor Trace, on every model, between runs of a pretend CPU.

#![no_main]

#[allow(dead_code)]
#[path = "../../vpmu/tests/pmu/rig.rs"]
mod rig;

use std::collections::HashSet;
use std::hint::black_box;

use arbitrary::Arbitrary;
use fuzz::{Number, Script};
use libfuzzer_sys::fuzz_target;
use rig::*;
use vpmu::{BranchKind, Config, Decoded, Effect, MSR_RANGES, Model};

const LBR_SELECT: u32 = 0x1C8;
const PEBS_DATA_CFG: u32 = 0x3F2;
const ADAPTIVE_RECORD: u64 = 1 << 34;

const WORDS: usize = (MEMORY_END - AREA) as usize / 8;
/// Both buffers' fields, and the counters' reset values.
const AREA_WORDS: usize = 20;

#[derive(Arbitrary, Debug)]
struct Input {
    model: u8,
    width: u8,
    counters: u8,
    full_width_writes: bool,
    skid: [u8; 2],
    /// What is on from the start, since a record needs several registers to agree.
    debugctl: u16,
    pebs_enable: u8,
    pebs_data_cfg: u32,
    lbr_select: u16,
    ibs_periods: [u8; 2],
    rtit_ctl: u64,
    /// The flags of three regions.
    topa: [u8; 3],
    has_legs: bool,
    events: [u16; 2],
    ops: Script<Op>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Op {
    Write(Msr, Value),
    /// Writes those of the bits that the register takes.
    WriteAllowed(Msr, Value),
    /// One of the model's own events.
    Select {
        counter: u8,
        event: u16,
        flags: u8,
        cmask: u8,
    },
    /// Sets a counter this many events before its overflow.
    Preset(u8, u8),
    Read(Msr),
    Rdpmc(Number),
    StoreInArea(u8, Value),
    StoreInTable(u8, Number),
    /// Time passes with nothing retired, or the TSC is written.
    SetTsc(Number),
    Run {
        times: u8,
        stride: u16,
        code_64: bool,
        program: [Retirement; 2],
    },
    /// Events that the host has counted.
    Add(u8, Number),
    DebugException,
    Halt,
    /// As a debugger asks for.
    ListRegisters,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Msr(u8, u8);

impl Msr {
    /// One that is the PMU's, or the one after.
    fn get(self) -> u32 {
        let range = &MSR_RANGES[usize::from(self.0) % MSR_RANGES.len()];
        range.start() + u32::from(self.1) % (range.end() - range.start() + 2)
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Value {
    Plain(Number),
    /// An address in the rig's memory, or just past it.
    Near(u16),
}

impl Value {
    fn get(self) -> u64 {
        match self {
            Self::Plain(number) => number.get(),
            Self::Near(offset) => AREA + u64::from(offset) % (MEMORY_END - AREA + 0x100),
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Retirement {
    ip: Number,
    user: bool,
    cycles: u8,
    load: Option<Number>,
    store: Option<Number>,
    branch: Option<(u8, Number, bool)>,
    float: Option<[u8; 3]>,
    effect: Option<(u8, Number)>,
}

impl Retirement {
    /// With every address moved on by `shift`.
    fn get(self, shift: u64) -> Instruction {
        use BranchKind::*;
        const KINDS: [BranchKind; 8] =
            [Conditional, Jump, IndirectJump, Call, IndirectCall, Return, Far, Interrupt];
        let address = |number: Number| number.get().wrapping_add(shift);
        let branch =
            self.branch.map(|(kind, to, to_user)| match KINDS.get(usize::from(kind % 9)) {
                Some(&kind @ (Far | Interrupt)) => {
                    Transfer { kind, to: Some(address(to)), to_user }
                }
                Some(&kind) => Transfer { kind, to: Some(address(to)), to_user: self.user },
                None => Transfer { kind: Conditional, to: None, to_user: self.user },
            });
        Instruction {
            ip: address(self.ip),
            user: self.user,
            cycles: 1 + u64::from(self.cycles),
            load: self.load.map(address),
            store: self.store.map(address),
            branch,
            float: self.float.map(|numbers| {
                use vpmu::Operation::*;
                use vpmu::Precision::*;
                use vpmu::Width::*;
                let [operation, width, precision] = numbers.map(usize::from);
                (
                    [Add, Multiply, Divide, MultiplyAdd, DotProduct, Other][operation % 6],
                    [Scalar, Packed128, Packed256][width % 3],
                    [Single, Double][precision % 2],
                )
            }),
            effect: self.effect.map(|(kind, payload)| match kind % 4 {
                0 => Effect::SoftwareInterrupt,
                1 => Effect::MoveToCr3,
                2 => Effect::Ptwrite32(payload.get() as u32),
                _ => Effect::Ptwrite64(payload.get()),
            }),
            cr3: self.effect.map_or(0, |(_, value)| value.get()),
        }
    }
}

fn describe(register: Decoded) {
    black_box((register.name().to_string(), register.fields().count(), register.event()));
    black_box(register.to_string());
}

fn write(rig: &mut Rig, msr: u32, value: u64) {
    rig.pmu.config().decode(msr, value).into_iter().for_each(describe);
    let (before, verdict) = (rig.pmu.read_msr(msr), rig.pmu.check_write(msr, value));
    assert_eq!(rig.pmu.write_msr(msr, value), verdict);
    assert!(verdict.is_ok() || rig.pmu.read_msr(msr) == before, "a write that faulted took effect");
}

fn write_allowed(rig: &mut Rig, msr: u32, value: u64) {
    let bits = (0..64).map(|bit| value & 1 << bit).filter(|&bit| bit != 0);
    let allowed = bits.filter(|&bit| rig.pmu.check_write(msr, bit).is_ok()).sum();
    write(rig, msr, allowed);
}

/// Runs `program`, which may change only the buffers and their indices.
fn run(rig: &mut Rig, program: impl Iterator<Item = Instruction>) {
    let before = rig.machine.load(AREA, WORDS);
    rig.run(program);
    let after = rig.machine.load(AREA, WORDS);
    let buffers = [0, 4].map(|fields| before[fields]..before[fields + 2]);
    let touches = |start: u64, words: usize| {
        buffers.iter().any(|it| it.start < start + 8 * words as u64 && start < it.end)
    };
    // Records that land on the area move the buffers.
    if before != after && rig.pmu.read_msr(DS_AREA) == Ok(AREA) && !touches(AREA, AREA_WORDS) {
        for word in (0..WORDS).filter(|&word| before[word] != after[word]) {
            assert!(matches!(word, 1 | 5) || touches(AREA + 8 * word as u64, 1), "word {word}");
        }
    }
}

fn perform(rig: &mut Rig, op: Op) {
    let config = *rig.pmu.config();
    match op {
        Op::Write(msr, value) => write(rig, msr.get(), value.get()),
        Op::WriteAllowed(msr, value) => write_allowed(rig, msr.get(), value.get()),
        Op::Preset(counter, left) => {
            let (number, is_fixed) = (u32::from(counter % 8), counter >= 0xC0);
            let first = if is_fixed { FIXED_CTR0 } else { PMC0 };
            for msr in [first + number, AMD_CTR0 + 2 * number] {
                write_allowed(rig, msr, !u64::from(left));
            }
        }
        Op::Select { counter, event, flags, cmask } => {
            let events = Vec::from_iter(config.model().events());
            let encoding = events[usize::from(event) % events.len()].encoding();
            let flags = (u64::from(flags) << 16 ^ ON) & (ON | EDGE | INT | INV);
            let select = encoding | flags | (u64::from(cmask.saturating_sub(0xF0)) * CMASK);
            let is_adaptive = rig.pmu.read_msr(PEBS_DATA_CFG).is_ok();
            let adaptive = if is_adaptive { ADAPTIVE_RECORD } else { 0 };
            rig.select(u32::from(counter) % config.counters(), select | adaptive);
        }
        Op::Read(msr) => drop(rig.pmu.read_msr(msr.get())),
        Op::Rdpmc(ecx) => drop(rig.pmu.rdpmc(ecx.get() as u32)),
        Op::StoreInArea(word, value) => {
            rig.machine.store(AREA + 8 * (u64::from(word) % AREA_WORDS as u64), &[value.get()]);
        }
        Op::StoreInTable(entry, value) => {
            rig.machine.store_physical(8 * u64::from(entry % 4), &[value.get()]);
        }
        Op::SetTsc(tsc) => rig.machine.registers.tsc = tsc.get(),
        Op::Run { times, stride, code_64, program } => {
            rig.machine.registers.code_64 = code_64;
            let lap = |lap: u64| program.map(|it| it.get(lap * u64::from(stride)));
            run(rig, (0..1 << (times % 8)).flat_map(lap));
        }
        Op::Add(number, events) => {
            let armed = rig.pmu.armed().nth(usize::from(number % 4));
            armed.into_iter().for_each(|armed| rig.pmu.add(armed.id, events.get()));
        }
        Op::DebugException => rig.pmu.debug_exception(),
        Op::Halt => {
            rig.pmu.halt();
            assert!(!rig.pmu.is_skidding());
        }
        Op::ListRegisters => rig.pmu.registers().for_each(describe),
    }
    let demand = rig.demand();
    assert!(demand.cycles > 0 && !demand.ring_cycles.contains(&0), "the CPU cannot go on");
    assert!(rig.pmu.armed().all(|armed| (1..=1 << config.width()).contains(&armed.until_overflow)));
    black_box(rig.pmu.needs_every_instruction());
    while rig.pmu.take_activity().is_some() {}
}

fuzz_target!(|input: Input| {
    let config = Config::new(Model::all().cycle().nth(input.model.into()).unwrap());
    let config = config.with_width(input.width.into()).unwrap_or(config);
    let config = config.with_skid(input.skid[0].into()..=input.skid[1].into()).unwrap_or(config);
    let config = config.with_counters(input.counters.into()).unwrap_or(config);
    let mut rig =
        Rig::with(config.with_full_width_writes(input.full_width_writes).unwrap_or(config));
    for (fields, base) in [(BTS_FIELDS, BTS_BUFFER), (PEBS_FIELDS, PEBS_BUFFER)] {
        rig.machine.store(fields, &[base, base, base + 0xF00, base + 0x400]);
    }
    rig.machine.store(RESET_VALUES, &[-3_i64 as u64; AREA_WORDS - 8]);
    write(&mut rig, DS_AREA, AREA);
    let [a, b, c] = input.topa.map(|flags| u64::from(flags & 0x54));
    rig.machine.store_physical(0, &[0x2000 | a, 0x4000 | b, 0x6000 | c, 1]);
    rig.has_legs = input.has_legs;
    rig.pmu.log_activity();
    for (msr, value) in [
        (DEBUGCTL, input.debugctl.into()),
        (PEBS_ENABLE, u64::from(input.pebs_enable) << 28 | u64::from(input.pebs_enable)),
        (PEBS_DATA_CFG, input.pebs_data_cfg.into()),
        (LBR_SELECT, input.lbr_select.into()),
        (LBR_CTL, !(u64::from(input.lbr_select) << 14 | u64::from(input.lbr_select >> 12))),
        (AMD_DBG_EXTN_CFG, input.debugctl.into()),
        (IBS_OP_CTL, IBS_OP_EN | u64::from(input.ibs_periods[0] % 8)),
        (IBS_FETCH_CTL, IBS_FETCH_EN | u64::from(input.ibs_periods[1] % 8)),
        (RTIT_CTL, input.rtit_ctl),
        (FIXED_CTR_CTRL, u64::MAX),
        (GLOBAL_CTRL, u64::MAX),
    ] {
        write_allowed(&mut rig, msr, value);
    }
    for (counter, event) in (0..).zip(input.events) {
        perform(&mut rig, Op::Preset(counter, 2));
        perform(&mut rig, Op::Select { counter, event, flags: 0, cmask: 0 });
    }
    let mut told = HashSet::new();
    for &op in input.ops.iter() {
        perform(&mut rig, op);
        assert!(rig.notices().into_iter().all(|notice| told.insert(notice)), "a notice repeats");
    }
});
