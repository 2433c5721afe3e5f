//! Command mode's console and mailbox, with an `--out` folder that nothing may lead out of.

#![no_main]

use std::fs::{self, File, Permissions};
use std::io::Seek;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use arbitrary::Arbitrary;
use firmware::protocol::{CAPACITY, DATA_PAGES, FILE_TIME, Header, PAGE, Request, Values, signal};
use fuzz::{Number, Path, Script, Site};
use libfuzzer_sys::fuzz_target;
use tempfile::{NamedTempFile, TempPath};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm::command::{Options, Session};
use vmm::dma::Dma;
use vmm::host::{Console, Control};
use vmm::outcome::Outcome;
use zerocopy::IntoBytes;

const RAM_SIZE: usize = 16 << 20;
/// The mailbox's header is in frame 0, and its data from frame 1 on.
const DATA: GuestAddress = GuestAddress(PAGE as u64);
const VALUES: GuestAddress = GuestAddress(offset_of!(Header, values) as u64);
const FRAMES: u64 = offset_of!(Header, frames) as u64;

/// What the kernel log and the server look for.
const PHRASES: [&str; 9] = [
    "Kernel panic - not syncing",
    "---[ end Kernel panic",
    "BUG: ",
    "[ 1e999][T1] ",
    "Initramfs unpacking failed",
    "not found",
    "\n",
    "\r\n",
    "\0\0\0\0",
];

/// A static program, which is never run.
static COMMAND: LazyLock<TempPath> = LazyLock::new(|| {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, firmware::LINUX_INIT).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
    path
});

/// A file of more than one message stands for standard input.
static STDIN: LazyLock<File> = LazyLock::new(|| {
    let file = tempfile::tempfile().unwrap();
    file.set_len(CAPACITY as u64 + 100).unwrap();
    // SAFETY: the file is open, and no Rust value owns descriptor 0.
    assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), libc::STDIN_FILENO) }, 0);
    file
});

