//! CPUID's leaves (SDM 2A, "CPUID"; APM 3, appendix E). Their flags are [`Feature`](crate::Feature).

/// CPUID's input in EAX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Leaf(pub u32);

impl Leaf {
    /// The last basic leaf, and the vendor.
    pub const BASIC: Self = Self(0);
    pub const FEATURES: Self = Self(1);
    pub const CACHE_DESCRIPTORS: Self = Self(2);
    pub const CACHE_PARAMETERS: Self = Self(4);
    pub const POWER: Self = Self(6);
    pub const STRUCTURED_FEATURES: Self = Self(7);
    pub const PERFORMANCE_MONITORING: Self = Self(0xA);
    pub const TOPOLOGY: Self = Self(0xB);
    pub const EXTENDED_STATE: Self = Self(0xD);
    pub const PROCESSOR_TRACE: Self = Self(0x14);
    pub const CRYSTAL_CLOCK: Self = Self(0x15);
    pub const FREQUENCIES: Self = Self(0x16);
    pub const LAST_BRANCH_RECORDS: Self = Self(0x1C);
    pub const HYPERVISOR: Self = Self(0x4000_0000);
    /// The last extended leaf.
    pub const EXTENDED: Self = Self(0x8000_0000);
    pub const EXTENDED_FEATURES: Self = Self(0x8000_0001);
    /// The first of three.
    pub const BRAND: Self = Self(0x8000_0002);
    pub const AMD_L1: Self = Self(0x8000_0005);
    pub const L2_AND_L3: Self = Self(0x8000_0006);
    pub const EXTENDED_POWER: Self = Self(0x8000_0007);
    pub const SIZES: Self = Self(0x8000_0008);
    pub const AMD_SVM: Self = Self(0x8000_000A);
    pub const AMD_IBS: Self = Self(0x8000_001B);
    pub const AMD_CACHE_PARAMETERS: Self = Self(0x8000_001D);
    pub const AMD_TOPOLOGY: Self = Self(0x8000_001E);
    pub const AMD_FEATURES_2: Self = Self(0x8000_0021);
    pub const AMD_PERFORMANCE_MONITORING: Self = Self(0x8000_0022);

    /// The leaf whose EAX tells whether this one exists.
    pub const fn first_of_range(self) -> Self {
        Self(self.0 & 0xFFFF_0000)
    }
}

/// The places of CPUID's four results in an array.
pub const EAX: usize = 0;
pub const EBX: usize = 1;
pub const ECX: usize = 2;
pub const EDX: usize = 3;

/// The bits of leaf 1's EDX that AMD repeats in leaf 0x8000_0001.
pub const AMD_REPEATED: u32 = 0x0183_F3FF;
