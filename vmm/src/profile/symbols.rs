//! The functions of an ELF file, by their offsets in it, and those of the kernel.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{ElfFile, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, Object, ReadCache};

/// Where distributions put the symbols that they strip, by build ID.
pub const DEBUG_FILES: &str = "/usr/lib/debug/.build-id";

/// In order, and none overlaps another.
#[derive(Default)]
pub struct Symbols(pub Vec<Symbol>);

pub struct Symbol {
    pub range: Range<u64>,
    pub name: Box<[u8]>,
    pub aliases: Vec<Box<[u8]>>,
}

impl Symbol {
    fn new(range: Range<u64>, name: &[u8]) -> Self {
        Self { range, name: name.into(), aliases: Vec::new() }
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&*self.name).chain(self.aliases.iter().map(|name| &**name))
    }
}

/// An IFUNC's symbol is that of the function which chooses its implementation. GCC calls that so.
pub const RESOLVER: &[u8] = b".resolver";

type Elf<'a, Header> = ElfFile<'a, Header, &'a ReadCache<File>>;

impl Symbols {
    /// Gives `None` for anything but a readable ELF file.
    pub fn of_file(path: &Path) -> Option<Self> {
        let data = open(path)?;
        Self::of_elf::<FileHeader64<LE>>(&data).or_else(|| Self::of_elf::<FileHeader32<LE>>(&data))
    }

    fn of_elf<Header: FileHeader<Endian = LE>>(data: &ReadCache<File>) -> Option<Self> {
        let file = Elf::<Header>::parse(data).ok()?;
        let mut symbols = functions(&file);
        let stripped = file.build_id().ok().flatten().and_then(|id| {
            let digits = String::from_iter(id.iter().map(|byte| format!("{byte:02x}")));
            let (folder, name) = digits.split_at_checked(2)?;
            open(format!("{DEBUG_FILES}/{folder}/{name}.debug").as_ref())
        });
        if let Some(Ok(stripped)) = stripped.as_ref().map(Elf::<Header>::parse) {
            symbols.extend(functions(&stripped));
        }
        let loaded = file.elf_program_headers().iter().filter(|it| it.p_type(LE) == elf::PT_LOAD);
        symbols.retain_mut(|(Symbol { range, .. }, _)| {
            let offset = loaded.clone().find_map(|segment| {
                let (start, size) = segment.file_range(LE);
                let within = range.start.checked_sub(segment.p_vaddr(LE).into())?;
                start.checked_add(within).filter(|_| within < size)
            });
            offset.inspect(|&at| *range = at..at.saturating_add(range.end - range.start)).is_some()
        });
        // `target_clones` puts each target's name after the IFUNC's.
        let indirect = symbols.iter().filter_map(|(symbol, _)| symbol.name.strip_suffix(RESOLVER));
        let indirect = BTreeSet::from_iter(indirect.map(Box::<[u8]>::from));
        for (Symbol { name, .. }, _) in
            symbols.iter_mut().filter(|(it, _)| !it.name.ends_with(RESOLVER))
        {
            if let Some(stem) =
                name.split(|&byte| byte == b'.').next().and_then(|stem| indirect.get(stem))
            {
                name.clone_from(stem);
            }
        }
        // A label within a function is no function.
        symbols.sort_by_key(|(symbol, is_label)| (symbol.range.start, *is_label));
        let mut covered = 0;
        symbols.retain(|(symbol, is_label)| {
            covered = covered.max(if *is_label { 0 } else { symbol.range.end });
            !is_label || symbol.range.start >= covered
        });
        Some(Self::new(symbols.into_iter().map(|(symbol, _)| symbol).collect()))
    }

    /// From the text of /proc/kallsyms.
    pub fn of_kernel(text: &[u8]) -> Self {
        let symbols = text.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut words = line.split(u8::is_ascii_whitespace);
            let address = u64::from_str_radix(str::from_utf8(words.next()?).ok()?, 16).ok()?;
            let is_code = matches!(words.next()?, b"t" | b"T" | b"w" | b"W") && address != 0;
            is_code.then_some(Symbol::new(address..u64::MAX, words.next()?))
        });
        Self::new(symbols.collect())
    }

    /// Of several names for one function, it keeps the one that a program is likeliest to use.
    fn new(mut symbols: Vec<Symbol>) -> Self {
        fn order(Symbol { range, name, .. }: &Symbol) -> impl Ord {
            (range.start, name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name)
        }
        symbols.sort_by(|one, other| order(one).cmp(&order(other)));
        symbols.dedup_by(|later, kept| {
            let is_alias = later.range.start == kept.range.start;
            if is_alias {
                kept.aliases.push(std::mem::take(&mut later.name));
            } else {
                kept.range.end = kept.range.end.min(later.range.start);
            }
            is_alias
        });
        Self(symbols)
    }

    /// The extent and the number of the function at this place, or else that of the gap there.
    pub fn find(&self, place: u64) -> (Range<u64>, Option<usize>) {
        let next = self.0.partition_point(|symbol| symbol.range.start <= place);
        match next.checked_sub(1).map(|number| (self.0[number].range.clone(), number)) {
            Some((range, number)) if place < range.end => (range, Some(number)),
            before => {
                let end = self.0.get(next).map_or(u64::MAX, |symbol| symbol.range.start);
                (before.map_or(0, |(range, _)| range.end)..end, None)
            }
        }
    }
}

/// Opening a FIFO would block.
fn open(path: &Path) -> Option<ReadCache<File>> {
    Some(ReadCache::new(path.is_file().then(|| File::open(path))?.ok()?))
}

/// By their addresses, each with whether it is a mere label. That reaches to the end of its section.
fn functions<Header: FileHeader<Endian = LE>>(file: &Elf<Header>) -> Vec<(Symbol, bool)> {
    let (sections, mut found) = (file.elf_section_table(), Vec::new());
    for table in [file.elf_symbol_table(), file.elf_dynamic_symbol_table()] {
        // Reading them one by one takes a system call for each.
        let names = sections.section(table.string_section());
        let names = names.and_then(|names| names.data(LE, file.data())).unwrap_or_default();
        found.extend(table.enumerate().filter_map(|(index, symbol)| {
            let section = sections.section(table.symbol_section(LE, symbol, index).ok()??).ok()?;
            let name = names.get(symbol.st_name(LE) as usize..)?;
            let name = name.split(|&byte| byte == 0 || byte == b'@').next()?;
            let is_function = match symbol.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
                kind => kind == elf::STT_NOTYPE && symbol.st_bind() != elf::STB_LOCAL,
            };
            let is_code = section.sh_flags(LE).contains(elf::SHF_EXECINSTR);
            let (start, size): (u64, u64) = (symbol.st_value(LE).into(), symbol.st_size(LE).into());
            let end = match size {
                0 => section.sh_addr(LE).into().checked_add(section.sh_size(LE).into())?,
                _ => start.checked_add(size)?,
            };
            let is_wanted = is_function && is_code && start < end && !name.is_empty();
            let suffix = if symbol.st_type() == elf::STT_GNU_IFUNC { RESOLVER } else { b"" };
            is_wanted.then(|| (Symbol::new(start..end, &[name, suffix].concat()), size == 0))
        }));
    }
    found
}
