//! A run beside its baseline.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::measurement::{Identity, Measurement};
use super::options::{Limit, Mode};
use crate::profile::Event;

const FUNCTIONS_SHOWN: usize = 10;

#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub before: Option<&'a Measurement>,
    pub after: &'a Measurement,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Change {
    pub before: u64,
    pub after: u64,
}

/// A condition in which the two runs differ.
#[derive(Serialize)]
pub struct Difference<'a> {
    pub condition: &'a str,
    pub before: &'a str,
    pub after: &'a str,
}

impl<'a> Comparison<'a> {
    pub fn differences(self) -> Vec<Difference<'a>> {
        let Some(before) = self.before else { return Vec::new() };
        let conditions =
            BTreeSet::from_iter(before.conditions.keys().chain(self.after.conditions.keys()));
        let difference = |condition: &'a String| {
            let [before, after] = [before, self.after]
                .map(|run| run.conditions.get(condition).map_or("", String::as_str));
            (before != after).then_some(Difference { condition, before, after })
        };
        conditions.into_iter().filter_map(difference).collect()
    }

    /// `None` unless both runs have the event.
    pub fn change(self, event: Event, mode: Mode) -> Option<Change> {
        let count = |run: &Measurement| Some(run.total(event)?.of(mode));
        Some(Change { before: count(self.before?)?, after: count(self.after)? })
    }

    /// The change, if it is past the limit.
    pub fn breach(self, limit: &Limit) -> Option<Change> {
        self.change(limit.event, limit.mode).filter(|it| limit.is_passed(it.before, it.after))
    }

    /// The functions that have moved most. With no baseline, those are the costliest.
    pub fn movers(self, event: Event, mode: Mode) -> Vec<(&'a Identity, Change)> {
        let counts = |run: &'a Measurement| {
            let functions =
                run.functions.iter().filter(move |function| function.identity.is_in(mode));
            functions.filter_map(move |it| Some((&it.identity, *it.counts.get(event.name())?)))
        };
        let mut changes = BTreeMap::<_, Change>::new();
        for (function, count) in counts(self.after) {
            changes.entry(function).or_default().after = count;
        }
        for (function, count) in self.before.into_iter().flat_map(counts) {
            changes.entry(self.successor(function)).or_default().before = count;
        }
        let mut movers =
            Vec::from_iter(changes.into_iter().filter(|(_, it)| it.before != it.after));
        movers.sort_by_key(|(_, change)| Reverse(change.before.abs_diff(change.after)));
        movers.truncate(FUNCTIONS_SHOWN);
        movers
    }

    /// A file's name may change from one build to the next, as those of cargo's benchmarks do.
    fn successor(self, old: &'a Identity) -> &'a Identity {
        let functions = &self.after.functions;
        let is_there = |it: &super::measurement::Function| {
            (it.identity.kernel, &it.identity.object).cmp(&(old.kernel, &old.object))
        };
        if functions.binary_search_by(is_there).is_ok() {
            return old;
        }
        let mut identities = functions.iter().map(|function| &function.identity);
        identities.find(|new| (new.kernel, &new.name) == (old.kernel, &old.name)).unwrap_or(old)
    }
}
