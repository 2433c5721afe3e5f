//! How the command's standard streams are connected.

use std::io::{IsTerminal, stderr, stdout};

use rustix::fs::fstat;

use crate::host::Input;

#[derive(Clone, Copy, Default)]
pub struct Streams {
    /// Input and output are one terminal.
    pub terminal: bool,
    /// Errors go where output goes, so one stream keeps their order.
    pub merged: bool,
}

impl Streams {
    pub fn of_host(input: &Input) -> Self {
        let identities = [fstat(stdout()), fstat(stderr())];
        let [output, errors] = identities.map(|file| file.map(|file| (file.st_dev, file.st_ino)));
        Self { terminal: input.is_keyboard() && stdout().is_terminal(), merged: output == errors }
    }
}
