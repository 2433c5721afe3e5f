//! A run ends with its 256th interrupt or exception.

use softcpu::{Exit, Limits};
use x86::DescriptorTable;

use crate::machine::{MAIN, Machine, PAGE, state};

const GDT: u64 = MAIN + PAGE;
const IDT: u64 = MAIN + 2 * PAGE;
const ON_UD: u64 = MAIN + 3 * PAGE;
const ON_NMI: u64 = MAIN + 4 * PAGE;

#[test]
fn the_last_delivery_of_a_run_may_be_an_nmi() {
    for mut machine in Machine::each() {
        let descriptors = [0, 0xAF_9B00_0000_FFFF, 0xCF_9300_0000_FFFF].map(u64::to_le_bytes);
        machine.put(GDT, descriptors.as_flattened());
        for (vector, handler) in [(2, ON_NMI), (6, ON_UD)] {
            let gate = handler >> 16 << 48 | 0x8E00 << 32 | 8 << 16 | handler & 0xFFFF;
            machine.put(IDT + 16 * vector, &gate.to_le_bytes());
        }
        machine.put(MAIN, &code!(; mov ecx, 255 ; ud2));
        machine.put(ON_UD, &code!(; dec ecx ; jz >last ; ud2 ; last: ; iretq));
        machine.put(ON_NMI, &code!(; nop ; nop ; hlt));
        let mut state = state(0, 64);
        state.system.gdtr = DescriptorTable { base: GDT, limit: 23 };
        state.system.idtr = DescriptorTable { base: IDT, limit: 0xFFF };
        (state.system.nmi_pending, state.system.nmi_blocked) = (true, true);
        machine.cpu.set_state(&state);
        assert_eq!(machine.cpu.run(&Limits::cycles(u64::MAX)), Exit::Yield);
        assert_eq!(machine.cpu.state().rip, ON_NMI);
    }
}
