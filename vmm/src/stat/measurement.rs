//! The counts of one benchmark, as a baseline stores them. `docs/stat.md` describes the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::options::Mode;
use crate::profile::{self, Event, Profile, ROOT, Totals};

/// A path of calls with less than this part of every event counts as its caller's.
const LEAST_SHARE: u64 = 1000;

/// By the events' names, of which a later release may have more.
pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement {
    /// Two runs are comparable if these agree.
    pub conditions: BTreeMap<String, String>,
    pub events: BTreeMap<String, Total>,
    pub functions: Vec<Function>,
    pub calls: Vec<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    Exact,
    Modelled,
}

impl Class {
    pub fn of(event: Event) -> Self {
        if event.is_exact() { Self::Exact } else { Self::Modelled }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Exact { "exact" } else { "modelled" }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Total {
    pub class: Class,
    pub user: u64,
    pub kernel: u64,
}

impl Total {
    pub fn of(&self, mode: Mode) -> u64 {
        match mode {
            Mode::User => self.user,
            Mode::Kernel => self.kernel,
            Mode::Both => self.user.saturating_add(self.kernel),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub kernel: bool,
    pub object: String,
    pub name: String,
}

impl Identity {
    pub fn is_in(&self, mode: Mode) -> bool {
        mode == Mode::Both || self.kernel == (mode == Mode::Kernel)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Function {
    #[serde(flatten)]
    pub identity: Identity,
    /// Without those of the functions that it calls.
    pub counts: Counts,
}

/// A function as one path of calls reaches it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The place of an earlier call.
    pub caller: Option<usize>,
    pub function: usize,
    pub counts: Counts,
}

impl Measurement {
    pub fn new(conditions: BTreeMap<String, String>, events: &[Event], profile: Profile) -> Self {
        let Profile { functions, mut nodes, .. } = profile;
        let counts = |totals: &Totals| {
            Counts::from_iter(events.iter().map(|&event| (event.name().into(), totals[event])))
        };
        let (mut own, mut rings) =
            (vec![Totals::default(); functions.len()], [Totals::default(); 2]);
        for node in &nodes[1..] {
            own[node.function as usize] += node.totals;
            rings[usize::from(functions[node.function as usize].is_kernel)] += node.totals;
        }

        let mut inclusive = Vec::from_iter(nodes.iter().map(|node| node.totals));
        let mut is_kept = vec![false; nodes.len()];
        for number in (1..nodes.len()).rev() {
            let profile::Node { parent, function, totals } = nodes[number];
            let (sum, ring) =
                (inclusive[number], rings[usize::from(functions[function as usize].is_kernel)]);
            inclusive[parent as usize] += sum;
            let least = |event| if parent == ROOT { 0 } else { ring[event] / LEAST_SHARE };
            is_kept[number] = events.iter().any(|&event| sum[event] > least(event));
            if !is_kept[number] {
                nodes[parent as usize].totals += totals;
            }
        }

        let mut is_named = Vec::from_iter(own.iter().map(|totals| *totals != Totals::default()));
        let kept = || (1..nodes.len()).filter(|&number| is_kept[number]);
        kept().for_each(|number| is_named[nodes[number].function as usize] = true);
        let identity = |function: usize| {
            let profile::Function { name, object, is_kernel } = functions[function].clone();
            Identity { kernel: is_kernel, object, name }
        };
        let mut named = Vec::from_iter((0..functions.len()).filter(|&it| is_named[it]));
        named.sort_by_cached_key(|&function| identity(function));
        let function_places = BTreeMap::from_iter(named.iter().copied().zip(0..));
        let call_places = BTreeMap::from_iter(kept().zip(0..));

        let total = |&event: &Event| {
            let [user, kernel] = rings.map(|ring| ring[event]);
            (event.name().into(), Total { class: Class::of(event), user, kernel })
        };
        let function = |&it: &usize| Function { identity: identity(it), counts: counts(&own[it]) };
        let call = |number: usize| Call {
            caller: call_places.get(&(nodes[number].parent as usize)).copied(),
            function: function_places[&(nodes[number].function as usize)],
            counts: counts(&nodes[number].totals),
        };
        Self {
            conditions,
            events: events.iter().map(total).collect(),
            functions: named.iter().map(function).collect(),
            calls: kept().map(call).collect(),
        }
    }

    /// Whether each call refers to a function, and to a caller before it.
    pub fn is_coherent(&self) -> bool {
        self.calls.iter().enumerate().all(|(place, call)| {
            call.function < self.functions.len() && call.caller.is_none_or(|caller| caller < place)
        })
    }

    pub fn total(&self, event: Event) -> Option<&Total> {
        self.events.get(event.name())
    }
}
