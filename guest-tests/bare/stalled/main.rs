//! Guests that halt or wait for good. Only `--timeout` ends them.
#![no_std]
#![no_main]

mod blocked;

bare::suite! { title: "Stalling for good", before_each: || (), groups: [halted, blocked] }

mod halted {
    use bare::{apic, snippet};

    bare::tests![with_nothing_set, with_a_timer_that_it_cannot_hear];

    fn with_nothing_set() {
        snippet!("sti", "hlt").finish();
    }

    fn with_a_timer_that_it_cannot_hear() {
        const PERIODIC: u32 = 1 << 17;
        apic::write(apic::LVT_TIMER, PERIODIC | 0x50);
        apic::write(apic::TIMER_INITIAL_COUNT, 100);
        snippet!("cli", "hlt").finish();
    }
}
