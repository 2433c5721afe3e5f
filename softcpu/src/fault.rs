//! Why an instruction did not retire.

use x86::PageFault;

/// An instruction does what can fault first, so a fault leaves the registers as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    DivideError,
    /// The #DB for touching a debug register while DR7.GD is set.
    GeneralDetect,
    BoundRange,
    InvalidOpcode,
    /// The #UD for an instruction that other processors have.
    MissingExtension,
    DeviceNotAvailable,
    Double,
    InvalidTss(u16),
    SegmentNotPresent(u16),
    Stack(u16),
    GeneralProtection(u16),
    /// The address is in `Flight::fault_address` until delivery moves it to CR2.
    Page(PageFault),
    X87,
    AlignmentCheck,
    Simd,
    /// #SS(0) or #GP(0), by the instruction's segment.
    NonCanonical,
    /// The instruction would overwrite decoded code or take long, so it must run by itself.
    Retry,
    /// The instruction starts again once the embedder has answered this core's request.
    Wait,
    /// A REP string instruction has made progress, and lets the run loop have a turn.
    Unfinished,
    /// It has not begun, since the embedder wants to hear of it first.
    LongString,
    /// A nested guest exits instead, for the cause in `Flight::exit`.
    VmExit,
    Unimplemented,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Fault>;

/// #GP(0).
pub(crate) const GP: Fault = Fault::GeneralProtection(0);

/// Raises `fault` unless `condition` holds.
#[inline(always)]
pub(crate) fn require(condition: bool, fault: Fault) -> Result {
    if condition { Ok(()) } else { Err(fault) }
}
