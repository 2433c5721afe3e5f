//! `maze.c`, and what the host's processor does when it runs it.

use std::sync::OnceLock;

use guest_tests::oracle::{FlowControl, Trace};
use guest_tests::{Guest, Program, Result};

/// A prime, so that samples fall all over the program.
pub const PERIOD: usize = 1009;

pub struct Maze {
    pub program: Program,
    pub trace: &'static Trace,
}

impl Maze {
    pub fn new(guest: &mut Guest) -> Result<Self> {
        static TRACE: OnceLock<Result<Trace>> = OnceLock::new();
        Self::build(guest, "", &TRACE)
    }

    pub fn of_32_bits(guest: &mut Guest) -> Result<Self> {
        static TRACE: OnceLock<Result<Trace>> = OnceLock::new();
        Self::build(guest, "-m32", &TRACE)
    }

    pub fn with_signals(guest: &mut Guest) -> Result<Self> {
        static TRACE: OnceLock<Result<Trace>> = OnceLock::new();
        Self::build(guest, "-DSIGNALS", &TRACE)
    }

    fn build(
        guest: &mut Guest,
        flags: &str,
        trace: &'static OnceLock<Result<Trace>>,
    ) -> Result<Self> {
        let flags = format!("-nostdlib -fno-pie -fno-stack-protector {flags}");
        let program = guest.program("maze.c", &flags)?;
        let trace = trace.get_or_init(|| Trace::of(&program)).as_ref().map_err(Clone::clone)?;
        Ok(Self { program, trace })
    }

    /// The instruction at each multiple of the period.
    pub fn sampled_instructions(&self) -> Vec<u64> {
        self.trace.instructions.iter().copied().skip(PERIOD - 1).step_by(PERIOD).collect()
    }

    /// Passes each taken branch within ring 3 to `change`, and gives the list that it keeps as it
    /// stands at each multiple of the period.
    pub fn sampled_lists<T: Clone>(
        &self,
        change: impl Fn(&mut Vec<T>, FlowControl, (u64, u64)),
    ) -> Vec<Vec<T>> {
        let mut branches = self.trace.branches().peekable();
        let (mut list, mut lists) = (Vec::new(), Vec::new());
        for (retired, &address) in (1..).zip(&self.trace.instructions) {
            if let Some(branch) = branches.next_if(|branch| branch.from == address)
                && branch.taken
                && !branch.enters_kernel
            {
                change(&mut list, branch.flow, (branch.from, branch.to));
            }
            if retired % PERIOD == 0 {
                lists.push(list.clone());
            }
        }
        lists
    }
}

/// Whether a branch is within ring 3. perf shows a hidden kernel address as 0.
pub fn within_user_code(&(from, to): &(u64, u64)) -> bool {
    [from, to].iter().all(|&address| address as i64 > 0)
}
