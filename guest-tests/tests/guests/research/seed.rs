//! `--seed`.

use std::fs;

use guest_tests::{Engine, Program, Result, Suite, Vmm};

use super::{TraceFile, linux_with, named};
use crate::command::Shell;

pub fn register(suite: &mut Suite) {
    suite.test("research/seed/replays_four_cpus", replays_four_cpus);
    suite.test("research/seed/draws_the_skids", draws_the_skids);
    suite.test("research/seed/interleaves_the_cpus", interleaves_the_cpus);
    suite.test("research/seed/cannot_replay_kvm", cannot_replay_kvm);
}

fn replays_four_cpus() -> Result {
    let program = Program::build("loop.S", "-DN=2000000")?;
    let script = "cat /proc/sys/kernel/random/uuid
        $PERF record -q -a -o /tmp/perf.data sh -c 'for i in 1 2 3 4; do $PROGRAM & done; wait'";
    let run = |seed: &str| {
        let vmm = linux_with(&program)?.options("--cpus 4").args(["--seed", seed]);
        let (vmm, trace) = TraceFile::of(vmm)?;
        // The folder is part of the input.
        let output = guest_tests::run(vmm.sh(script).command()?.current_dir("/").env("HOME", "/"))?;
        Ok::<_, guest_tests::Stop>((output.success()?.stdout(), trace))
    };
    let ((uuid, first), (same_uuid, again), (other_uuid, other)) =
        (run("7")?, run("7")?, run("8")?);
    assert!(fs::read(&first.0)? == fs::read(&again.0)?, "one seed gave two traces");
    assert!(uuid == same_uuid && uuid != other_uuid, "{uuid}{same_uuid}{other_uuid}");

    let (events, other) = (first.events()?, other.events()?);
    let pmis = named(&events, "PMI");
    assert!((0..4).all(|cpu| pmis.iter().any(|pmi| pmi["cpu"] == cpu)));
    assert!(pmis != named(&other, "PMI"), "two seeds gave the same PMIs");
    Ok(())
}

/// The events of a bare-metal guest, which has no entropy, for seeds 1, 1 and 2.
fn assert_follows_the_seed(vmm: Vmm) -> Result {
    let [first, again, other] = ["1", "1", "2"].map(|seed| {
        let (vmm, trace) = TraceFile::of(vmm.clone().args(["--seed", seed]))?;
        vmm.run()?.verdict()?;
        Ok::<_, guest_tests::Stop>(trace.events()?.split_off(1))
    });
    let first = first?;
    assert!(first == again? && first != other?);
    Ok(())
}

/// With no `--engine`, as a seed chooses the software CPU.
fn draws_the_skids() -> Result {
    assert_follows_the_seed(Vmm::default().options("--pmu skid=0..1000 --append overflow"))
}

fn interleaves_the_cpus() -> Result {
    let vmm = Vmm::bare_metal(Engine::Soft, Some("engines"))?;
    assert_follows_the_seed(vmm.options("--cpus 4 --append processors"))
}

fn cannot_replay_kvm() -> Result {
    let output = Vmm::new(Engine::Kvm).options("--seed 1 --append list").run()?.success()?;
    assert!(output.stderr().contains("will not replay"), "{output}");
    Ok(())
}
