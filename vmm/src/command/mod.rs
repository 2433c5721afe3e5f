//! What is on the other side of the guest's console: a command that runs under our init, a shell
//! that does, or the guest's own doings.

mod channel;
mod error;
mod feed;
mod image;
mod kernel_log;
mod options;
mod plain;
mod plan;
mod progress;
mod streams;
mod trouble;
mod upload;

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use firmware::protocol::Stream;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use self::channel::{Channel, Server};
use self::error::Context;
pub use self::error::Error;
use self::feed::Feed;
pub use self::image::{Sources, View, chosen_variables};
use self::kernel_log::KernelLog;
pub use self::options::Options;
use self::plain::Plain;
use self::streams::Streams;
use crate::dma::Dma;
use crate::host::{Console, Control, Input};
use crate::outcome::Outcome;

/// A host folder that the machine must serve over virtio-fs.
pub struct Share {
    pub tag: String,
    pub path: PathBuf,
    pub writable: bool,
    /// The guest's user and group as which the host user's files appear.
    pub owner: (u32, u32),
}

impl Share {
    fn read_only(tag: &str, path: PathBuf) -> Self {
        Self { tag: tag.into(), path, writable: false, owner: (0, 0) }
    }
}

/// What a machine needs in order to do as the options say.
pub struct Session {
    pub initrd: Option<Vec<u8>>,
    /// They go after the machine's own, and before the user's.
    pub kernel_arguments: String,
    pub shares: Vec<Share>,
    pub console: Box<dyn Console>,
    pub witness: Witness,
    pub sources: Sources,
}

/// Keeps what the console has shown, to explain how the machine ended.
pub struct Witness(Arc<Mutex<KernelLog>>);

impl Witness {
    /// The addresses at which the kernel has lately killed a program for an invalid opcode.
    pub fn invalid_opcodes(&self) -> Vec<u64> {
        self.0.lock().unwrap().invalid_opcodes().collect()
    }

    pub fn conclude(self, outcome: Outcome) -> Outcome {
        self.0.lock().unwrap().conclude(outcome)
    }
}

impl Session {
    pub fn prepare(
        options: &Options,
        is_linux: bool,
        initrd: Option<Vec<u8>>,
        memory: &Dma,
        control: &Control,
    ) -> Result<Self, Error> {
        let is_console = options.command.is_empty();
        let has_init = options.has_init(is_linux, initrd.is_some());
        if let Some(option) = options.first_needing_init().filter(|_| !has_init) {
            return Err(if is_linux { Error::NoCommand(option) } else { Error::NotLinux(option) });
        }
        let file = options.console_log.as_deref().map(|path| File::create(path).to("write", path));
        let mut log = KernelLog::new(control, is_console, file.transpose()?, has_init);
        log.is_strict = options.strict;
        let log = Arc::new(Mutex::new(log));
        let witness = Witness(log.clone());
        let input = Input::new(control);
        let mut streams = Streams::of_host(&input);
        if options.counted_cpus.is_some() {
            streams = Streams::PIPES;
        } else if is_console {
            streams.errors = Stream::Merged;
        }
        let feed = Feed::new(input, control);
        if !has_init {
            let console = Box::new(Plain::new(log, feed, is_linux && streams.on_terminal()));
            let (kernel_arguments, shares, sources) = Default::default();
            return Ok(Self { initrd, kernel_arguments, shares, console, witness, sources });
        }

        let size = memory.iter().map(GuestMemoryRegion::len).sum();
        let image = image::build(options, streams, initrd, size)?;
        let writes_files =
            !options.out.is_empty() || !options.share.is_empty() || options.disks > 0;
        control.news().files_to_save.store(writes_files, SeqCst);
        let server = Server::new(control, image.manifest, feed, streams.on_terminal(), is_console);
        Ok(Self {
            initrd: Some(image.archive),
            kernel_arguments: image.kernel_arguments,
            shares: image.shares,
            console: Box::new(Channel::new(log, memory.clone(), server)),
            witness,
            sources: image.sources,
        })
    }
}
