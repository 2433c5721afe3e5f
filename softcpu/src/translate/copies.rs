//! The guest's vector registers, of which a region keeps copies in the host's.
//!
//! A copy is loaded at its first use, and written back when it is displaced or the region is left.
//! A loop within one region keeps its copies from lap to lap.
//!
//! Intel processors stall on legacy SSE while the upper half of any YMM register is in use (Intel's
//! optimization manual, "Mixing AVX Code with SSE Code"). None is in use between regions or in Rust
//! code. Within a region, [`Builder::narrow_vectors`] comes between 256-bit and legacy code.

use super::builder::Builder;
use super::exits::Cold;
use super::item::Item;
use super::layout::{self, SCRATCH_VECTOR, VECTOR_READY, ready};
use super::operands::registers;
use super::section::Condition;

/// The host registers for copies. XMM0 is kept for the guest's, which some instructions imply. The
/// last is also the scratch register.
pub(super) const COPIES: u8 = SCRATCH_VECTOR + 1;

/// A part of a YMM register.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    #[default]
    None,
    Lower,
    Whole,
}

/// What one host register holds.
#[derive(Clone, Copy, Default)]
struct Held {
    guest: u8,
    valid: Part,
    /// The part that the core lacks.
    dirty: Part,
}

impl Held {
    fn is_of(self, guest: u8) -> bool {
        self.valid != Part::None && self.guest == guest
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Vectors {
    /// The bits of `Frame::vector_ready` that the region has seen to.
    ready: u8,
    /// The host has run 256-bit code since its last VZEROUPPER. If not, its upper halves are zero.
    pub wide: bool,
    held: [Held; COPIES as usize],
}

impl Vectors {
    pub fn are_ready(&self) -> bool {
        self.ready != 0
    }

    pub fn are_as_ready_as(&self, other: &Self) -> bool {
        self.ready & other.ready == other.ready
    }

    /// Call where paths meet: an upper half that is zero on this one need not be on another.
    pub fn allow_for_upper_halves(&mut self) {
        self.wide |= self.held.iter().any(|held| held.valid == Part::Whole);
    }

    /// A host register with no copy in it, for this guest register.
    fn vacancy(&self, guest: u8, taken: u16) -> Option<u8> {
        let is_vacant =
            |&host: &u8| self.held[usize::from(host)].valid == Part::None && taken >> host & 1 == 0;
        if guest == 0 { Some(0) } else { (1..COPIES).find(is_vacant) }
    }

    fn host_of(&self, guest: u8) -> Option<u8> {
        (0..COPIES).find(|&host| self.held[usize::from(host)].is_of(guest))
    }

    pub fn note_written(&mut self, host: u8, part: Part) {
        let held = &mut self.held[usize::from(host)];
        (held.valid, held.dirty) = (held.valid.max(part), held.dirty.max(part));
    }
}

/// The operands that are vector registers, with their numbers.
pub(super) fn vector_registers(item: &Item) -> impl Iterator<Item = (u32, u8)> {
    registers(&item.instruction)
        .filter(|(_, register)| register.is_vector_register())
        .map(|(operand, register)| (operand, register.number() as u8))
}

impl Builder {
    /// Bails out unless SSE, and AVX if it is wanted, can run on the host's unit. Uses R11.
    pub fn ready_vectors(&mut self, avx: bool) {
        let wanted = if avx { ready::AVX } else { ready::SSE };
        if self.vectors.ready & wanted == 0 {
            self.clobber_flags();
            let resume = self.code.here();
            let routine =
                self.routines.ready_vectors[usize::from(self.variant.has_unmasked_simd())];
            emit!(self.code ; test BYTE [BYTE r15 + VECTOR_READY], wanted as i8);
            self.branch_to_cold(Condition::E, Cold::Unit { routine, resume, start: self.start });
            self.vectors.ready |= wanted | ready::SSE;
        }
    }

    /// The host register for a guest register, with that part of it loaded. It displaces none of
    /// the set `taken`, and otherwise the copy that `following` can do longest without.
    pub fn copy_of(&mut self, guest: u8, part: Part, taken: u16, following: &[Item]) -> u8 {
        let host = self.vectors.host_of(guest).unwrap_or_else(|| {
            let host = self.vectors.vacancy(guest, taken).unwrap_or_else(|| {
                let idleness = |&host: &u8| {
                    let held = self.vectors.held[usize::from(host)];
                    let uses = |item| vector_registers(item).any(|(_, used)| used == held.guest);
                    (
                        following.iter().position(uses).unwrap_or(usize::MAX),
                        held.dirty == Part::None,
                    )
                };
                let others = (1..COPIES).filter(|host| taken >> host & 1 == 0);
                others.max_by_key(idleness).expect("an instruction has few operands")
            });
            self.keeping_scratch(|builder| builder.write_back(host));
            self.vectors.held[usize::from(host)] = Held { guest, ..Held::default() };
            host
        });
        self.keeping_scratch(|builder| builder.fill(host, part));
        host
    }

    /// Call before a fixed sequence uses this host register.
    pub fn vacate(&mut self, host: u8) {
        self.write_back(host);
        self.vectors.held[usize::from(host)] = Held::default();
    }

    fn fill(&mut self, host: u8, part: Part) {
        let Vectors { held, wide, .. } = &mut self.vectors;
        let held = &mut held[usize::from(host)];
        if part <= held.valid {
            return;
        }
        let at = layout::xmm(held.guest);
        *wide |= part == Part::Whole;
        match (std::mem::replace(&mut held.valid, part), part) {
            (Part::Lower, _) => {
                emit!(self.code ; vinsertf128 Ry(host), Ry(host), [r15 + at + 16], 1)
            }
            (_, Part::Whole) => emit!(self.code ; vmovdqu Ry(host), [r15 + at]),
            _ if *wide => emit!(self.code ; vmovdqa Rx(host), [r15 + at]),
            _ => emit!(self.code ; movdqa Rx(host), [r15 + at]),
        }
    }

    fn write_back(&mut self, host: u8) {
        let Vectors { held, wide, .. } = &mut self.vectors;
        let held = &mut held[usize::from(host)];
        let at = layout::xmm(held.guest);
        *wide |= held.dirty == Part::Whole;
        match std::mem::take(&mut held.dirty) {
            Part::None => {}
            Part::Whole => emit!(self.code ; vmovdqu [r15 + at], Ry(host)),
            Part::Lower if *wide => emit!(self.code ; vmovdqa [r15 + at], Rx(host)),
            Part::Lower => emit!(self.code ; movdqa [r15 + at], Rx(host)),
        }
    }

    /// Lets legacy SSE run without a stall.
    pub fn narrow_vectors(&mut self) {
        if !self.vectors.wide {
            return;
        }
        for host in 0..COPIES {
            if self.vectors.held[usize::from(host)].dirty == Part::Whole {
                self.write_back(host);
            }
        }
        self.vectors.held.iter_mut().for_each(|held| held.valid = held.valid.min(Part::Lower));
        self.vectors.wide = false;
        emit!(self.code ; vzeroupper);
    }

    /// Leaves the core and the host as code outside the region expects them. Keeps the flags and
    /// the general registers.
    pub fn release_vectors(&mut self) {
        if self.vectors.are_ready() {
            (0..COPIES).for_each(|host| self.write_back(host));
            self.narrow_vectors();
            self.vectors = Vectors::default();
        }
    }

    /// The guest's VZEROUPPER.
    pub fn zero_upper_halves(&mut self) {
        self.ready_vectors(true);
        self.vacate(SCRATCH_VECTOR);
        for held in self.vectors.held.iter_mut().filter(|held| held.valid != Part::None) {
            (held.valid, held.dirty) = (Part::Whole, held.dirty.min(Part::Lower));
        }
        self.vectors.wide = false;
        emit!(self.code ; vzeroupper ; vpxor xmm14, xmm14, xmm14);
        (0..16).for_each(|guest| emit!(self.code ; vmovdqa [r15 + layout::xmm(guest) + 16], xmm14));
    }

    /// Makes the host's registers hold what `target` says, and the core all the rest.
    pub fn rearrange_vectors(&mut self, target: &Vectors) {
        for (host, wanted) in (0..).zip(target.held) {
            let held = self.vectors.held[usize::from(host)];
            let stays = wanted.is_of(held.guest);
            if !stays || held.dirty > wanted.dirty {
                self.write_back(host);
            }
            if !stays {
                self.vectors.held[usize::from(host)] =
                    Held { guest: wanted.guest, ..Held::default() };
            }
        }
        (0..).zip(target.held).for_each(|(host, wanted)| self.fill(host, wanted.valid));
        if !target.wide {
            self.narrow_vectors();
        }
        self.vectors = *target;
    }
}
