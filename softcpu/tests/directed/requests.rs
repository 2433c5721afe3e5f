//! Instructions that wait for the embedder.

use softcpu::{Exit, Reply, Request};

use crate::machine::{MAIN, Machine};

#[test]
fn a_wait_in_the_shadow_of_sti_looks_the_same_however_it_was_reached() {
    let states = Machine::each().map(|mut machine| {
        machine.put(MAIN, &code!(; mov al, 7 ; sti ; out 0x2F, al ; hlt));
        let request = Request::PortWrite { port: 0x2F, size: 1, value: 7 };
        assert_eq!(machine.run(), Exit::Request(request));
        assert!(!machine.cpu.interruptible());
        let state = machine.cpu.state();
        assert_eq!(machine.cpu.reply(Reply::Done), Exit::Yield);
        assert!(machine.cpu.interruptible());
        state
    });
    let states: Vec<_> = states.collect();
    assert!(states.iter().all(|state| *state == states[0]));
}
