//! The type of a register that is a set of bits.
//!
//! It is not `bitflags`, so that rustc alone can compile this crate for a bare-metal guest.

/// Defines a newtype, with a constant for each bit or field. It holds reserved bits too.
macro_rules! bits {
    ($(
        $(#[$attribute:meta])*
        $name:ident($raw:ty) { $($(#[$doc:meta])* $bit:ident = $value:expr,)* }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub $raw);

        impl $name {
            pub const NONE: Self = Self(0);
            $($(#[$doc])* pub const $bit: Self = Self($value);)*

            /// `|` for constants.
            pub const fn all(mut parts: &[Self]) -> Self {
                let mut all = 0;
                while let [first, rest @ ..] = parts {
                    (all, parts) = (all | first.0, rest);
                }
                Self(all)
            }

            /// Whether all of `bits` are set.
            #[inline(always)]
            pub const fn has(self, bits: Self) -> bool {
                self.0 & bits.0 == bits.0
            }

            #[inline(always)]
            pub const fn has_any(self, bits: Self) -> bool {
                self.0 & bits.0 != 0
            }

            /// These bits if `condition` holds, and otherwise none.
            #[inline(always)]
            pub const fn when(self, condition: bool) -> Self {
                if condition { self } else { Self::NONE }
            }
        }

        $crate::bits::operators!(
            $name: BitOr bitor BitOrAssign bitor_assign,
            BitAnd bitand BitAndAssign bitand_assign,
            BitXor bitxor BitXorAssign bitxor_assign
        );

        impl core::ops::Not for $name {
            type Output = Self;

            #[inline(always)]
            fn not(self) -> Self {
                Self(!self.0)
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
                write!(out, "{}({:#x})", stringify!($name), self.0)
            }
        }
    )*};
}

macro_rules! operators {
    ($name:ident: $($operator:ident $method:ident $assign:ident $assigning:ident),*) => {$(
        impl core::ops::$operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(core::ops::$operator::$method(self.0, other.0))
            }
        }

        impl core::ops::$assign for $name {
            #[inline(always)]
            fn $assigning(&mut self, other: Self) {
                core::ops::$assign::$assigning(&mut self.0, other.0);
            }
        }
    )*};
}

/// Defines a newtype of numbers that have names. A range has one name, and its first number.
macro_rules! named {
    (
        $(#[$attribute:meta])*
        $name:ident($raw:ty) { $($code:ident = $first:literal $(..= $last:literal)?,)* }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub $raw);

        impl $name {
            $(pub const $code: Self = Self($first);)*

            pub const fn name(self) -> &'static str {
                match self.0 {
                    $($first $(..= $last)? => stringify!($code),)*
                    _ => "unknown",
                }
            }
        }
    };
}

/// Lets an enum of registers index the slice that holds them.
macro_rules! indexes {
    ($index:ident, $element:ty) => {
        impl core::ops::Index<$index> for [$element] {
            type Output = $element;

            #[inline(always)]
            fn index(&self, index: $index) -> &$element {
                &self[index as usize]
            }
        }

        impl core::ops::IndexMut<$index> for [$element] {
            #[inline(always)]
            fn index_mut(&mut self, index: $index) -> &mut $element {
                &mut self[index as usize]
            }
        }
    };
}

pub(crate) use {bits, indexes, named, operators};
