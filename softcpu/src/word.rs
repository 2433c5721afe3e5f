//! The four operand sizes of the integer instructions.

use vm_memory::ByteValued;

pub(crate) trait Word: ByteValued {
    const BYTES: usize = size_of::<Self>();
    const BITS: u32 = 8 * Self::BYTES as u32;
    const MASK: u64 = u64::MAX >> (64 - Self::BITS);
    const SIGN: u64 = 1 << (Self::BITS - 1);

    fn truncate(value: u64) -> Self;
    fn zero_extend(self) -> u64;

    /// The signed value of the low bits of `value`.
    #[inline(always)]
    fn signed(value: u64) -> i64 {
        ((value << (64 - Self::BITS)) as i64) >> (64 - Self::BITS)
    }
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            #[inline(always)]
            fn truncate(value: u64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn zero_extend(self) -> u64 {
                self.into()
            }
        }
    )*};
}
words!(u8, u16, u32, u64);

/// The low `bytes` bytes set, for 1 to 8.
#[inline(always)]
pub(crate) fn mask(bytes: u8) -> u64 {
    u64::MAX >> (64 - 8 * u32::from(bytes))
}

/// The handler `$name::<T, ...>` for the `T` that is `$bytes` wide.
macro_rules! sized {
    ($bytes:expr, $name:ident $(, $argument:tt)*) => {
        match $bytes {
            1 => $name::<u8 $(, $argument)*> as $crate::op::Handler,
            2 => $name::<u16 $(, $argument)*>,
            4 => $name::<u32 $(, $argument)*>,
            _ => $name::<u64 $(, $argument)*>,
        }
    };
}
pub(crate) use sized;
