//! What `vmm stat` says of a run, in each format.

use serde_json::{Map, Value, json};

use super::comparison::{Change, Comparison, Difference};
use super::measurement::Class;
use super::options::{Format, Limit, Mode};
use super::text::{self, Block, number};
use crate::profile::Event;

const THINNED: &str =
    "Modelled events are estimated from a sample; --pmu thinning=1 takes every instruction.";

pub struct Report<'a> {
    pub name: &'a str,
    pub events: &'a [Event],
    /// That of the first event.
    pub mode: Mode,
    pub is_thinned: bool,
    pub limits: &'a [Limit],
    pub comparison: Comparison<'a>,
    pub has_functions: bool,
}

impl Report<'_> {
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Table => text::plain(&self.blocks()),
            Format::Markdown => text::markdown(&self.blocks()),
            Format::Json => format!("{}\n", self.json()),
            Format::Bencher => format!("{}\n", self.bencher()),
        }
    }

    pub fn breaches(&self) -> impl Iterator<Item = (&Limit, Change)> {
        self.limits.iter().filter_map(|limit| Some((limit, self.comparison.breach(limit)?)))
    }

    /// The counts that the report explains: those past their limits, or else the first event's.
    pub fn subjects(&self) -> Vec<(Event, Mode)> {
        let mut subjects =
            Vec::from_iter(self.breaches().map(|(limit, _)| (limit.event, limit.mode)));
        subjects.dedup();
        if subjects.is_empty() { vec![(self.events[0], self.mode)] } else { subjects }
    }

    /// What must not be missed, as sentences.
    pub fn notices(&self) -> Vec<String> {
        let differences = self.comparison.differences().into_iter().map(|difference| {
            let Difference { condition, before, after } = difference;
            format!(
                "The runs are not comparable: {condition} was '{before}', and is now '{after}'."
            )
        });
        let breaches = self.breaches().map(|(limit, change)| {
            let (before, after) = (number(change.before), number(change.after));
            format!("Past the limit {limit}: from {before} to {after} ({}).", percent(change))
        });
        differences.chain(breaches).collect()
    }

    fn blocks(&self) -> Vec<Block> {
        let conditions = &self.comparison.after.conditions;
        let inside = Some(&conditions["inside"]).filter(|function| !function.is_empty());
        let inside = inside.map(|function| format!(", inside {function}")).unwrap_or_default();
        let title = format!("Counts of {} ({}{inside})", conditions["command"], self.name);
        let mut blocks = vec![Block::Paragraph(title), self.totals()];
        blocks.extend(self.is_thinned.then(|| Block::Paragraph(THINNED.into())));
        blocks.extend(
            self.subjects()
                .into_iter()
                .filter(|_| self.has_functions)
                .flat_map(|(event, mode)| self.functions(event, mode)),
        );
        blocks.extend(self.notices().into_iter().map(Block::Paragraph));
        if !self.limits.is_empty() && self.breaches().next().is_none() {
            let limits = Vec::from_iter(self.limits.iter().map(Limit::to_string));
            blocks.push(Block::Paragraph(format!("Within the limits: {}.", limits.join(", "))));
        }
        blocks
    }

    fn totals(&self) -> Block {
        let compares = self.comparison.before.is_some();
        let mut rows = vec![vec!["event".to_owned(), "class".into()]];
        rows.extend(
            self.events.iter().map(|&it| vec![it.name().into(), Class::of(it).name().into()]),
        );
        for (mode, heading) in [(Mode::User, "user"), (Mode::Kernel, "kernel")] {
            rows[0].push(heading.into());
            rows[0]
                .extend(["baseline", "change"].map(String::from).into_iter().filter(|_| compares));
            for (row, &event) in rows[1..].iter_mut().zip(self.events) {
                row.push(number(self.comparison.after.events[event.name()].of(mode)));
                let change = self.comparison.change(event, mode);
                let cells = change.map(|change| [number(change.before), percent(change)]);
                row.extend(cells.unwrap_or_default().into_iter().filter(|_| compares));
            }
        }
        let numbers = (0..rows[0].len()).map(|column| column >= 2).collect();
        Block::Table { rows, numbers }
    }

    fn functions(&self, event: Event, mode: Mode) -> Vec<Block> {
        let compares = self.comparison.change(event, mode).is_some();
        let comparison =
            Comparison { before: self.comparison.before.filter(|_| compares), ..self.comparison };
        let subject = format!("{}{} ({})", event.name(), mode.suffix(), Class::of(event).name());
        let movers = comparison.movers(event, mode);
        if movers.is_empty() {
            return vec![Block::Paragraph(format!(
                "No function has {} {subject}.",
                if compares { "moved in" } else { "any" }
            ))];
        }
        let (title, heading) = match compares {
            true => (format!("The functions that moved most in {subject}:"), "change"),
            false => (format!("The functions with the most {subject}:"), "share"),
        };
        let total = comparison.after.events[event.name()].of(mode);
        let mut rows = vec![[heading, "count", "file", "function"].map(String::from).to_vec()];
        rows.extend(movers.into_iter().map(|(function, Change { before, after })| {
            let sign = if after > before { '+' } else { '-' };
            let first = match compares {
                true => format!("{sign}{}", number(after.abs_diff(before))),
                false => format!("{:.2}%", 100.0 * after as f64 / total as f64),
            };
            vec![first, number(after), function.object.clone(), function.name.clone()]
        }));
        vec![
            Block::Paragraph(title),
            Block::Table { rows, numbers: vec![true, true, false, false] },
        ]
    }

    fn json(&self) -> Value {
        let Comparison { before, after } = self.comparison;
        let limit = |limit: &Limit| {
            let event = format!("{}{}", limit.event.name(), limit.mode.suffix());
            let exceeded = self.comparison.breach(limit).is_some();
            json!({ "event": event, "percent": limit.percent(), "exceeded": exceeded })
        };
        let movers = self.subjects().into_iter().flat_map(|(event, mode)| {
            let movers = self.comparison.change(event, mode).map(|_| self.comparison.movers(event, mode));
            movers.into_iter().flatten().map(move |(function, Change { before, after })| {
                json!({ "event": event.name(), "function": function, "before": before, "after": after })
            })
        });
        let baseline = before.map(|before| {
            let differences = self.comparison.differences();
            json!({
                "events": before.events,
                "comparable": differences.is_empty(),
                "differences": differences,
                "limits": Vec::from_iter(self.limits.iter().map(limit)),
                "moved": Vec::from_iter(movers),
            })
        });
        json!({
            "name": self.name,
            "conditions": after.conditions,
            "events": after.events,
            "thinned": self.is_thinned,
            "functions": after.functions,
            "baseline": baseline,
        })
    }

    /// Each measure has a name of its own, which must say all that there is to say.
    fn bencher(&self) -> Value {
        let mut measures = Map::new();
        for (event, total) in &self.comparison.after.events {
            let class = if total.class == Class::Exact { "" } else { "modelled-" };
            measures.insert(format!("{class}{event}"), json!({ "value": total.user }));
            measures.insert(format!("{class}kernel-{event}"), json!({ "value": total.kernel }));
        }
        json!({ self.name: measures })
    }
}

/// With enough digits that a change never reads as none.
fn percent(Change { before, after }: Change) -> String {
    if before == after || before == 0 {
        return if before == after { "0%" } else { "new" }.into();
    }
    let percent = (i128::from(after) - i128::from(before)) as f64 * 100.0 / before as f64;
    let digits = (-percent.abs().log10()).ceil().max(2.0) as usize;
    format!("{percent:+.digits$}%")
}
