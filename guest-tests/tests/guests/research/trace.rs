//! `--pmu-trace`.

use std::time::{Duration, Instant};
use std::{fs, thread};

use guest_tests::{Engine, Kernel, Program, Result, Suite, Vmm, statistic};
use serde_json::{Value, json};

use super::{TraceFile, linux_with, named};
use crate::command::{Shell, signal, start_until_line};
use crate::isa::require_v3;

pub fn register(suite: &mut Suite) {
    let name = |test: &str| format!("research/trace/{test}");
    suite.test(name("pmis_equal_the_guests_count"), pmis_equal_the_guests_count);
    suite.test(name("complete_after_a_panic"), complete_after_a_panic);
    suite.test(name("live_and_complete_after_ctrl_c"), live_and_complete_after_ctrl_c);
    suite.test(name("events_name_their_instruction"), events_name_their_instruction);
    for engine in Engine::BOTH {
        let name = |test| name(&format!("{engine}/{test}"));
        suite.test(name("accesses_are_decoded"), move || accesses_are_decoded(engine));
        suite.test(name("records_and_moves"), move || records_and_moves(engine));
        suite.test(name("ibs_samples"), move || ibs_samples(engine));
        suite.test(name("processor_trace"), move || processor_trace(engine));
        suite.test(name("complete_after_a_timeout"), move || complete_after_a_timeout(engine));
        suite.test(name("complete_with_a_full_pipe"), move || complete_with_a_full_pipe(engine));
    }
}

fn pmis_equal_the_guests_count() -> Result {
    const HALF_LAP: u64 = (1 << 19) - 1;
    let program = Program::build("loop.S", "-DN=10000000")?;
    let (vmm, trace) = TraceFile::of(linux_with(&program)?.options("--pmu width=20 --cpus 2"))?;
    let script = "$PERF stat -x, -e instructions:u $PROGRAM && echo $(grep PMI: /proc/interrupts)";
    let output = vmm.sh(script).run()?.success()?;
    assert_eq!(output.count("instructions:u")?, 60_000_004);

    let events = trace.events()?;
    let pmis = named(&events, "PMI");
    assert_eq!(pmis.len() as u64, 60_000_004 / HALF_LAP);
    assert_eq!(named(&events, "overflow").len(), pmis.len());
    let [first, second] = [0, 1].map(|cpu| pmis.iter().filter(|pmi| pmi["cpu"] == cpu).count());
    assert!(output.stdout().starts_with(&format!("PMI: {first} {second} ")), "{output}");

    let times = events.iter().filter_map(|event| event["ts"].as_f64());
    assert!(times.is_sorted());
    Ok(())
}

fn self_test(engine: Engine, options: &str) -> Result<Vec<Value>> {
    let (vmm, trace) = TraceFile::of(Vmm::new(engine).options(options))?;
    vmm.run()?.verdict()?;
    trace.events()
}

/// The test overflows a counter on the 1st instruction of a loop of two, and then on the 20,001st.
fn events_name_their_instruction() -> Result {
    let options = "--pmu skid=3 --append overflow/the_pmi_lands_on_its_instruction";
    let events = self_test(Engine::Soft, options)?;
    let (overflows, pmis) = (named(&events, "overflow"), named(&events, "PMI"));
    assert_eq!((overflows.len(), pmis.len()), (2, 2));
    let rip = |event: &Value| u64::from_str_radix(&event["rip"].as_str().unwrap()[2..], 16);
    for (overflow, pmi) in overflows.into_iter().zip(pmis) {
        assert_eq!((&overflow["counter"], &overflow["times"]), (&json!("PMC0"), &json!(1)));
        assert_eq!(pmi["instructions"], overflow["instructions"].as_u64().unwrap() + 3);
        // From the JNZ to the DEC RCX, which is three bytes long.
        assert_eq!(rip(overflow)?, rip(pmi)? + 3);
    }
    Ok(())
}

fn accesses_are_decoded(engine: Engine) -> Result {
    let events = self_test(engine, "--append overflow/one_overflow_is_one_nmi --append rdpmc")?;
    let find = |name, value| named(&events, name).into_iter().find(|args| args["value"] == value);

    let select = find("WRMSR", "0x5100c0").expect("the test counts user instructions");
    assert_eq!(
        (&select["msr"], &select["register"]),
        (&json!("0x186"), &json!("IA32_PERFEVTSEL0"))
    );
    for (field, value) in [("EventSelect", 0xC0), ("USR", 1), ("OS", 0), ("INT", 1), ("EN", 1)] {
        assert_eq!(select["fields"][field], value, "{select}");
    }
    let lvtpc = find("APIC write", "0x400").expect("the test asks for an NMI");
    assert_eq!(lvtpc["fields"], json!({"Vector": 0, "DeliveryMode": 4, "Mask": 0}));

    let reads = named(&events, "RDPMC");
    assert!(reads.iter().any(|read| read["ecx"] == "0x0" && read["fields"]["Count"].is_u64()));
    assert!(reads.iter().any(|read| read["fault"] == true && read["value"].is_null()));
    assert_eq!(reads.iter().any(|read| read["instructions"].is_null()), engine == Engine::Kvm);
    assert!(events.iter().any(|event| event["ph"] == "C" && event["name"] == "PMC0"));
    Ok(())
}

