//! Why a machine is not running.

use crate::devices::Board;
use crate::host::Control;
use crate::outcome::Outcome;

/// After any but the first it can go on, and the guest cannot tell that it stopped.
#[derive(Debug, PartialEq)]
pub enum Stop {
    Ended(Outcome),
    /// vmm's init has announced itself, and nothing of its command has happened.
    Ready,
    /// [`Control::pause`] was called.
    Paused,
    /// The processor that ran last has met one of a debugger's traps.
    Trapped(softcpu::Stop),
}

impl Stop {
    #[inline]
    pub(super) fn is_due(board: &Board, control: &Control) -> bool {
        board.is_stopping() || control.stopping() || control.pausing()
    }

    /// Takes what the board or the host has asked for, as an error.
    #[inline]
    pub(super) fn take(board: &mut Board, control: &Control) -> Result<(), Self> {
        if !Self::is_due(board, control) {
            Ok(())
        } else if let Some(outcome) = board.take_outcome().or_else(|| control.take_outcome()) {
            Err(Self::Ended(outcome))
        } else if board.take_ready() {
            Err(Self::Ready)
        } else if control.take_pause() {
            Err(Self::Paused)
        } else {
            Ok(())
        }
    }
}
