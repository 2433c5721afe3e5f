//! Drawing a run's calls, with the colours of its difference from a baseline if there is one.

use std::collections::BTreeMap;
use std::io;

use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::comparison::Comparison;
use super::measurement::{Class, Measurement};
use super::options::Mode;
use super::text::visible;
use crate::profile::Event;

/// Deeper calls count as their callers'.
const MOST_DEPTH: usize = 200;

pub fn draw(name: &str, comparison: Comparison, event: Event, mode: Mode) -> io::Result<Vec<u8>> {
    let before = comparison.before.filter(|before| before.total(event).is_some());
    let mut counts = BTreeMap::<_, [u64; 2]>::new();
    for (side, run) in [before, Some(comparison.after)].into_iter().enumerate() {
        for (path, count) in run.into_iter().flat_map(|run| paths(run, event, mode)) {
            let sum = &mut counts.entry(path).or_default()[side];
            *sum = sum.saturating_add(count);
        }
    }
    if counts.values().all(|&[_, after]| after == 0) {
        return Err(io::Error::other(format!("the run has no {} to draw", event.name())));
    }
    let lines = Vec::from_iter(counts.iter().map(|(path, [old, new])| match before {
        Some(_) => format!("{path} {old} {new}"),
        None => format!("{path} {new}"),
    }));
    let mut options = Options::default();
    options.count_name = event.name().into();
    options.title = format!(
        "{}: {}{} ({})",
        visible(name),
        event.name(),
        mode.suffix(),
        Class::of(event).name()
    );
    options.subtitle =
        before.map(|_| "red has grown since the baseline, and blue has shrunk".into());
    (options.deterministic, options.text_truncate_direction) = (true, TextTruncateDirection::Right);
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)
        .map_err(io::Error::other)?;
    Ok(svg)
}

/// In the folded form that inferno reads.
fn paths(run: &Measurement, event: Event, mode: Mode) -> impl Iterator<Item = (String, u64)> {
    let mut paths = Vec::<(String, usize)>::new();
    for call in &run.calls {
        let frame = frame(&run.functions[call.function].identity.name);
        paths.push(match call.caller.map(|caller| &paths[caller]) {
            Some(deep @ (_, MOST_DEPTH)) => deep.clone(),
            Some((path, depth)) => (format!("{path};{frame}"), depth + 1),
            None => (frame, 1),
        });
    }
    paths.into_iter().zip(&run.calls).filter_map(move |((path, _), call)| {
        let count = *call.counts.get(event.name())?;
        (count != 0 && run.functions[call.function].identity.is_in(mode)).then_some((path, count))
    })
}

/// The folded form has no escapes, so what it would act on becomes a letter that looks the same.
fn frame(name: &str) -> String {
    let mut frame = visible(name).replace(';', "\u{37E}").replace("# ", "#\u{A0}");
    if let Some((head, last)) = frame.rsplit_once(' ')
        && !last.contains(char::is_alphabetic)
    {
        frame = format!("{head}\u{A0}{last}");
    }
    frame
}
