//! A line that shows a slow boot to be alive, for a person at a terminal.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::host::{Control, ERASE_LINE, Output};

const INTERVAL: Duration = Duration::from_secs(1);

/// The line is erased when this is dropped.
pub struct Progress(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Progress {
    pub fn start(control: &Control) -> Self {
        let start = || {
            let (sender, receiver) = mpsc::channel();
            let control = control.clone();
            Some((sender, thread::Builder::new().spawn(move || show(&receiver, &control)).ok()?))
        };
        Self(stderr().is_terminal().then(start).flatten())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn show(done: &mpsc::Receiver<()>, control: &Control) {
    let start = Instant::now();
    let mut erase = "";
    while done.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout)
        && !control.news().debugged.load(SeqCst)
    {
        // The cursor goes back, so that a notice takes the line's place.
        let line = format!("vmm: booting, {} s\r", start.elapsed().as_secs());
        let _ = Output::stderr().write_all(line.as_bytes());
        erase = ERASE_LINE;
    }
    let _ = Output::stderr().write_all(erase.as_bytes());
}
