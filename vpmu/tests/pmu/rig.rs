//! A PMU, a little memory, and a pretend CPU that retires scripted instructions.

use std::iter::once;

use vpmu::legs::{End, Leg};
use vpmu::{
    Access, AccessKind, Arithmetic, Branch, BranchKind, Config, Context, Counts, Demand, Effect,
    Guest, Model, Operation, Pmu, Precision, Registers, Unmapped, Vendor, Width,
};

pub const PMC0: u32 = 0xC1;
pub const PERFEVTSEL0: u32 = 0x186;
pub const DEBUGCTL: u32 = 0x1D9;
pub const FIXED_CTR0: u32 = 0x309;
pub const FIXED_CTR_CTRL: u32 = 0x38D;
pub const GLOBAL_STATUS: u32 = 0x38E;
pub const GLOBAL_CTRL: u32 = 0x38F;
pub const GLOBAL_STATUS_RESET: u32 = 0x390;
pub const PEBS_ENABLE: u32 = 0x3F1;
pub const A_PMC0: u32 = 0x4C1;
pub const RTIT_OUTPUT_BASE: u32 = 0x560;
pub const RTIT_OUTPUT_MASK_PTRS: u32 = 0x561;
pub const RTIT_CTL: u32 = 0x570;
pub const RTIT_STATUS: u32 = 0x571;
pub const RTIT_CR3_MATCH: u32 = 0x572;
pub const RTIT_ADDR0_A: u32 = 0x580;
pub const DS_AREA: u32 = 0x600;
pub const LBR_CTL: u32 = 0x14CE;
pub const AMD_CTL0: u32 = 0xC001_0200;
pub const AMD_CTR0: u32 = 0xC001_0201;
pub const AMD_DBG_EXTN_CFG: u32 = 0xC000_010F;
pub const AMD_GLOBAL_STATUS: u32 = 0xC000_0300;
pub const IBS_FETCH_CTL: u32 = 0xC001_1030;
pub const IBS_OP_CTL: u32 = 0xC001_1033;

pub const USR: u64 = 1 << 16;
pub const OS: u64 = 1 << 17;
pub const EDGE: u64 = 1 << 18;
pub const INT: u64 = 1 << 20;
pub const EN: u64 = 1 << 22;
pub const INV: u64 = 1 << 23;
pub const CMASK: u64 = 1 << 24;
pub const ON: u64 = EN | OS | USR;
pub const OVF_BUF: u64 = 1 << 62;
pub const IBS_FETCH_EN: u64 = 1 << 48;
pub const IBS_OP_EN: u64 = 1 << 17;
pub const IBS_OP_CNT_CTL: u64 = 1 << 19;

pub const INTEL: [Model; 5] =
    [Model::Core2, Model::Nehalem, Model::Haswell, Model::Skylake, Model::Icelake];

/// Memory begins with the DS area, and ends at [`MEMORY_END`].
pub const AREA: u64 = 0xFFFF_FE00_0000_0000;
pub const BTS_FIELDS: u64 = AREA;
pub const PEBS_FIELDS: u64 = AREA + 0x20;
pub const RESET_VALUES: u64 = AREA + 0x40;
pub const BTS_BUFFER: u64 = AREA + 0x1000;
pub const PEBS_BUFFER: u64 = AREA + 0x2000;
pub const MEMORY_END: u64 = AREA + 0x4000;

/// A linear address differs from its physical one in this bit.
pub const MAPPING: u64 = 1 << 40;
/// Physical addresses below this are of other memory, which is for Processor Trace.
pub const RAM_END: u64 = 0x2_0000;
pub const BUS_RATIO: u8 = 30;

pub struct Machine {
    memory: Vec<u8>,
    pub ram: Vec<u8>,
    pub registers: Registers,
    pub context: Context,
}

impl Machine {
    fn slice(&mut self, linear: u64, length: usize) -> Result<&mut [u8], Unmapped> {
        let rest = self.memory.get_mut(linear.wrapping_sub(AREA) as usize..);
        rest.and_then(|rest| rest.get_mut(..length)).ok_or(Unmapped)
    }

    fn physical(&mut self, address: u64, length: usize) -> Result<&mut [u8], Unmapped> {
        self.ram.get_mut(address as usize..).and_then(|rest| rest.get_mut(..length)).ok_or(Unmapped)
    }

    pub fn store_physical(&mut self, address: u64, fields: &[u64]) {
        let bytes = Vec::from_iter(fields.iter().flat_map(|field| field.to_le_bytes()));
        self.write_physical(address, &bytes).unwrap();
    }

    pub fn load(&mut self, linear: u64, count: usize) -> Vec<u64> {
        let (fields, _) = self.slice(linear, 8 * count).unwrap().as_chunks();
        fields.iter().copied().map(u64::from_le_bytes).collect()
    }

    pub fn store(&mut self, linear: u64, fields: &[u64]) {
        let bytes: Vec<u8> = fields.iter().flat_map(|field| field.to_le_bytes()).collect();
        self.write(linear, &bytes).unwrap();
    }

