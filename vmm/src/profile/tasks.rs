//! The command's processes and threads.

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::calls::Stack;
use super::code::{Code, Space};
use super::randomness::Randomness;
use super::sideband::{Record, Task};

#[derive(Default)]
pub struct Process {
    pub space: Space,
    /// No other process has had it, and it changes with the space.
    pub version: u32,
    threads: usize,
}

pub struct Thread {
    pub process: u32,
    pub stack: Stack,
    pub randomness: Randomness,
}

pub struct Tasks {
    pub processes: FxHashMap<u32, Process>,
    pub threads: FxHashMap<u32, Thread>,
    versions: u32,
    rng: Rng,
    /// Where the functions that `--inside` names begin, in any process.
    pub entries: Vec<u64>,
}

impl Tasks {
    pub fn new(rng: Rng) -> Self {
        let (processes, threads, entries) = Default::default();
        Self { processes, threads, versions: 0, rng, entries }
    }

    /// Takes in a record from the ring of a CPU, on which `current` runs.
    pub fn note(&mut self, record: Record, current: &mut Option<u32>, code: &mut Code) {
        match record {
            Record::Runs(task) => *current = Some(task.thread),
            Record::Executes(task) => {
                let before = current.and_then(|thread| self.remove(thread));
                let stack = before.as_ref().map_or_else(Stack::new, |it| it.stack.after_exec());
                let rng = before.map_or_else(|| self.rng.fork(), |thread| thread.randomness.rng);
                self.add(task, stack, rng).randomness.note_exec();
                self.change(task.process).clone_from(&Space::default());
                *current = Some(task.thread);
            }
            Record::Forks { parent, child } => {
                let Some(thread) = self.threads.get_mut(&parent.thread) else { return };
                let (mut stack, rng) = (Stack::new(), thread.randomness.rng.fork());
                if child.process != parent.process {
                    stack = thread.stack.clone();
                    let space = self.processes.get(&parent.process).map(|it| it.space.clone());
                    *self.change(child.process) = space.unwrap_or_default();
                }
                self.add(child, stack, rng);
            }
            Record::Exits(task) => _ = self.remove(task.thread),
            Record::Maps { process, addresses, offset, path } => {
                for entry in code.map(self.change(process), addresses, offset, &path) {
                    if !self.entries.contains(&entry) {
                        self.entries.push(entry);
                    }
                }
            }
        }
    }

    fn change(&mut self, process: u32) -> &mut Space {
        self.versions = self.versions.wrapping_add(1);
        let process = self.processes.entry(process).or_default();
        process.version = self.versions;
        &mut process.space
    }

    fn add(&mut self, Task { process, thread }: Task, stack: Stack, rng: Rng) -> &mut Thread {
        self.processes.entry(process).or_default().threads += 1;
        self.remove(thread);
        let new = Thread { process, stack, randomness: Randomness::new(rng) };
        self.threads.entry(thread).insert_entry(new).into_mut()
    }

    fn remove(&mut self, thread: u32) -> Option<Thread> {
        let thread = self.threads.remove(&thread)?;
        let process = self.processes.get_mut(&thread.process).expect("it has a thread");
        process.threads -= 1;
        if process.threads == 0 {
            self.processes.remove(&thread.process);
        }
        Some(thread)
    }
}
