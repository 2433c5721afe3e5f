//! The branch predictor, of the kind that Seznec and Michaud call TAGE.
//!
//! A branch is looked up by its address alone, and by its address with a short and a long history of
//! taken branches. The longest match predicts. Only a misprediction makes a longer entry, so most
//! branches never need one. Returns have a stack, and direct jumps and calls are never mispredicted.

use softcpu::BranchKind;
use vpmu::modelled::Signal;

const ADDRESSES: usize = 1 << 15;
const ENTRIES: usize = 1 << 13;
/// Each taken branch moves the history up by so many bits.
const HISTORY_STEP: u32 = 2;
/// How many taken branches each table sees.
const LENGTHS: [u32; 2] = [8, 32];
const RETURNS: usize = 32;
/// In the stack of returns, a call that the model has not seen. Its return is taken to be predicted.
const UNKNOWN: u64 = u64::MAX;
const SURE: u8 = 3;

#[derive(Clone, Copy, Default)]
struct Entry {
    tag: u16,
    /// A hash of where the branch went.
    outcome: u8,
    confidence: u8,
}

impl Entry {
    /// Returns whether it was wrong.
    #[inline(always)]
    fn learn(&mut self, outcome: u8) -> bool {
        let is_wrong = self.outcome != outcome;
        match self.confidence {
            _ if !is_wrong => self.confidence = SURE.min(self.confidence + 1),
            0 => self.outcome = outcome,
            _ => self.confidence -= 1,
        }
        is_wrong
    }
}

pub struct Predictor {
    /// The tag tells whether the branch has entries with a history.
    by_address: [Entry; ADDRESSES],
    by_history: [[Entry; ENTRIES]; LENGTHS.len()],
    history: u64,
    /// A ring, so that deep calls overwrite the oldest entries.
    returns: [u64; RETURNS],
    top: usize,
}

#[inline(always)]
fn hash(value: u64) -> u64 {
    value.wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Predictor {
    pub fn new() -> Self {
        let entry = Entry::default();
        Self {
            by_address: [entry; _],
            by_history: [[entry; _]; _],
            history: 0,
            returns: [0; _],
            top: 0,
        }
    }

    pub fn forget_returns(&mut self) {
        self.returns = [UNKNOWN; _];
    }

    /// Predicts the branch that ends at `end`, and learns that it went to `to`. Returns the signal
    /// of a misprediction.
    #[inline(always)]
    pub fn resolve(&mut self, kind: BranchKind, end: u64, to: u64) -> Option<Signal> {
        let (is_taken, target) = (to != end, hash(to));
        let missed = if kind == BranchKind::Conditional {
            let signal = if is_taken { Signal::MissedTaken } else { Signal::MissedNotTaken };
            self.misses(end, is_taken.into()).then_some(signal)
        } else {
            self.resolve_unconditional(kind, end, to, (target >> 56) as u8)
        };
        if is_taken {
            self.history = self.history << HISTORY_STEP ^ (target ^ hash(end << 1)) >> 58;
        }
        missed
    }

    #[inline(always)]
    fn resolve_unconditional(
        &mut self,
        kind: BranchKind,
        end: u64,
        to: u64,
        outcome: u8,
    ) -> Option<Signal> {
        if matches!(kind, BranchKind::Call | BranchKind::IndirectCall) {
            self.top = self.top.wrapping_add(1);
            self.returns[self.top % RETURNS] = end;
        }
        match kind {
            BranchKind::IndirectJump => self.misses(end, outcome).then_some(Signal::MissedJump),
            BranchKind::IndirectCall => self.misses(end, outcome).then_some(Signal::MissedCall),
            BranchKind::Return => {
                let expected = self.returns[self.top % RETURNS];
                self.top = self.top.wrapping_sub(1);
                (expected != to && expected != UNKNOWN).then_some(Signal::MissedReturn)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn misses(&mut self, address: u64, outcome: u8) -> bool {
        let own = &mut self.by_address[(hash(address) >> 40) as usize % ADDRESSES];
        if own.tag == 0 && own.outcome == outcome {
            own.confidence = SURE.min(own.confidence + 1);
            return false;
        }
        own.tag = 1;
        let places = LENGTHS.map(|length| {
            let history = self.history << (u64::BITS - HISTORY_STEP * length);
            let mixed = hash(address ^ history ^ history >> 29);
            ((mixed >> 51) as usize % ENTRIES, (mixed >> 32) as u16 | 1)
        });
        let [short, long] = &mut self.by_history;
        let [(short, short_tag), (long, long_tag)] =
            [(&mut short[places[0].0], places[0].1), (&mut long[places[1].0], places[1].1)];
        let (is_wrong, longer, tag) = if long.tag == long_tag {
            return long.learn(outcome);
        } else if short.tag == short_tag {
            (short.learn(outcome), long, long_tag)
        } else {
            (own.learn(outcome), short, short_tag)
        };
        // An entry that is of use makes way only by degrees.
        match longer.confidence {
            _ if !is_wrong => {}
            0 => *longer = Entry { tag, outcome, confidence: 0 },
            _ => longer.confidence -= 1,
        }
        is_wrong
    }
}
