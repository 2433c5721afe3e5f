//! Saving, comparing and limits.

use std::fs;

use guest_tests::{Result, files};

use super::{Checkout, LAPS, tests};

tests![
    more_work_fails_the_gate_and_is_named,
    one_file_holds_many_benchmarks,
    a_flawed_file_is_named_before_the_boot,
    version_1_is_read_as_editors_leave_it,
];

fn more_work_fails_the_gate_and_is_named() -> Result {
    let checkout = Checkout::new()?;
    checkout.stat("--save base.json -- ./bench")?.success()?;
    let (saved, gate) = (checkout.read("base.json")?, "--baseline base.json --save base.json");
    let strict = "--limit instructions=0% --limit cycles=0 --limit cycles:k=0%";
    let output = checkout.stat(&format!("{gate} {strict} -- ./bench"))?.success()?;
    assert!(!output.stderr().contains("not comparable"), "{output}");

    // That is 5% of the program's 12 million instructions.
    checkout.build(LAPS + LAPS / 5)?;
    let output =
        checkout.stat(&format!("{gate} --limit instructions=1% -- ./bench"))?.expect_status(122)?;
    let report = output.stderr();
    let first = report.lines().skip_while(|line| !line.ends_with("function")).nth(1);
    assert!(
        first.is_some_and(|it| it.contains("+600,000") && it.ends_with("multiply")),
        "{output}"
    );
    assert!(checkout.read("base.json")? == saved, "a failed gate has replaced its baseline");

    let output =
        checkout.stat("--baseline base.json --limit instructions=10% --cpu zen2 -- ./bench")?;
    assert!(output.success()?.stderr().contains("not comparable: cpu was 'skylake'"));
    let output = checkout.stat("--baseline base.json --env KEY=secret -- ./bench")?.success()?;
    assert!(output.stderr().contains("not comparable: env") && !output.stderr().contains("secret"));
    Ok(())
}

fn one_file_holds_many_benchmarks() -> Result {
    let checkout = Checkout::new()?;
    let names = ["thread", "child", "odd"];
    std::thread::scope(|scope| {
        let save =
            |name| checkout.stat(&format!("--save all.json --name {name} -- ./bench {name}"));
        let runs = names.map(|name| scope.spawn(move || save(name)?.success()));
        runs.into_iter().try_for_each(|run| run.join().expect("it does not panic").map(drop))
    })?;
    for name in names {
        let gate = format!("--baseline all.json --name {name} --limit instructions=0%");
        checkout.stat(&format!("{gate} -- ./bench {name}"))?.success()?;
    }
    let output = checkout.stat("--baseline all.json -- ./bench")?.expect_status(125)?;
    assert!(output.stderr().contains(r#"["child", "odd", "thread"]"#), "{output}");
    Ok(())
}

fn stored() -> Result<String> {
    Ok(fs::read_to_string(files::in_repository("guest-tests/stored/baseline-1.json"))?)
}

/// The kernel that these name would be the next thing to fail.
fn a_flawed_file_is_named_before_the_boot() -> Result {
    let (checkout, good) = (Checkout::new()?, stored()?);
    let refusal = |words: &str, reason: &str| {
        let output =
            checkout.stat(&format!("{words} --kernel absent -- ./bench"))?.expect_status(125)?;
        assert!(output.stderr().contains(reason), "{output}");
        Ok(())
    };
    for (text, reason) in [
        (&good[..good.len() / 2], "cut short"),
        (r#"{"traceEvents": []}"#, "not a baseline"),
        ("\x7fELF", "not a baseline"),
        (&good.replace("\"version\": 1", "\"version\": 2"), "version 2, which is later"),
        (&good.replacen("\"function\": ", "\"function\": 99", 1), "damaged"),
        (&format!("<<<<<<< ours\n{good}"), "damaged"),
    ] {
        fs::write(checkout.0.join("base.json"), text)?;
        fs::set_permissions(checkout.0.join("base.json"), checkout.0.metadata()?.permissions())?;
        ["--baseline", "--save"]
            .iter()
            .try_for_each(|it| refusal(&format!("{it} base.json"), reason))?;
        assert!(checkout.read("base.json")? == text);
    }
    fs::write(checkout.0.join("base.json"), &good)?;
    [
        ("--baseline absent.json", "does not exist"),
        ("--baseline /dev/null", "is empty"),
        ("--baseline .", "Is a directory"),
        ("--baseline base.json --limit l1i-misses=1%", "no count of that event"),
        ("--baseline base.json --flamegraph base.json", "would overwrite"),
        ("--save absent/base.json", "cannot write absent/base.json"),
        ("--limit cycles=1%", "--baseline"),
        ("-e time", "the events are"),
        ("-e cycles --timing fixed", "--timing fixed"),
        ("--engine kvm", "software CPU"),
    ]
    .into_iter()
    .try_for_each(|(words, reason)| refusal(words, reason))
}

/// The stored file has 1,000 calls of `leaf` in `loop.S`, of 2 instructions each.
fn version_1_is_read_as_editors_leave_it() -> Result {
    let (checkout, text) = (Checkout::new()?, stored()?);
    let edited = format!("\u{FEFF}{}", text.replace('\n', "\r\n").replace("  ", "\t"));
    let wide = edited.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), edited.into_bytes(), wide] {
        fs::write(checkout.0.join("base.json"), bytes)?;
        let report = checkout.json("--baseline base.json --flamegraph graph.svg -- ./bench")?;
        assert_eq!(report["baseline"]["events"]["instructions"]["user"], 2000);
        let moved = report["baseline"]["moved"].as_array().expect("there is a list");
        assert!(moved.iter().any(|it| it["function"]["name"] == "leaf" && it["before"] == 2000));
    }
    Ok(())
}
