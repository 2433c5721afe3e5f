//! The ways into and out of a region, and the code that lies off its main path.
//!
//! A jump from another page has the linear address that it wants in R11, and the region's *far
//! entry* checks that its page is bound there. So no link needs undoing when a mapping changes.

use x86::PAGE_SIZE;

use super::builder::{Builder, Point};
use super::copies::Vectors;
use super::flags::{Flags, Recipe};
use super::item::{Fate, Item, Successor};
use super::layout::{MISS_SIZE, R11, WIDE_MISS};
use super::memory::Demand;
use super::plan::End;
use super::section::{Condition, Site};
use super::stack::Pushes;
use super::stop::{Reason, Stop};
use super::tally::{Progress, Reserve};

/// Code that seldom runs, which a jump from the main path leads to. Those with a `resume` go back
/// there or bail out.
#[derive(Clone, Copy)]
pub(super) enum Cold {
    Bail(Point),
    Spent {
        offset: u64,
        flags: Flags,
    },
    /// Makes an access possible, which lies at this distance from RAX and R11.
    Miss {
        demand: Demand,
        distance: i32,
        pushes: Pushes,
        resume: usize,
        start: Point,
    },
    /// Calls a routine that makes the x87, or SSE and AVX, ready.
    Unit {
        routine: usize,
        resume: usize,
        start: Point,
    },
    /// R11 is not in the ring's usual half of the addresses, and may be in neither.
    Canonical {
        resume: usize,
        start: Point,
    },
    /// R11 is not the first choice of its pair among the targets.
    Target {
        resume: usize,
    },
    /// A return to R11 that the shadow stack did not expect. It pops so many bytes.
    Return {
        bytes: i32,
        length: u8,
        start: Point,
        progress: Progress,
    },
    Stop {
        reason: Reason,
        offset: u64,
    },
}

/// The start of a loop's second copy, and what the host holds there.
#[derive(Clone, Copy)]
pub(super) struct Lap {
    code: usize,
    /// Without one, the flags are in the frame unless they are dead.
    recipe: Option<Recipe>,
    ignores_flags: bool,
    vectors: Vectors,
}

/// Where a direct jump or call goes.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Lap(Lap),
    /// These two have an offset from the start of this page.
    Near(u64, Successor),
    Far(u64),
}

impl Destination {
    pub fn needs_saved_flags(&self) -> bool {
        match self {
            Self::Lap(lap) => lap.recipe.is_none() && !lap.ignores_flags,
            Self::Near(_, successor) => !successor.ignores_flags,
            Self::Far(_) => true,
        }
    }
}

/// How control passes to another region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transfer {
    Jump(Condition),
    /// By a host call, so that the host predicts the guest's return.
    Call,
}

impl Builder {
    /// Has these jumps lead to cold code.
    pub fn defer(&mut self, sites: [Site; 2], cold: Cold) {
        self.cold.push((sites, cold, self.vectors));
    }

    pub fn branch_to_cold(&mut self, condition: Condition, cold: Cold) {
        let site = self.code.jump(condition);
        self.defer([site; 2], cold);
    }

    /// A branch to cold code that may come back to just after it, or bail out.
    pub fn detour(&mut self, condition: Condition, cold: impl FnOnce(usize, Point) -> Cold) {
        let site = self.code.jump(condition);
        self.defer([site; 2], cold(site.0, self.start));
    }

    /// Leaves the current instruction to the interpreter. It must have changed nothing so far.
    pub fn bail_if(&mut self, condition: Condition) {
        self.branch_to_cold(condition, Cold::Bail(self.start));
    }

    fn bail(&mut self, Point { offset, progress, flags }: Point) {
        self.flags = flags;
        self.save_flags();
        self.release_vectors();
        self.keep_records(progress);
        self.stop(Reason::Bailed(progress.counts), offset);
    }

    fn stop(&mut self, reason: Reason, offset: u64) {
        self.code.call_to(self.routines.stop);
        let stop = Stop { reason, page: self.region.page, offset: offset as u16 };
        self.code.ops.extend(stop.to_bytes());
    }

    pub fn far_entry(&mut self) {
        let (offset, block) = (self.region.offset, self.region.block as u32);
        let base = self.page_base();
        emit!(self.code ; lea rax, [r11 - offset as i32] ; cmp rax, [r15 + base]);
        self.branch_to_cold(Condition::NE, Cold::Stop { reason: Reason::Missed(block), offset });
    }

    /// The tally must have been charged, and no flag be in the host's.
    pub fn begin_lap(&mut self, item: &Item) {
        (self.shared, self.trodden, self.x87_ready) = (None, None, false);
        self.vectors.allow_for_upper_halves();
        self.lap = Some(Lap {
            code: self.code.here(),
            recipe: self.flags.recipe(),
            ignores_flags: item.fate == Fate::Dead,
            vectors: self.vectors,
        });
    }

    /// Ends a region whose last instruction does not leave it.
    pub fn fall_out(&mut self, last: &Item, end: End) {
        let offset = last.instruction.next_ip();
        match end {
            End::Region => self.leave_to(offset, last.next),
            End::Interpreter => {
                self.bail(Point { offset, progress: self.progress, flags: self.flags });
            }
        }
    }

