//! A REP string instruction costs one cycle however long it is.

use softcpu::{Exit, Limits};
use x86::Gpr;

use crate::machine::{MAIN, Machine};

const SOURCE: i32 = 0x8_0000;
const DESTINATION: i32 = 0x10_0000;

#[test]
fn long_strings_neither_hold_a_run_up_nor_swell_its_trace() {
    const LAPS: u64 = 100;
    let program = code!(
        ; mov edx, LAPS as i32
        ; lap: ; mov esi, SOURCE ; mov edi, DESTINATION ; mov ecx, 60_000 ; rep movsq
        ; dec edx ; jnz <lap
        ; hlt
    );
    for trace_accesses in [false, true] {
        let stops = Machine::each().map(|mut machine| {
            machine.put(MAIN, &program);
            let limits = Limits { trace_accesses, ..Limits::cycles(u64::MAX) };
            assert_eq!(machine.cpu.run(&limits), Exit::Yield);
            assert!(size_of_val(&machine.cpu.trace().accesses[..]) < 8 << 20);
            let stop = machine.cpu.state();
            assert_eq!(stop.gpr[Gpr::RCX], 0, "it stops between instructions");
            machine.result();
            let [counts, _] = machine.cpu.take_retired().rings;
            assert_eq!((counts.instructions, counts.loads), (2 + 6 * LAPS, LAPS));
            stop
        });
        assert!(stops.collect::<Vec<_>>().is_sorted_by(|a, b| a == b));
    }
}

#[test]
fn a_copy_s_trace_does_not_depend_on_what_is_cached() {
    let before_the_code = MAIN as i32 - 64;
    for (from, to, words) in [
        (SOURCE, DESTINATION, 1000),
        (SOURCE + 3, DESTINATION + 45, 1000),
        (SOURCE + 3, DESTINATION + 45, 30),
        (before_the_code, before_the_code, 10),
    ] {
        let program = code!(
            ; mov edx, 2
            ; lap: ; mov esi, from ; mov edi, to ; mov ecx, words ; rep movsq ; dec edx ; jnz <lap
            ; hlt
        );
        // The first word, and then the first that starts in each line.
        let words = (0..words).flat_map(|word| [(word, from + 8 * word), (word, to + 8 * word)]);
        let kept = words.filter(|&(word, address)| word == 0 || address % 64 < 8);
        let expected: Vec<_> = kept.map(|(_, address)| address as u64).collect();
        for mut machine in Machine::each() {
            machine.put(MAIN, &program);
            let limits = Limits { trace_accesses: true, ..Limits::cycles(u64::MAX) };
            assert_eq!(machine.cpu.run(&limits), Exit::Halted);
            let traced = machine.cpu.trace().accesses.iter().map(|access| access.linear.0);
            assert_eq!(traced.collect::<Vec<_>>(), expected.repeat(2));
        }
    }
}
