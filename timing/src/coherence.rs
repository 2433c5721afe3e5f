//! Lines that another processor has modified.
//!
//! Processors take turns, so a line that two of them keep writing changes hands once in a turn, where
//! on silicon it would never rest. So one that takes over a line goes on losing it, for as long as the
//! other had just been writing it.

const LINES: usize = 1 << 14;
const CONTESTS: usize = 64;
/// In cycles. Writes that are older are not taken for concurrent, and no contest lasts longer.
const RECENT: u64 = 400_000;

#[derive(Clone, Copy, Default)]
struct Modified {
    line: u64,
    /// A bit for each processor whose copy is out of date.
    stale: u64,
    /// When the last writer began to write it, and when it last did.
    first: u64,
    last: u64,
}

/// A line that one processor keeps losing.
#[derive(Clone, Copy, Default)]
struct Contest {
    line: u64,
    next_loss: u64,
    end: u64,
}

/// What an access finds.
pub struct Lookup {
    /// Another processor has written the line since this one last had it.
    pub is_stale: bool,
    /// It is in that one's own caches.
    pub is_modified: bool,
}

pub struct Directory {
    lines: Box<[Modified]>,
    contests: Vec<[Contest; CONTESTS]>,
    /// In slots, as all times are.
    recent: u64,
    /// For how long a processor keeps a contested line.
    tenure: u64,
}

impl Directory {
    pub fn new(processors: usize, width: u64, transfer: u64) -> Self {
        Self {
            lines: vec![Modified { line: u64::MAX, ..Modified::default() }; LINES].into(),
            contests: vec![[Contest::default(); _]; processors],
            recent: RECENT * width,
            tenure: transfer * width / 8,
        }
    }

    /// For an access at this time of the machine clock.
    #[inline(always)]
    pub fn look_up(&mut self, processor: usize, line: u64, writes: bool, now: u64) -> Lookup {
        let (modified, own) = (&mut self.lines[line as usize % LINES], 1 << processor);
        let contest = &mut self.contests[processor][line as usize % CONTESTS];
        let is_known = modified.line == line;
        let is_recent = is_known && now.abs_diff(modified.last) < self.recent;
        let is_stale = is_known && modified.stale & own != 0;
        if is_stale {
            modified.stale &= !own;
            let span = modified.last.saturating_sub(modified.first).min(self.recent);
            *contest = Contest {
                line,
                next_loss: now,
                end: now.saturating_add(if is_recent { span } else { 0 }),
            };
        }
        let loses = contest.line == line && (contest.next_loss..contest.end).contains(&now);
        if is_stale || loses {
            contest.next_loss = now.saturating_add(self.tenure);
        }
        if writes {
            let first = if is_recent && !is_stale { modified.first } else { now };
            *modified = Modified { line, stale: !own, first, last: now };
        }
        // A line that was written long ago has left the writer's own caches.
        Lookup { is_stale, is_modified: is_stale && is_recent || loses }
    }
}
