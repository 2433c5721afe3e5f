//! What becomes of perf's recordings when the command has ended.
//!
//! All of this is a courtesy, so a file that cannot be read is passed over.

use core::ffi::CStr;

use crate::linux::{self, Fd, O_RDONLY, S_IFDIR, S_IFREG, Status};
use crate::mailbox::Mailbox;
use crate::plan::{Plan, number};
use crate::protocol::{FILE_TIME, Request, Step};
use crate::text::Text;

const KALLSYMS: &CStr = c"/proc/kallsyms";
const MAGIC: [u8; 8] = *b"PERFILE2";
/// How many levels of folders are searched for leftovers.
const LEVELS: u64 = 32;

/// Whether this is a file that the command wrote.
fn is_new(status: &Status, began: i64) -> bool {
    let time = status.modified();
    status.kind() == S_IFREG && time >= began && time != i64::from(FILE_TIME) * 1_000_000_000
}

/// Tells vmm of each new recording in the guest's memory that the command has made no use of.
pub fn report_leftovers(plan: &Plan, began: i64, mailbox: &mut Mailbox) {
    let Ok(Status { device, .. }) = Fd::CWD.status(c"/") else { return };
    for path in plan.all(Step::Search) {
        let _ = Search { device, began, mailbox }.look_at(Fd::CWD, path, 0, LEVELS);
    }
}

struct Search<'a> {
    /// It enters no other file system.
    device: u64,
    began: i64,
    mailbox: &'a mut Mailbox,
}

impl Search<'_> {
    /// The folder's path is the first `length` bytes of the mailbox's data.
    fn look_at(
        &mut self,
        folder: &Fd,
        name: &CStr,
        length: usize,
        levels: u64,
    ) -> linux::Result<()> {
        let status = folder.status(name)?;
        let end = length + 1 + name.count_bytes();
        self.mailbox.data()[length] = b'/';
        self.mailbox.data()[length + 1..end].copy_from_slice(name.to_bytes());
        if is_new(&status, self.began) && !status.was_read_since_written() {
            if name == c"perf.data" || is_recording(&folder.open_in(name)?) {
                self.mailbox.call(Request::Leftover, &[], end);
            }
        } else if status.kind() == S_IFDIR && status.device == self.device && levels > 0 {
            let inner = folder.open_in(name)?;
            inner.for_each_name(&mut |name| {
                self.look_at(&inner, name, end, levels - 1).or(Ok(()))
            })?;
        }
        Ok(())
    }
}

/// Puts the symbols that only the guest knows beside each new recording that the host gets.
pub fn add_symbols(plan: &Plan, began: i64, buffer: &mut [u8]) {
    let mut symbols = Symbols { began, buffer, kernel: None };
    for [folder, name, ..] in plan.each(Step::Recording) {
        let _ = Fd::open(folder, O_RDONLY).and_then(|folder| symbols.look_at(&folder, name, 0));
    }
    for [folder, levels, ..] in plan.each(Step::Recordings) {
        let _ = symbols.look_at(Fd::CWD, folder, number(levels));
    }
}

struct Symbols<'a> {
    began: i64,
    buffer: &'a mut [u8],
    /// The first copy of /proc/kallsyms, which is far quicker to read.
    kernel: Option<Fd>,
}

impl Symbols<'_> {
    fn look_at(&mut self, folder: &Fd, name: &CStr, levels: u64) -> linux::Result<()> {
        let status = folder.status(name)?;
        if status.kind() == S_IFDIR && levels > 0 {
            let inner = folder.open_in(name)?;
            inner.for_each_name(&mut |name| self.look_at(&inner, name, levels - 1).or(Ok(())))?;
        } else if is_new(&status, self.began) && is_recording(&folder.open_in(name)?) {
            let _ = self.add_maps(folder);
            let source = self.kernel.take().map_or_else(|| Fd::open(KALLSYMS, O_RDONLY), Ok)?;
            let name = Text::new(name.to_bytes()).and(b".kallsyms");
            self.kernel = Some(self.copy(&source, folder, name.get())?);
        }
        Ok(())
    }

    /// The maps in which JIT compilers name their code.
    fn add_maps(&mut self, folder: &Fd) -> linux::Result<()> {
        let tmp = Fd::open(c"/tmp", O_RDONLY)?;
        let identity = |status: Status| (status.device, status.inode);
        if identity(tmp.status(c"")?) == identity(folder.status(c"")?) {
            return Ok(());
        }
        tmp.for_each_name(&mut |name| {
            let is_map =
                name.to_bytes().starts_with(b"perf-") && name.to_bytes().ends_with(b".map");
            if is_map && is_new(&tmp.status(name)?, self.began) {
                self.copy(&tmp.open_in(name)?, folder, name)?;
            }
            Ok(())
        })
    }

    /// Leaves no part of a copy that fails.
    fn copy(&mut self, source: &Fd, folder: &Fd, name: &CStr) -> linux::Result<Fd> {
        let copy = folder.replace(name, || folder.create(name, 0o644))?;
        let mut offset = 0;
        let mut fill = || {
            while let length @ 1.. = source.read_at(self.buffer, offset)? {
                copy.write_all(&self.buffer[..length])?;
                offset += length;
            }
            Ok(())
        };
        fill().inspect_err(|_| _ = folder.remove(name))?;
        Ok(copy)
    }
}

fn is_recording(file: &Fd) -> bool {
    let mut start = [0; MAGIC.len()];
    file.read(&mut start).is_ok() && start == MAGIC
}
