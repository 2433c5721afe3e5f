//! Keeping skipped idle time from burning a core for nothing.
//!
//! A guest that sleeps for ever still has its kernel's periodic timers, so there is always a next
//! one to skip to. Once many have passed with no user instruction, the host rests between them,
//! and ever longer, since a long sleep looks the same. The guest's clock reads the same either way.

use std::time::{Duration, Instant};

/// The idle spells in a row that are skipped at full speed. Debian's kernels take hours over them.
const FREE_SPELLS: u32 = 50_000;
/// After that, the host works for this long at a time,
const WORK: Duration = Duration::from_millis(2);
/// and rests this much longer for each such number of spells, up to a limit.
const REST_STEP: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Pace {
    /// Since the last user instruction.
    spells: u32,
    /// When the last rest ended, and the idle time that has been skipped since.
    working: Option<(Instant, Duration)>,
}

impl Pace {
    #[inline]
    pub fn note_progress(&mut self) {
        self.spells = 0;
    }

    /// How long to rest before skipping a spell of this length. The rests never add up to more
    /// than the spells, so skipping is never slower than waiting.
    pub fn rest_before(&mut self, spell: Duration) -> Option<Duration> {
        self.spells = self.spells.saturating_add(1);
        if self.spells <= FREE_SPELLS {
            self.working = None;
            return None;
        }
        let (since, skipped) = self.working.get_or_insert_with(|| (Instant::now(), Duration::ZERO));
        *skipped = skipped.saturating_add(spell);
        let rest = (REST_STEP * (self.spells / FREE_SPELLS)).min(LONGEST_REST).min(*skipped);
        let rest = (since.elapsed() >= WORK).then_some(rest)?;
        self.working = None;
        Some(rest)
    }
}
