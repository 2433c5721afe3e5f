//! Decoded and translated code must follow the bytes and the page tables that it came from.

use softcpu::{Exit, Limits, Statistics, Translation};
use x86::{Gpr, State};

use crate::machine::{MAIN, Machine, PAGE, entry_for, entry_of, state};

const OTHER_PAGE: u64 = MAIN + 4 * PAGE;
const SPARE_FRAME: u64 = MAIN + 8 * PAGE;
/// Enough to make code hot, and to link it.
const CALLS: u64 = 100;
const ROUNDS: u64 = 4;

/// ADD EAX, `addend`, whose immediate starts at its second byte; then RET.
fn adder(addend: u32) -> Vec<u8> {
    [&[0x05][..], &addend.to_le_bytes(), &[0xC3]].concat()
}

/// Each round calls `callee` [`CALLS`] times directly and as often through RSI, then runs `after`.
fn rounds(callee: u64, after: &[u8]) -> Vec<u8> {
    code!(
        ; start: ; mov esi, callee as i32 ; mov edx, ROUNDS as i32
        ; round: ; mov ecx, CALLS as i32
        ; lap: ; call <start + (callee - MAIN) as isize ; call rsi ; dec ecx ; jnz <lap
        ; .bytes after ; dec edx ; jnz <round
        ; hlt
    )
}

/// Swaps the frame of `page` with [`SPARE_FRAME`], or back.
fn remap(page: u64) -> Vec<u8> {
    code!(
        ; xor DWORD [entry_of(page) as i32], (page ^ SPARE_FRAME) as i32
        ; invlpg [page as i32]
    )
}

#[test]
fn an_overwritten_callee_runs_as_it_now_is() {
    // In the caller's page, in another, and with its immediate on the far side of a page boundary.
    for callee in [MAIN + PAGE / 2, OTHER_PAGE, OTHER_PAGE - 1] {
        for mut machine in Machine::each() {
            machine.put(MAIN, &rounds(callee, &code!(; inc DWORD [rsi + 1])));
            machine.put(callee, &adder(1));
            assert_eq!(machine.result(), 2 * CALLS * (1..=ROUNDS).sum::<u64>(), "{callee:#x}");
        }
    }
}

#[test]
fn a_remapped_callee_runs_from_its_new_frame() {
    for overhang in [0, 1] {
        for mut machine in Machine::each() {
            machine.put(MAIN, &rounds(OTHER_PAGE - overhang, &remap(OTHER_PAGE)));
            machine.put(OTHER_PAGE - overhang, &adder(1));
            machine.put(SPARE_FRAME - overhang, &adder(1000));
            assert_eq!(machine.result(), CALLS * ROUNDS * 1001, "{overhang}");
        }
    }
}

#[test]
fn an_unmapped_callee_faults() {
    let unmap = code!(; mov DWORD [entry_of(OTHER_PAGE) as i32], 0 ; invlpg [OTHER_PAGE as i32]);
    for callee in [OTHER_PAGE, OTHER_PAGE - 1] {
        for mut machine in Machine::each() {
            machine.put(MAIN, &rounds(callee, &unmap));
            machine.put(callee, &adder(1));
            assert_eq!(machine.run(), Exit::Shutdown);
            let State { gpr, rip, system, .. } = machine.cpu.state();
            assert_eq!((gpr[Gpr::RAX], rip, system.cr2), (2 * CALLS, callee, OTHER_PAGE));
            machine.assert_translated();
        }
    }
}

#[test]
fn a_store_changes_the_very_next_instruction() {
    // The store reaches the code only in the last lap, once the loop is hot.
    let program = code!(
        ; mov ecx, CALLS as i32 ; mov edi, OTHER_PAGE as i32 ; lea rsi, [>next + 1]
        ; lap: ; cmp ecx, 1 ; cmove rdi, rsi ; mov DWORD [rdi], 1000
        ; next: ; .bytes &adder(1)[..5] ; dec ecx ; jnz <lap
        ; hlt
    );
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        assert_eq!(machine.result(), CALLS - 1 + 1000);
    }
}

