//! The inline TLB check, which turns a guest address into a host one.
//!
//! A check leaves the host address of a page in R11, and the offset in RAX. While both stay, an
//! access near the first *shares* the check, and only compares the offset.
//!
//! An access that fails either way calls `Routines::reach`, which vouches for its own bytes alone.
//! It comes back with -1 for an offset, so that no other access can share them. For a load or a run
//! of pushes across two frames, they are a copy in `Frame::bounce`.

use std::mem::offset_of;

use x86::PAGE_SIZE;

use super::address::Address;
use super::builder::Builder;
use super::encode::{Rm, Sum};
use super::exits::Cold;
use super::gate;
use super::item::Item;
use super::layout::{NEXT_ACCESS, R11, RAX, TlbPlace, WIDE_MISS};
use super::reach::Need;
use super::section::{Condition, Site};
use super::stack::Pushes;
use crate::arch::RIP;
use crate::op::Op;
use crate::retired::BranchKind::Conditional;
use crate::retired::{Access, AccessKind};

const PAGE: i64 = PAGE_SIZE as i64;
/// No check covers more.
pub(super) const MAX_ACCESS: usize = 64;
/// Accesses that are further apart are too often in different pages.
const MAX_DISTANCE: i64 = 256;

/// Bytes of guest RAM that a check has covered.
#[derive(Clone, Copy)]
pub(super) struct Place(Sum);

impl Place {
    pub fn sum(self) -> Sum {
        self.0
    }
}

/// Proof that the code just emitted has found guest RAM. Only the checks in this file make one, and
/// it holds until a register of its place changes.
#[must_use]
pub(super) struct Checked {
    place: Sum,
    size: usize,
    writable: bool,
    alignment: usize,
}

impl Checked {
    /// At R11.
    #[cfg(test)]
    pub fn pretend(size: usize, writable: bool, alignment: usize) -> Self {
        Self { place: Sum::of(R11, 0), size, writable, alignment }
    }

    #[cfg(test)]
    pub fn with_offset_in_rax(self, displacement: i32) -> Self {
        Self { place: Sum { index: Some(RAX), ..Sum::of(R11, displacement) }, ..self }
    }

    pub fn place(&self) -> Sum {
        self.place
    }

    pub fn covers(&self, offset: usize, size: usize, write: bool) -> bool {
        size > 0 && offset + size <= self.size && (self.writable || !write)
    }

    pub fn is_aligned_to(&self, alignment: usize) -> bool {
        self.alignment >= alignment
    }
}

/// What an instruction asks of memory.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub address: Address,
    pub size: u8,
    /// Whether it loads, stores or both, as in an `Op`.
    pub traits: u8,
    pub alignment: u8,
}

impl Demand {
    pub fn new(address: Address, size: usize, traits: u8) -> Self {
        Self { address, size: size.min(MAX_ACCESS + 1) as u8, traits, alignment: 1 }
    }

    /// That of the memory operand.
    pub fn of(item: &Item) -> Self {
        let size = item.instruction.memory_size().size();
        let alignment = gate::alignment(&item.instruction).min(MAX_ACCESS) as u8;
        Self { alignment, ..Self::new(Address::of(item), size, item.op.traits) }
    }

    fn writes(&self) -> bool {
        self.traits & Op::STORES != 0
    }

    /// How far this lies beyond `first`, if one comparison can show that both are in one page.
    fn distance_from(&self, first: &Self) -> Option<i64> {
        let distance = self.address.distance_from(&first.address)?;
        let is_near = match usize::from(self.address.base) {
            RIP => {
                let page = |address: &Address| address.displacement.div_euclid(PAGE);
                page(&self.address) == page(&first.address)
            }
            _ => distance.abs() <= MAX_DISTANCE,
        };
        let end = distance + i64::from(self.size);
        let is_aligned =
            self.alignment <= first.alignment && distance % i64::from(self.alignment) == 0;
        (is_near && is_aligned && end <= if distance < 0 { first.size.into() } else { PAGE })
            .then_some(distance)
    }
}

/// The check whose results are in RAX and R11.
#[derive(Clone, Copy)]
pub(super) struct Shared {
    first: Demand,
    writable: bool,
    /// It has lapsed unless the code ends here.
    valid_at: usize,
}

