//! The timing model must rank code as any processor does, and leave exact events exact.

use guest_tests::{Engine, Guest, Kernel, Output, Result, Setup, Stop, Suite, Vmm, checks, run};

const PAIRS: &str = "-O1 -fno-if-conversion";

pub fn register(suite: &mut Suite) {
    let setup = |options| Setup::soft(Kernel::V6_12).options(options);
    suite.boot(
        "timing/skylake",
        setup(""),
        checks![
            the_slow_one_of_each_pair_is_slower,
            a_profile_blames_the_misses,
            exact_events_stay_exact,
            late_spans_cost_what_early_ones_do,
            a_short_command_after_a_long_one_is_not_thinned,
            the_lbr_times_each_lap,
        ],
    );
    suite.boot(
        "timing/departures",
        setup("--pmu l3=128M,mispredict-penalty=200,thinning=16"),
        checks![sizes_and_penalties_move_the_cycles],
    );
    suite.boot("timing/icelake", setup("--cpu icelake"), checks![topdown_names_the_bottleneck]);
    suite.boot("timing/two_cpus", setup("--cpus 2"), checks![c2c_finds_false_sharing]);
    for model in guest_tests::MODELS {
        suite.test(format!("timing/self_test/{model}"), move || {
            Vmm::new(Engine::Soft).options(&format!("--cpus 2 --cpu {model}")).run()?.verdict()
        });
    }
    suite.test("timing/is_the_same_however_code_runs", is_the_same_however_code_runs);
    suite.test("timing/refuses_a_cache_that_cannot_be", refuses_a_cache_that_cannot_be);
}

/// The program reads the clock, which follows the model while cycles are counted.
fn the_slow_one_of_each_pair_is_slower(guest: &mut Guest) -> Result {
    let program = guest.program("pairs.c", PAIRS)?;
    let output = guest.run(format!("perf stat -x, -e cycles:u {program}"))?;
    let mut nanoseconds = 0.0;
    for line in output.stdout().lines() {
        let times = line.split(' ').skip(1).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        assert!(times[0] >= 1.3 * times[1], "{line}");
        nanoseconds += times[0] + times[1];
    }
    // The clock runs at 3 GHz, and the pairs are nearly all of the program.
    let share = 3.0 * nanoseconds / output.count("cycles:u")? as f64;
    assert!(output.stdout().lines().count() == 8 && (0.9..1.02).contains(&share), "{output}");
    Ok(())
}

fn a_profile_blames_the_misses(guest: &mut Guest) -> Result {
    let program = guest.program("pairs.c", PAIRS)?;
    for event in ["cycles:u", "cycles:upp"] {
        let record = format!("perf record -q -e {event} {program} chasing");
        let output = guest.run(format!("{record} && perf report --stdio -q --sort symbol"))?;
        assert!(
            output.stdout().lines().next().is_some_and(|first| first.contains("chasing")),
            "{output}"
        );
    }
    Ok(())
}

/// `loop.S` retires 6 instructions in a lap and 4 besides, of which 3 and 1 are branches.
fn exact_events_stay_exact(guest: &mut Guest) -> Result {
    const LAPS: u64 = 100_000;
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let events = "-e cycles/period=1009/u,instructions/period=10007/u";
    let [stat, samples] = guest.run_all([
        format!("perf stat -x, -e cycles,instructions:u,branches:u {program}"),
        format!("perf record -q {events} {program} && perf script -F event | grep -c instructions"),
    ])?;
    let counts = [stat.count("instructions:u")?, stat.count("branches:u")?];
    assert_eq!(counts, [6 * LAPS + 4, 3 * LAPS + 1]);
    assert_eq!(samples.stdout().trim(), (counts[0] / 10_007).to_string());
    Ok(())
}

/// A multiplication takes 3 cycles, and a line 12 to come from memory.
fn late_spans_cost_what_early_ones_do(guest: &mut Guest) -> Result {
    const LINES: f64 = (1 << 20) as f64;
    let program = guest.program("spans.c", "-O1")?;
    let output = guest.run(program.to_string())?;
    for (span, expected, tolerance) in [
        ("long", 3e8, 0.01),
        ("read", 6000.0, 0.1),
        ("rdtsc", 6000.0, 0.1),
        ("string", 3e7 + 12.0 * LINES, 0.1),
        ("misses", LINES / 32.0, 0.25),
    ] {
        let ratio = output.number(span)? as f64 / expected;
        assert!((ratio - 1.0).abs() < tolerance, "{span} is {ratio} of {expected}");
    }
    Ok(())
}

/// A thinned run of so few instructions would have no window, or one that counts many times over.
fn a_short_command_after_a_long_one_is_not_thinned(guest: &mut Guest) -> Result {
    let [long, short] =
        [100_000_000, 10_000].map(|laps| guest.program("loop.S", &format!("-DN={laps}")));
    let (long, short) = (long?, short?);
    let stat = |program| format!("perf stat -x, -e cycles:u {program}");
    let [long, short] = guest.run_all([stat(long), stat(short)])?;
    let ratio = 10_000.0 * short.count("cycles:u")? as f64 / long.count("cycles:u")? as f64;
    assert!((0.95..1.2).contains(&ratio), "{ratio}");
    Ok(())
}

