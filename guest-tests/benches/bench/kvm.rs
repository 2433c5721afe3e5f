//! The KVM engine's own costs, beside those of KVM with nothing on top.

use guest_tests::{Engine, Program, Result, Vmm, run, statistic};

use crate::measure::{Bench, Target, report};

pub fn costs(_: &Bench) -> Result {
    Engine::Kvm.require()?;
    let guest = |test| {
        Ok::<_, guest_tests::Stop>(
            Vmm::bare_metal(Engine::Kvm, Some("costs"))?.args(["--append", test]),
        )
    };
    let bare = run(&mut Program::build("kvm_costs.c", "")?.command())?.success()?;
    let exits = guest("costs/exits")?.run()?.success()?;
    let mhz = bare.number("khz")? as f64 / 1e3;
    let micros = |ticks: u64| ticks as f64 / mhz;

    let (exit, msr) = (micros(bare.number("exit")?), micros(exits.number("rdmsr")?));
    report("a bare KVM exit, for RDMSR", exit, "µs", Target::None);
    report("a trapped MSR access", msr, "µs", Target::None);
    report("a trapped MSR access / a bare exit", msr / exit, "", Target::AtMost(1.3));
    report("RDPMC in ring 0", micros(exits.number("rdpmc-0")?), "µs", Target::None);
    report("RDPMC in ring 3", micros(exits.number("rdpmc-3")?), "µs", Target::None);

    let moves = guest("costs/moves")?.options("--stats").env("VMM_FORCE_MOVES", "10000,1");
    let stats = moves.run()?.success()?.stderr();
    let figure = |label| statistic(&stats, label);
    let round_trips = figure("moves back to KVM")? + figure("single steps on the software CPU")?;
    let (copy, trip) =
        (micros(bare.number("copy")?), figure("seconds copying state")? * 1e6 / round_trips);
    report("reading and writing all of a vCPU's state", copy, "µs", Target::None);
    report("a move there and back, without the shadow MMU's flush", trip, "µs", Target::None);
    report("that move / that copy", trip / copy, "", Target::AtMost(20.0));
    Ok(())
}
