//! The two halves of the privilege levels, which have their own counts, TLBs and translations.

use std::ops::{Index, IndexMut};

/// It indexes a pair.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Privilege {
    /// Ring 0.
    Kernel,
    /// Rings 1 to 3.
    User,
}

impl Privilege {
    pub fn of_cpl(cpl: u8) -> Self {
        if cpl == 0 { Self::Kernel } else { Self::User }
    }

    #[inline(always)]
    pub fn is_user(self) -> bool {
        self == Self::User
    }
}

impl<T> Index<Privilege> for [T] {
    type Output = T;

    #[inline(always)]
    fn index(&self, privilege: Privilege) -> &T {
        &self[privilege as usize]
    }
}

impl<T> IndexMut<Privilege> for [T] {
    #[inline(always)]
    fn index_mut(&mut self, privilege: Privilege) -> &mut T {
        &mut self[privilege as usize]
    }
}
