//! The two kinds of address, which paging lies between.

pub const PAGE_SIZE: u64 = 4096;
/// The bits of an address that lie within its page.
pub const PAGE_OFFSET: u64 = PAGE_SIZE - 1;
/// The widths of addresses on vmm's processors, which CPUID leaf 0x8000_0008 reports.
pub const PHYSICAL_BITS: u32 = 40;
pub const LINEAR_BITS: u32 = 48;

macro_rules! addresses {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub u64);

        impl $name {
            /// The start of its 4 KiB page.
            #[inline(always)]
            pub const fn page(self) -> Self {
                Self(self.0 & !PAGE_OFFSET)
            }

            #[inline(always)]
            pub const fn page_offset(self) -> u64 {
                self.0 & PAGE_OFFSET
            }

            /// How many bytes its page has from here on.
            #[inline(always)]
            pub const fn left_in_page(self) -> usize {
                (PAGE_SIZE - self.page_offset()) as usize
            }
        }

        /// Wraps around.
        impl core::ops::Add<u64> for $name {
            type Output = Self;

            #[inline(always)]
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        /// The distance up from `other`, which wraps around.
        impl core::ops::Sub for $name {
            type Output = u64;

            #[inline(always)]
            fn sub(self, other: Self) -> u64 {
                self.0.wrapping_sub(other.0)
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
                write!(out, "{}({:#x})", stringify!($name), self.0)
            }
        }

        impl core::fmt::LowerHex for $name {
            fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
                self.0.fmt(out)
            }
        }
    )*};
}

addresses! {
    /// An address after segmentation and before paging.
    Linear,
    /// An address of the guest's RAM or devices.
    Physical,
}

impl Physical {
    /// Whether it is within the processor's width.
    pub const fn is_addressable(self) -> bool {
        self.0 >> PHYSICAL_BITS == 0
    }

    /// Whether it is also the start of a page.
    pub const fn is_frame(self) -> bool {
        self.is_addressable() && self.page_offset() == 0
    }
}

impl Linear {
    #[inline(always)]
    pub const fn is_canonical(self) -> bool {
        self.canonical().0 == self.0
    }

    /// With its top bit copied into those above.
    #[inline(always)]
    pub const fn canonical(self) -> Self {
        let unused = u64::BITS - LINEAR_BITS;
        Self((((self.0 << unused) as i64) >> unused) as u64)
    }

    /// Wrapped around at 4 GiB, as it is outside 64-bit mode.
    #[inline(always)]
    pub const fn wrapped_to_32_bits(self) -> Self {
        Self(self.0 & 0xFFFF_FFFF)
    }
}