#[test]
fn another_processor_s_store_reaches_the_code() {
    const WRITER: u64 = MAIN + PAGE;
    // Its first store comes before the page holds decoded code, so its TLB lets stores through.
    let writer = code!(; lap: ; inc DWORD [OTHER_PAGE as i32 + 1] ; pause ; jmp <lap);
    let until_pause = Limits { yield_on_pause: true, ..Limits::cycles(u64::MAX) };
    for mut machine in Machine::each() {
        machine.put(MAIN, &rounds(OTHER_PAGE, &[]));
        machine.put(WRITER, &writer);
        machine.put(OTHER_PAGE, &adder(0));
        machine.cpu.select(1);
        machine.cpu.set_state(&State { rip: WRITER, ..state(0, 64) });
        for addend in 1..4 {
            machine.cpu.select(1);
            assert_eq!(machine.cpu.run(&until_pause), Exit::Pause);
            machine.cpu.select(0);
            machine.cpu.set_state(&state(0, 64));
            assert_eq!(machine.result(), 2 * CALLS * ROUNDS * addend);
        }
    }
}

#[test]
fn one_frame_runs_at_two_addresses() {
    let program = code!(
        ; start: ; mov ecx, CALLS as i32
        ; lap: ; call <start + (OTHER_PAGE - MAIN) as isize
        ; call <start + (SPARE_FRAME - MAIN) as isize ; dec ecx ; jnz <lap
        ; hlt
    );
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        machine.put(OTHER_PAGE, &code!(; here: ; lea rdx, [<here] ; add rax, rdx ; ret));
        machine.put(entry_of(SPARE_FRAME), &entry_for(OTHER_PAGE).to_le_bytes());
        assert_eq!(machine.result(), CALLS * (OTHER_PAGE + SPARE_FRAME));
    }
}

#[test]
fn recursion_may_be_deeper_than_the_shadow_stack() {
    const DEPTH: u64 = 50_000;
    let program = code!(
        ; mov ecx, DEPTH as i32 ; call >sum ; hlt
        ; sum: ; push rcx ; dec ecx ; jz >bottom ; call <sum
        ; bottom: ; pop rcx ; add rax, rcx ; ret
    );
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        assert_eq!(machine.result(), (1..=DEPTH).sum::<u64>());
        let [counts, _] = machine.cpu.take_retired().rings;
        assert_eq!((counts.instructions, counts.branches), (2 + 7 * DEPTH, 3 * DEPTH));
    }
}

#[test]
fn calls_and_returns_need_not_pair() {
    const LAPS: u64 = 5000;
    // A call that never returns, and a return that skips the instruction after its call.
    let program = code!(
        ; mov ecx, LAPS as i32
        ; lap: ; call >next ; next: ; pop rdx
        ; call >skip ; ud2 ; inc eax ; dec ecx ; jnz <lap
        ; hlt
        ; skip: ; add QWORD [rsp], 2 ; ret
    );
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        assert_eq!(machine.result(), LAPS);
    }
}

#[test]
fn a_return_past_the_last_canonical_page_faults() {
    const END: u64 = 1 << 47;
    let call = code!(; call rsi);
    let program = code!(
        ; mov esp, MAIN as i32 ; mov esi, OTHER_PAGE as i32 ; call rsi
        ; mov rax, QWORD END as i64 - call.len() as i64 ; jmp rax
    );
    for mut machine in Machine::each() {
        for (table, index, frame) in
            [(0, 255, PAGE), (1, 511, 2 * PAGE), (2, 511, 3 * PAGE), (3, 511, SPARE_FRAME)]
        {
            machine.put(table * PAGE + 8 * index, &entry_for(frame).to_le_bytes());
        }
        machine.put(MAIN, &program);
        machine.put(SPARE_FRAME + PAGE - call.len() as u64, &call);
        machine.put(OTHER_PAGE, &code!(; ret));
        assert_eq!(machine.run(), Exit::Shutdown);
        assert_eq!(machine.cpu.state().rip, OTHER_PAGE);
        if machine.translation == Translation::Eager {
            machine.assert_translated();
        }
    }
}

