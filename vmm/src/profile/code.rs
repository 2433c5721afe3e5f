//! Which function lies at an address of a process.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::names::{self, Wanted};
use super::symbols::{RESOLVER, Symbols};
use crate::command::Sources;

/// Far more than Linux lets a process have.
const MOST_MAPPINGS: usize = 1 << 17;

/// Functions of one name in one file count as one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub name: String,
    /// The name of its file.
    pub object: String,
    pub is_kernel: bool,
}

/// Addresses that belong to one function.
#[derive(Clone, Copy, Default)]
pub struct Span {
    start: u64,
    length: u64,
}

impl Span {
    #[inline(always)]
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }
}

#[derive(Clone, Copy)]
struct Mapping {
    end: u64,
    /// An address less this is an offset in the file.
    base: u64,
    object: usize,
}

/// The code that a process has mapped, by where each part starts.
#[derive(Clone, Default)]
pub struct Space(BTreeMap<u64, Mapping>);

struct Object {
    name: String,
    symbols: Symbols,
    /// The numbers of those that `--inside` names.
    wanted: Vec<usize>,
    /// The function of each symbol that has run, and of the gaps.
    functions: FxHashMap<Option<usize>, u32>,
}

/// All the code of a command.
pub struct Code {
    sources: Sources,
    pub wanted: Option<Wanted>,
    /// In some file that is an IFUNC, whose implementations have other names.
    pub is_wanted_indirect: bool,
    /// The first is for what the kernel has not told of.
    objects: Vec<Object>,
    by_path: FxHashMap<PathBuf, usize>,
    pub functions: Vec<Function>,
    numbers: FxHashMap<Function, u32>,
}

impl Code {
    pub fn new(sources: Sources, wanted: Option<Wanted>) -> Self {
        let (objects, by_path, functions, numbers) = Default::default();
        let mut code = Self {
            sources,
            wanted,
            is_wanted_indirect: false,
            objects,
            by_path,
            functions,
            numbers,
        };
        code.object("[unknown]".as_ref());
        code
    }

    /// Returns the addresses of the wanted functions in the new mapping.
    pub fn map(
        &mut self,
        space: &mut Space,
        range: Range<u64>,
        offset: u64,
        path: &Path,
    ) -> Vec<u64> {
        if range.is_empty() || space.0.len() >= MOST_MAPPINGS {
            return Vec::new();
        }
        let overlapped =
            space.0.range(..range.end).rev().take_while(|(_, old)| old.end > range.start);
        for (start, old) in Vec::from_iter(overlapped.map(|(&start, &old)| (start, old))) {
            space.0.remove(&start);
            space.0.extend(
                (start < range.start).then_some((start, Mapping { end: range.start, ..old })),
            );
            space.0.extend((old.end > range.end).then_some((range.end, old)));
        }
        let (base, object) = (range.start.wrapping_sub(offset), self.object(path));
        space.0.insert(range.start, Mapping { end: range.end, base, object });
        let Object { symbols, wanted, .. } = &self.objects[object];
        let starts = wanted.iter().map(|&number| symbols.0[number].range.start.wrapping_add(base));
        starts.filter(|start| range.contains(start)).collect()
    }

    fn object(&mut self, path: &Path) -> usize {
        *self.by_path.entry(path.into()).or_insert_with(|| {
            let symbols = self.sources.of(path).and_then(|path| Symbols::of_file(&path));
            let symbols = symbols.unwrap_or_default();
            let having = |suffix: &[u8]| {
                let matches = |name: &[u8]| {
                    let name = name.strip_suffix(suffix).filter(|name| !name.ends_with(RESOLVER));
                    self.wanted
                        .as_ref()
                        .zip(name)
                        .is_some_and(|(wanted, name)| wanted.matches(name))
                };
                Vec::from_iter(
                    (0..symbols.0.len()).filter(|&it| symbols.0[it].names().any(matches)),
                )
            };
            let wanted = having(b"");
            self.is_wanted_indirect |= wanted.is_empty() && !having(RESOLVER).is_empty();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let name = name.trim_matches(['[', ']']).into();
            self.objects.push(Object { name, symbols, wanted, functions: FxHashMap::default() });
            self.objects.len() - 1
        })
    }

    /// The span at an address, its function, and whether `--inside` names that.
    #[inline(never)]
    pub fn find(&mut self, space: &Space, address: u64) -> (Span, u32, bool) {
        let nowhere = (address, Mapping { end: address.saturating_add(1), base: 0, object: 0 });
        let mapped = space.0.range(..=address).next_back().filter(|(_, it)| address < it.end);
        let (start, mapping) = mapped.map_or(nowhere, |(&start, &mapping)| (start, mapping));
        let (object, offset) = (&self.objects[mapping.object], address.wrapping_sub(mapping.base));
        let (offsets, symbol) = object.symbols.find(offset);
        let is_wanted = symbol.is_some_and(|symbol| object.wanted.contains(&symbol));
        let function = object.functions.get(&symbol).copied().unwrap_or_else(|| {
            let Object { name: object, symbols, .. } = &self.objects[mapping.object];
            let name = symbol.map(|symbol| names::demangle(&symbols.0[symbol].name));
            let name = name.unwrap_or_else(|| format!("[{object}]"));
            let function = self.number(Function { name, object: object.clone(), is_kernel: false });
            self.objects[mapping.object].functions.insert(symbol, function);
            function
        });
        let before = (offset - offsets.start).min(address - start);
        let after = (offsets.end - offset).min(mapping.end - address);
        (Span { start: address - before, length: before + after }, function, is_wanted)
    }

    pub fn number(&mut self, function: Function) -> u32 {
        *self.numbers.entry(function).or_insert_with_key(|function| {
            self.functions.push(function.clone());
            self.functions.len() as u32 - 1
        })
    }

    /// Whether any file has the function that `--inside` names.
    pub fn has_wanted(&self) -> bool {
        self.objects.iter().any(|object| !object.wanted.is_empty())
    }
}
