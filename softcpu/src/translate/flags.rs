//! The guest's status flags live in the host's until something else needs those.
//!
//! They are in the frame whenever a region is left. Most are replaced before that, so if they can
//! be worked out again from a *recipe*, only the cold code of a bail-out does so. Saving clears the
//! flags that the manual leaves undefined, as the interpreter does, so hosts cannot differ.

use iced_x86::{Instruction, RflagsBits};

use super::address::home;
use super::builder::Builder;
use super::encode::{Alu, Binary, Rm};
use super::item::{Fate, Item};
use super::layout::{self, HOST_REGISTERS, RAX, STATUS};
use super::section::Condition;
use crate::status::Status;

/// An operand of a recipe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    Register(u8),
    /// The frame has it, in the place that it has among the operands.
    Stashed,
    Immediate(i32),
}

/// How to get all the flags again. Each but the first has a size in bytes and two operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recipe {
    /// Those of any comparison of equals.
    Equal,
    Compare(u8, [Value; 2]),
    Test(u8, [Value; 2]),
    /// The operands are the result, and what was added or subtracted.
    Sum(u8, [Value; 2]),
    Difference(u8, [Value; 2]),
}

impl Recipe {
    fn operands(&mut self) -> &mut [Value] {
        match self {
            Self::Equal => &mut [],
            Self::Compare(_, operands)
            | Self::Test(_, operands)
            | Self::Sum(_, operands)
            | Self::Difference(_, operands) => operands,
        }
    }
}

/// The kind of instruction that gave all the flags.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Origin {
    #[default]
    Other,
    Subtraction,
    Logic,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Flags {
    /// The host's flag has the guest's value. These sets are bits of a [`Status`].
    in_host: u16,
    /// The frame's flag is out of date. With no recipe, it is zero unless it is in the host.
    unsaved: u16,
    recipe: Option<Recipe>,
    origin: Origin,
}

impl Flags {
    const EQUAL: u16 = Status::ZF | Status::PF;

    /// Those of an instruction that the host has just run.
    pub fn of(origin: Origin, recipe: Option<Recipe>) -> Self {
        let undefined = if origin == Origin::Logic { Status::AF } else { 0 };
        Self { in_host: Status::ALL & !undefined, unsaved: Status::ALL, recipe, origin }
    }

    /// Those of one that it has not.
    pub fn only(recipe: Recipe) -> Self {
        Self { in_host: 0, ..Self::of(Origin::Other, Some(recipe)) }
    }

    /// What they are once ZF is known to be set.
    pub fn if_zero(self) -> Self {
        let is_known = self.origin != Origin::Other && self.unsaved != 0;
        if is_known { Self { recipe: Some(Recipe::Equal), ..self } } else { self }
    }

    pub fn recipe(&self) -> Option<Recipe> {
        self.recipe
    }

    /// Whether saving them leaves them in the host's.
    pub fn survive_saving(&self) -> bool {
        self.unsaved == 0 || self.recipe.is_some() || self.in_host & self.unsaved == Status::ALL
    }
}

fn status_bits(flags: u32) -> u16 {
    const PAIRS: [(u32, u16); 6] = [
        (RflagsBits::OF, Status::OF),
        (RflagsBits::SF, Status::SF),
        (RflagsBits::ZF, Status::ZF),
        (RflagsBits::AF, Status::AF),
        (RflagsBits::CF, Status::CF),
        (RflagsBits::PF, Status::PF),
    ];
    PAIRS.iter().filter(|(theirs, _)| flags & theirs != 0).map(|(_, ours)| ours).sum()
}

/// Whether the flags after `instruction`, or its result, depend on the flags before it.
pub(super) fn builds_on_flags(instruction: &Instruction) -> bool {
    status_bits(instruction.rflags_read()) != 0
        || !matches!(status_bits(instruction.rflags_modified()), 0 | Status::ALL)
}

