//! A machine that is saved and loaded has empty caches of code, and must run as if it had not.

use softcpu::{Exit, Limits};
use x86::{Gpr, State};

use crate::machine::{MAIN, Machine, PAGE, state};

/// Each run up to a HLT, with all that the embedder sees of it.
fn runs(machine: &mut Machine, limits: &Limits) -> Vec<impl PartialEq + use<>> {
    let mut runs = Vec::new();
    for _ in 0..1000 {
        let exit = machine.cpu.run(limits);
        let (retired, trace) = (machine.cpu.take_retired(), std::mem::take(machine.cpu.trace()));
        runs.push((retired.rings, machine.cpu.state(), trace));
        if exit == Exit::Halted {
            return runs;
        }
        assert_eq!(exit, Exit::Yield);
    }
    panic!("the program ends");
}

#[test]
fn empty_caches_give_the_same_runs_as_full_ones() {
    const FORMER_CODE: u64 = MAIN + 2 * PAGE;
    const BUFFER: i32 = 0x8_0000;
    // The CPU takes breaks of its own after so many cycles, after so many iterations, and within
    // a long string. Stores to what has been code take other paths while that is cached.
    let work = code!(
        ; lap: ; mov edi, BUFFER ; mov ecx, 60_000 ; rep stosq
        ; mov edi, BUFFER ; mov ecx, r8d ; rep stosb
        ; mov esi, BUFFER ; mov edi, r9d ; mov ecx, 1000 ; rep movsq
        ; mov ecx, r10d ; spin: ; add [r9 + 4096], rcx ; dec ecx ; jnz <spin
        ; dec edx ; jnz <lap
        ; hlt
    );
    for (traced, bytes, spins) in
        [(false, 1, 10), (false, 70_000, 10), (false, 1, 9000), (true, 1, 300)]
    {
        let mut start = state(0, 64);
        start.gpr[Gpr::RDX] = 30;
        start.gpr[8..11].copy_from_slice(&[bytes, BUFFER as u64 + 0x8_0000, spins]);
        let limits =
            Limits { trace_branches: traced, trace_accesses: traced, ..Limits::cycles(u64::MAX) };
        for (mut full, mut empty) in Machine::each().zip(Machine::each()) {
            for machine in [&mut full, &mut empty] {
                machine.put(MAIN, &work);
                machine.put(FORMER_CODE, &code!(; mov ecx, 99 ; lap: ; dec ecx ; jnz <lap ; hlt));
            }
            for rip in [MAIN, FORMER_CODE] {
                full.cpu.set_state(&State { rip, ..start.clone() });
                runs(&mut full, &limits);
            }
            let mut saved = start.clone();
            saved.gpr[9] = FORMER_CODE - PAGE;
            empty.copy_ram_of(&full);
            let [cold, warm] = [&mut full, &mut empty].map(|machine| {
                machine.cpu.set_state(&saved);
                machine.cpu.set_tsc(0);
                runs(machine, &limits)
            });
            assert!(cold.len() > 1, "the CPU takes a break");
            assert!(cold == warm && full.ram() == empty.ram(), "{traced} {bytes} {spins}");
            empty.assert_translated();
        }
    }
}
