//! `--pmu-trace`: what the PMUs do, in the Trace Event format. docs/research.md describes it.
//!
//! Every string in it is vmm's own, so none needs escaping. Nothing in it comes from the host's
//! clock or files, so a repeatable run has a repeatable trace.

mod access;
mod file;
mod tracer;

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use crate::host::Control;
use crate::seed::Seed;
pub use access::Access;
use file::ArrayFile;
pub use file::Error;
pub use tracer::{Position, Tracer};

/// Goes up when a reader of the last version could misread the new one.
const VERSION: u32 = 1;
/// Each CPU is a process of one thread, from this ID up. Perfetto takes thread 0 for no thread.
const FIRST_ID: usize = 1000;
const END: &str = r#"{"name":"end","ph":"M","pid":1000,"tid":1000,"args":{}}"#;

/// The machine that is traced.
pub struct Subject {
    pub pmu: vpmu::Config,
    pub cpus: usize,
    pub engine: &'static str,
    pub seed: Option<Seed>,
    pub clock_hz: u64,
    /// What the machine clock reads at the start.
    pub first_tick: u64,
}

/// An open trace. Dropping it completes the file.
pub struct Trace(Timeline);

/// Where events go.
#[derive(Clone)]
pub struct Timeline {
    file: Arc<ArrayFile>,
    clock_hz: u64,
    first_tick: u64,
}

impl Trace {
    pub fn create(path: &Path, subject: &Subject, control: &Control) -> Result<Self, Error> {
        let &Subject { pmu, cpus, engine, seed, clock_hz, first_tick } = subject;
        let file = ArrayFile::create(path, END, control)?;
        let metadata = |name, cpu, args: fmt::Arguments| {
            let id = FIRST_ID + cpu;
            file.push(format_args!(
                r#"{{"name":"{name}","ph":"M","pid":{id},"tid":{id},"args":{{{args}}}}}"#
            ));
        };
        let (model, width, counters) = (pmu.model(), pmu.width(), pmu.counters());
        let (full_width, (least, most)) = (pmu.full_width_writes(), pmu.skid().into_inner());
        let seed = seed.map_or("null".into(), |Seed(seed)| format!(r#""{seed}""#));
        metadata(
            "vmm_pmu_trace",
            0,
            format_args!(
                concat!(
                    r#""version":{},"vmm":"{}","engine":"{}","seed":{},"cpus":{},"clock_hz":{},"#,
                    r#""model":"{}","width":{},"counters":{},"full_width_writes":{},"skid":[{},{}]"#
                ),
                VERSION,
                env!("CARGO_PKG_VERSION"),
                engine,
                seed,
                cpus,
                clock_hz,
                model,
                width,
                counters,
                full_width,
                least,
                most
            ),
        );
        for cpu in 0..cpus {
            metadata("process_name", cpu, format_args!(r#""name":"CPU {cpu}""#));
            metadata("thread_name", cpu, format_args!(r#""name":"PMU""#));
        }
        Ok(Self(Timeline { file, clock_hz, first_tick }))
    }

    pub fn timeline(&self) -> Timeline {
        self.0.clone()
    }

    /// Completes the file, and says whether any part of it could not be written.
    pub fn finish(self) -> Result<(), Error> {
        self.0.file.close()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        _ = self.0.file.close();
    }
}

impl Timeline {
    /// Keeps the events from here on, for [`Self::take_events`].
    pub fn keep_events(&self) {
        *self.file.copy.lock().unwrap() = Some(Vec::new());
    }

    pub fn take_events(&self) -> Vec<String> {
        self.file.copy.lock().unwrap().take().unwrap_or_default()
    }

    /// Adds events that were taken from another run.
    pub fn repeat(&self, events: &[String]) {
        events.iter().for_each(|event| self.file.push(format_args!("{event}")));
    }

    /// The whole machine has moved to another engine.
    pub fn moved(&self, now: u64, engine: &str) {
        self.event(
            r#""name":"move","cat":"engine","ph":"i","s":"g""#,
            now,
            0,
            format_args!(r#""to":"{engine}""#),
        );
    }

    /// `head` and `args` are members of JSON objects.
    fn event(&self, head: impl Display, now: u64, cpu: usize, args: impl Display) {
        let ticks = u128::from(now.saturating_sub(self.first_tick));
        let nanos = (ticks * 1_000_000_000 / u128::from(self.clock_hz)) as u64;
        let (micros, nanos, id) = (nanos / 1000, nanos % 1000, FIRST_ID + cpu);
        self.file.push(format_args!(
            r#"{{{head},"ts":{micros}.{nanos:03},"pid":{id},"tid":{id},"args":{{{args}}}}}"#
        ));
    }
}
