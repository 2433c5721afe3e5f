//! Tracing every branch with BTS, beside single-stepping the same program on the host.

use std::time::Instant;

use guest_tests::oracle::Trace;
use guest_tests::{Program, Result, Vmm, fail, files};

use crate::measure::{Bench, Target, report};
use crate::workloads::KERNEL;

/// Each method gets enough laps of `loop.S` to be timed well, and the two are compared by rate.
const STEPPED_LAPS: u64 = 50_000;
const TRACED_LAPS: u64 = 4_000_000;
const INSTRUCTIONS_PER_LAP: u64 = 6;
/// Three records of 24 bytes.
const TRACE_BYTES_PER_LAP: u64 = 72;

pub fn beside_ptrace(bench: &Bench) -> Result {
    let program = Program::build("loop.S", &format!("-DN={STEPPED_LAPS}"))?;
    let start = Instant::now();
    let stepped = Trace::of(&program)?.instructions.len() as f64 / start.elapsed().as_secs_f64();
    let seconds = trace(bench, TRACED_LAPS)? - trace(bench, 1)?;
    let traced = (TRACED_LAPS * INSTRUCTIONS_PER_LAP) as f64 / seconds;

    report("instructions single-stepped with ptrace", stepped / 1e6, "M/s", Target::None);
    report("instructions traced by perf record -e intel_bts//u", traced / 1e6, "M/s", Target::None);
    report("BTS / ptrace", traced / stepped, "", Target::AtLeast(20.0));
    Ok(())
}

/// The time of a whole run of vmm, which must leave every record in perf.data.
fn trace(bench: &Bench, laps: u64) -> Result<f64> {
    let program = Program::build("loop.S", &format!("-DN={laps}"))?;
    let (busybox, perf) = (Program::busybox()?, Program::perf()?);
    let script = format!(
        "{perf} record -q -B --per-thread -e intel_bts//u -o /tmp/perf.data {program} \
         && echo bytes $({busybox} stat -c %s /tmp/perf.data)"
    );
    let timed = bench.time(|| {
        let vmm = Vmm::linux(KERNEL)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
        let vmm = vmm.options("--memory 1G").file("--with", &perf.0).file("--with", &program.0);
        vmm.file("--", &busybox.0).args(["sh", "-c", &script]).command()
    })?;
    if timed.output.number("bytes")? < laps * TRACE_BYTES_PER_LAP {
        return fail(format!("the trace of {laps} laps is incomplete: {}", timed.output));
    }
    Ok(timed.seconds)
}
