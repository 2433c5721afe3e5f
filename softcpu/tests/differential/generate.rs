//! Makes a random case of a form.

use std::sync::LazyLock;

use iced_x86::{Code, FlowControl, MemorySize, Mnemonic as M, OpKind, Register};
use x86::Gpr::{RAX, RBP, RCX, RDX, RSP};
use x86::{Fpu, Rflags, Sreg};

use crate::aim::Aim;
use crate::case::{Case, Context};
use crate::encode::{decode, encode, is_valid};
use crate::forms::{Family, family, is_vex};
use crate::layout::*;
use crate::values::Values;
use crate::{simd, transfer, x87, xsave};

static NOISE: LazyLock<Data> = LazyLock::new(|| {
    let mut bytes = vec![0; Data::SIZE];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    Data(bytes)
});

/// None if no bytes decode to the form.
pub fn generate(code: Code, bitness: u32, values: &mut Values) -> Option<Case> {
    (0..10_000).find_map(|_| attempt(code, bitness, values))
}

fn attempt(code: Code, bitness: u32, values: &mut Values) -> Option<Case> {
    let bytes = encode(code, bitness, values)?;
    values.change_palette();
    let mut case = place(bytes, bitness, values);
    choose_immediates(&mut case, values);
    let mut aim = Aim::default();
    choose_registers(&mut case, &mut aim, values);
    transfer::choose_registers(&mut case, &mut aim, values);
    let addresses = aim.memory(&mut case, values)?;
    for &address in &addresses {
        case.data.write(address, &values.integer().to_le_bytes());
    }
    choose_memory(&mut case, values);
    transfer::choose_memory(&mut case, addresses.first().copied(), values);
    choose_traps(&mut case, values);
    match family(code) {
        Family::Integer if xsave::is_member(code) => xsave::prepare(&mut case, values),
        Family::Integer => {}
        Family::X87 => x87::prepare(&mut case, values),
        Family::Vector => simd::prepare(&mut case, values),
    }
    // The upper half of ESP does not survive the way into a 16-bit stack.
    let small_stack = case.context.selectors[Sreg::SS as usize] == DATA_16;
    (!small_stack || case.context.gpr[RSP] <= 0xFFFF).then_some(case)
}

/// Gives the instruction an address, segments and random registers.
fn place(bytes: Vec<u8>, bitness: u32, values: &mut Values) -> Case {
    let mut selectors = [0; 6];
    if bitness == 64 {
        (selectors[Sreg::CS as usize], selectors[Sreg::SS as usize]) = (USER_CODE, USER_DATA);
    } else {
        let usual = [USER_DATA, DATA_32, DATA_32, DATA_16];
        let odd = [SHORT_DATA, EXPAND_DOWN, READ_ONLY_DATA, CODE_32, 0];
        selectors = selectors
            .map(|_| if values.one_in(6) { values.pick(&odd) } else { values.pick(&usual) });
        selectors[Sreg::SS as usize] =
            values.pick(&[USER_DATA, DATA_32, DATA_16, SHORT_DATA, EXPAND_DOWN]);
        let code_32 = values.pick(&[FLAT_CODE_32, FLAT_CODE_32, CODE_32, EXECUTE_ONLY]);
        selectors[Sreg::CS as usize] = if bitness == 32 { code_32 } else { CODE_16 };
    }
    // An invalid instruction that is also cut short may raise either fault.
    let plain = decode(&bytes, bitness, 0).0;
    let valid = !plain.has_lock_prefix()
        && plain.flow_control() != FlowControl::Exception
        && (!is_vex(plain.code()) || is_valid(&bytes, bitness));
    let within = values.rng.u64(1..=bytes.len() as u64);
    let offset = match values.rng.u32(..64) {
        0 if valid => CODE.end - within,
        1..5 => CODE.start + PAGE - within,
        _ => values.rng.u64(CODE.start + 0x100..CODE.end - 0x100),
    };
    let window = if bitness == 64 && values.one_in(2) { HIGH_WINDOW } else { LOW_WINDOW };
    let rip = window + offset - segment(selectors[Sreg::CS as usize]).base;
    let mut gpr = [0; 16].map(|_| values.integer());
    if bitness != 64 {
        gpr = gpr.map(|value| value & 0xFFFF_FFFF);
    }
    if bitness == 16 || selectors[Sreg::SS as usize] == DATA_16 {
        gpr[RSP] &= 0xFFFF;
        gpr[RBP] &= 0xFFFF;
    }
    let free = Rflags::STATUS | Rflags::DF | Rflags::ID;
    let rflags = Rflags(values.rng.u64(..)) & free | Rflags::FIXED | Rflags::IF;
    let ymm = [0; 16].map(|_| values.rng.u128(..)).map(|low| [low, low.reverse_bits()]);
    let fpu = Fpu { ymm, ..Fpu::default() };
    let instruction = decode(&bytes, bitness, rip).0;
    let context = Context { gpr, rip, rflags, selectors, fpu };
    Case { bitness, bytes, instruction, context, data: NOISE.clone(), operand: None }
}

