//! Return compression: the calls that a decoder has also seen.

/// The calls whose returns can be compressed.
const DEPTH: u64 = 64;

/// A ring of return addresses, each with its level.
pub type Calls = [(u64, u64); DEPTH as usize];
pub const NO_CALLS: Calls = [(0, 0); _];

/// That of the innermost call. It is apart from the ring so that it can stay in a register.
#[derive(Clone, Copy, Debug)]
pub struct Level(u64);

impl Level {
    pub const FIRST: Self = Self(1);

    /// Goes to a level that no call in the ring has.
    #[inline]
    pub fn forget(&mut self) {
        self.0 += 2 * DEPTH;
    }

    #[inline]
    pub fn push(&mut self, calls: &mut Calls, address: u64) {
        self.0 += 1;
        calls[(self.0 % DEPTH) as usize] = (address, self.0);
    }

    /// Whether a decoder will know that a return goes to `to`. For one that it will not, perf pops its
    /// stack and libipt does not, so then no older call can be relied on.
    #[inline]
    pub fn pop(&mut self, calls: &Calls, to: u64) -> bool {
        if calls[(self.0 % DEPTH) as usize] != (to, self.0) {
            std::hint::cold_path();
            self.forget();
            return false;
        }
        self.0 -= 1;
        true
    }
}
