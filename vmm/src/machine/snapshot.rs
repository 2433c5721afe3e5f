//! Saving a machine, and going on from there in another process.
//!
//! A snapshot holds no host descriptor and no host code. That limits it to a machine that has not
//! yet heard from the host or counted anything, as one has not at [`Stop::Ready`].
//!
//! [`Stop::Ready`]: crate::engine::Stop::Ready

use serde::{Deserialize, Serialize};

use super::Machine;
use crate::devices::SavedBoard;
use crate::engine::processor::{self, Processor};
use crate::engine::soft;
use crate::trace::Timeline;

/// All of a machine but its RAM and its [`Config`](super::Config).
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    soft: soft::Saved,
    processors: Vec<processor::Saved>,
    board: SavedBoard,
    /// Those that its timeline has been told to keep.
    events: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unsavable {
    #[error("the guest has already used its PMU")]
    Pmu,
    #[error("too much has passed through the console")]
    Console,
}

impl Machine {
    pub fn save(&self) -> Result<Snapshot, Unsavable> {
        let events = self.timeline.as_ref().map(Timeline::take_events).unwrap_or_default();
        let processors = self.processors.iter().map(Processor::save).collect::<Option<_>>();
        Ok(Snapshot {
            soft: self.soft.save(self.processors.len()),
            processors: processors.ok_or(Unsavable::Pmu)?,
            board: self.board().save().ok_or(Unsavable::Console)?,
            events,
        })
    }

    /// For a machine that has never run, with the same configuration and RAM as the saved one.
    pub fn restore(&mut self, Snapshot { soft, processors, board, events }: Snapshot) {
        self.soft.restore(&soft);
        self.restored_instructions = soft.instructions;
        self.processors.iter_mut().zip(processors).for_each(|(it, saved)| it.restore(saved));
        self.board().restore(board);
        self.timeline.iter().for_each(|timeline| timeline.repeat(&events));
        self.plug_the_rest();
    }
}
