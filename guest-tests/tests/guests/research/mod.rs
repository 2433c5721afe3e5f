//! Watching and bending the PMU: traces, skid, seeds, and the manual's experiments.

mod experiments;
mod seed;
mod skid;
mod trace;

use std::fs;
use std::path::PathBuf;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    experiments::register(suite);
    seed::register(suite);
    skid::register(suite);
    trace::register(suite);
}

/// Linux, with perf and `program` as `$PERF` and `$PROGRAM`.
fn linux_with(program: &Program) -> Result<Vmm> {
    let perf = Program::perf()?;
    let vmm = Vmm::linux(Kernel::V6_12)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let vmm = vmm.file("--with", &perf.0).env("PERF", perf.0).options("--env PERF");
    Ok(vmm.file("--with", &program.0).env("PROGRAM", &program.0).options("--env PROGRAM"))
}

/// A file for `--pmu-trace`.
pub struct TraceFile(PathBuf);

impl TraceFile {
    pub fn of(vmm: Vmm) -> Result<(Vmm, Self)> {
        let path = files::new_folder()?.join("trace.json");
        Ok((vmm.file("--pmu-trace", &path), Self(path)))
    }

    /// The events of a trace that must be complete, and have one to a line.
    pub fn events(&self) -> Result<Vec<Value>> {
        let text = fs::read_to_string(&self.0)?;
        let events: Vec<Value> = serde_json::from_str(&text)?;
        assert_eq!(text.lines().count(), events.len() + 2);
        assert_eq!(events[0]["args"]["version"], 1);
        assert_eq!(events[events.len() - 1]["name"], "end");
        Ok(events)
    }
}

/// The `args` of the events with this name.
pub fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"] == name).map(|event| &event["args"]).collect()
}
