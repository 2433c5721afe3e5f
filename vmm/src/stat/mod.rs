//! `vmm stat`: counts a command, compares it with a baseline, and says what has changed.

mod baseline;
mod comparison;
mod conditions;
mod destination;
mod flamegraph;
mod measurement;
mod options;
mod report;
mod text;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use crate::cli::{self, Date, Idle};
use crate::engine::soft::Rule;
use crate::profile::{self, Detail, Event, Profiler};
use crate::run::{self, Counting};
use crate::survey::Choice;
use crate::{host, outcome};
use baseline::{Baseline, Flaw};
use comparison::Comparison;
use destination::Destination;
use measurement::Measurement;
pub use options::{EXAMPLES, Options};
use options::{Format, Limit, Mode};
use report::Report;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("stat needs a command after `--`, as in: vmm stat -- ./bench")]
    NoCommand,
    #[error("stat runs on the software CPU by itself, so it cannot take {0}")]
    Unsuited(&'static str),
    #[error(
        "stat cannot tell a nested guest's functions from the command's; with --nested, run perf stat"
    )]
    Nested,
    #[error("{0} comes from the timing model, which --timing fixed turns off")]
    Untimed(&'static str),
    #[error("{option} {path} {flaw}")]
    Baseline { option: &'static str, path: PathBuf, flaw: Flaw },
    #[error(
        "--baseline {path} has no benchmark named {name:?}; --name can choose one of {names:?}"
    )]
    NoBenchmark { path: PathBuf, name: String, names: Vec<String> },
    #[error("--limit {0}: the baseline has no count of that event; save it again with -e")]
    NoEvent(Limit),
    #[error("{option}: cannot write {path}: {source}")]
    Write { option: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot open /dev/null as the command's input: {0}")]
    Input(io::Error),
    #[error("the guest stopped before its command had ended, so there are no counts")]
    Unfinished,
    #[error(transparent)]
    Clash(#[from] cli::Clash),
    #[error(transparent)]
    Profile(#[from] profile::Error),
}

/// A count that is ready to run.
pub struct Stat {
    pub counting: Counting,
    name: String,
    events: Vec<Event>,
    /// That of the first event.
    mode: Mode,
    limits: Vec<Limit>,
    format: Format,
    conditions: BTreeMap<String, String>,
    slots_in_a_cycle: u64,
    before: Option<Measurement>,
    /// Whether saving would replace that.
    saves_over_it: bool,
    save: Option<Destination>,
    flamegraph: Option<Destination>,
    output: Option<Destination>,
}

impl Stat {
    /// Finds all that can be wrong before the boot, and gives the options of the machine.
    pub fn prepare(options: Options) -> Result<(Self, cli::Options), Error> {
        let Options {
            events,
            save,
            baseline,
            limits,
            name,
            inside,
            flamegraph,
            format,
            output,
            mut machine,
        } = options;
        make_hermetic(&mut machine)?;
        let outputs = [("--save", &save), ("--flamegraph", &flamegraph), ("--output", &output)];
        machine.check_outputs(&outputs, baseline.as_ref())?;
        let before = baseline.as_deref().map(|path| benchmark(path, &name)).transpose()?;
        let mode = events.first().map_or(Mode::User, |&(_, mode)| mode);
        let events = events.into_iter().map(|(event, _)| event).collect();
        let events = choose_events(events, &limits, before.as_ref(), machine.timing().rule)?;
        let saves_over_it = save.as_ref().zip(baseline).is_some_and(|(a, b)| cli::same_file(a, &b));
        let [save, flamegraph, output] = outputs.map(|(option, path)| {
            path.as_deref().map(|it| Destination::open(option, it)).transpose()
        });
        let (save, flamegraph, output) = (save?, flamegraph?, output?);
        save.as_ref().map(others).transpose()?;

        let is_timed = !events.iter().all(|event| event.is_exact());
        let conditions = conditions::of(&machine, is_timed, inside.as_deref());
        let folders =
            [&save, &flamegraph, &output].into_iter().filter_map(|it| it.as_ref()?.folder());
        let detail = match () {
            () if save.is_some() || flamegraph.is_some() => Detail::Calls,
            () if before.is_some() || inside.is_some() || format == Format::Json => {
                Detail::Functions
            }
            () => Detail::Totals,
        };
        let names_kernel_functions = save.is_some()
            || format == Format::Json
            || mode != Mode::User
            || limits.iter().any(|limit| limit.mode != Mode::User);
        let counting = Counting {
            settings: profile::Settings { is_timed, detail, names_kernel_functions, inside },
            folders: folders.map(PathBuf::from).collect(),
        };
        let slots_in_a_cycle = vpmu::modelled::slots(machine.cpu);
        let stat = Self {
            counting,
            name,
            events,
            mode,
            limits,
            format,
            conditions,
            slots_in_a_cycle,
            before,
            saves_over_it,
            save,
            flamegraph,
            output,
        };
        Ok((stat, machine))
    }

    /// Reports on a command that has succeeded, and gives the exit status.
    pub fn finish(mut self, profiler: Profiler, kernel: &blake3::Hash) -> Result<u8, Error> {
        self.conditions.insert("kernel".into(), format!("blake3:{}", &kernel.to_hex()[..32]));
        let profile = profiler.finish(self.slots_in_a_cycle)?;
        let is_thinned = profile.is_thinned;
        let after = Measurement::new(std::mem::take(&mut self.conditions), &self.events, profile);
        let comparison = Comparison { before: self.before.as_ref(), after: &after };
        let has_functions = self.counting.settings.detail != Detail::Totals;
        let report = Report {
            name: &self.name,
            events: &self.events,
            limits: &self.limits,
            mode: self.mode,
            is_thinned,
            comparison,
            has_functions,
        };
        self.tell(&report)?;
        let is_past_limit = report.breaches().next().is_some();
        // A failed gate that replaced its own baseline would pass the next time.
        if let Some(save) = self.save.as_ref().filter(|_| !(is_past_limit && self.saves_over_it)) {
            let _lock = save.lock();
            let mut baseline = others(save)?;
            baseline.benchmarks.insert(self.name.clone(), after.clone());
            let text = serde_json::to_string_pretty(&baseline).expect("its keys are text") + "\n";
            save.write(text.as_bytes())?;
        }
        if let Some(file) = &self.flamegraph {
            let (event, mode) = report.subjects()[0];
            match flamegraph::draw(&self.name, comparison, event, mode) {
                Ok(svg) => file.write(&svg)?,
                Err(source) => {
                    return Err(Error::Write {
                        option: "--flamegraph",
                        path: file.name.clone(),
                        source,
                    });
                }
            }
        }
        Ok(if is_past_limit { outcome::PAST_LIMIT } else { 0 })
    }

    fn tell(&self, report: &Report) -> Result<(), Error> {
        if self.output.is_some() || self.format == Format::Bencher {
            report.notices().iter().for_each(|notice| host::tell(&text::visible(notice)));
        }
        let text = report.render(self.format);
        match &self.output {
            Some(file) => file.write(text.as_bytes())?,
            // There is nowhere to tell of that failure, and the status still holds.
            None => _ = host::Output::stderr().write_all(text.as_bytes()),
        }
        Ok(())
    }
}

/// Keeps the host's date, its speed and its keyboard from the guest.
fn make_hermetic(machine: &mut cli::Options) -> Result<(), Error> {
    machine.command.counted_cpus = Some(machine.cpus);
    match () {
        () if machine.command.command.is_empty() => return Err(Error::NoCommand),
        () if machine.engine() == Choice::Kvm => return Err(Error::Unsuited("--engine kvm")),
        () if machine.gdb.is_some() => return Err(Error::Unsuited("--gdb")),
        () if machine.nested => return Err(Error::Nested),
        () => {}
    }
    machine.date.get_or_insert(Date::At(run::fixed_date()));
    machine.idle.get_or_insert(Idle::Skip);
    if io::stdin().is_terminal() {
        let nothing = File::open("/dev/null").map_err(Error::Input)?;
        rustix::stdio::dup2_stdin(nothing).map_err(|error| Error::Input(error.into()))?;
    }
    Ok(())
}

fn benchmark(path: &Path, name: &str) -> Result<Measurement, Error> {
    let flawed = |flaw| Error::Baseline { option: "--baseline", path: path.into(), flaw };
    let mut benchmarks = Baseline::read(path).map_err(flawed)?.benchmarks;
    let found = benchmarks.remove(name);
    found.ok_or_else(|| Error::NoBenchmark {
        path: path.into(),
        name: name.into(),
        names: benchmarks.into_keys().collect(),
    })
}

/// What the file of `--save` holds so far. One that is not a baseline is never written over.
fn others(save: &Destination) -> Result<Baseline, Error> {
    let baseline = save.path().map_or(Err(Flaw::Empty), Baseline::read);
    let baseline = match baseline {
        Err(Flaw::Missing | Flaw::Empty) => Ok(Baseline::new()),
        other => other,
    };
    baseline.map_err(|flaw| Error::Baseline { option: "--save", path: save.name.clone(), flaw })
}

fn choose_events(
    named: Vec<Event>,
    limits: &[Limit],
    before: Option<&Measurement>,
    rule: Rule,
) -> Result<Vec<Event>, Error> {
    let is_in_baseline = |event| before.map(|before| before.total(event).is_some());
    if let Some(limit) = limits.iter().find(|limit| is_in_baseline(limit.event) == Some(false)) {
        return Err(Error::NoEvent(*limit));
    }
    let usual = Event::value_variants().iter().copied().filter(|&event| {
        let is_usual = !matches!(event, Event::L1dMisses | Event::L1iMisses);
        named.is_empty()
            && is_in_baseline(event).unwrap_or(is_usual)
            && (event.is_exact() || rule != Rule::Fixed)
    });
    let mut events = Vec::new();
    for event in named.iter().copied().chain(usual).chain(limits.iter().map(|limit| limit.event)) {
        if !event.is_exact() && rule == Rule::Fixed {
            return Err(Error::Untimed(event.name()));
        }
        if !events.contains(&event) {
            events.push(event);
        }
    }
    Ok(if events.is_empty() { vec![Event::Instructions] } else { events })
}
