//! The one table of CPUID's feature flags, and sets of them.
//!
//! A set decides what CPUID says, what a host must have, and which instructions decode.

use crate::Xcr0;
use crate::cpuid::{EAX, EBX, ECX, EDX, Leaf};

/// Under a leaf, subleaf and register stand its flags, each with its bit and with the decoder's
/// names for the instructions that it brings.
macro_rules! features {
    ($($leaf:ident, $subleaf:literal, $register:ident {
        $($name:ident = $bit:literal $(=> $($decoded:ident)|+)?,)*
    })*) => {
        /// A flag of CPUID.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types, reason = "these are the manuals' names")]
        pub enum Feature {
            $($($name,)*)*
        }

        impl Feature {
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];

            fn place(self) -> Place {
                match self {
                    $($(Self::$name => {
                        Place { leaf: Leaf::$leaf, subleaf: $subleaf, register: $register, bit: $bit }
                    })*)*
                }
            }

            /// The flag behind one of the decoder's features, if the table has it.
            #[cfg(feature = "iced")]
            pub fn of_decoder(feature: iced_x86::CpuidFeature) -> Option<Self> {
                match feature {
                    $($($($(iced_x86::CpuidFeature::$decoded)|+ => Some(Self::$name),)?)*)*
                    _ => None,
                }
            }
        }
    };
}

features! {
    FEATURES, 0, EDX {
        FPU = 0 => FPU | FPU287 | FPU387,
        VME = 1,
        DE = 2,
        PSE = 3,
        TSC = 4 => TSC,
        MSR = 5 => MSR,
        PAE = 6,
        MCE = 7,
        CX8 = 8 => CX8,
        APIC = 9,
        SEP = 11 => SEP,
        PGE = 13,
        MCA = 14,
        CMOV = 15 => CMOV,
        PAT = 16,
        CLFSH = 19 => CLFSH,
        MMX = 23 => MMX,
        FXSR = 24 => FXSR,
        SSE = 25 => SSE,
        SSE2 = 26 => SSE2,
        HTT = 28,
    }
    FEATURES, 0, ECX {
        SSE3 = 0 => SSE3,
        PCLMULQDQ = 1 => PCLMULQDQ,
        VMX = 5 => VMX | INVEPT | INVVPID,
        SSSE3 = 9 => SSSE3,
        FMA = 12 => FMA,
        CMPXCHG16B = 13 => CMPXCHG16B,
        SSE4_1 = 19 => SSE4_1,
        SSE4_2 = 20 => SSE4_2,
        MOVBE = 22 => MOVBE,
        POPCNT = 23 => POPCNT,
        TSC_DEADLINE = 24,
        AESNI = 25 => AES,
        XSAVE = 26 => XSAVE,
        OSXSAVE = 27,
        AVX = 28 => AVX,
        F16C = 29 => F16C,
        RDRAND = 30 => RDRAND,
        HYPERVISOR = 31,
    }
    POWER, 0, EAX {
        ARAT = 2,
    }
    STRUCTURED_FEATURES, 0, EBX {
        FSGSBASE = 0 => FSGSBASE,
        TSC_ADJUST = 1,
        BMI1 = 3 => BMI1,
        AVX2 = 5 => AVX2,
        FDP_EXCPTN_ONLY = 6,
        BMI2 = 8 => BMI2,
        ERMS = 9,
        ZERO_FCS_FDS = 13,
        RDSEED = 18 => RDSEED,
        ADX = 19 => ADX,
        CLFLUSHOPT = 23 => CLFLUSHOPT,
        CLWB = 24 => CLWB,
        SHA = 29 => SHA,
    }
    STRUCTURED_FEATURES, 0, ECX {
        RDPID = 22 => RDPID,
    }
    STRUCTURED_FEATURES, 0, EDX {
        FSRM = 4,
        IBRS_IBPB = 26,
        ARCH_CAPABILITIES = 29,
    }
    STRUCTURED_FEATURES, 2, EDX {
        BHI_CTRL = 4,
    }
    EXTENDED_STATE, 1, EAX {
        XSAVEOPT = 0 => XSAVEOPT,
        XSAVEC = 1 => XSAVEC,
    }
    PROCESSOR_TRACE, 0, EBX {
        PTWRITE = 4 => PTWRITE,
    }
    EXTENDED_FEATURES, 0, ECX {
        LAHF_SAHF = 0,
        CMP_LEGACY = 1,
        SVM = 2 => SVM | SKINIT_or_SVM,
        EXT_APIC_SPACE = 3,
        LZCNT = 5 => LZCNT,
        PREFETCHW = 8,
        TOPOLOGY_EXTENSIONS = 22,
    }
    EXTENDED_FEATURES, 0, EDX {
        SYSCALL = 11 => SYSCALL,
        NX = 20,
        PAGE_1GB = 26,
        RDTSCP = 27 => RDTSCP,
        LM = 29 => X64,
    }
    EXTENDED_POWER, 0, EDX {
        INVARIANT_TSC = 8,
    }
    SIZES, 0, EBX {
        BTC_NO = 29,
    }
    AMD_SVM, 0, EDX {
        NP = 0,
        NRIPS = 3,
        FLUSH_BY_ASID = 6,
        DECODE_ASSISTS = 7,
    }
    AMD_FEATURES_2, 0, EAX {
        SRSO_NO = 29,
    }
    AMD_FEATURES_2, 0, ECX {
        TSA_SQ_NO = 1,
        TSA_L1_NO = 2,
        TSA_FILL_NO = 7,
    }
}