    /// What a jump to this offset from the start of the page leads to, given these flags.
    pub fn destination(&self, offset: u64, successor: Successor, flags: Flags) -> Destination {
        let suits = |lap: &Lap| {
            self.vectors.are_as_ready_as(&lap.vectors)
                && (lap.recipe.is_none() || lap.recipe == flags.recipe())
        };
        match self.lap.filter(suits) {
            _ if offset != self.region.offset => self.other_region(offset, successor),
            Some(lap) => Destination::Lap(lap),
            None => {
                let entry = Some(self.near_entry as u32);
                Destination::Near(offset, Successor { entry, ..successor })
            }
        }
    }

    pub fn other_region(&self, offset: u64, successor: Successor) -> Destination {
        if offset < PAGE_SIZE {
            Destination::Near(offset, successor)
        } else {
            Destination::Far(offset)
        }
    }

    /// Does all that a destination needs but for saving the flags, and keeps the host's unless
    /// something is traced.
    pub fn prepare(&mut self, destination: &Destination, reserve: Reserve) {
        match destination {
            Destination::Lap(lap) => self.rearrange_vectors(&lap.vectors),
            _ => self.release_vectors(),
        }
        self.charge(reserve);
    }

    /// R11 must have the address of a far one.
    pub fn depart(&mut self, destination: &Destination, transfer: Transfer) {
        let site = self.keeping_scratch(|builder| match transfer {
            Transfer::Jump(condition) => builder.code.jump(condition),
            Transfer::Call => builder.code.call(),
        });
        let (reason, offset) = match *destination {
            Destination::Lap(lap) => return self.code.aim(site, lap.code),
            Destination::Near(_, Successor { entry: Some(entry), .. }) => {
                return self.code.aim(site, entry as usize);
            }
            Destination::Near(offset, _) => (Reason::Unlinked(site.0 as u32), offset),
            Destination::Far(_) => (Reason::UnlinkedFar(site.0 as u32), 0),
        };
        self.defer([site; 2], Cold::Stop { reason, offset });
    }

    /// Goes on at an offset from the start of this page.
    pub fn leave_to(&mut self, offset: u64, successor: Successor) {
        let destination = self.destination(offset, successor, self.flags);
        if destination.needs_saved_flags() {
            self.save_flags();
        }
        self.prepare(&destination, Reserve::Keep);
        if let Destination::Far(offset) = destination {
            self.address_in_page(R11, offset);
        }
        self.depart(&destination, Transfer::Jump(Condition::ALWAYS));
    }

    /// Emits the side exits after the main path, and then the cold code.
    pub fn finish(&mut self) {
        self.side_exits.sort_by(|(_, one), (_, other)| one.share().total_cmp(&other.share()));
        self.emit_side_exits(f32::MIN_POSITIVE);
        std::mem::swap(&mut self.code, &mut self.other_code);
        self.emit_side_exits(0.0);
        while let Some((sites, cold, vectors)) = self.cold.pop() {
            self.vectors = vectors;
            sites.into_iter().for_each(|site| self.aim(site, self.code.here()));
            self.emit_cold(cold);
        }
        std::mem::swap(&mut self.code, &mut self.other_code);
    }

    fn emit_side_exits(&mut self, least_share: f32) {
        while let Some((site, edge)) =
            self.side_exits.pop_if(|(_, edge)| edge.share() >= least_share)
        {
            self.aim(site, self.code.here());
            self.leave_by(edge);
        }
    }

    fn emit_cold(&mut self, cold: Cold) {
        match cold {
            Cold::Bail(start) => self.bail(start),
            Cold::Spent { offset, flags } => {
                self.flags = flags;
                self.save_flags();
                self.release_vectors();
                self.stop(Reason::Spent, offset);
            }
            Cold::Miss { demand, distance, pushes, resume, start } => {
                self.reach(demand, distance, pushes, resume);
                self.bail(start);
            }
            Cold::Unit { routine, resume, start } => {
                let width = if self.vectors.wide { WIDE_MISS } else { 0 };
                emit!(self.code ; mov BYTE [BYTE r15 + MISS_SIZE], width as i8);
                self.code.call_to(routine);
                self.code.jump_to(Condition::E, resume);
                self.bail(start);
            }
            Cold::Canonical { resume, start } => {
                self.test_canonical();
                self.code.jump_to(Condition::BE, resume);
                self.bail(start);
            }
            Cold::Target { resume } => {
                self.code.call_to(self.routines.target_miss);
                self.code.jump_to(Condition::ALWAYS, resume);
            }
            Cold::Return { bytes, length, start, progress } => {
                self.test_canonical();
                self.branch_to_cold(Condition::A, Cold::Bail(start));
                self.progress = progress;
                self.finish_return(bytes, start.offset, length, Reserve::Keep);
                self.code.jump_to(Condition::ALWAYS, self.routines.lost_return);
            }
            Cold::Stop { reason, offset } => self.stop(reason, offset),
        }
    }
}
