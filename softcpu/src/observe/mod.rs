//! Showing each instruction that retires to a model of time, which may end the run at any of them.
//!
//! Translated code runs ahead of the observer, and records its blocks and accesses. If the run
//! should have ended within that stay, the stay is undone and run again as far as that. So what the
//! observer sees, and where the run ends, do not depend on what is translated.

mod footprints;
mod run;
mod shape;
mod shapes;

pub(crate) use footprints::Footprints;
pub use footprints::{Footprint, Trail};
pub use shape::{Class, Shape};
pub(crate) use shapes::{Piece, Shapes};

use crate::memory::Tlb;
use crate::privilege::Privilege;
use crate::retired::Access;

pub trait Observer {
    /// Returns after how many of these instructions the run must end, if it must. That is at least
    /// one, unless there are none.
    fn observe(&mut self, stretch: Stretch) -> Option<usize>;

    /// Whether it could end the run before the run's own limits do.
    fn may_end_run(&self) -> bool {
        true
    }
}

/// Instructions that have retired one after another, in one ring.
pub struct Stretch<'a> {
    pub user: bool,
    /// An interrupt or exception was delivered before them.
    pub delivered: bool,
    /// The one instruction is a REP string that has done some iterations, and not retired.
    pub unfinished: bool,
    pub code: Code<'a>,
    /// Each instruction that [reaches memory](Shape::reaches_memory) has at least one.
    pub accesses: &'a [Access],
    /// The linear address of the instruction after them.
    pub next: u64,
}

/// Instructions that follow one another in memory. Only the last can be a branch.
#[derive(Clone, Copy)]
pub struct Straight<'a> {
    pub linear: u64,
    pub physical: u64,
    pub shapes: &'a [Shape],
}

/// The instructions of a stretch.
pub struct Code<'a>(Source<'a>);

enum Source<'a> {
    Stepped(Option<Straight<'a>>),
    Translated {
        pieces: std::slice::Iter<'a, Piece>,
        /// The last piece may have been left early.
        instructions: usize,
        shapes: &'a Shapes,
        tlb: &'a Tlb,
        privilege: Privilege,
    },
}

impl<'a> Code<'a> {
    pub fn single(straight: Straight<'a>) -> Self {
        Self(Source::Stepped(Some(straight)))
    }
}

impl<'a> Iterator for Code<'a> {
    type Item = Straight<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Straight<'a>> {
        match &mut self.0 {
            Source::Stepped(straight) => straight.take(),
            Source::Translated { instructions: 0, .. } => None,
            Source::Translated { pieces, instructions, shapes: all, tlb, privilege } => {
                let piece = *pieces.next()?;
                let shapes = all.of(piece);
                let shapes = &shapes[..shapes.len().min(*instructions)];
                *instructions -= shapes.len();
                let linear = tlb.base(piece.page(), *privilege) + piece.offset();
                let physical = all.frame(piece.page()) + piece.offset();
                Some(Straight { linear: linear.0, physical: physical.0, shapes })
            }
        }
    }
}