fn choose_immediates(case: &mut Case, values: &mut Values) {
    let value = match case.instruction.mnemonic() {
        // Vector 0x80 is a system call of the host.
        M::Int => values.pick(&[0, 1, 2, 3, 4, 5, 13, 14, 0x21, 0x81, 0xFF]),
        M::Enter if !values.one_in(8) => values.rng.u64(..0x200),
        _ if values.one_in(3) => values.rng.u64(..),
        _ => values.integer(),
    };
    case.set_immediate(value);
}

/// Steers the registers that random values would seldom get right.
fn choose_registers(case: &mut Case, aim: &mut Aim, values: &mut Values) {
    let instruction = case.instruction;
    match instruction.mnemonic() {
        M::Bt | M::Bts | M::Btr | M::Btc
            if instruction.op0_kind() == OpKind::Memory
                && instruction.op1_kind() == OpKind::Register =>
        {
            aim.pin(case, instruction.op1_register(), values.rng.i64(-2000..2000) as u64);
        }
        M::Div | M::Idiv if !values.one_in(3) => {
            let high =
                if instruction.memory_size().size() == 1 { Register::AH } else { Register::RDX };
            let value = values.pick(&[0, 0, 1, u64::MAX]);
            case.context.set(high, value >> if case.bitness == 64 { 0 } else { 32 });
        }
        M::Loop | M::Loope | M::Loopne | M::Jcxz | M::Jecxz | M::Jrcxz if values.one_in(2) => {
            let count = values.pick(&[0, 1, 2, 1 << 16, 1 << 16 | 1, 1 << 32, 1 << 32 | 1]);
            case.context.gpr[RCX] = if case.bitness == 64 { count } else { count & 0xFFFF_FFFF };
        }
        _ if xsave::is_member(instruction.code()) => xsave::choose_registers(case, aim, values),
        _ => {}
    }
    if let Some(counter) = case.repeat_counter() {
        let most = values.pick(&[2, 8, 40, 40, 1200]);
        aim.pin(case, counter, values.rng.u64(..=most));
    }
}

/// Makes comparisons with memory succeed now and then.
fn choose_memory(case: &mut Case, values: &mut Values) {
    let size = case.instruction.memory_size().size();
    let [rax, rdx] = [RAX, RDX].map(|number| case.context.gpr[number].to_le_bytes());
    match (case.instruction.mnemonic(), case.operand) {
        (M::Cmpxchg8b | M::Cmpxchg16b, Some(linear)) if !values.one_in(4) => {
            let mut pair = [&rax[..size / 2], &rdx[..size / 2]].concat();
            pair[values.rng.usize(..size)] ^= values.pick(&[0, 0, 1]);
            case.data.write(linear, &pair);
        }
        _ if case.instruction.is_string_instruction() && values.one_in(2) => {
            case.data.0.fill(rax[0]);
            case.context.set(Register::EAX, u64::from_le_bytes([rax[0]; 8]));
            if case.bitness == 64 {
                case.context.gpr[RAX] = u64::from_le_bytes([rax[0]; 8]);
            }
            for _ in 0..values.pick(&[0, 30, 300]) {
                case.data.0[values.rng.usize(..Data::SIZE)] = values.rng.u8(..);
            }
        }
        _ => {}
    }
}

/// Turns on single-stepping or alignment checking, where the manual says what they do.
fn choose_traps(case: &mut Case, values: &mut Values) {
    let instruction = case.instruction;
    let defers_trap = instruction.op0_register() == Register::SS
        || instruction.flow_control() == FlowControl::Interrupt;
    // A gather that faults half way may trap instead.
    if instruction.is_vsib() {
        return;
    }
    if !defers_trap && values.one_in(32) {
        case.context.rflags |= Rflags::TF;
    }
    let size = instruction.memory_size();
    let scalar = matches!(size.size(), 0 | 1 | 2 | 4 | 8)
        && !matches!(
            size,
            MemorySize::SegPtr16 | MemorySize::Bound16_WordWord | MemorySize::Bound32_DwordDword
        )
        && instruction.mnemonic() != M::Maskmovq
        // Intel's manual gives these no #AC.
        && !matches!(instruction.mnemonic(), M::Vcvtph2ps | M::Vcvtps2ph)
        && !xsave::is_member(instruction.code());
    if scalar && values.one_in(32) {
        case.context.rflags |= Rflags::AC;
    }
}
