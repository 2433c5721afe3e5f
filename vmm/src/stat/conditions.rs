//! All that two runs must have in common to be comparable, besides their kernel.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::cli::{self, Date};
use crate::command::{View, chosen_variables};

pub fn of(
    machine: &cli::Options,
    is_timed: bool,
    inside: Option<&str>,
) -> BTreeMap<String, String> {
    // A working directory that cannot be found ends the run before this matters.
    let view = View::of_this_process().unwrap_or_default();
    let (program, arguments) = machine.command.command.split_first().expect("there is a command");
    let words =
        [name_of(program.as_ref())].into_iter().chain(arguments.iter().map(|it| view.in_short(it)));
    // A value may be a secret, and a baseline is public.
    let variables =
        chosen_variables(&machine.command.env, &view).into_iter().map(|(name, value)| {
            format!("{}#{}", name.display(), &blake3::hash(value.as_bytes()).to_hex()[..4])
        });
    let date = match machine.date {
        Some(Date::At(date)) => humantime::format_rfc3339_seconds(date).to_string(),
        _ => "now".into(),
    };
    let more = [
        ("vmm", env!("CARGO_PKG_VERSION").into()),
        ("model", if is_timed { format!("revision {}", timing::REVISION) } else { "off".into() }),
        ("command", Vec::from_iter(words).join(" ")),
        ("inside", inside.unwrap_or_default().into()),
        ("env", Vec::from_iter(variables).join(" ")),
        ("date", date),
        ("root", machine.command.root.as_ref().map(|root| view.in_short(root)).unwrap_or_default()),
    ];
    machine.identity().into_iter().chain(more).map(|(name, value)| (name.into(), value)).collect()
}

/// A program's folder is the checkout's, and cargo puts a hash in its name.
fn name_of(program: &Path) -> String {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let is_hash =
        |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.rsplit_once('-').filter(|(_, hash)| is_hash(hash)).map_or(&*name, |(stem, _)| stem).into()
}