/// The fate of the flags before `item`, given their fate after it.
pub(super) fn fate_before(item: &Item, after: Fate) -> Fate {
    use crate::op::Op;
    use crate::retired::BranchKind::{Conditional, Jump};
    let Item { instruction, op, .. } = item;
    let unless_guarded = match op.branch {
        None if op.is(Op::REPLACES_FLAGS) => Fate::Dead,
        None if op.is(Op::PASSES_FLAGS) => after,
        Some(Jump) => after,
        None if status_bits(instruction.rflags_read() | instruction.rflags_modified()) != 0 => {
            Fate::Used
        }
        None if after != Fate::Saved => Fate::Used,
        Some(Conditional) => Fate::Used,
        _ => Fate::Saved,
    };
    match unless_guarded {
        Fate::Dead if item.is_guarded() && !item.ignores_flags => Fate::Used,
        fate => fate,
    }
}

/// Any of these may use RAX.
impl Builder {
    /// Sets the host's flags, with AF as the interpreter has it.
    fn replay(&mut self, recipe: Recipe) {
        let (size, [first, second], steps): (_, _, &[_]) = match recipe {
            Recipe::Equal => {
                self.flags.in_host = Status::ALL;
                return self.keeping_scratch(|builder| emit!(builder.code ; cmp eax, eax));
            }
            Recipe::Compare(size, operands) => (size, operands, &[Alu::Cmp]),
            Recipe::Test(size, operands) => (size, operands, &[Alu::And]),
            Recipe::Sum(size, operands) => (size, operands, &[Alu::Sub, Alu::Add]),
            Recipe::Difference(size, operands) => (size, operands, &[Alu::Add, Alu::Cmp]),
        };
        let size = usize::from(size);
        let place = |value, number| match value {
            Value::Register(guest) => home(guest),
            _ => Rm::Core(layout::stash(number).into()),
        };
        let apply = |builder: &mut Self, step, host| match second {
            Value::Immediate(value) => {
                builder.code.with_immediate(Binary::Alu(step), size, Rm::Register(host), value);
            }
            _ => builder.code.onto_register(Binary::Alu(step), size, host, place(second, 1)),
        };
        match (place(first, 0), steps) {
            (Rm::Register(host), [Alu::Cmp]) => {
                self.keeping_scratch(|builder| apply(builder, Alu::Cmp, host));
            }
            (first, _) => {
                self.code.onto_register(Binary::Mov, 8, RAX, first);
                steps.iter().for_each(|&step| apply(self, step, RAX));
            }
        }
        if let Recipe::Test(..) = recipe {
            self.code.with_immediate(Binary::Alu(Alu::Cmp), size, Rm::Register(RAX), 0);
        }
        self.flags.in_host = Status::ALL;
    }

    /// Brings the frame's flags up to date, and keeps the host's if [`Flags::survive_saving`].
    pub fn save_flags_gently(&mut self) {
        if let Some(recipe) = self.flags.recipe.filter(|_| self.flags.in_host != Status::ALL) {
            self.replay(recipe);
        }
        self.save_flags();
    }

    /// Brings the frame's flags up to date.
    pub fn save_flags(&mut self) {
        let Flags { in_host, unsaved, recipe, origin } = self.flags;
        (self.flags.unsaved, self.flags.recipe) = (0, None);
        if unsaved == 0 {
            return;
        }
        match recipe {
            Some(Recipe::Equal) => {
                let store = |builder: &mut Self| {
                    emit!(builder.code ; mov DWORD [BYTE r15 + STATUS], Flags::EQUAL.into());
                };
                return self.keeping_scratch(store);
            }
            Some(recipe) if in_host == 0 => self.replay(recipe),
            _ => {}
        }
        let mut wanted = self.flags.in_host & unsaved;
        if wanted == Status::ALL {
            return emit!(self.code ; lahf ; seto al ; mov [BYTE r15 + STATUS], eax);
        }
        self.flags.in_host = 0;
        if origin == Origin::Logic {
            wanted &= !Status::OF;
        }
        if wanted != 0 {
            emit!(self.code ; lahf);
            if wanted & Status::OF != 0 {
                emit!(self.code ; seto al);
            }
            emit!(self.code ; and eax, wanted.into());
        }
        match (unsaved, wanted) {
            (Status::ALL, 0) => emit!(self.code ; mov DWORD [BYTE r15 + STATUS], 0),
            (Status::ALL, _) => emit!(self.code ; mov [BYTE r15 + STATUS], eax),
            (_, 0) => emit!(self.code ; and DWORD [BYTE r15 + STATUS], (!unsaved).into()),
            _ => emit!(self.code
                ; and DWORD [BYTE r15 + STATUS], (!unsaved).into()
                ; or [BYTE r15 + STATUS], eax
            ),
        }
    }

