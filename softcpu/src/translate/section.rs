//! Host code on its way into the arena. Every position is an offset in the arena.

use std::ops::{Deref, DerefMut};

use dynasmrt::SimpleAssembler;

/// The low four bits of a Jcc opcode, or none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Condition(pub u8);

impl Condition {
    pub const B: Self = Self(2);
    pub const AE: Self = Self(3);
    pub const E: Self = Self(4);
    pub const NE: Self = Self(5);
    pub const BE: Self = Self(6);
    pub const A: Self = Self(7);
    pub const P: Self = Self(10);
    pub const L: Self = Self(12);
    pub const ALWAYS: Self = Self(16);

    pub fn inverse(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// The end of a 32-bit displacement that is still to be filled in.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Site(pub usize);

/// It aims its own jumps, since labels would cost more than all the rest of assembly.
pub(super) struct Section {
    assembler: SimpleAssembler,
    origin: usize,
}

impl Section {
    pub fn new() -> Self {
        Self { assembler: SimpleAssembler::new(), origin: 0 }
    }

    pub fn restart(&mut self, origin: usize) {
        self.ops.clear();
        self.origin = origin;
    }

    pub fn here(&self) -> usize {
        self.origin + self.ops.len()
    }

    /// The displacement that ends the last instruction.
    pub fn site(&self) -> Site {
        Site(self.here())
    }

    pub fn holds(&self, Site(site): Site) -> bool {
        (self.origin + 1..=self.here()).contains(&site)
    }

    pub fn jump(&mut self, condition: Condition) -> Site {
        match condition {
            Condition::ALWAYS => self.ops.extend([0xE9, 0, 0, 0, 0]),
            Condition(code) => self.ops.extend([0x0F, 0x80 | code, 0, 0, 0, 0]),
        }
        self.site()
    }

    pub fn call(&mut self) -> Site {
        self.ops.extend([0xE8, 0, 0, 0, 0]);
        self.site()
    }

    pub fn aim(&mut self, Site(site): Site, target: usize) {
        let end = site - self.origin;
        self.ops[end - 4..end].copy_from_slice(&(target.wrapping_sub(site) as u32).to_le_bytes());
    }

    pub fn land(&mut self, site: Site) {
        self.aim(site, self.here());
    }

    pub fn jump_to(&mut self, condition: Condition, target: usize) {
        let site = self.jump(condition);
        self.aim(site, target);
    }

    pub fn call_to(&mut self, target: usize) {
        let site = self.call();
        self.aim(site, target);
    }
}

impl Deref for Section {
    type Target = SimpleAssembler;

    fn deref(&self) -> &SimpleAssembler {
        &self.assembler
    }
}

impl DerefMut for Section {
    fn deref_mut(&mut self) -> &mut SimpleAssembler {
        &mut self.assembler
    }
}
