//! Unusual code and settings must not send the CPU to its interpreter, nor change a result.

use softcpu::{Exit, Translation};
use x86::{Cr4, Dr6, Dr7, Gpr, State, Xcr0, mxcsr};

use crate::machine::{MAIN, Machine, PAGE, entry_for, entry_of, state};

const LAPS: u64 = 10_000;
const DATA: u64 = MAIN + 4 * PAGE;

/// The same bytes in 64-bit and 32-bit code.
fn laps(body: &[u8]) -> Vec<u8> {
    code!(; mov ecx, LAPS as i32 ; lap: ; .bytes body ; sub ecx, 1 ; jnz <lap)
}

/// Runs a loop of `body` and then `last`. Nearly all of it must run in translated code.
fn run(start: &State, body: &[u8], last: &[u8]) -> (Exit, State) {
    let mut machine = Machine::new(Translation::Hot);
    machine.put(MAIN, &[&laps(body), last, &code!(; hlt)].concat());
    machine.cpu.set_state(start);
    let exit = machine.run();
    let statistics = machine.cpu.statistics();
    assert!(statistics.translated > 50 * statistics.interpreted, "{statistics:?}");
    (exit, machine.cpu.state())
}

#[test]
fn flat_32_bit_code_and_the_x87_are_translated() {
    let body = code!(; fld1 ; faddp st1, st0 ; push rcx ; pop rdx);
    let last = code!(; push rax ; fistp DWORD [rsp] ; pop rax);
    for bitness in [32, 64] {
        let mut start = state(0, bitness);
        start.fpu.tags = 1;
        let (exit, end) = run(&start, &body, &last);
        assert_eq!((exit, end.gpr[Gpr::RAX], end.gpr[Gpr::RDX]), (Exit::Halted, LAPS, 1));
    }
}

#[test]
fn an_unmasked_exception_stops_at_its_instruction() {
    // The divisor comes down to zero in the last lap.
    let before = code!(; lea edx, [rcx - 1] ; cvtsi2sd xmm1, edx ; cvtsi2sd xmm0, ecx);
    let mut start = state(3, 64);
    start.system.cr4 |= Cr4::OSXMMEXCPT;
    start.fpu.mxcsr &= !(mxcsr::ZE << mxcsr::MASKS_SHIFT);
    let (exit, end) = run(&start, &code!(; .bytes &before ; divsd xmm0, xmm1), &[]);
    assert_eq!((exit, end.rip), (Exit::Shutdown, MAIN + 5 + before.len() as u64));
    assert_eq!((end.gpr[Gpr::RCX], end.fpu.ymm[0][0] as u64), (1, 1f64.to_bits()));
    assert_eq!(end.fpu.mxcsr & mxcsr::FLAGS, mxcsr::ZE | mxcsr::PE);
}

#[test]
fn an_estimate_raises_nothing_and_ignores_the_rounding_mode() {
    const TOWARD_ZERO: u32 = mxcsr::RC;
    let body = code!(; rsqrtss xmm1, xmm0 ; rcpss xmm2, xmm0);
    for mode in [0, mxcsr::PE, mxcsr::PE | TOWARD_ZERO] {
        let mut start = state(0, 64);
        (start.fpu.ymm[0][0], start.fpu.mxcsr) = (9f32.to_bits().into(), mxcsr::MASKS | mode);
        let (_, end) = run(&start, &body, &[]);
        let results = [1, 2].map(|number| f32::from_bits(end.fpu.ymm[number][0] as u32));
        assert_eq!((results, end.fpu.mxcsr), ([1.0 / 3.0, 1.0 / 9.0], start.fpu.mxcsr));
    }
}

#[test]
fn debug_registers_stop_only_what_they_cover() {
    const WRITE_8_BYTES_AT_DR0: u64 = 0x9_0001;
    const EXECUTE_AT_DR1: u64 = 0x4;
    let body = code!(; add [DATA as i32 + 8], ecx);
    let after_loop = MAIN + laps(&body).len() as u64;
    for (last, breakpoint, cause) in [
        (code!(; mov [DATA as i32 + 4], ecx), 0, Dr6::breakpoint(0)),
        (code!(; nop ; nop), after_loop + 1, Dr6::breakpoint(1)),
    ] {
        let mut start = state(0, 64);
        start.system.dr[..2].copy_from_slice(&[DATA, breakpoint]);
        start.system.dr7 |= Dr7(WRITE_8_BYTES_AT_DR0 | EXECUTE_AT_DR1);
        let (exit, end) = run(&start, &body, &last);
        assert_eq!((exit, end.gpr[Gpr::RCX]), (Exit::Shutdown, 0));
        assert_eq!(end.system.dr6 & Dr6::BREAKPOINTS, cause);
    }
}

