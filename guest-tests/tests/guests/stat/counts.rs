//! What is counted, and for which function.

use std::collections::BTreeMap;

use guest_tests::oracle::Trace;
use guest_tests::{Kernel, MODELS, Program, Result};
use serde_json::Value;

use super::{Checkout, LAPS, WORK, count_of, functions, number, tests, total};

tests![
    each_function_has_the_hosts_instructions,
    functions_add_up_however_code_runs,
    threads_and_children_count_and_sleep_does_not,
    every_model_and_kernel_counts,
    inside_leaves_the_set_up_out,
    inside_follows_aliases_and_clones,
    thinning_misses_no_burst_and_invents_no_backlog,
    a_failure_keeps_its_status_and_saves_nothing,
];

fn each_function_has_the_hosts_instructions() -> Result {
    let checkout = Checkout::new()?;
    for flags in ["-O0", "-O2", "-O2 -m32"] {
        let flags = format!("{flags} -nostdlib -fno-pie -fno-stack-protector");
        let program = Program::build("maze.c", &flags)?;
        checkout.install(&program)?;
        let (trace, report) = (Trace::of(&program)?, checkout.json("-- ./bench")?);
        assert_eq!(total(&report, "instructions", "user")?, trace.instructions.len() as u64);
        assert_eq!(total(&report, "branches", "user")?, trace.branches().count() as u64);

        let mut left = BTreeMap::new();
        for function in functions(&report).iter().filter(|function| function["kernel"] == false) {
            let start = program.symbol(function["name"].as_str().unwrap_or_default())?;
            left.insert(start, number(&function["counts"]["instructions"])? as i64);
        }
        for address in &trace.instructions {
            *left.range_mut(..=address).next_back().expect("it is in a function").1 -= 1;
        }
        assert!(left.len() > 2 && left.values().all(|&count| count == 0), "{flags}: {left:x?}");
    }
    Ok(())
}

/// The command is long enough to be thinned.
fn functions_add_up_however_code_runs() -> Result {
    let checkout = Checkout::new()?;
    let command = "--format json --boot-cache off --memory 128M -- ./bench thread child";
    let [hot, eager] = ["hot", "eager"].map(|way| {
        let output = guest_tests::run(checkout.command(command)?.env("VMM_TEST_TRANSLATION", way))?;
        Ok::<_, guest_tests::Stop>(output.success()?.stderr())
    });
    assert!(hot? == eager?, "the counts depend on the translator");

    let report = checkout.json("--cpus 2 -- ./bench thread child")?;
    let words = "--cpus 2 --format bencher -- ./bench thread child";
    let without_functions: Value =
        serde_json::from_slice(&checkout.stat(words)?.success()?.stderr)?;
    for (measure, mode) in [("modelled-cycles", "user"), ("modelled-kernel-cycles", "kernel")] {
        assert_eq!(
            without_functions["default"][measure]["value"],
            report["events"]["cycles"][mode]
        );
    }
    for (event, counts) in report["events"].as_object().expect("it has events") {
        for (mode, is_kernel) in [("user", false), ("kernel", true)] {
            let own = functions(&report).iter().filter(|function| function["kernel"] == is_kernel);
            let sum =
                own.map(|function| number(&function["counts"][event])).sum::<Result<u64>>()?;
            assert!(sum > 0 && sum == counts[mode], "{event} in {mode} mode");
        }
    }
    for function in ["entry_SYSCALL_64", "do_user_addr_fault", "pthread_create"] {
        assert!(count_of(&report, function, "instructions")? > 0);
    }
    Ok(())
}