/// The one taken branch of `dividing` comes after an addition and a division, of 1 and 24 cycles.
fn the_lbr_times_each_lap(guest: &mut Guest) -> Result {
    let program = guest.program("pairs.c", PAIRS)?;
    let record = format!("perf record -q -b -e cycles:u {program} dividing");
    let output =
        guest.run(format!("{record} && perf script -F brstacksym | grep '^ *dividing'"))?;
    let text = output.stdout();
    let laps = text.split_whitespace().filter(|entry| entry.starts_with("dividing"));
    let cycles = Vec::from_iter(laps.filter_map(|entry| entry.split('/').nth(5)));
    let right = cycles.iter().filter(|&&cycles| cycles == "25").count();
    assert!(right > 1000 && right > cycles.len() * 95 / 100, "{output}");
    Ok(())
}

/// `guessing` mispredicts half of its 4 million branches, and all that `chasing` reads now fits.
fn sizes_and_penalties_move_the_cycles(guest: &mut Guest) -> Result {
    let program = guest.program("pairs.c", PAIRS)?;
    let output = guest.run(format!("perf stat -x, -e cycles:u {program}"))?;
    let cycles_each = |pair, laps: u64| Ok::<_, Stop>(3 * output.number(pair)? / laps);
    assert!((90..120).contains(&cycles_each("branch/mask", 60 << 16)?), "{output}");
    assert!((42..100).contains(&cycles_each("chase/stream", 1_000_000)?), "{output}");
    Ok(())
}

fn topdown_names_the_bottleneck(guest: &mut Guest) -> Result {
    const STALLS_MEM_ANY: &str = "r140014a3";
    const SHARES: [&str; 4] =
        ["topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
    let program = guest.program("pairs.c", PAIRS)?;
    let stat = |work| {
        format!(
            "perf stat -x, -e '{{slots,{}}},cycles,{STALLS_MEM_ANY}' {program} {work}",
            SHARES.join(",")
        )
    };
    let largest = |output: &Output| {
        let counts = SHARES.iter().map(|&share| Ok((output.count(share)?, share)));
        counts
            .collect::<Result<Vec<_>>>()
            .map(|counts| counts.into_iter().max().map(|(_, share)| share))
    };
    let [chasing, guessing] = guest.run_all(["chasing", "guessing"].map(stat))?;
    assert_eq!(largest(&guessing)?, Some("topdown-bad-spec"), "{guessing}");
    assert_eq!(largest(&chasing)?, Some("topdown-be-bound"), "{chasing}");
    assert!(chasing.count(STALLS_MEM_ANY)? > chasing.count("cycles")? / 2, "{chasing}");
    Ok(())
}

fn c2c_finds_false_sharing(guest: &mut Guest) -> Result {
    let programs =
        [guest.program("sharing.c", "-pthread")?, guest.program("sharing.c", "-pthread -DPADDED")?];
    let outputs = guest.run_all(programs.map(|program| {
        format!("perf c2c record -- -q {program} && perf c2c report --stdio --no-source")
    }))?;
    // The program prints the line's address, and the report does so only for a shared line.
    let found = outputs.each_ref().map(|output| {
        let text = output.stdout();
        text.split_once('\n').map(|(line, report)| report.contains(line))
    });
    assert_eq!(found, [Some(true), Some(false)], "{}{}", outputs[0], outputs[1]);
    Ok(())
}

fn is_the_same_however_code_runs() -> Result {
    let mut command =
        Vmm::new(Engine::Soft).options("--timing always --cpus 2 --pmu skid=0..9").command()?;
    let mut run = |translation| run(command.env("VMM_TEST_TRANSLATION", translation))?.success();
    let interpreted = run("off")?;
    assert!(interpreted.stderr().contains("digest: "), "{interpreted}");
    for translated in [run("hot")?, run("eager")?] {
        assert_eq!(
            [translated.stdout(), translated.stderr()],
            [interpreted.stdout(), interpreted.stderr()]
        );
    }
    Ok(())
}

fn refuses_a_cache_that_cannot_be() -> Result {
    for (options, reason) in [
        ("--pmu l2=1000", "not 1000 bytes"),
        ("--pmu l3=1T", "4K to 128M"),
        ("--cpu core2 --pmu l3=8M", "core2 has no cache at level 3"),
        ("--pmu memory-latency=-1", "memory-latency=CYCLES"),
        ("--pmu thinning=0", "from 1 to 1000"),
    ] {
        let output = Vmm::new(Engine::Soft).options(options).run()?.expect_status(125)?;
        assert!(output.stderr().contains(reason), "{output}");
    }
    Ok(())
}