#[test]
fn eip_wraps_around_at_4_gib() {
    const TABLE: u64 = 8 * PAGE;
    for mut machine in Machine::each() {
        // The last page of the 4 GiB is `DATA`.
        machine.put(PAGE + 3 * 8, &entry_for(TABLE).to_le_bytes());
        machine.put(TABLE + PAGE - 8, &entry_for(TABLE + PAGE).to_le_bytes());
        machine.put(TABLE + 2 * PAGE - 8, &entry_for(DATA).to_le_bytes());
        machine.put(DATA + PAGE - 2, &code!(; nop ; nop));
        machine.cpu.set_state(&State { rip: 0xFFFF_FFFE, ..state(0, 32) });
        machine.put(entry_of(0), &entry_for(DATA).to_le_bytes());
        machine.put(DATA, &code!(; hlt));
        assert_eq!((machine.run(), machine.cpu.state().rip), (Exit::Halted, 1));
    }
}

#[test]
fn upper_halves_outlive_an_early_lap_of_a_loop_that_ends_in_vzeroupper() {
    let program = code!(
        ; mov edx, 7000
        ; lap: ; vpcmpeqd ymm2, ymm2, ymm2 ; vpaddd ymm1, ymm1, ymm2 ; dec ecx ; test cl, 7 ; jz <lap
        ; vextracti128 xmm3, ymm1, 1 ; vmovd ebx, xmm3 ; sub eax, ebx ; vzeroupper ; dec edx ; jnz <lap
        ; hlt
    );
    for mut machine in Machine::each() {
        let mut start = state(0, 64);
        start.system.cr4 |= Cr4::OSXSAVE;
        start.system.xcr0 = Xcr0::X87 | Xcr0::SSE | Xcr0::AVX;
        machine.cpu.set_features(softcpu::IMPLEMENTED);
        machine.cpu.set_state(&start);
        machine.put(MAIN, &program);
        // Each subtraction counts, and after every seven whole laps comes an early one.
        assert_eq!(machine.result(), 7000 + 999);
    }
}

#[test]
fn a_stack_and_loads_may_lie_across_two_frames() {
    const EDGE: u64 = DATA + PAGE;
    let body = code!(
        ; push rcx ; push 7 ; push rbx ; push rcx
        ; mov esi, [rsp + 14]
        ; pop rdx ; pop rdi ; pop rbp ; pop rbx
        ; add eax, edx ; add eax, ebp
    );
    for (bitness, above) in [(64, 16), (32, 8)] {
        let mut machine = Machine::new(Translation::Hot);
        machine.put(entry_of(EDGE), &entry_for(EDGE + 4 * PAGE).to_le_bytes());
        machine.put(MAIN, &[laps(&body), code!(; hlt)].concat());
        let mut start = state(0, bitness);
        start.gpr[Gpr::RSP] = EDGE + above;
        machine.cpu.set_state(&start);
        assert_eq!(machine.result(), LAPS * (LAPS + 1) / 2 + 7 * LAPS);
        let (end, statistics) = (machine.cpu.state(), machine.cpu.statistics());
        assert!(statistics.translated > 50 * statistics.interpreted, "{statistics:?}");
        // The last lap has pushed 1, 7, 2 and 1. The load is from the middle two, or the first.
        let loaded = if bitness == 64 { 7 << 16 } else { 0 };
        assert_eq!([Gpr::RSI, Gpr::RDI, Gpr::RBX].map(|it| end.gpr[it]), [loaded, 2, 1]);
        let ram = machine.ram();
        assert_eq!([EDGE + 4 * PAGE, EDGE - above / 2].map(|at| ram[at as usize]), [7, 2]);
    }
}