    /// Frees the host's flags for other use. Call it before anything that may bail out.
    pub fn clobber_flags(&mut self) {
        if self.flags.recipe.is_none() || self.fate == Fate::Saved {
            self.save_flags();
        }
        self.flags.in_host = 0;
        self.start.flags = self.flags;
    }

    /// Likewise, and puts them in the frame.
    pub fn retire_flags(&mut self) {
        self.save_flags();
        self.clobber_flags();
    }

    /// Call before instructions that change these registers, but not the flags.
    pub fn protect_recipe(&mut self, written: u16, after: Fate) {
        let Some(mut recipe) = self.flags.recipe.filter(|_| after != Fate::Dead) else { return };
        for (place, value) in recipe.operands().iter_mut().enumerate() {
            let &mut Value::Register(guest) = value else { continue };
            if written & 1 << guest == 0 {
                continue;
            }
            if after == Fate::Saved && self.fate == Fate::Saved {
                return self.save_flags();
            }
            let stash = |builder: &mut Self| {
                let host = builder.read_register(guest, RAX);
                emit!(builder.code ; mov [BYTE r15 + layout::stash(place)], Rq(host));
            };
            match HOST_REGISTERS[usize::from(guest)] {
                Some(_) => self.keeping_scratch(stash),
                None => stash(self),
            }
            *value = Value::Stashed;
        }
        self.flags.recipe = Some(recipe);
    }

    /// Puts the flags that `instruction` builds on in the host's.
    pub fn provide_flags(&mut self, instruction: &Instruction, after: Fate) {
        let read = status_bits(instruction.rflags_read());
        match self.flags.recipe {
            Some(recipe) if self.flags.in_host == 0 && (read != 0 || after != Fate::Dead) => {
                self.replay(recipe);
            }
            _ if read & !self.flags.in_host != 0 => {
                self.save_flags();
                // AL is 0 or 1, so the addition overflows if OF was set.
                emit!(self.code ; mov eax, [BYTE r15 + STATUS] ; add al, 0x7F ; sahf);
                self.flags.in_host = Status::ALL;
            }
            _ => {}
        }
    }

    /// The host has just run `instruction`.
    pub fn note_flags(&mut self, instruction: &Instruction) {
        let undefined = status_bits(instruction.rflags_undefined());
        self.note_written(status_bits(instruction.rflags_modified()) & !undefined, undefined);
    }

    pub fn note_written(&mut self, defined: u16, undefined: u16) {
        if defined | undefined != 0 {
            self.flags = Flags {
                in_host: (self.flags.in_host | defined) & !undefined,
                unsaved: self.flags.unsaved | defined | undefined,
                ..Flags::default()
            };
        }
    }

    /// The host condition that holds if the Jcc `instruction` is taken.
    pub fn condition(&mut self, instruction: &Instruction) -> Condition {
        let condition = Condition(crate::exec::condition(instruction));
        let read = status_bits(instruction.rflags_read());
        let compares_signs = read & (Status::SF | Status::OF) == Status::SF | Status::OF;
        if read & !self.flags.in_host == 0 || compares_signs || self.flags.recipe.is_some() {
            self.provide_flags(instruction, Fate::Used);
            return condition;
        }
        self.retire_flags();
        emit!(self.code ; test DWORD [BYTE r15 + STATUS], read.into());
        if condition.0.is_multiple_of(2) { Condition::NE } else { Condition::E }
    }
}

/// Whether `instruction` changes any status flag.
pub(super) fn writes_flags(instruction: &Instruction) -> bool {
    status_bits(instruction.rflags_modified()) != 0
}
