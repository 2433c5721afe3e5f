//! The branch predictor: gshare for conditional branches, the last target for indirect ones and
//! a stack for returns. Direct and far transfers are never mispredicted.

use crate::cpu::{Branch, BranchKind};
use crate::signal::{Signal, Tally};

const DIRECTIONS: usize = 1 << 14;
/// The outcomes of this many conditional branches go into the index of the next.
const HISTORY_BITS: u32 = 12;
const TARGETS: usize = 1 << 10;
const RETURNS: usize = 16;

/// The states of a two-bit counter.
const WEAKLY_NOT_TAKEN: u8 = 1;
const STRONGLY_TAKEN: u8 = 3;

#[derive(Clone, Debug)]
pub struct Predictor {
    directions: [u8; DIRECTIONS],
    history: usize,
    targets: [u64; TARGETS],
    /// A ring, so that deep calls overwrite the oldest entries.
    returns: [u64; RETURNS],
    top: usize,
}

impl Predictor {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            directions: [WEAKLY_NOT_TAKEN; DIRECTIONS],
            history: 0,
            targets: [0; TARGETS],
            returns: [0; RETURNS],
            top: 0,
        })
    }

    /// Predicts `branch` and learns from it. Returns whether it was mispredicted.
    #[inline]
    pub fn resolve(&mut self, branch: &Branch, tally: &mut Tally) -> bool {
        let (missed, signal) = match branch.kind {
            BranchKind::Conditional => {
                let signals = [Signal::MissedNotTaken, Signal::MissedTaken];
                (self.direction(branch) != branch.taken, signals[usize::from(branch.taken)])
            }
            BranchKind::IndirectJump => (self.target(branch) != branch.to, Signal::MissedJump),
            BranchKind::IndirectCall => {
                self.push_return(branch);
                (self.target(branch) != branch.to, Signal::MissedCall)
            }
            BranchKind::Call => {
                self.push_return(branch);
                return false;
            }
            BranchKind::Return => (self.pop_return() != branch.to, Signal::MissedReturn),
            BranchKind::Jump | BranchKind::Far | BranchKind::Interrupt => return false,
        };
        tally.note_if(missed, signal);
        missed
    }

    #[inline]
    fn direction(&mut self, branch: &Branch) -> bool {
        let state = &mut self.directions[(branch.from as usize ^ self.history) % DIRECTIONS];
        let predicted = *state > WEAKLY_NOT_TAKEN;
        *state = (*state + 2 * u8::from(branch.taken)).saturating_sub(1).min(STRONGLY_TAKEN);
        self.history = (self.history << 1 | usize::from(branch.taken)) % (1 << HISTORY_BITS);
        predicted
    }

    #[inline]
    fn target(&mut self, branch: &Branch) -> u64 {
        std::mem::replace(&mut self.targets[branch.from as usize % TARGETS], branch.to)
    }

    #[inline]
    fn push_return(&mut self, call: &Branch) {
        self.top = self.top.wrapping_add(1);
        self.returns[self.top % RETURNS] = call.from.wrapping_add(call.length.into());
    }

    #[inline]
    fn pop_return(&mut self) -> u64 {
        let address = self.returns[self.top % RETURNS];
        self.top = self.top.wrapping_sub(1);
        address
    }
}
