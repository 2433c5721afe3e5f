//! The files that depmod would write, for a build folder or a package that was only unpacked.
//!
//! BusyBox's modprobe reads the text files, and kmod's the tries. Symbols are not indexed.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;
use std::sync::Mutex;
use std::{fs, iter, thread};

use super::{Info, Modules, module_name};
use crate::command::error::Error;

const MAGIC: u32 = 0xB007_F457;
const VERSION: u32 = 0x0002_0001;
/// Flags in a node's offset, for the parts that it has.
const HAS_PREFIX: u32 = 1 << 31;
const HAS_VALUES: u32 = 1 << 30;
const HAS_CHILDREN: u32 = 1 << 29;

/// A key and its value.
type Entry = (String, String);

/// Names and contents, for modules that are mounted at `prefix` from the index.
pub fn files(modules: &Modules, prefix: &Path) -> Result<[(&'static str, Vec<u8>); 7], Error> {
    let mut infos = read_all(modules)?;
    let (mut dependencies, mut aliases, mut soft) = (Vec::new(), Vec::new(), String::new());
    for name in modules.paths.keys() {
        let mut order = Vec::new();
        modules.order(name, &mut infos, &mut order)?;
        let mut paths = order.iter().rev().map(|&name| {
            let path =
                modules.paths[name].strip_prefix(&modules.folder).expect("it was found there");
            prefix.join(path).display().to_string()
        });
        let head = paths.next().unwrap_or_default() + ":";
        dependencies.push((name.clone(), paths.fold(head, |line, path| line + " " + &path)));
        let info = &infos[name.as_str()];
        aliases.extend(info.values("alias").map(|alias| (normalised(alias), name.clone())));
        soft.extend(info.values("softdep").map(|others| format!("softdep {name} {others}\n")));
    }
    let built_in = fs::read_to_string(modules.folder.join("modules.builtin")).unwrap_or_default();
    let built_in_names = built_in.lines().filter_map(|line| module_name(line.as_ref()));
    let built_in_trie = trie(built_in_names.map(|name| (name, String::new())).collect());
    let dependency_lines = dependencies.iter().map(|(_, line)| format!("{line}\n"));
    let alias_lines = aliases.iter().map(|(alias, name)| format!("alias {alias} {name}\n"));
    Ok([
        ("modules.dep", String::from_iter(dependency_lines).into()),
        ("modules.alias", String::from_iter(alias_lines).into()),
        ("modules.softdep", soft.into()),
        ("modules.builtin", built_in.into()),
        ("modules.dep.bin", trie(dependencies)),
        ("modules.alias.bin", trie(aliases)),
        ("modules.builtin.bin", built_in_trie),
    ])
}

/// On all processors, since a distribution's modules take seconds to decompress.
fn read_all(modules: &Modules) -> Result<BTreeMap<&str, Info>, Error> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let unread = Mutex::new(modules.paths.iter());
    let read = || {
        let paths = iter::from_fn(|| unread.lock().unwrap().next());
        Vec::from_iter(paths.map(|(name, path)| (name.as_str(), Info::read(path))))
    };
    let infos: BTreeMap<_, _> = thread::scope(|scope| {
        // This thread does the share of any that cannot start.
        let helpers = (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, read));
        let helpers = Vec::from_iter(helpers).into_iter();
        let theirs = helpers.flat_map(|helper| helper.join().expect("it does not panic"));
        read().into_iter().chain(theirs).collect()
    });
    infos.into_iter().map(|(name, info)| Ok((name, info?))).collect()
}

/// Dashes become underscores, except in a pattern's ranges.
fn normalised(alias: &str) -> String {
    let mut in_range = false;
    let characters = alias.chars().map(|character| {
        in_range = character == '[' || in_range && character != ']';
        if character == '-' && !in_range { '_' } else { character }
    });
    characters.collect()
}

fn trie(mut entries: Vec<Entry>) -> Vec<u8> {
    entries.retain(|(key, _)| key.is_ascii());
    entries.sort();
    let mut bytes = [MAGIC, VERSION, 0].map(u32::to_be_bytes).concat();
    let root = append_node(&mut bytes, &entries, 0);
    bytes[8..12].copy_from_slice(&root.to_be_bytes());
    bytes
}

/// Appends the node of sorted entries that agree in `depth` bytes, and returns its offset.
fn append_node(bytes: &mut Vec<u8>, entries: &[Entry], depth: usize) -> u32 {
    let [first, last] = [entries.first(), entries.last()]
        .map(|entry| entry.map_or(&[][..], |(key, _)| &key.as_bytes()[depth..]));
    let prefix = &first[..first.iter().zip(last).take_while(|(a, b)| a == b).count()];
    let depth = depth + prefix.len();
    let (values, longer) = entries.split_at(entries.partition_point(|(key, _)| key.len() == depth));
    let branch = |(key, _): &Entry| key.as_bytes()[depth];
    let children: BTreeMap<_, _> = longer
        .chunk_by(|a, b| branch(a) == branch(b))
        .map(|group| (branch(&group[0]), append_node(bytes, group, depth + 1)))
        .collect();

    let mut offset = bytes.len() as u32 | HAS_PREFIX | HAS_VALUES;
    bytes.extend(prefix.iter().chain(&[0]));
    if let (Some(&low), Some(&high)) = (children.keys().next(), children.keys().last()) {
        offset |= HAS_CHILDREN;
        bytes.extend([low, high]);
        bytes.extend((low..=high).flat_map(|byte| children.get(&byte).unwrap_or(&0).to_be_bytes()));
    }
    bytes.extend((values.len() as u32).to_be_bytes());
    for (priority, (_, value)) in (0u32..).zip(values) {
        bytes.extend(priority.to_be_bytes().into_iter().chain(value.bytes()).chain([0]));
    }
    offset
}
