//! A debugger's traps, and its access to registers and memory.

use softcpu::{Exit, InvalidState, Stop, Traps, Unmapped, Watchpoint};
use x86::{Cr4, Gpr, Linear, Sreg, State, System};

use crate::machine::{MAIN, Machine, PAGE, entry_for, entry_of, state};

/// Enough to make code hot.
const LAPS: u64 = 100;
const DATA: u64 = MAIN + 16 * PAGE;

fn set(machine: &mut Machine, traps: Traps) {
    machine.cpu.set_traps(&[traps, Traps::default()]);
}

/// Runs to a HLT, and gives the reason, RIP and RCX of each stop.
fn stops(machine: &mut Machine) -> Vec<(Stop, u64, u64)> {
    let (mut stops, mut exit) = (Vec::new(), machine.run());
    while exit == Exit::Stopped {
        let state = machine.cpu.state();
        stops.push((machine.cpu.take_stop().unwrap(), state.rip, state.gpr[Gpr::RCX]));
        exit = machine.cpu.resume(None);
    }
    assert_eq!(exit, Exit::Halted);
    stops
}

/// Runs `body` with RCX going from [`LAPS`] down to 1. The body starts five bytes in.
fn laps(body: &[u8]) -> Vec<u8> {
    code!(; mov ecx, LAPS as i32 ; lap: ; .bytes body ; dec ecx ; jnz <lap ; hlt)
}

#[test]
fn a_breakpoint_in_hot_code_stops_every_lap() {
    for mut machine in Machine::each() {
        machine.put(MAIN, &laps(&code!(; nop ; nop ; nop)));
        machine.result();
        machine.cpu.set_state(&state(0, 64));
        let at = MAIN + 6;
        // The second has the offset of another NOP, but not its page.
        set(
            &mut machine,
            Traps { breakpoints: vec![Linear(at), Linear(at + 1 + PAGE)], ..Traps::default() },
        );
        let expected = (1..=LAPS).rev().map(|lap| (Stop::Breakpoint(Linear(at)), at, lap));
        assert_eq!(stops(&mut machine), Vec::from_iter(expected));
    }
}

#[test]
fn a_breakpoint_stops_an_instruction_that_spans_pages() {
    for mut machine in Machine::each() {
        let at = MAIN + PAGE - 1;
        machine.put(MAIN, &laps(&code!(; mov eax, at as i32 ; call rax)));
        machine.put(at, &code!(; mov edx, 1 ; ret));
        set(&mut machine, Traps { breakpoints: vec![Linear(at)], ..Traps::default() });
        assert_eq!(stops(&mut machine).len() as u64, LAPS);
    }
}

#[test]
fn a_watchpoint_stops_after_each_access_of_its_kind() {
    let store = code!(; mov [rcx * 4 + DATA as i32], ecx);
    let load = code!(; mov eax, [rcx * 4 + DATA as i32]);
    let after_store = MAIN + 5 + store.len() as u64;
    let after_load = after_store + load.len() as u64;
    let kinds = [
        (false, true, vec![after_store]),
        (true, false, vec![after_load]),
        (true, true, vec![after_store, after_load]),
    ];
    for (reads, writes, places) in kinds {
        for mut machine in Machine::each() {
            machine.put(MAIN, &laps(&[&store[..], &load].concat()));
            machine.result();
            machine.cpu.set_state(&state(0, 64));
            // The last byte of element 7, and the first of element 8.
            let watchpoint = Watchpoint { address: Linear(DATA + 31), length: 2, reads, writes };
            set(&mut machine, Traps { watchpoints: vec![watchpoint], ..Traps::default() });
            let stop = Stop::Watchpoint(watchpoint);
            let in_lap = |lap| places.iter().map(move |&rip| (stop, rip, lap));
            assert_eq!(stops(&mut machine), Vec::from_iter(in_lap(8).chain(in_lap(7))));
        }
    }
}

#[test]
fn a_watchpoint_sees_into_a_string_instruction() {
    for mut machine in Machine::each() {
        let fill = code!(; mov edi, DATA as i32 ; mov ecx, 3 * PAGE as i32 ; rep stosb);
        machine.put(MAIN, &[&fill[..], &code!(; nop ; hlt)].concat());
        let watchpoint =
            Watchpoint { address: Linear(DATA + 5000), length: 1, reads: false, writes: true };
        set(&mut machine, Traps { watchpoints: vec![watchpoint], ..Traps::default() });
        let after = MAIN + fill.len() as u64;
        assert_eq!(stops(&mut machine), [(Stop::Watchpoint(watchpoint), after, 0)]);
    }
}

