//! One instruction of a region, with what is known of it and of its surroundings.

use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use x86::Gpr::{RAX, RBP, RCX, RDX, RSP};
use x86::PAGE_SIZE;

use crate::observe::Piece;
use crate::op::{IMMEDIATE, Op};

/// Where control may go after the last instruction of a block.
#[derive(Clone, Copy, Default)]
pub(super) struct Successor {
    /// How often it went there while the block was interpreted, from 0 to 1.
    pub share: f32,
    /// These two are known only within the page. The first is an offset in the arena.
    pub entry: Option<u32>,
    pub ignores_flags: bool,
}

/// What the main path does with the flags as they are before an instruction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Fate {
    /// It leaves the region with them.
    #[default]
    Saved,
    /// It reads or replaces them, but may bail out before that.
    Used,
    /// It replaces them before anything can see them.
    Dead,
}

/// Its addresses are offsets from the start of the page.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub instruction: Instruction,
    pub op: Op,
    /// It names a memory operand, in any place.
    pub has_memory: bool,
    /// A bit for each general register that it may change, unless the interpreter runs it.
    pub written: u16,
    /// It starts a block that ignores the flags, so translated code may stop here without them.
    pub ignores_flags: bool,
    /// The tally is looked at before it.
    pub checks_tally: bool,
    /// It starts the second copy of a loop, to which the region comes back.
    pub starts_lap: bool,
    /// It starts this block, which an observer must hear of.
    pub piece: Option<Piece>,
    pub fate: Fate,
    pub taken: Successor,
    pub next: Successor,
}

impl Item {
    pub fn new(instruction: Instruction, op: Op) -> Self {
        Self {
            instruction,
            op,
            has_memory: instruction.op_kinds().any(|kind| kind == OpKind::Memory),
            written: written(&instruction),
            ignores_flags: false,
            checks_tally: false,
            starts_lap: false,
            piece: None,
            fate: Fate::Saved,
            taken: Successor::default(),
            next: Successor::default(),
        }
    }

    /// How many of its bytes lie in the next page.
    pub fn overhang(&self) -> usize {
        self.instruction.next_ip().saturating_sub(PAGE_SIZE) as usize
    }

    /// Whether the region may be left just before it, whatever it is.
    pub fn is_guarded(&self) -> bool {
        self.checks_tally || self.overhang() > 0
    }

    /// That of a direct branch.
    pub fn target(&self) -> u64 {
        match self.instruction.op0_kind() {
            OpKind::NearBranch32 => self.instruction.near_branch32() as i32 as u64,
            _ => self.instruction.near_branch_target(),
        }
    }

    /// Whether it pushes a register or a constant, as a whole word of the stack.
    pub fn is_push(&self) -> bool {
        use Code::*;
        self.op.dst != RSP as u8
            && matches!(
                self.instruction.code(),
                Push_r64 | Pushq_imm8 | Pushq_imm32 | Push_r32 | Pushd_imm8 | Pushd_imm32
            )
    }

    pub fn is_pop(&self) -> bool {
        self.op.dst != RSP as u8 && matches!(self.instruction.code(), Code::Pop_r64 | Code::Pop_r32)
    }

    /// The register that it adds a constant to, the size of that addition, and the constant.
    pub fn stride(&self) -> Option<(u8, u8, i64)> {
        let instruction = &self.instruction;
        if self.is_push() || self.is_pop() {
            let bytes = instruction.stack_pointer_increment();
            return Some((RSP as u8, bytes.unsigned_abs() as u8, bytes.into()));
        }
        let sign = match instruction.mnemonic() {
            Mnemonic::Add => 1,
            Mnemonic::Sub => -1,
            _ => return None,
        };
        let size = instruction.op0_register().size() as u8;
        (self.op.src == IMMEDIATE)
            .then(|| (self.op.dst, size, sign * i64::from(instruction.immediate(1) as i32)))
    }
}

fn written(instruction: &Instruction) -> u16 {
    use Mnemonic::*;
    let named = |operand| {
        let register = instruction.op_register(operand);
        let is_general = instruction.op_kind(operand) == OpKind::Register && register.is_gpr();
        if is_general { 1 << register.full_register().number() } else { 0 }
    };
    let [rax, rcx, rdx, rsp, rbp] = [RAX, RCX, RDX, RSP, RBP].map(|number| 1 << number as u8);
    match instruction.mnemonic() {
        Cmp | Test | Bt | Jmp | Nop => 0,
        Push | Pushfq | Call | Ret => rsp,
        Pop => named(0) | rsp,
        Leave => rsp | rbp,
        Xchg | Xadd | Mulx => named(0) | named(1),
        Imul if instruction.op_count() > 1 => named(0),
        Mul | Imul | Div | Idiv | Rdtsc => rax | rdx,
        Rdtscp => rax | rcx | rdx,
        Cbw | Cwde | Cdqe => rax,
        Cwd | Cdq | Cqo => rdx,
        Cmpxchg => named(0) | rax,
        Loop | Pcmpistri | Vpcmpistri => rcx,
        _ => named(0),
    }
}
