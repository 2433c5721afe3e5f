//! Timing several runs of vmm under the same conditions.
//!
//! The speed of a shared host wanders by a fifth from one second to the next, which would drown a
//! difference of a twentieth. So the runs take short turns on one core, each with its own stopwatch.

use std::fs::{self, File};
use std::io;
use std::mem;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use guest_tests::{Output, Result, files};

/// Long enough that refilling the host's caches does not count.
const TURN: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct Timed {
    pub seconds: f64,
    pub output: Output,
}

/// A command, and the relative length of its turns. Runs that end together compare best.
pub struct Job(pub Command, pub f64);

/// Runs all to their end. Each must succeed.
pub fn take(jobs: Vec<Job>) -> Result<Vec<Timed>> {
    // SAFETY: it takes no arguments.
    let core = usize::try_from(unsafe { libc::sched_getcpu() })?;
    let mut runs = jobs.into_iter().map(|job| Run::new(job, core)).collect::<Result<Vec<_>>>()?;
    while runs.iter().any(|run| run.status.is_none()) {
        runs.iter_mut().filter(|run| run.status.is_none()).try_for_each(Run::take_turn)?;
    }
    runs.iter().map(Run::result).collect()
}

struct Run {
    job: Job,
    /// Holds its standard output and error.
    folder: PathBuf,
    child: Option<Child>,
    elapsed: Duration,
    status: Option<ExitStatus>,
}

impl Run {
    fn new(mut job: Job, core: usize) -> Result<Self> {
        let folder = files::new_folder()?;
        job.0.stdin(Stdio::null());
        job.0.stdout(File::create(folder.join("out"))?).stderr(File::create(folder.join("err"))?);
        // SAFETY: zeros are an empty set. The closure makes one system call, with the set's size.
        unsafe {
            let mut cores = mem::zeroed();
            libc::CPU_SET(core, &mut cores);
            job.0.pre_exec(move || check(libc::sched_setaffinity(0, size_of_val(&cores), &cores)));
        }
        Ok(Self { job, folder, child: None, elapsed: Duration::ZERO, status: None })
    }

    fn take_turn(&mut self) -> io::Result<()> {
        let start = Instant::now();
        let child = match &mut self.child {
            Some(child) => signal(child, libc::SIGCONT).map(|()| child)?,
            none => none.insert(self.job.0.spawn()?),
        };
        while self.status.is_none() && start.elapsed() < TURN.mul_f64(self.job.1) {
            thread::sleep(POLL);
            self.status = child.try_wait()?;
        }
        self.elapsed += start.elapsed();
        if self.status.is_none() { signal(child, libc::SIGSTOP) } else { Ok(()) }
    }

    fn result(&self) -> Result<Timed> {
        let output = Output::from(std::process::Output {
            status: self.status.expect("it has ended"),
            stdout: fs::read(self.folder.join("out"))?,
            stderr: fs::read(self.folder.join("err"))?,
        });
        Ok(Timed { seconds: self.elapsed.as_secs_f64(), output: output.success()? })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        _ = self.child.as_mut().map(Child::kill);
    }
}

fn signal(child: &Child, signal: i32) -> io::Result<()> {
    // SAFETY: kill takes no pointers.
    check(unsafe { libc::kill(child.id() as libc::pid_t, signal) })
}

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