#[test]
fn a_watchpoint_sees_the_embedder_s_writes_but_not_the_debugger_s() {
    let mut machine = Machine::each().next().unwrap();
    let watchpoint =
        Watchpoint { address: Linear(DATA + 1), length: 1, reads: false, writes: true };
    set(&mut machine, Traps { watchpoints: vec![watchpoint], ..Traps::default() });
    machine.cpu.poke(0, Linear(DATA), b"ab").unwrap();
    assert_eq!(machine.cpu.take_stop(), None);
    machine.cpu.write_linear(Linear(DATA), b"ab").unwrap();
    assert_eq!(machine.cpu.take_stop(), Some(Stop::Watchpoint(watchpoint)));
}

#[test]
fn a_step_or_a_watchpoint_ends_at_the_handler_of_an_interrupt() {
    const HANDLER: u16 = 0x500;
    const STACK: u64 = 0x800;
    let watchpoint =
        Watchpoint { address: Linear(STACK - 2), length: 2, reads: false, writes: true };
    for (traps, stop) in [
        (Traps { step: true, ..Traps::default() }, Stop::Step),
        (Traps { watchpoints: vec![watchpoint], ..Traps::default() }, Stop::Watchpoint(watchpoint)),
    ] {
        // In real mode, where the NMI's vector is at address 8.
        let mut machine = Machine::each().next().unwrap();
        machine.put(8, &HANDLER.to_le_bytes());
        let mut state = State::reset();
        state.gpr[Gpr::RSP] = STACK;
        machine.cpu.set_state(&state);
        set(&mut machine, traps);
        machine.cpu.nmi();
        assert_eq!(machine.run(), Exit::Stopped);
        assert_eq!((machine.cpu.take_stop(), machine.cpu.rip()), (Some(stop), HANDLER.into()));
    }
}

#[test]
fn peeking_follows_the_tables_and_leaves_them_unmarked() {
    let mut machine = Machine::each().next().unwrap();
    const WRITABLE: u64 = 2;
    let entries = [entry_for(DATA + 5 * PAGE) & !WRITABLE, 0].map(u64::to_le_bytes);
    machine.put(entry_of(DATA), entries.as_flattened());
    let cpu = &mut machine.cpu;
    assert_eq!(cpu.poke(0, Linear(DATA + PAGE - 2), b"ab"), Ok(()));
    assert_eq!(cpu.poke(0, Linear(DATA + PAGE - 2), b"xyz"), Err(Unmapped));
    let mut bytes = [0; 16];
    assert_eq!((cpu.peek(0, Linear(DATA + PAGE - 2), &mut bytes), &bytes[..2]), (2, &b"ab"[..]));
    // The other processor has paging off.
    assert_eq!(
        (cpu.peek(1, Linear(DATA + 6 * PAGE - 2), &mut bytes), &bytes[..2]),
        (16, &b"ab"[..])
    );
    cpu.peek(1, Linear(entry_of(DATA)), &mut bytes);
    assert_eq!(bytes, entries.as_flattened());
    assert_eq!(cpu.peek(0, Linear(1 << 48), &mut bytes), 0);
    assert_eq!(cpu.peek(1, Linear(0xFEE0_0000), &mut bytes), 0);
}

#[test]
fn poked_code_runs_as_it_now_is() {
    for mut machine in Machine::each() {
        machine.put(MAIN, &laps(&code!(; add eax, BYTE 1)));
        assert_eq!(machine.result(), LAPS);
        machine.cpu.poke(0, Linear(MAIN + 7), &[3]).unwrap();
        machine.cpu.set_state(&state(0, 64));
        assert_eq!(machine.result(), 3 * LAPS);
    }
}

#[test]
fn an_edit_that_the_processor_would_refuse_changes_nothing() {
    let mut machine = Machine::each().next().unwrap();
    let flaws: [fn(&mut System); 4] = [
        |system| system.cr4 &= !Cr4::PAE,
        |system| system.cr3 = 1 << 60,
        |system| system.segments[Sreg::FS].base = 1 << 60,
        |system| system.segments[Sreg::DS].selector = 0x28,
    ];
    let mut edited = state(0, 64);
    (edited.gpr[Gpr::RAX], edited.system.cr2) = (1, 2);
    for flaw in flaws {
        let mut flawed = edited.clone();
        flaw(&mut flawed.system);
        assert_eq!(machine.cpu.edit_state(0, &flawed), Err(InvalidState));
        assert_eq!(machine.cpu.state(), state(0, 64));
    }
    assert_eq!(machine.cpu.edit_state(0, &edited), Ok(()));
    assert_eq!(machine.cpu.state().system.cr2, 2);
}
