//! Telling the PMU what the software CPU did. The two crates do not know each other's types.

use softcpu::{Cpu, Retired};
use vpmu::legs::{End, Leg};
use vpmu::{Context, Effect, Guest, Pmu, Registers, Unmapped};
use x86::{Attributes, Efer, Linear, Physical, Sreg};

/// The selected processor, between two instructions.
pub struct View<'a> {
    pub cpu: &'a mut Cpu,
    pub tsc: u64,
}

impl View<'_> {
    /// Gives the PMU the run's records, and then its totals.
    pub fn report(mut self, retired: &Retired, pmu: &mut Pmu) {
        pass_records(self.cpu, pmu);
        drain(self.cpu);
        pmu.retire(&retired.rings.map(counts), retired.last_ip, &mut self);
    }
}

impl Guest for View<'_> {
    fn read(&mut self, linear: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.cpu.read_linear(Linear(linear), bytes).map_err(|_| Unmapped)
    }

    fn write(&mut self, linear: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        self.cpu.write_linear(Linear(linear), bytes).map_err(|_| Unmapped)
    }

    fn registers(&mut self) -> Registers {
        let state = self.cpu.state();
        let long_code = state.system.segments[Sreg::CS].has(Attributes::L);
        Registers {
            gprs: state.gpr,
            rip: state.rip,
            rflags: state.rflags.0,
            xmm: state.fpu.ymm.map(|[xmm, _]| xmm),
            code_64: state.system.efer.has(Efer::LMA) && long_code,
            tsc: self.tsc,
        }
    }

    fn exits_for_access(&mut self) -> bool {
        self.cpu.exit_for_last_access()
    }

    fn context(&mut self) -> Context {
        let softcpu::Context { ip: Linear(ip), user, bitness, cr3, effect: last } =
            self.cpu.context();
        let mut context = Context::default();
        (context.ip, context.user, context.code_bits) = (ip, user, bitness);
        (context.cr3, context.tsc, context.effect) = (cr3, self.tsc, last.map(effect));
        context.loaded = self.cpu.has_accessed(softcpu::AccessKind::Load);
        context.stored = self.cpu.has_accessed(softcpu::AccessKind::Store);
        context
    }

    fn translate(&mut self, linear: u64) -> Result<u64, Unmapped> {
        self.cpu.translate(Linear(linear)).map(|Physical(address)| address).ok_or(Unmapped)
    }

    fn read_physical(&mut self, physical: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.cpu.read_physical(Physical(physical), bytes).map_err(|_| Unmapped)
    }

    fn write_physical(&mut self, physical: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        self.cpu.write_physical(Physical(physical), bytes).map_err(|_| Unmapped)
    }
}

/// Gives the PMU the records of a run since a checkpoint. Tells whether that stands, or is undone.
pub fn try_run(cpu: &mut Cpu, pmu: &mut Pmu) -> bool {
    let is_kept = pmu.try_run(&cpu.retired().rings.map(counts), |pmu| pass_records(cpu, pmu));
    if is_kept {
        cpu.commit();
        drain(cpu);
    } else {
        cpu.rewind();
    }
    is_kept
}

#[inline]
pub fn drain(cpu: &mut Cpu) {
    cpu.clear_arithmetic();
    let trace = cpu.trace();
    trace.branches.clear();
    trace.legs.clear();
    trace.accesses.clear();
}

#[inline]
pub fn pass_records(cpu: &mut Cpu, pmu: &mut Pmu) {
    pass_arithmetic(cpu, pmu);
    let trace = cpu.trace();
    pmu.legs(trace.legs.iter().map(leg));
    pmu.branches(trace.branches.iter().map(branch));
    pmu.accesses(trace.accesses.iter().map(access));
}

#[inline]
pub fn pass_arithmetic(cpu: &Cpu, pmu: &mut Pmu) {
    pmu.arithmetic(cpu.arithmetic().map(arithmetic));
}

pub fn counts(counts: softcpu::Counts) -> vpmu::Counts {
    let softcpu::Counts { cycles, instructions, branches, conditional_branches, loads, stores } =
        counts;
    vpmu::Counts { cycles, instructions, branches, conditional_branches, loads, stores }
}

fn arithmetic((class, user, instructions): (softcpu::Arithmetic, bool, u64)) -> vpmu::Arithmetic {
    use softcpu::{Operation, Width};
    let operation = match class.operation {
        Operation::Add => vpmu::Operation::Add,
        Operation::Multiply => vpmu::Operation::Multiply,
        Operation::Divide => vpmu::Operation::Divide,
        Operation::MultiplyAdd => vpmu::Operation::MultiplyAdd,
        Operation::DotProduct => vpmu::Operation::DotProduct,
        Operation::Other => vpmu::Operation::Other,
    };
    let width = match class.width {
        Width::Scalar => vpmu::Width::Scalar,
        Width::Packed128 => vpmu::Width::Packed128,
        Width::Packed256 => vpmu::Width::Packed256,
    };
    let precision = if class.double { vpmu::Precision::Double } else { vpmu::Precision::Single };
    vpmu::Arithmetic { operation, width, precision, user, instructions }
}

fn effect(effect: softcpu::Effect) -> Effect {
    match effect {
        softcpu::Effect::SoftwareInterrupt => Effect::SoftwareInterrupt,
        softcpu::Effect::MoveToCr3 => Effect::MoveToCr3,
        softcpu::Effect::Ptwrite { payload, size: 4 } => Effect::Ptwrite32(payload as u32),
        softcpu::Effect::Ptwrite { payload, .. } => Effect::Ptwrite64(payload),
    }
}

#[inline]
pub fn branch(branch: &softcpu::Branch) -> vpmu::Branch {
    use softcpu::BranchKind as Kind;
    let &softcpu::Branch { from, to, tsc, kind, taken, length, from_user, to_user } = branch;
    let kind = match kind {
        Kind::Conditional => vpmu::BranchKind::Conditional,
        Kind::Jump => vpmu::BranchKind::Jump,
        Kind::IndirectJump => vpmu::BranchKind::IndirectJump,
        Kind::Call => vpmu::BranchKind::Call,
        Kind::IndirectCall => vpmu::BranchKind::IndirectCall,
        Kind::Return => vpmu::BranchKind::Return,
        Kind::Far => vpmu::BranchKind::Far,
        Kind::Interrupt => vpmu::BranchKind::Interrupt,
    };
    vpmu::Branch { from, to, tsc, kind, taken, length, from_user, to_user }
}

#[inline]
fn leg(&softcpu::Leg { address, outcomes, count, end, cycles }: &softcpu::Leg) -> Leg {
    let end = match end {
        softcpu::End::Open => End::Open,
        softcpu::End::Loop => End::Loop,
        softcpu::End::Call => End::Call,
        softcpu::End::Return => End::Return,
        softcpu::End::Jump => End::Jump,
    };
    Leg { address, outcomes, count, end, cycles }
}

fn access(access: &softcpu::Access) -> vpmu::Access {
    let &softcpu::Access {
        linear: Linear(linear),
        physical: Physical(physical),
        kind,
        user,
        first,
        ..
    } = access;
    let kind = match kind {
        softcpu::AccessKind::Load => vpmu::AccessKind::Load,
        softcpu::AccessKind::Store => vpmu::AccessKind::Store,
        softcpu::AccessKind::Flush => vpmu::AccessKind::Flush,
    };
    vpmu::Access { linear, physical, kind, user, first }
}
