//! What holds an event back is part of the state, and so survives a move to another machine.

use softcpu::{Exit, Limits};
use x86::{DescriptorTable, Dr6, Dr7, Gpr, Rflags, Segment, State, Vector};

use crate::machine::{MAIN, Machine, PAGE, state};

const GDT: u64 = MAIN + PAGE;
const IDT: u64 = MAIN + 2 * PAGE;
const HANDLER: u64 = MAIN + 3 * PAGE;
const SELECTOR: u64 = MAIN + 4 * PAGE;

/// Runs `first` on a machine that is about to load SS and then count in EAX. Moves its state to a
/// new one, and gives the state in which that reaches the handler of `vector`.
fn handled_after_a_move(vector: Vector, start: State, first: impl Fn(&mut Machine)) -> State {
    let states = Machine::each().zip(Machine::each()).map(|(mut old, mut new)| {
        let descriptors = [0, Segment::FLAT_CODE_64, Segment::FLAT_DATA].map(u64::to_le_bytes);
        old.put(GDT, descriptors.as_flattened());
        let gate = HANDLER >> 16 << 48 | 0x8E00 << 32 | 8 << 16 | HANDLER & 0xFFFF;
        old.put(IDT + 16 * u64::from(vector.0), &gate.to_le_bytes());
        old.put(HANDLER, &code!(; hlt));
        old.put(SELECTOR, &[0x10]);
        const MOV_SS_FROM_RSI: [u8; 2] = [0x8E, 0x16];
        old.put(MAIN, &[&MOV_SS_FROM_RSI[..], &code!(; inc eax ; inc eax ; ud2)].concat());
        let mut start = start.clone();
        start.gpr[Gpr::RSI] = SELECTOR;
        start.system.gdtr = DescriptorTable { base: GDT, limit: 23 };
        start.system.idtr = DescriptorTable { base: IDT, limit: 0xFFF };
        old.cpu.set_state(&start);
        first(&mut old);

        new.copy_ram_of(&old);
        new.cpu.set_state(&old.cpu.state());
        let mut exits = (0..2).map(|_| new.run());
        assert_eq!(exits.find(|exit| *exit != Exit::DebugException), Some(Exit::Halted));
        new.cpu.state()
    });
    let states: Vec<_> = states.collect();
    assert!(states.iter().all(|state| *state == states[0] && state.rip == HANDLER + 1));
    states[0].clone()
}

fn load_ss(machine: &mut Machine) {
    assert_eq!(machine.cpu.run(&Limits::cycles(1)), Exit::Yield);
}

#[test]
fn a_shadow_keeps_its_watchpoint_and_hides_a_breakpoint() {
    const READS_AT_DR0_AND_CODE_AT_DR1: Dr7 = Dr7(0x3_0005);
    let mut start = state(0, 64);
    (start.system.dr, start.system.dr7) =
        ([SELECTOR, MAIN + 2, 0, 0], READS_AT_DR0_AND_CODE_AT_DR1);
    let end = handled_after_a_move(Vector::DB, start, load_ss);
    assert_eq!((end.gpr[Gpr::RAX], end.system.dr6), (1, Dr6::FIXED | Dr6::breakpoint(0)));
}

#[test]
fn an_nmi_waits_for_the_end_of_a_shadow() {
    let end = handled_after_a_move(Vector::NMI, state(0, 64), |machine| {
        load_ss(machine);
        machine.cpu.nmi();
    });
    assert_eq!(end.gpr[Gpr::RAX], 1);
}

#[test]
fn an_interrupt_that_was_taken_is_delivered() {
    const TIMER: Vector = Vector(0x40);
    let start = State { rflags: Rflags::FIXED | Rflags::IF, ..state(0, 64) };
    let end = handled_after_a_move(TIMER, start, |machine| machine.cpu.interrupt(TIMER));
    assert_eq!(end.gpr[Gpr::RAX], 0);
}

#[test]
fn long_mode_without_paging_is_not_taken_over() {
    for mut machine in Machine::each() {
        let mut damaged = State { rip: u64::MAX << 47 | MAIN, ..state(0, 64) };
        damaged.system.cr0 = x86::Cr0::PE;
        machine.cpu.set_state(&damaged);
        assert!(!machine.cpu.state().system.efer.has(x86::Efer::LMA));
        assert_eq!(machine.run(), Exit::Shutdown);
    }
}
