//! The file of `--pmu-trace`: a JSON array with one element to a line.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::host::{Control, ENGINE_GRACE};
use crate::outcome::Outcome;

/// The longest that a line waits in the buffer.
const FLUSH_PERIOD: Duration = Duration::from_millis(50);
const BUFFER_SIZE: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("--pmu-trace: cannot write {path}: {source}")]
pub struct Error {
    path: PathBuf,
    source: io::Error,
}

/// Shared by the processors, and by a thread that flushes it.
pub struct ArrayFile {
    path: PathBuf,
    control: Control,
    /// The last element, which has no comma after it.
    last: &'static str,
    state: Mutex<State>,
    /// A copy of what is pushed, while one is wanted.
    pub copy: Mutex<Option<Vec<String>>>,
}

enum State {
    Open(BufWriter<File>),
    Failed(io::Error),
    Closed,
}

impl ArrayFile {
    pub fn create(path: &Path, last: &'static str, control: &Control) -> Result<Arc<Self>, Error> {
        let error = |source| Error { path: path.into(), source };
        let mut file = File::create(path).map_err(error)?;
        file.write_all(b"[\n").map_err(error)?;
        let state = Mutex::new(State::Open(BufWriter::with_capacity(BUFFER_SIZE, file)));
        let file = Arc::new(Self {
            path: path.into(),
            control: control.clone(),
            last,
            state,
            copy: Mutex::default(),
        });
        let flushed = file.clone();
        let thread = thread::Builder::new().name("trace".into());
        thread.spawn(move || flushed.keep_flushing()).map_err(error)?;
        Ok(file)
    }

    pub fn push(&self, element: fmt::Arguments) {
        if let Some(copy) = &mut *self.copy.lock().unwrap() {
            copy.push(element.to_string());
        }
        self.write(|file| writeln!(file, "{element},"));
    }

    /// Ends the array, and drops whatever comes later.
    pub fn close(&self) -> Result<(), Error> {
        let ended = match std::mem::replace(&mut *self.state(), State::Closed) {
            State::Open(mut file) => writeln!(file, "{}\n]", self.last).and_then(|()| file.flush()),
            State::Failed(error) => Err(error),
            State::Closed => Ok(()),
        };
        ended.map_err(|source| Error { path: self.path.clone(), source })
    }

    /// A trace with a gap would mislead, so a failure ends the machine. `close` gives the cause.
    fn write(&self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        let mut state = self.state();
        if let State::Open(file) = &mut *state
            && let Err(error) = write(file)
        {
            self.control.stop(Outcome::Failure(error.to_string()));
            *state = State::Failed(error);
        }
    }

    fn keep_flushing(&self) {
        let mut stopping_since = None;
        while matches!(*self.state(), State::Open(_)) {
            thread::park_timeout(FLUSH_PERIOD);
            // An engine that is stuck on a full pipe never gets to close the file.
            let since =
                self.control.stopping().then(|| *stopping_since.get_or_insert_with(Instant::now));
            if since.is_some_and(|since| since.elapsed() > ENGINE_GRACE / 2) {
                _ = self.close();
            }
            self.write(BufWriter::flush);
        }
    }

    /// The file is closed after a panic too.
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
