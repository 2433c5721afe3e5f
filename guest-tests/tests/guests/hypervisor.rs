//! `--nested`: the PMU across VM entries and exits.

use guest_tests::{Engine, Result, Suite, Vmm};
use serde_json::json;

use crate::research::{TraceFile, named};

const KERNEL: Option<&str> = Some("hypervisor");

pub fn register(suite: &mut Suite) {
    for (model, tests) in [("zen2", "svm"), ("zen4", "svm"), ("icelake", "vmx")] {
        for timing in ["auto", "always"] {
            suite.test(format!("hypervisor/{model}/timing_{timing}"), move || {
                let vmm = on(model, tests)?.args(["--timing", timing]);
                vmm.run()?.verdict()
            });
        }
    }
    suite.test("hypervisor/a_failed_check_is_named_once", a_failed_check_is_named_once);
    suite.test("hypervisor/the_trace_has_both_sides", the_trace_has_both_sides);
}

fn on(model: &str, tests: &str) -> Result<Vmm> {
    Ok(Vmm::bare_metal(Engine::Soft, KERNEL)?.args(["--nested", "--cpu", model, "--append", tests]))
}

fn a_failed_check_is_named_once() -> Result {
    let said = on("zen2", "repeat=2 svm/a_bad_state_is_refused")?.run()?.success()?.stderr();
    assert_eq!(said.matches("has failed, as the guest's ASID is 0").count(), 1, "{said}");
    Ok(())
}

/// The guest runs XOR, NOP and RDPMC. The second time, RDPMC exits.
fn the_trace_has_both_sides() -> Result {
    let (vmm, trace) = TraceFile::of(on("haswell", "vmx/rdpmc_exits_or_reads_the_counter")?)?;
    vmm.run()?.verdict()?;
    let events = trace.events()?;
    let (entries, exits) = (named(&events, "VM entry"), named(&events, "VM exit"));
    let retired =
        |at: usize| exits[at]["instructions"].as_u64().zip(entries[at]["instructions"].as_u64());
    assert_eq!([0, 1].map(|at| retired(at).map(|(exit, entry)| exit - entry)), [Some(3), Some(2)]);
    assert_eq!(
        json!([exits[0]["reason"], exits[1]["reason"], exits[1]["code"]]),
        json!(["VMCALL", "RDPMC", 15])
    );
    let sides = |name| named(&events, name).into_iter().map(|event| event["side"].clone());
    assert!(sides("RDPMC").eq(["guest"]) && sides("WRMSR").all(|side| side == "host"));
    let loads = named(&events, "MSR load");
    assert!(loads.iter().all(|load| load["register"] == "IA32_PERF_GLOBAL_CTRL"));
    assert!(loads.iter().map(|load| &load["value"]).eq(["0x1", "0x0", "0x1", "0x0"]));
    Ok(())
}