impl Builder {
    /// Lets later accesses share a check across code that changes neither RAX nor R11.
    pub fn keeping_scratch<T>(&mut self, emit: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.code.here();
        let result = emit(self);
        if let Some(shared) = self.shared.as_mut().filter(|shared| shared.valid_at == before) {
            shared.valid_at = self.code.here();
        }
        result
    }

    /// Call once an instruction has changed the guest's registers.
    pub fn follow_addresses(&mut self, item: &Item) {
        let Some(Shared { first: Demand { address, .. }, .. }) = &mut self.shared else { return };
        let mut changed = item.written & address.registers();
        if changed != 0
            && let Some((guest, size, stride)) = item.stride()
            && (guest, size) == (address.base, address.size)
            && guest != address.index
        {
            address.displacement -= stride;
            changed &= !(1 << guest);
        }
        if changed != 0 {
            self.shared = None;
        }
    }

    /// [`Self::check`] for the instruction's own access, if it has a memory operand.
    pub fn memory_operand(&mut self, item: &Item, following: &[Item]) -> Option<Checked> {
        item.has_memory.then(|| {
            // The index of a gather is no general register.
            self.require(!item.instruction.is_vsib());
            let demand = Demand::of(item);
            let writable = demand.writes() || store_follows(item, &demand, following);
            self.check_for(demand, writable, Pushes::NONE)
        })
    }

    /// Finds these bytes in guest RAM, or bails out.
    pub fn check(&mut self, demand: Demand) -> Checked {
        self.check_for(demand, demand.writes(), Pushes::NONE)
    }

    /// With `writable`, stores can share the check. Any `pushes` are all that the access stores.
    pub fn check_for(&mut self, demand: Demand, writable: bool, pushes: Pushes) -> Checked {
        let Demand { size, traits, alignment, .. } = demand;
        self.require((1..=MAX_ACCESS).contains(&size.into()));
        self.require(traits & (Op::LOADS | Op::STORES) != 0);
        self.clobber_flags();
        let shared = self.shared.filter(|shared| {
            shared.valid_at == self.code.here() && (shared.writable || !demand.writes())
        });
        let distance = shared.and_then(|shared| demand.distance_from(&shared.first));
        let misses = match distance {
            Some(distance) => self.keeping_scratch(|builder| [builder.compare(distance, size); 2]),
            None => self.look_up(demand, writable),
        };
        let distance = distance.unwrap_or(0) as i32;
        let (resume, start) = (self.code.here(), self.start);
        self.defer(misses, Cold::Miss { demand, distance, pushes, resume, start });
        let checked = Checked {
            place: Sum { index: Some(RAX), ..Sum::of(R11, distance) },
            size: size.into(),
            writable: demand.writes(),
            alignment: alignment.into(),
        };
        if self.variant.traces_accesses() { self.record(checked, traits) } else { checked }
    }

    /// Jumps unless the offset in RAX, moved by `distance`, has `size` bytes in its page. For a
    /// negative distance, that is known of their end.
    fn compare(&mut self, distance: i64, size: u8) -> Site {
        if distance < 0 {
            emit!(self.code ; cmp eax, -distance as i32);
            self.code.jump(Condition::L)
        } else {
            emit!(self.code ; cmp eax, (PAGE - distance - i64::from(size)) as i32);
            self.code.jump(Condition::A)
        }
    }

    fn look_up(&mut self, demand: Demand, writable: bool) -> [Site; 2] {
        let tlb = TlbPlace::data(self.variant.is_user());
        if self.in_rax != Some((demand.address, self.code.here())) {
            self.linear_address(&demand.address);
        }
        if self.variant.traces_accesses() {
            emit!(self.code ; mov r11, [BYTE r15 + NEXT_ACCESS]);
            for (record, _) in self.access_records(demand.traits) {
                emit!(self.code ; mov [r11 + record + offset_of!(Access, linear) as i32], rax);
            }
        }
        let misaligned = self.test_alignment(demand);
        tlb.look_up(&mut self.code, writable);
        emit!(self.code ; cmp rax, PAGE as i32 - i32::from(demand.size));
        let outside = self.code.jump(Condition::A);
        emit!(self.code ; mov r11, [r15 + r11 * 8 + tlb.hosts()]);
        self.shared = Some(Shared { first: demand, writable, valid_at: self.code.here() });
        [misaligned.unwrap_or(outside), outside]
    }