#[derive(Arbitrary, Debug)]
enum Op {
    Print(Text, u8),
    /// Says where the mailbox is.
    Open(Number),
    /// Changes one of the mailbox's data pages.
    Frame(u8, Number),
    /// A request that takes no name.
    Ask {
        kind: u8,
        values: [Number; 3],
        data: Text,
        length: Option<Number>,
    },
    /// When the command began and ended.
    Collect([Number; 2]),
    Enter(Path, u16, Number),
    Leave,
    /// With its time, if it is not `FILE_TIME`, and its inode.
    File(Path, u16, Option<Number>, u8),
    Close,
    Symlink(Path, Path),
    Listen,
    Signal(u8),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Text {
    Phrase(u8),
    Bytes([u8; 3]),
}

impl Text {
    fn get(&self) -> &[u8] {
        match self {
            Self::Phrase(number) => PHRASES[usize::from(*number) % PHRASES.len()].as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

struct Guest<'a> {
    console: Box<dyn Console>,
    memory: GuestMemoryMmap,
    dma: Dma,
    control: Control,
    site: &'a Site,
}

impl Guest<'_> {
    /// Returns whether it was answered.
    fn ring(&mut self, kind: u32, values: Values, data: &[u8], length: u32) -> bool {
        self.memory.write_slice(&data[..data.len().min(CAPACITY)], DATA).unwrap();
        self.memory.write_obj([kind, length], GuestAddress(0)).unwrap();
        self.memory.write_obj(values, VALUES).unwrap();
        self.console.transmit(signal::RING);
        let answered = self.memory.read_obj::<u32>(GuestAddress(0)).unwrap() != kind;
        let written = self.dma.take_written();
        assert!(written.iter().all(|range| range.end <= RAM_SIZE as u64));
        assert!(!answered || written.iter().any(|range| range.contains(&0)));
        // A bell that `Op::Print` rings must not find this request, or its data.
        self.memory.write_obj(0u32, GuestAddress(0)).unwrap();
        answered
    }

    fn ask(&mut self, request: Request, values: Values, data: &[u8]) -> bool {
        self.ring(request as u32, values, data, data.len() as u32)
    }

    fn perform(&mut self, op: &Op) {
        match *op {
            Op::Print(text, times) => {
                text.get()
                    .repeat(times.into())
                    .into_iter()
                    .for_each(|it| self.console.transmit(it));
            }
            // A header among the data could ask for any name, where `Path` stays within the site.
            Op::Open(frame) if (1..=DATA_PAGES as u64).contains(&frame.get()) => {}
            Op::Open(frame) => {
                let digit = |place: u64| signal::DIGIT + (frame.get() >> (2 * place) & 3) as u8;
                let signals = (0..32).rev().map(digit).chain([signal::OPEN]);
                signals.for_each(|byte| self.console.transmit(byte));
            }
            // The first stays, so that names are always the ones that were spelled.
            Op::Frame(index, frame) => {
                let index = 1 + u64::from(index) % (DATA_PAGES as u64 - 1);
                self.memory.write_obj(frame.get(), GuestAddress(FRAMES + 8 * index)).unwrap();
            }
            Op::Ask { kind, values, data, length } => {
                let (kind, data) = (u32::from(kind % 18), data.get());
                let length = length.map_or(data.len() as u64, Number::get) as u32;
                let named = [Request::Enter, Request::File, Request::Symlink];
                if !named.map(|request| request as u32).contains(&kind) {
                    self.ring(kind, values.map(Number::get), data, length);
                }
            }
            Op::Collect([began, now]) => {
                self.ask(Request::Collect, [0, began.get(), now.get()], b"");
            }
            Op::Enter(name, mode, time) => {
                let name = self.site.spell(name);
                let answered = self.ask(Request::Enter, [mode.into(), time.get(), 0], &name);
                let leaves = name == b".." || name.contains(&b'/');
                assert!(!(answered && leaves) || self.control.stopping(), "it got out");
            }
            Op::Leave => drop(self.ask(Request::Leave, [0; 3], b"")),
            Op::File(name, mode, time, inode) => {
                let time = time.map_or(u64::from(FILE_TIME) * 1_000_000_000, Number::get);
                self.ask(
                    Request::File,
                    [mode.into(), time, (inode % 4).into()],
                    &self.site.spell(name),
                );
            }
            Op::Close => drop(self.ask(Request::Close, [0; 3], b"")),
            Op::Symlink(name, target) => {
                let data = [name, target].map(|path| self.site.spell(path)).join(&0);
                self.ask(Request::Symlink, [0; 3], &data);
            }
            Op::Listen => drop(self.console.receive()),
            Op::Signal(number) => self.control.news().signal.store(number.into(), SeqCst),
        }
    }
}

fn play(site: &Site, opened: bool, ops: &[Op]) {
    (&*STDIN).rewind().unwrap();
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
    let frames = Vec::from_iter(1..=DATA_PAGES as u64);
    memory.write_slice(frames.as_bytes(), GuestAddress(FRAMES)).unwrap();
    let options = Options {
        with: vec![site.inside.join("file")],
        out: vec![site.inside.clone()],
        command: vec![COMMAND.as_os_str().into()],
        ..Options::default()
    };
    let control = Control::new();
    let dma = Dma::new(&memory);
    let session = Session::prepare(&options, true, None, &dma, &control).unwrap();
    let mut guest = Guest { console: session.console, memory, dma, control, site };
    if opened {
        [Op::Open(Number::Byte(0)), Op::Collect([Number::Byte(0); 2])]
            .iter()
            .for_each(|op| guest.perform(op));
    }
    ops.iter().for_each(|op| guest.perform(op));
    let outcome = session.witness.conclude(guest.control.take_outcome().unwrap_or(Outcome::Reboot));
    assert!(outcome.message().unwrap_or_default().len() < 1 << 20);
}

fuzz_target!(|input: (bool, Script<Op>)| {
    let site = Site::create();
    let (inside, outside) = (site.files_inside(), site.files_outside());
    let links = inside.iter().filter_map(|(path, _)| Some((path, path.read_link().ok()?)));
    let links = Vec::from_iter(links);
    play(&site, !input.0, &input.1);

    assert_eq!(Site::snapshot(&site.files_outside()), Site::snapshot(&outside));
    // Only root could remove what is in a read-only folder.
    for (path, _) in site.files_inside().iter().filter(|(_, file)| file.is_dir()) {
        let mode = path.metadata().unwrap().mode();
        fs::set_permissions(path, Permissions::from_mode(mode | 0o200)).unwrap();
    }
    // Where the host's own links lead is the host's affair.
    for (path, target) in links {
        if path.read_link().is_ok_and(|now| now == target) {
            fs::remove_file(path).unwrap();
        }
    }
    for (path, file) in site.files_inside() {
        assert_eq!(file.mode() & 0o7000, 0, "{path:?}");
        assert!(!path.file_name().unwrap().as_bytes().starts_with(b".vmm-"), "a draft is left");
        assert!(path.canonicalize().ok().is_none_or(|real| real.starts_with(&site.inside)));
    }
});