#[test]
fn a_full_cache_starts_afresh() {
    // Each STD takes 32 of the 6 MiB that translated code has for constants.
    const PIECES: u64 = 22_500;
    let piece = code!(; std ; std ; std ; std ; std ; std ; std ; std ; call rsi);
    let body = piece.repeat(PIECES as usize);
    let callee = MAIN - PAGE;
    let program = code!(
        ; mov esi, callee as i32 ; mov ecx, 2
        ; lap: ; .bytes &body ; dec ecx ; jnz <lap
        ; hlt
    );
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        machine.put(callee, &adder(1));
        assert_eq!(machine.result(), 2 * PIECES);
        // Two laps make only the callee hot.
        let flushes = machine.cpu.statistics().flushes;
        assert_eq!(flushes > 0, machine.translation == Translation::Eager, "{flushes} flushes");
    }
}

#[test]
fn a_full_cache_of_blocks_starts_afresh() {
    // Each JNZ ends a block, and there is room for 786,432.
    const BLOCKS: u64 = 800_000;
    let body = [0x75, 0].repeat(BLOCKS as usize);
    let mut machine = Machine::new(Translation::Off);
    machine.put(MAIN, &code!(; inc eax ; .bytes &body ; inc eax ; hlt));
    assert_eq!(machine.result(), 2);
    let expected = Statistics { interpreted: BLOCKS + 3, flushes: 1, ..Statistics::default() };
    assert_eq!(machine.cpu.statistics(), expected);
}

#[test]
fn statistics_tell_how_each_instruction_ran() {
    // Only the interpreter runs PAUSE and HLT. The rest is one region.
    let program = code!(
        ; lap: ; pause ; inc eax ; cmp eax, CALLS as i32 ; jnz <lap
        ; hlt
    );
    let mut machine = Machine::new(Translation::Eager);
    machine.put(MAIN, &program);
    for (processor, runs) in [(0, 1), (1, 2)] {
        machine.cpu.select(processor);
        machine.cpu.set_state(&state(0, 64));
        assert_eq!(machine.result(), CALLS);
        let Statistics { interpreted, translated, regions, .. } = machine.cpu.statistics();
        assert_eq!((interpreted, translated, regions), (runs * (CALLS + 1), runs * 3 * CALLS, 1));
    }
    let before = machine.cpu.statistics();
    machine.cpu.take_retired();
    assert_eq!(machine.cpu.statistics(), before);
}

#[test]
fn a_store_across_pages_bails_out_unless_their_frames_adjoin() {
    for (frame, expected) in [(OTHER_PAGE, 1), (SPARE_FRAME, CALLS)] {
        let mut machine = Machine::new(Translation::Eager);
        machine.put(entry_of(OTHER_PAGE), &entry_for(frame).to_le_bytes());
        machine.put(frame, &[0x12, 0x34]);
        machine.put(
            MAIN,
            &code!(
                ; mov ecx, CALLS as i32
                ; lap: ; mov eax, [OTHER_PAGE as i32 - 2] ; mov [OTHER_PAGE as i32 - 2], eax
                ; dec ecx ; jnz <lap
                ; shr eax, 16 ; hlt
            ),
        );
        // The first lap has to fill the TLB.
        assert_eq!((machine.result(), machine.cpu.statistics().bailouts), (0x3412, expected));
    }
}

#[test]
fn the_guest_s_mxcsr_outlives_a_miss_in_the_tlb() {
    const ROUND_UP: u32 = 0x5F80;
    const INEXACT: u32 = 0x20;
    // Only the first conversion is inexact, and it sets its flag before the miss.
    let program = code!(
        ; mov ecx, (1 << 24) + 1 ; cvtsi2ss xmm0, ecx ; mov edx, [OTHER_PAGE as i32] ; hlt
    );
    let mut machine = Machine::new(Translation::Eager);
    let mut start = state(0, 64);
    start.fpu.mxcsr = ROUND_UP;
    machine.cpu.set_state(&start);
    machine.put(MAIN, &program);
    machine.result();
    assert_eq!(machine.cpu.statistics().translated, 3);
    assert_eq!(machine.cpu.state().fpu.mxcsr, ROUND_UP | INEXACT);
}