    /// Jumps unless the address in RAX is aligned.
    fn test_alignment(&mut self, Demand { alignment, .. }: Demand) -> Option<Site> {
        (alignment > 1).then(|| {
            emit!(self.code ; test al, (alignment - 1) as i8);
            self.code.jump(Condition::NE)
        })
    }

    /// The cold code of a check. It falls through if the instruction must bail out.
    pub fn reach(&mut self, demand: Demand, distance: i32, pushes: Pushes, resume: usize) {
        let need = match (demand.writes(), self.stage(pushes)) {
            (false, _) => Need::Load,
            (true, false) => Need::Store,
            (true, true) => Need::StoreOfBounce,
        };
        self.linear_address(&demand.address);
        let misaligned = self.test_alignment(demand);
        let size = demand.size | if self.vectors.wide { WIDE_MISS } else { 0 };
        emit!(self.code ; mov r11b, size as i8);
        self.code.call_to(self.routines.reach(self.variant.is_user(), need));
        self.code.lea(8, R11, Sum::of(R11, -distance));
        self.code.jump_to(Condition::E, resume);
        misaligned.into_iter().for_each(|site| self.code.land(site));
    }

    /// Moves the address to R11 alone. Keeps the flags.
    pub fn free_rax(&mut self, checked: Checked) -> Checked {
        self.code.lea(8, R11, checked.place);
        Checked { place: Sum::of(R11, 0), ..checked }
    }

    /// How fixed sequences reach guest memory.
    pub fn within(&mut self, checked: &Checked, offset: usize, size: usize, write: bool) -> Rm {
        self.require(checked.covers(offset, size, write));
        let displacement = checked.place.displacement + offset as i32;
        Rm::Guest(Place(Sum { displacement, ..checked.place }))
    }

    /// The offset and the kind of each record that the next access makes.
    fn access_records(&self, traits: u8) -> impl Iterator<Item = (i32, AccessKind)> + use<> {
        let kinds = [(Op::LOADS, AccessKind::Load), (Op::STORES, AccessKind::Store)];
        let kinds = kinds.into_iter().filter(move |(wanted, _)| traits & wanted != 0);
        let numbers = i32::from(self.progress.access_records)..;
        numbers.zip(kinds).map(|(number, (_, kind))| (number * size_of::<Access>() as i32, kind))
    }

    /// Completes the records that [`Self::look_up`] has begun.
    fn record(&mut self, checked: Checked, traits: u8) -> Checked {
        const TAIL: usize = offset_of!(Access, kind);
        let checked = self.free_rax(checked);
        emit!(self.code ; mov rax, [BYTE r15 + NEXT_ACCESS]);
        for (record, kind) in self.access_records(traits) {
            let mut tail = [0; 4];
            tail[0] = kind as u8;
            tail[offset_of!(Access, user) - TAIL] = self.variant.is_user().into();
            tail[offset_of!(Access, first) - TAIL] = true.into();
            // An instruction that stores does so last.
            let is_last = kind == AccessKind::Store || !self.stores;
            tail[offset_of!(Access, last) - TAIL] = (is_last && self.variant.has_observer()).into();
            emit!(self.code
                ; mov [rax + record + offset_of!(Access, physical) as i32], r11
                ; mov DWORD [rax + record + TAIL as i32], i32::from_le_bytes(tail)
            );
            self.progress.access_records += 1;
        }
        checked
    }
}

/// Whether a store is likely to come that could share the check of this load.
fn store_follows(item: &Item, load: &Demand, following: &[Item]) -> bool {
    const HORIZON: usize = 8;
    let mut written = item.written;
    for item in following.iter().take(HORIZON) {
        let is_one_sided = item.taken.share * item.next.share == 0.0;
        let may_leave = item.op.branch.is_some_and(|kind| kind != Conditional || !is_one_sided);
        if written & load.address.registers() != 0 || may_leave {
            break;
        }
        if item.op.is(Op::LOADS | Op::STORES) {
            if !item.has_memory || Demand::of(item).distance_from(load).is_none() {
                break;
            }
            if item.op.is(Op::STORES) {
                return true;
            }
        }
        written |= item.written;
    }
    false
}
