//! The report of `--stats`.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::journal::Use;

pub struct Stats {
    /// `None` under `--engine soft`.
    pub kvm: Option<KvmStats>,
    pub soft_time: Duration,
    /// With those of a boot that came from the cache.
    pub soft_instructions: u64,
    pub restored_instructions: u64,
    pub timed_instructions: u64,
    pub soft: softcpu::Statistics,
    pub boot_cache: CacheUse,
    pub pmis: u64,
    /// Under `--nested`.
    pub vm_exits: Option<u64>,
    pub uses: Vec<Use>,
}

/// What the boot cache has done for a run.
#[derive(Clone, Default)]
pub enum CacheUse {
    /// It is off, or does not serve such a run.
    #[default]
    Unused,
    Hit,
    Saved,
    /// For this reason.
    NotSaved(String),
}

#[derive(Clone, Default)]
pub struct KvmStats {
    pub time: Duration,
    /// How long the machine had run on KVM when it first moved.
    pub first_move: Option<Duration>,
    pub moves_to_soft: u64,
    pub moves_to_kvm: u64,
    /// Single instructions that the software CPU ran in KVM's place.
    pub steps: u64,
    /// Stopping the vCPUs and copying their state both ways, for moves and for steps.
    pub move_time: Duration,
    pub flush_time: Duration,
    pub exits: Exits,
}

#[derive(Clone, Copy)]
pub enum ExitKind {
    Msr,
    GeneralProtection,
    Port,
    Mmio,
    Halt,
    Window,
    Signal,
    Stuck,
}

/// The key and the label of each kind.
const EXITS: [(&str, &str); 8] = [
    ("exits_msr", "exits for an MSR"),
    ("exits_rdpmc", "exits for RDPMC or #GP"),
    ("exits_port", "exits for a port"),
    ("exits_mmio", "exits for MMIO"),
    ("exits_hlt", "exits for HLT"),
    ("exits_window", "exits for an interrupt window"),
    ("exits_signal", "exits for a signal"),
    ("exits_emulation", "exits that KVM could not emulate"),
];

#[derive(Clone, Default)]
pub struct Exits([u64; EXITS.len()]);

impl Exits {
    pub fn count(&mut self, kind: ExitKind) {
        self.0[kind as usize] += 1;
    }
}

impl AddAssign for Exits {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(total, more)| *total += more);
    }
}

/// A figure, after its key in JSON and its label in text.
type Row = (&'static str, &'static str, Value);

impl Stats {
    /// One object.
    pub fn json(&self) -> Value {
        let rows = self.rows().into_iter().map(|(key, _, value)| (key.into(), value));
        let counters = self.sorted_uses().into_iter().map(|Use { counter, event, source }| {
            let [counter, event, source] =
                [counter.short_name().to_string(), event.to_string(), source.to_string()];
            json!({ "counter": counter, "event": event, "source": source })
        });
        Map::from_iter(rows.chain([("counters".into(), counters.collect())])).into()
    }

    fn rows(&self) -> Vec<Row> {
        let softcpu::Statistics { interpreted, translated, regions, bailouts, flushes, .. } =
            self.soft;
        let (cache, problem) = match &self.boot_cache {
            CacheUse::Unused => ("unused", None),
            CacheUse::Hit => ("hit", None),
            CacheUse::Saved => ("miss", None),
            CacheUse::NotSaved(reason) => ("miss", Some(reason.as_str())),
        };
        let mut rows = vec![
            ("engine", "engine", if self.kvm.is_some() { "kvm" } else { "soft" }.into()),
            ("boot_cache", "boot cache", cache.into()),
            ("not_saved", "the boot was not saved, as", problem.into()),
            ("soft_seconds", "seconds on the software CPU", seconds(self.soft_time)),
            (
                "soft_instructions",
                "instructions on the software CPU",
                self.soft_instructions.into(),
            ),
            (
                "cached_instructions",
                "instructions of a cached boot",
                self.restored_instructions.into(),
            ),
            ("interpreted_instructions", "instructions interpreted", interpreted.into()),
            ("translated_instructions", "instructions in translated code", translated.into()),
            (
                "timed_instructions",
                "instructions in the timing model",
                self.timed_instructions.into(),
            ),
            ("regions", "regions translated", regions.into()),
            ("bail_outs", "bail-outs to the interpreter", bailouts.into()),
            ("flushes", "flushes of a full code cache", flushes.into()),
        ];
        rows.extend(self.kvm.iter().flat_map(KvmStats::rows));
        rows.push(("vm_exits", "VM exits of nested guests", self.vm_exits.into()));
        rows.push(("pmis", "PMIs", self.pmis.into()));
        rows.retain(|(_, _, value)| !value.is_null());
        rows
    }

    fn sorted_uses(&self) -> Vec<Use> {
        let mut uses = self.uses.clone();
        uses.sort_by_key(|one| one.counter);
        uses
    }
}

impl KvmStats {
    fn rows(&self) -> impl Iterator<Item = Row> {
        let rows = [
            ("kvm_seconds", "seconds on KVM", seconds(self.time)),
            (
                "first_move_seconds",
                "seconds on KVM before any move",
                self.first_move.map(seconds).into(),
            ),
            ("moves_to_soft", "moves to the software CPU", self.moves_to_soft.into()),
            ("moves_to_kvm", "moves back to KVM", self.moves_to_kvm.into()),
            ("steps", "single steps on the software CPU", self.steps.into()),
            ("copy_seconds", "seconds copying state", seconds(self.move_time)),
            ("shadow_mmu_seconds", "seconds flushing the shadow MMU", seconds(self.flush_time)),
        ];
        let exits = EXITS.into_iter().zip(self.exits.0);
        rows.into_iter().chain(exits.map(|((key, label), count)| (key, label, count.into())))
    }
}

fn seconds(time: Duration) -> Value {
    (time.as_micros() as f64 / 1e6).into()
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "statistics")?;
        for (_, label, value) in self.rows() {
            match (&value, value.as_f64()) {
                (Value::String(text), _) => writeln!(f, "  {label:34}  {text}"),
                (_, Some(seconds)) if value.is_f64() => writeln!(f, "  {label:34}  {seconds:.6}"),
                _ => writeln!(f, "  {label:34}  {value}"),
            }?;
        }
        self.sorted_uses().into_iter().try_for_each(|Use { counter, event, source }| {
            writeln!(f, "  {:34}  {event}, from {source}", counter.to_string())
        })
    }
}