fn threads_and_children_count_and_sleep_does_not() -> Result {
    let checkout = Checkout::new()?;
    let report = checkout.json("--cpus 2 -- ./bench thread child")?;
    assert_eq!(count_of(&report, "work", "instructions")?, 3 * 2);
    assert_eq!(count_of(&report, "multiply", "instructions")?, 3 * (3 * LAPS + 1) + 2 * 31);
    let [busy, sleepy] =
        ["other", "sleep"].map(|word| checkout.json(&format!("-- ./bench {word}")));
    let more =
        total(&sleepy?, "instructions", "kernel")? - total(&busy?, "instructions", "kernel")?;
    assert!(more < 100_000, "{more}");
    Ok(())
}

fn every_model_and_kernel_counts() -> Result {
    let checkout = Checkout::new()?;
    let mut machines = Vec::from(MODELS.map(|model| format!("--cpu {model}")));
    for kernel in [Kernel::V6_1, Kernel::LATEST] {
        machines.push(format!("--kernel {}", kernel.path()?.display()));
    }
    machines.extend(["--user 1000", "--append nmi_watchdog=1", "--timing fixed"].map(String::from));
    for machine in machines {
        let report = checkout.json(&format!("{machine} -- ./bench"))?;
        assert_eq!(count_of(&report, "multiply", "instructions")?, 3 * LAPS + 1 + 31, "{machine}");
    }
    Ok(())
}

/// The second call comes when the model has long been thinned.
fn inside_leaves_the_set_up_out() -> Result {
    let checkout = Checkout::new()?;
    let report = checkout.json("--inside work -- ./bench long child")?;
    assert_eq!(total(&report, "instructions", "user")?, 3 * WORK);
    let cycles = total(&report, "cycles", "user")? as f64 / (3 * 3 * LAPS) as f64;
    assert!((0.98..1.02).contains(&cycles), "{cycles}");
    assert!(total(&report, "instructions", "kernel")? < 100_000);
    for (function, reason) in [("in_a_thread", "never called"), ("absent", "inlined or stripped")] {
        let output =
            checkout.stat(&format!("--inside {function} -- ./bench"))?.expect_status(125)?;
        assert!(output.stderr().contains(reason), "{output}");
    }
    Ok(())
}

fn inside_follows_aliases_and_clones() -> Result {
    let checkout = Checkout::new()?;
    for function in ["cloned", "alias_of_work"] {
        let report = checkout.json(&format!("--inside {function} -- ./bench cloned"))?;
        assert!(total(&report, "instructions", "user")? >= WORK, "{function}");
    }
    let output = checkout.stat("--inside strcmp -- ./bench other")?.expect_status(125)?;
    assert!(output.stderr().contains("IFUNC"), "{output}");
    Ok(())
}

/// A load that waits for memory and a walk takes 230 cycles, and some of these are in the last level.
fn thinning_misses_no_burst_and_invents_no_backlog() -> Result {
    const CHASES: u64 = 20_000;
    let checkout = Checkout::new()?;
    checkout.install(&Program::build("burst.c", "-O1")?)?;
    let cycles = |words: &str| total(&checkout.json(words)?, "cycles", "user").map(|it| it as f64);
    for spins in [15_000_000, 15_100_000, 15_200_000] {
        let [without, with] =
            [0, CHASES].map(|chases| cycles(&format!("-- ./bench {chases} {spins}")));
        let each = (with? - without?) / CHASES as f64;
        assert!((150.0..280.0).contains(&each), "{each} after {spins}");
    }
    let ratio = cycles("-- ./bench")? / cycles("--pmu thinning=1 -- ./bench")?;
    assert!((0.85..1.15).contains(&ratio), "{ratio}");
    Ok(())
}

fn a_failure_keeps_its_status_and_saves_nothing() -> Result {
    let checkout = Checkout::new()?;
    for (word, status) in [("crash", 128 + libc::SIGILL), ("fail", 3)] {
        checkout.stat(&format!("--save base.json -- ./bench {word}"))?.expect_status(status)?;
    }
    checkout.stat("--save base.json -- ./absent")?.expect_status(127)?;
    assert_eq!(checkout.0.read_dir()?.count(), 1);
    Ok(())
}