fn records_and_moves(engine: Engine) -> Result {
    let (vmm, trace) = TraceFile::of(Vmm::bare_metal(engine, Some("records"))?)?;
    let output = vmm.options("--stats").run()?;
    output.verdict()?;
    let events = trace.events()?;
    for kind in ["PEBS", "BTS"] {
        let batches = named(&events, kind);
        assert!(batches.iter().any(|batch| batch["records"] != 0 && batch["threshold"] == true));
    }
    assert!(named(&events, "BTS").iter().any(|batch| batch["lost"] != 0));

    let moves = named(&events, "move");
    assert!(moves.iter().zip(["soft", "kvm"].iter().cycle()).all(|(args, to)| args["to"] == *to));
    assert_eq!(moves.is_empty(), engine == Engine::Soft);
    if engine == Engine::Kvm {
        assert_eq!((moves.len() / 2) as f64, statistic(&output.stderr(), "moves back to KVM")?);
    }
    Ok(())
}

/// The self-test samples three ops and then a fetch.
fn ibs_samples(engine: Engine) -> Result {
    require_v3()?;
    let events = self_test(engine, "--cpu zen4 --append ibs")?;
    let samples = named(&events, "IBS");
    assert!(samples.iter().map(|sample| &sample["unit"]).eq(["op", "op", "op", "fetch"]));
    let reads = named(&events, "RDMSR");
    let addresses = reads.iter().filter(|read| read["register"] == "IBS_OP_RIP");
    assert!(addresses.map(|read| &read["value"]).eq(samples[..3].iter().map(|it| &it["sampled"])));
    assert!(named(&events, "APIC write").iter().any(|write| write["register"] == "EILVT0"));
    assert_eq!(named(&events, "move").is_empty(), engine == Engine::Soft);
    Ok(())
}

/// The test fills one page, which interrupts, and begins the next.
fn processor_trace(engine: Engine) -> Result {
    require_v3()?;
    let events = self_test(engine, "--append trace/a_full_region_interrupts")?;
    let [full, last] = named(&events, "PT")[..] else { panic!("{events:?}") };
    assert!(full["bytes"].as_u64().is_some_and(|bytes| (4096..4200).contains(&bytes)), "{full}");
    assert_eq!([&full["interrupt"], &last["interrupt"]], [true, false]);
    let writes = named(&events, "WRMSR");
    let mut controls = writes.iter().filter(|write| write["register"] == "IA32_RTIT_CTL");
    assert!(controls.any(|write| write["fields"]["TraceEn"] == 1 && write["fields"]["ToPA"] == 1));
    assert_eq!(named(&events, "move").is_empty(), engine == Engine::Soft);
    Ok(())
}

fn complete_after_a_panic() -> Result {
    let (vmm, trace) = TraceFile::of(Vmm::linux(Kernel::V6_12)?)?;
    vmm.sh("echo c >/proc/sysrq-trigger").run()?.expect_status(123)?;
    assert!(!named(&trace.events()?, "WRMSR").is_empty());
    Ok(())
}

fn misbehaving(engine: Engine, misdeed: &str) -> Result<(Vmm, TraceFile)> {
    TraceFile::of(Vmm::bare_metal(engine, Some("misbehave"))?.args(["--append", misdeed]))
}

fn complete_after_a_timeout(engine: Engine) -> Result {
    let (vmm, trace) = misbehaving(engine, "nmis")?;
    vmm.options("--timeout 100ms").run()?.expect_status(124)?;
    trace.events().map(drop)
}

/// The engine is stuck in a write, and never gets to its end.
fn complete_with_a_full_pipe(engine: Engine) -> Result {
    let (vmm, trace) = misbehaving(engine, "console_flood")?;
    let mut child = start_until_line(vmm.options("--timeout 1s").command()?)?;
    assert_eq!(child.wait()?.code(), Some(124));
    trace.events().map(drop)
}

/// Linux's probe of the PMU makes fewer events than would fill a buffer.
fn live_and_complete_after_ctrl_c() -> Result {
    let (vmm, trace) = TraceFile::of(Vmm::linux(Kernel::V6_12)?.options("--timeout 10m"))?;
    let mut child = start_until_line(vmm.sh("echo ready; while :; do :; done").command()?)?;
    let start = Instant::now();
    let so_far = loop {
        let text = fs::read_to_string(&trace.0)?;
        if text.contains("WRMSR") && text.ends_with("},\n") || start.elapsed().as_secs() > 60 {
            break text;
        }
        thread::sleep(Duration::from_millis(20));
    };
    signal(&child, libc::SIGINT);
    assert_eq!(child.wait()?.code(), Some(128 + libc::SIGINT));
    assert!(so_far.contains("WRMSR") && so_far.ends_with("},\n"), "{so_far}");
    trace.events().map(drop)
}
