//! What `scripts/bench` times on KVM. Each figure is the least of many batches, in TSC ticks.
#![no_std]
#![no_main]

bare::suite! { title: "Costs on KVM", before_each: || (), groups: [costs] }

mod costs {
    use bare::cpu::{self, CR4_PCE, write_msr};
    use bare::pmu::IA32_PMC0;
    use bare::{Mode, Snippet, expect, println, snippet};

    bare::tests![exits, moves];

    const IA32_DEBUGCTL: u32 = 0x1D9;
    const BATCHES: usize = 300;
    /// As in `programs/kvm_costs.c`.
    const BATCH: u64 = 100;

    macro_rules! batch {
        ($instruction:literal) => {
            snippet!(
                "rdtsc", "mov esi, eax", ".rept {batch}", $instruction, ".endr", "rdtsc", "sub eax, esi";
                batch = const BATCH
            )
        };
    }

    fn least(name: &str, batch: Snippet) {
        let ticks = (0..BATCHES).map(|_| batch.finish().rax).min().unwrap_or(0) / BATCH;
        println!("{name} {ticks}");
        expect("it took time", true, ticks > 0);
    }

    fn exits() {
        cpu::set_cr4(cpu::cr4() | CR4_PCE);
        least("rdmsr", batch!("rdmsr").with(|r| r.rcx = IA32_PMC0.into()));
        least("rdpmc-0", batch!("rdpmc"));
        least("rdpmc-3", batch!("rdpmc").mode(Mode::User));
    }

    /// Moves once, so that forced moves begin, and then gives them some seconds.
    fn moves() {
        write_msr(IA32_DEBUGCTL, 1);
        write_msr(IA32_DEBUGCTL, 0);
        let spin =
            snippet!("2: dec rcx", "jnz 2b").mode(Mode::User).with(|r| r.rcx = 2_000_000_000);
        expect("laps left", 0, spin.finish().rcx);
    }
}
