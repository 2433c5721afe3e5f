//! The branch predictor: gshare for conditional branches, the last target for indirect ones and
//! a stack for returns. Direct and far transfers are never mispredicted.

use crate::cpu::{Branch, BranchKind};
use crate::signal::{Signal, Tally};

const DIRECTIONS: usize = 1 << 14;
/// The outcomes of this many conditional branches go into the index of the next.
const HISTORY_BITS: u32 = 12;
const TARGETS: usize = 1 << 10;
const RETURNS: usize = 16;

/// Where a two-bit counter goes from states 0 to 3, a digit each from the right: first when its
/// branch falls through, and then when it is taken. A shift is quicker than a table in memory.
const NEXT_STATE: u32 = 0x3321_2100;
const WEAKLY_NOT_TAKEN: u8 = 1;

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

    /// Out of line, so that the compiler can keep the history in a register.
    #[inline(never)]
    pub fn resolve_all(
        &mut self,
        branches: impl Iterator<Item = Branch>,
        tallies: &mut [Tally; 2],
    ) {
        for branch in branches {
            self.resolve(&branch, tallies);
        }
    }

    /// Predicts `branch` and learns from it. Returns whether it was mispredicted.
    #[inline(always)]
    pub fn resolve(&mut self, branch: &Branch, tallies: &mut [Tally; 2]) -> bool {
        // Most branches are conditional, and should not wait for a jump table.
        if branch.kind == BranchKind::Conditional {
            let missed = self.direction(branch) != branch.taken;
            let signal = if branch.taken { Signal::MissedTaken } else { Signal::MissedNotTaken };
            if missed {
                tallies[usize::from(branch.from_user)].note(signal);
            }
            return missed;
        }
        std::hint::cold_path();
        let missed = match branch.kind {
            BranchKind::IndirectJump => self.target(branch) != branch.to,
            BranchKind::IndirectCall => {
                self.push_return(branch);
                self.target(branch) != branch.to
            }
            BranchKind::Call => {
                self.push_return(branch);
                false
            }
            BranchKind::Return => self.pop_return() != branch.to,
            _ => false,
        };
        if missed {
            tallies[usize::from(branch.from_user)].note(match branch.kind {
                BranchKind::IndirectJump => Signal::MissedJump,
                BranchKind::IndirectCall => Signal::MissedCall,
                _ => Signal::MissedReturn,
            });
        }
        missed
    }

    #[inline]
    fn direction(&mut self, branch: &Branch) -> bool {
        let state = &mut self.directions[(branch.from as usize ^ self.history) % DIRECTIONS];
        let predicted = *state > WEAKLY_NOT_TAKEN;
        *state =
            NEXT_STATE.wrapping_shr(16 * u32::from(branch.taken) + 4 * u32::from(*state)) as u8 % 4;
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
