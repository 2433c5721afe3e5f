//! The hardware side of host-backed counting: in vmm's own guest, and on a host that has a PMU.

use std::path::Path;

use guest_tests::{Check, Engine, Guest, Kernel, Program, Result, Setup, Suite, Vmm};
use guest_tests::{checks, files, host_backs_instructions, run, skip_for_hardware, statistic};

/// The tests in `src/bin/host_counters.rs` that disturb nothing else on their host.
pub const ANYWHERE: [&str; 4] = [
    "trusts_only_what_counts_the_known_loop",
    "counters_with_one_select_stay_distinct",
    "an_overflow_signals",
    "a_late_signal_loses_no_count",
];
const CACHE_EVENTS: &str = "only_last_level_cache_events_are_used";
const IN_A_GUEST: [&str; 5] = [
    "events_are_reused",
    "a_clash_rules_out_only_itself",
    CACHE_EVENTS,
    "too_few_counters_are_noticed",
    "privilege_decides_the_source",
];

pub fn register(suite: &mut Suite) {
    let check = |name| Check::new(name, move |guest| in_guest(guest, name).map(drop));
    let all =
        ANYWHERE.into_iter().chain(IN_A_GUEST).map(check).chain(checks![a_lost_pin_is_announced]);
    suite.boot("host_counters/in_vmm", Setup::soft(Kernel::V6_12), all.collect());
    let zen2 = Setup::soft(Kernel::V6_12).options("--cpu zen2");
    suite.boot("host_counters/in_vmm_zen2", zen2, vec![check(CACHE_EVENTS)]);

    for name in ANYWHERE {
        suite.test(format!("host_counters/on_hardware/{name}"), move || {
            require_a_pmu()?;
            run(program()?.command().arg(name))?.success().map(drop)
        });
    }
    suite.test("host_counters/on_hardware/pmis_need_no_move", pmis_need_no_move);
    suite.test("host_counters/on_hardware/perf_counts_a_loop", perf_counts_a_loop);
}

fn program() -> Result<Program> {
    let built = Path::new(env!("CARGO_BIN_EXE_host_counters"));
    files::once("host_counters", || files::stage(built)).map(Program)
}

pub fn in_guest(guest: &mut Guest, name: &str) -> Result<String> {
    let program = program()?;
    guest.bring(&program.0);
    Ok(guest.run(format!("{program} {name}"))?.stderr())
}

fn a_lost_pin_is_announced(guest: &mut Guest) -> Result {
    let said = in_guest(guest, "a_lost_pin_is_noticed")?;
    assert!(said.contains("general counter 0 has missed some branches"), "{said}");
    Ok(())
}

fn require_a_pmu() -> Result {
    Engine::Kvm.require()?;
    if host_backs_instructions()? {
        Ok(())
    } else {
        skip_for_hardware("this host has no PMU that vmm can use")
    }
}

fn pmis_need_no_move() -> Result {
    require_a_pmu()?;
    let tests = "counting/a_known_loop overflow/one_overflow_is_one_nmi";
    let output = Vmm::bare_metal(Engine::Kvm, None)?.args(["--stats", "--append", tests]).run()?;
    output.verdict()?;
    let report = output.stderr();
    assert!(report.contains("instructions in user mode, from a host counter"), "{report}");
    assert!(statistic(&report, "PMIs")? > 0.0, "{report}");
    Ok(())
}

fn perf_counts_a_loop() -> Result {
    const LAPS: u64 = 100_000_000;
    require_a_pmu()?;
    let program = Program::build("loop.S", &format!("-DN={LAPS}"))?;
    let stat = Vmm::new(Engine::Kvm)
        .file("--kernel", Kernel::V6_12.path()?)
        .options("--stats --pmu width=28")
        .env("LD_LIBRARY_PATH", files::tool_libraries()?)
        .file("--with", &program.0)
        .file("--", Program::perf()?.0)
        .options("stat -x, -e instructions:u,branches:u")
        .args([&program.0])
        .run()?
        .success()?;
    assert_eq!(statistic(&stat.stderr(), "moves to the software CPU")?, 0.0, "{stat}");
    for (event, expected) in [("instructions:u", 6 * LAPS + 4), ("branches:u", 3 * LAPS + 1)] {
        assert!(stat.count(event)?.abs_diff(expected) <= expected / 1000, "{stat}");
    }
    Ok(())
}