    /// The records of `size` bytes from a buffer's base to its index.
    pub fn records(&mut self, fields: u64, size: u64) -> Vec<Vec<u64>> {
        let [base, index] = self.load(fields, 2)[..] else { unreachable!() };
        assert_eq!((index - base) % size, 0, "the index is between records");
        (base..index).step_by(size as usize).map(|at| self.load(at, size as usize / 8)).collect()
    }
}

impl Guest for Machine {
    fn read(&mut self, linear: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        bytes.copy_from_slice(self.slice(linear, bytes.len())?);
        Ok(())
    }

    fn write(&mut self, linear: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        self.slice(linear, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn registers(&mut self) -> Registers {
        self.registers
    }

    fn context(&mut self) -> Context {
        let mut context = self.context;
        (context.ip, context.tsc) = (self.registers.rip, self.registers.tsc);
        context.code_bits = if self.registers.code_64 { 64 } else { 32 };
        context
    }

    fn translate(&mut self, linear: u64) -> Result<u64, Unmapped> {
        Ok(linear ^ MAPPING)
    }

    fn read_physical(&mut self, physical: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.physical(physical, bytes.len()).map(|ram| bytes.copy_from_slice(ram))
    }

    fn write_physical(&mut self, physical: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        self.physical(physical, bytes.len()).map(|ram| ram.copy_from_slice(bytes))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub ip: u64,
    pub user: bool,
    pub cycles: u64,
    pub load: Option<u64>,
    pub store: Option<u64>,
    pub branch: Option<Transfer>,
    pub float: Option<(Operation, Width, Precision)>,
    pub effect: Option<Effect>,
    /// What [`Effect::MoveToCr3`] moves.
    pub cr3: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub kind: BranchKind,
    /// `None` if it is not taken.
    pub to: Option<u64>,
    pub to_user: bool,
}

impl Transfer {
    fn is_far(self) -> bool {
        matches!(self.kind, BranchKind::Far | BranchKind::Interrupt)
    }

    fn legs(self, next: u64, cycles: u32) -> impl Iterator<Item = Leg> {
        let to = self.to.unwrap_or(next);
        let ends: &[End] = match self.kind {
            BranchKind::Call if to != next => &[End::Call],
            BranchKind::IndirectCall => &[End::Call, End::Jump],
            BranchKind::IndirectJump => &[End::Jump],
            BranchKind::Return => &[End::Return],
            _ if to < next => &[End::Loop],
            _ => &[End::Open],
        };
        let count = u8::from(self.kind == BranchKind::Conditional);
        ends.iter().map(move |&end| Leg {
            address: if end == End::Call { next } else { to },
            outcomes: count & u8::from(self.to.is_some()),
            count,
            end,
            cycles: if end == End::Open { 0 } else { cycles },
        })
    }
}

pub const LENGTH: u8 = 2;
pub const NOP: Instruction = Instruction {
    ip: 0x1000,
    user: true,
    cycles: 1,
    load: None,
    store: None,
    branch: None,
    float: None,
    effect: None,
    cr3: 0,
};

pub fn nops(count: u64) -> impl Iterator<Item = Instruction> {
    (0..count).map(|n| Instruction { ip: NOP.ip + n, ..NOP })
}

pub fn load(address: u64) -> Instruction {
    Instruction { load: Some(address), ..NOP }
}

pub fn store(address: u64) -> Instruction {
    Instruction { store: Some(address), ..NOP }
}

pub fn float(operation: Operation, width: Width, precision: Precision) -> Instruction {
    Instruction { float: Some((operation, width, precision)), ..NOP }
}

/// Addresses in the upper half are the kernel's.
pub fn branch(kind: BranchKind, ip: u64, to: u64) -> Instruction {
    let user = |address: u64| address >> 63 == 0;
    let branch = Some(Transfer { kind, to: Some(to), to_user: user(to) });
    Instruction { ip, user: user(ip), branch, ..NOP }
}

pub fn not_taken(ip: u64) -> Instruction {
    let branch = Some(Transfer { kind: BranchKind::Conditional, to: None, to_user: true });
    Instruction { ip, branch, ..NOP }
}

pub struct Rig {
    pub pmu: Pmu,
    pub machine: Machine,
    /// How many instructions have retired.
    pub retired: u64,
    /// The value of `retired` at each PMI.
    pub pmis: Vec<u64>,
    /// And at each interrupt of IBS.
    pub ibs_interrupts: Vec<u64>,
    /// Whether to report near branches as legs, when the PMU takes them.
    pub has_legs: bool,
}

impl Rig {
    pub fn new(model: Model) -> Self {
        Self::with(Config::new(model))
    }

    /// With all the units that the model has.
    pub fn with(config: Config) -> Self {
        let config = config.with_ibs().with_trace(BUS_RATIO, true);
        let memory = vec![0; (MEMORY_END - AREA) as usize];
        let registers = Registers { code_64: true, ..Registers::default() };
        let ram = vec![0; RAM_END as usize];
        let machine = Machine { memory, ram, registers, context: Context::default() };
        Self {
            pmu: Pmu::new(&config),
            machine,
            retired: 0,
            pmis: Vec::new(),
            ibs_interrupts: Vec::new(),
            has_legs: false,
        }
    }

    #[track_caller]
    pub fn write(&mut self, msr: u32, value: u64) {
        assert_eq!(self.pmu.write_msr(msr, value), Ok(()), "writing {value:#x} to {msr:#x}");
    }

    #[track_caller]
    pub fn read(&self, msr: u32) -> u64 {
        self.pmu.read_msr(msr).unwrap()
    }

    /// Sets general counter `number` to `select`, on either vendor.
    pub fn select(&mut self, number: u32, select: u64) {
        let amd = self.pmu.config().model().vendor() == Vendor::Amd;
        self.write(if amd { AMD_CTL0 + 2 * number } else { PERFEVTSEL0 + number }, select);
    }

    pub fn counter(&self, number: u32) -> u64 {
        self.pmu.rdpmc(number).unwrap()
    }

    pub fn demand(&mut self) -> Demand {
        self.pmu.demand(&mut self.machine)
    }

    pub fn notices(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.pmu.take_notice()).map(|notice| notice.to_string()).collect()
    }

    /// Retires `program` in runs that are as long as the PMU allows.
    pub fn run(&mut self, program: impl IntoIterator<Item = Instruction>) {
        let mut program = program.into_iter().peekable();
        while let Some(first) = program.peek() {
            (self.machine.registers.rip, self.machine.context.user) = (first.ip, first.user);
            self.pmu.sync_trace(&mut self.machine);
            let demand = self.demand();
            let mut rings = [Counts::default(); 2];
            let mut last_ip = 0xDEAD;
            for instruction in program.by_ref() {
                let ring = usize::from(instruction.user);
                self.execute(&instruction, &demand, &mut rings);
                let is_far = instruction.branch.is_some_and(Transfer::is_far);
                if rings[0].cycles + rings[1].cycles >= demand.cycles
                    || self.pmu.is_tracing() && (is_far || instruction.effect.is_some())
                    || rings[ring].cycles >= demand.ring_cycles[ring]
                {
                    last_ip = instruction.ip;
                    break;
                }
            }
            if demand.counting {
                self.pmu.retire(&rings, last_ip, &mut self.machine);
            }
            if self.pmu.take_pmi() {
                self.pmis.push(self.retired);
            }
            if self.pmu.take_ibs_interrupt() {
                self.ibs_interrupts.push(self.retired);
            }
        }
    }

    fn execute(&mut self, instruction: &Instruction, demand: &Demand, rings: &mut [Counts; 2]) {
        let Instruction { ip, user, cycles, load, store, branch, float, effect, cr3 } =
            *instruction;
        let counts = &mut rings[usize::from(user)];
        let next = ip.wrapping_add(LENGTH.into());
        let to = branch.and_then(|branch| branch.to).unwrap_or(next);
        let kind = branch.map(|branch| branch.kind);
        self.machine.registers.rip = to;
        let context = &mut self.machine.context;
        (context.user, context.effect) = (branch.map_or(user, |branch| branch.to_user), effect);
        if effect == Some(Effect::MoveToCr3) {
            context.cr3 = cr3;
        }
        if kind != Some(BranchKind::Interrupt) {
            self.retired += 1;
            self.machine.context.loaded = load.is_some();
            self.machine.context.stored = store.is_some();
            self.machine.registers.tsc = self.machine.registers.tsc.wrapping_add(cycles);
            counts.cycles += cycles;
            counts.instructions += 1;
            counts.branches += u64::from(branch.is_some());
            counts.conditional_branches += u64::from(kind == Some(BranchKind::Conditional));
            counts.loads += u64::from(load.is_some());
            counts.stores += u64::from(store.is_some());
        }
        if self.pmu.counts_arithmetic() {
            self.pmu.arithmetic(float.into_iter().map(|(operation, width, precision)| {
                Arithmetic { operation, width, precision, user, instructions: 1 }
            }));
        }
        for (address, kind) in [(load, AccessKind::Load), (store, AccessKind::Store)] {
            if let (Some(linear), true) = (address, demand.accesses) {
                self.pmu.accesses(once(Access {
                    linear,
                    physical: linear,
                    kind,
                    user,
                    first: true,
                }));
            }
        }
        let Some(transfer) = branch.filter(|_| demand.branches) else { return };
        if self.has_legs && self.pmu.takes_legs() && !transfer.is_far() {
            let cycles = (rings[0].cycles + rings[1].cycles) as u32;
            self.pmu.legs(transfer.legs(next, cycles));
        } else {
            self.pmu.branches(once(Branch {
                from: ip,
                to,
                tsc: self.machine.registers.tsc,
                kind: transfer.kind,
                taken: transfer.to.is_some(),
                length: LENGTH,
                from_user: user,
                to_user: transfer.to_user,
            }));
        }
    }
}

/// What general counter 0 makes of `program`.
pub fn count(model: Model, select: u64, program: impl IntoIterator<Item = Instruction>) -> u64 {
    let mut rig = Rig::new(model);
    rig.select(0, select);
    rig.run(program);
    rig.counter(0)
}
