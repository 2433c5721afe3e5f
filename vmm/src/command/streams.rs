//! What the command's standard streams are.
//!
//! Programs look. perf above all takes a pipe on standard output or input to be its perf.data, so
//! a stream is a pipe in the guest only where a program would expect that on the host.

use std::io::{IsTerminal, stderr, stdin, stdout};

use firmware::protocol::Stream;
use rustix::fs::{FileType, Stat, fstat, makedev};

use crate::host::Input;

#[derive(Clone, Copy)]
pub struct Streams {
    pub input: Stream,
    pub output: Stream,
    pub errors: Stream,
}

impl Streams {
    pub const PIPES: Self =
        Self { input: Stream::Pipe, output: Stream::Pipe, errors: Stream::Pipe };

    pub fn of_host(keys: &Input) -> Self {
        let [input, output, errors] =
            [fstat(stdin()), fstat(stdout()), fstat(stderr())].map(Result::ok);
        let identity = |file: Option<Stat>| file.map(|file| (file.st_dev, file.st_ino));
        // One stream keeps their order.
        let errors =
            if identity(errors) == identity(output) { Stream::Merged } else { Stream::Pipe };
        if keys.is_keyboard() && stdout().is_terminal() {
            return Self { input: Stream::Terminal, output: Stream::Terminal, errors };
        }
        // A pipe can be opened again as /dev/stdin, as a file can and a socket cannot.
        let input = kind(input, Stream::Pipe);
        Self { input, output: kind(output, Stream::Socket), errors }
    }

    pub fn on_terminal(self) -> bool {
        self.input == Stream::Terminal
    }
}

fn kind(file: Option<Stat>, for_regular_file: Stream) -> Stream {
    match file.map(|file| (FileType::from_raw_mode(file.st_mode), file.st_rdev)) {
        Some((FileType::Fifo, _)) => Stream::Pipe,
        Some((FileType::RegularFile, _)) => for_regular_file,
        Some((FileType::CharacterDevice, device)) if device == makedev(1, 3) => Stream::Null,
        _ => Stream::Socket,
    }
}