struct Place {
    leaf: Leaf,
    subleaf: u32,
    register: usize,
    bit: u32,
}

/// A set of [`Feature`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Features(u128);

const _: () = assert!(Feature::ALL.len() <= u128::BITS as usize);

impl Features {
    /// The psABI's level x86-64-v2, with RDTSCP, SYSENTER and what a 64-bit kernel expects.
    pub const V2: Self = {
        use Feature::*;
        Self::of(&[FPU, TSC, MSR, CX8, SEP, CMOV, CLFSH, MMX, FXSR, SSE, SSE2, SYSCALL, RDTSCP])
            .with(&[SSE3, SSSE3, CMPXCHG16B, SSE4_1, SSE4_2, POPCNT, LAHF_SAHF])
            .with(&[DE, PSE, PAE, MCE, APIC, PGE, MCA, PAT, NX, PAGE_1GB, LM])
    };

    /// The psABI's level x86-64-v3, likewise.
    pub const V3: Self = {
        use Feature::*;
        Self::V2.with(&[XSAVE, AVX, AVX2, FMA, F16C, BMI1, BMI2, LZCNT, MOVBE])
    };

    pub const fn of(features: &[Feature]) -> Self {
        Self(0).with(features)
    }

    pub const fn with(mut self, mut features: &[Feature]) -> Self {
        while let [first, rest @ ..] = features {
            (self.0, features) = (self.0 | 1 << *first as u32, rest);
        }
        self
    }

    /// [`Self::with`], if `condition` holds.
    pub const fn with_if(self, condition: bool, features: &[Feature]) -> Self {
        if condition { self.with(features) } else { self }
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline]
    pub const fn has(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }

    /// The bits that XCR0 may have.
    pub fn components(self) -> Xcr0 {
        Xcr0::X87 | Xcr0::SSE | Xcr0::AVX.when(self.has(Feature::AVX))
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL.iter().copied().filter(move |&feature| self.has(feature))
    }

    /// The flags that the set puts in EAX, EBX, ECX and EDX. A leaf with no subleaves has 0.
    pub fn cpuid(self, leaf: Leaf, subleaf: u32) -> [u32; 4] {
        let mut registers = [0; 4];
        for place in self.iter().map(Feature::place) {
            if (place.leaf, place.subleaf) == (leaf, subleaf) {
                registers[place.register] |= 1 << place.bit;
            }
        }
        registers
    }

    /// The features of a processor whose CPUID is `query`.
    pub fn from_cpuid(query: impl Fn(Leaf, u32) -> [u32; 4]) -> Self {
        Feature::ALL.iter().fold(Self(0), |found, &feature| {
            let Place { leaf, subleaf, register, bit } = feature.place();
            // Intel answers a leaf that it lacks with another.
            let exists = leaf.0 <= query(leaf.first_of_range(), 0)[EAX];
            found.with_if(exists && query(leaf, subleaf)[register] & 1 << bit != 0, &[feature])
        })
    }

    /// Whether a processor with this set runs the instructions of one of the decoder's features.
    #[cfg(feature = "iced")]
    pub fn decodes(self, feature: iced_x86::CpuidFeature) -> bool {
        use iced_x86::CpuidFeature::*;
        match feature {
            // No flag announces these. Without its flag, WBNOINVD is WBINVD with a prefix.
            INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 => true,
            CPUID | MULTIBYTENOP | PAUSE | RDPMC | WBNOINVD => true,
            _ => Feature::of_decoder(feature).is_some_and(|feature| self.has(feature)),
        }
    }
}

impl core::fmt::Debug for Features {
    fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
        out.debug_set().entries(self.iter()).finish()
    }
}
