//! PEBS, BTS, the LBR, IBS, Processor Trace and the events of each model, on bare metal and under Debian's perf.

mod bts;
mod events;
mod ibs;
mod lbr;
mod maze;
mod memory;
mod pebs;
mod pt;
pub mod recording;

use guest_tests::{Check, Engine, Guest, Kernel, MODELS, Result, Setup, Suite, Vmm, checks};

use crate::isa::require_v3;
use crate::perf::the_kernel_has_no_complaint;

pub fn register(suite: &mut Suite) {
    for model in MODELS {
        let setup = Setup::soft(Kernel::V6_12).options(&format!("--cpu {model}"));
        suite.boot(&format!("records/{model}"), setup, checks(model));
    }
    for model in ["sapphirerapids", "zen4"] {
        let setup = Setup::soft(Kernel::LATEST).options(&format!("--cpu {model}"));
        suite.boot(&format!("records/latest/{model}"), setup, checks(model));
    }
    let fixed = Setup::soft(Kernel::V6_12).options("--cpu zen4 --timing fixed");
    suite.boot("records/fixed/zen4", fixed, ibs::checks());
    let timed = Setup::soft(Kernel::V6_12).options("--cpu sapphirerapids --timing auto");
    suite.boot("records/timed/sapphirerapids", timed, events::timed_checks());
    for (name, kernel, options) in [
        ("linux-6.12", Kernel::V6_12, "--timing fixed"),
        ("latest", Kernel::LATEST, "--cpu sapphirerapids --cpus 2 --timing auto"),
    ] {
        let setup = Setup::soft(kernel).options("--root / --memory 1G").options(options);
        let checks = [pt::thorough_checks(), checks![the_kernel_has_no_complaint]].concat();
        suite.boot(&format!("records/pt/{name}"), setup, checks);
    }
    suite.boot("records/linux-6.1", Setup::soft(Kernel::V6_1), bts_and_pebs_checks("skylake"));

    for model in MODELS.into_iter().filter(|&model| !is_amd(model)) {
        for engine in Engine::BOTH {
            suite.test(format!("records/bare/{engine}/{model}"), move || {
                let vmm = Vmm::bare_metal(engine, Some("records"))?;
                // The self-test has the architectural LBR.
                let groups =
                    if model == "sapphirerapids" { "--append bts --append pebs" } else { "" };
                let output = vmm.args(["--cpu", model]).options(groups).run()?;
                output.verdict()?;
                let notice = "BTS records were lost: the buffer is not mapped";
                assert_eq!(output.stderr().matches(notice).count(), 1, "{output}");
                Ok(())
            });
        }
    }
}

fn is_amd(model: &str) -> bool {
    model.starts_with("zen")
}

/// The checks of BTS and PEBS, for an Intel model on either engine.
pub fn bts_and_pebs_checks(model: &'static str) -> Vec<Check> {
    [bts::checks(model), pebs::checks(model), closing_checks(model)].concat()
}

fn checks(model: &'static str) -> Vec<Check> {
    if is_amd(model) {
        return [events::checks(model), lbr::checks(model), ibs::checks(), closing_checks(model)]
            .concat();
    }
    let first =
        [events::checks(model), lbr::checks(model), memory::checks(model), pt::checks(model)];
    [first.concat(), bts_and_pebs_checks(model)].concat()
}

/// These go last in a boot, to see what the others made the kernel and vmm say.
fn closing_checks(model: &'static str) -> Vec<Check> {
    vec![
        Check::new("linux_finds_the_model", move |guest| linux_finds_the_model(guest, model)),
        Check::new("the_kernel_has_no_complaint", the_kernel_has_no_complaint),
    ]
}

fn linux_finds_the_model(guest: &mut Guest, model: &str) -> Result {
    let fragments: &[&str] = match model {
        "core2" => &["PEBS fmt0+", "Core2 events", " 4-deep LBR"],
        "nehalem" => &["PEBS fmt1+", "Nehalem events", "16-deep LBR"],
        "haswell" => &["PEBS fmt2+", "Haswell events", "16-deep LBR", "full-width"],
        "skylake" => &["PEBS fmt3+", "Skylake events", "32-deep LBR", "full-width"],
        "icelake" => &["PEBS fmt4+-baseline", "Icelake events", "32-deep LBR", "full-width"],
        "sapphirerapids" => {
            &["Architectural LBR", "PEBS fmt4+-baseline", "Sapphire Rapids events", "32-deep"]
        }
        "zen4" => &["Fam17h+ 16-deep LBR, core perfctr", "AMD PMU driver"],
        _ => &["Fam17h+ core perfctr", "AMD PMU driver"],
    };
    let commands = ["dmesg | grep 'Performance Events'", "ls /sys/bus/event_source/devices"];
    let [line, devices] = guest.run_all(commands.map(String::from))?.map(|output| output.stdout());
    assert!(fragments.iter().all(|fragment| line.contains(fragment)), "{line}");
    let has = |name| devices.lines().any(|device| device == name);
    assert_eq!(has("intel_bts"), !is_amd(model));
    if require_v3().is_ok() {
        assert_eq!([has("ibs_op"), has("ibs_fetch")], [is_amd(model); 2]);
        assert_eq!(has("intel_pt"), !pt::checks(model).is_empty());
    }

    let said = &guest.vmm_stderr;
    assert!(
        !["not supported", "were lost", "has stopped"].iter().any(|it| said.contains(it)),
        "{said}"
    );
    Ok(())
}
