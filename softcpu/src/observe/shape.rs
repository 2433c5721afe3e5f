//! What an instruction depends on and produces, and what kind of work it is.

use iced_x86::{
    CpuidFeature, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use crate::op::Op;
use crate::retired::BranchKind;

/// Instructions that cost alike on any one processor, apart from their accesses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Class {
    /// A copy, which renaming or the access itself does. Also a NOP.
    #[default]
    Move,
    /// A conditional branch, which fuses with the instruction before it.
    Conditional,
    Integer,
    /// Also bit counts and scans, and CRC32.
    Multiply,
    Divide,
    Vector,
    /// Also conversions, and the rounds of AES and SHA.
    VectorMultiply,
    FloatAdd,
    FloatMultiply,
    /// Also square roots.
    FloatDivide,
    /// A gather, a transcendental, or the saving of some state.
    Microcoded,
    /// LOCK, XCHG with memory, or MFENCE.
    Locked,
    /// REP MOVS or REP STOS.
    FastString,
    /// Any other REP string instruction.
    SlowString,
    /// RDTSC, LFENCE, and changes of the interrupt flag.
    Ordered,
    Pause,
    /// SYSCALL, SYSRET and their kin.
    SystemCall,
    /// Whatever else drains the pipeline, such as IRET, WRMSR and CPUID.
    Serializing,
}

impl Class {
    pub const COUNT: usize = Self::Serializing as usize + 1;
}

/// Registers are numbers below [`Shape::REGISTERS`]. A place that is not needed holds one that
/// nothing writes, or one that nothing reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub reads: [u8; 3],
    /// Those that its addresses are made of.
    pub address: [u8; 2],
    pub writes: [u8; 2],
    pub class: Class,
    pub length: u8,
    pub branch: Option<BranchKind>,
    pub reaches_memory: bool,
    /// Its cost under the CPU's own rule, in which limits are given.
    pub(crate) cycles: u8,
}

const FLAGS: u8 = 32;
/// The x87's stack counts as one register, and so do the MMX registers.
const X87: u8 = 33;

impl Shape {
    pub const REGISTERS: usize = 64;
    pub const UNWRITTEN: u8 = 62;
    pub const UNREAD: u8 = 63;

    /// One that depends on nothing, and gives nothing.
    pub fn new(class: Class, length: u8) -> Self {
        let (reads, address) = ([Self::UNWRITTEN; 3], [Self::UNWRITTEN; 2]);
        Self { reads, address, writes: [Self::UNREAD; 2], class, length, ..Self::default() }
    }

    pub(crate) fn of(
        instruction: &Instruction,
        op: &Op,
        factory: &mut InstructionInfoFactory,
    ) -> Self {
        let info = factory.info(instruction);
        // Processors keep track of the stack pointer while they decode.
        let is_free = |register: Register| {
            instruction.is_stack_instruction() && register.full_register() == Register::RSP
        };
        let mut shape = Self {
            branch: op.branch,
            reaches_memory: op.is(Op::REACHES_MEMORY),
            cycles: op.cycles,
            ..Self::new(class(instruction, op), op.length)
        };
        let add = |list: &mut [u8], none, number: Option<u8>| {
            if let Some(number) = number.filter(|number| !list.contains(number))
                && let Some(place) = list.iter_mut().find(|place| **place == none)
            {
                *place = number;
            }
        };
        let addressing = info.used_memory().iter().flat_map(|used| [used.base(), used.index()]);
        for register in addressing.filter(|&register| !is_free(register)) {
            add(&mut shape.address, Self::UNWRITTEN, number(register));
        }
        for used in info.used_registers().iter().filter(|used| !is_free(used.register())) {
            let number = number(used.register());
            if used.access() != OpAccess::Write {
                let other = number.filter(|number| !shape.address.contains(number));
                add(&mut shape.reads, Self::UNWRITTEN, other);
            }
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                add(&mut shape.writes, Self::UNREAD, number);
            }
        }
        add(&mut shape.reads, Self::UNWRITTEN, (instruction.rflags_read() != 0).then_some(FLAGS));
        add(&mut shape.writes, Self::UNREAD, (instruction.rflags_modified() != 0).then_some(FLAGS));
        shape
    }
}

fn number(register: Register) -> Option<u8> {
    match register {
        _ if register.is_gpr() => Some(register.full_register().number() as u8),
        _ if register.is_vector_register() => Some(16 + register.number() as u8 % 16),
        _ => (register.is_st() || register.is_mm()).then_some(X87),
    }
}

fn class(instruction: &Instruction, op: &Op) -> Class {
    use Mnemonic::*;
    let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    match instruction.mnemonic() {
        _ if instruction.has_lock_prefix() => Class::Locked,
        Xchg if has_memory => Class::Locked,
        Mfence => Class::Locked,
        Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq
            if repeats && instruction.is_string_instruction() =>
        {
            Class::FastString
        }
        _ if repeats && instruction.is_string_instruction() => Class::SlowString,
        Rdtsc | Rdtscp | Lfence | Cli | Sti | Popf | Popfd | Popfq | Swapgs => Class::Ordered,
        Pause => Class::Pause,
        Syscall | Sysret | Sysretq | Sysenter | Sysexit | Sysexitq => Class::SystemCall,
        _ if op.is(Op::ALONE) => Class::Serializing,
        _ if instruction.is_save_restore_instruction() || instruction.is_vsib() => {
            Class::Microcoded
        }
        Fsin | Fcos | Fsincos | Fptan | Fpatan | F2xm1 | Fyl2x | Fyl2xp1 | Fprem | Fprem1 => {
            Class::Microcoded
        }
        Mov | Movzx | Push | Pop | Nop | Endbr64 | Fld | Fst | Fstp | Fxch => Class::Move,
        Movsx | Movsxd if has_memory => Class::Move,
        Mul | Imul | Mulx | Popcnt | Lzcnt | Tzcnt | Bsf | Bsr | Pdep | Pext | Crc32 => {
            Class::Multiply
        }
        Div | Idiv => Class::Divide,
        _ if op.branch == Some(BranchKind::Conditional) => Class::Conditional,
        _ if op.branch.is_some() => Class::Move,
        _ => vector_class(instruction, has_memory),
    }
}

/// There are hundreds of these, and their names say what they do.
fn vector_class(instruction: &Instruction, has_memory: bool) -> Class {
    let is_x87 =
        matches!(instruction.cpuid_features(), [CpuidFeature::FPU | CpuidFeature::FPU387, ..]);
    let has_vectors = (0..instruction.op_count()).any(|operand| {
        let register = instruction.op_register(operand);
        register.is_vector_register() || register.is_mm()
    });
    if !is_x87 && !has_vectors {
        return Class::Integer;
    }
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let name = name.strip_prefix('v').unwrap_or(&name);
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let is_integer = name.starts_with('p');
    match () {
        () if name.starts_with("mov") && (has_memory || has(&["mova", "movu", "movdq"])) => {
            Class::Move
        }
        () if has(&["rsqrt", "rcp", "cvt", "round", "aes", "sha", "str", "fild", "fist"]) => {
            Class::VectorMultiply
        }
        () if is_integer && has(&["mul", "madd", "sad"]) => Class::VectorMultiply,
        () if is_integer => Class::Vector,
        () if has(&["div", "sqrt"]) => Class::FloatDivide,
        () if has(&["mul", "madd", "msub", "dpp"]) => Class::FloatMultiply,
        () if has(&["add", "sub", "min", "max", "cmp", "com"]) => Class::FloatAdd,
        () => Class::Vector,
    }
}
