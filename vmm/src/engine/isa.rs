//! The instructions that a machine has: its model's, as far as the host allows.

use std::arch::x86_64::{__cpuid_count, CpuidResult};

use vpmu::Model;
use x86::Feature::*;
use x86::{Feature, Features};

const HASWELL: Features = Features::V3.with(&[AESNI, PCLMULQDQ, RDRAND, FSGSBASE, XSAVEOPT]);
const SKYLAKE: Features = HASWELL.with(&[ADX, RDSEED, PREFETCHW, CLFLUSHOPT, XSAVEC]);
/// Of these two generations, only the server parts have CLWB. The models are client parts.
const ICE_LAKE: Features = SKYLAKE.with(&[RDPID, SHA]);
const ZEN_2: Features = ICE_LAKE.with(&[CLWB]);
const SAPPHIRE_RAPIDS: Features = ZEN_2.with(&[PTWRITE]);

/// Libraries choose no routine by these, so a host that lacks one is not worth a warning each run.
const MINOR: Features =
    Features::of(&[RDSEED, RDPID, PREFETCHW, CLFLUSHOPT, CLWB, XSAVEOPT, XSAVEC, PTWRITE]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet {
    pub features: Features,
    pub cpuid_faulting: bool,
}

impl InstructionSet {
    /// What every model has with `--isa v2`.
    pub const V2: Self = Self { features: Features::V2, cpuid_faulting: false };

    pub fn of(model: Model) -> Self {
        let features = match model {
            Model::Haswell => HASWELL,
            Model::Skylake => SKYLAKE,
            Model::Icelake => ICE_LAKE,
            Model::SapphireRapids => SAPPHIRE_RAPIDS,
            Model::Zen2 | Model::Zen4 => ZEN_2,
            _ => return Self::V2,
        };
        // Zen 4 has its own kind of CPUID faulting, which is left out.
        Self { features, cpuid_faulting: model.vendor() == vpmu::Vendor::Intel }
    }

    /// With SVM or VMX, if the model has one that Linux's KVM could use whole.
    pub fn nested(self, model: Model) -> Option<Self> {
        let added: &[_] = match model {
            Model::Core2 | Model::Nehalem => return None,
            _ if model.vendor() == vpmu::Vendor::Amd => {
                &[VME, SVM, NP, NRIPS, FLUSH_BY_ASID, DECODE_ASSISTS]
            }
            _ => &[VME, VMX],
        };
        Some(Self { features: self.features.with(added), ..self })
    }

    pub fn is_nested(self) -> bool {
        self.features.has(SVM) || self.features.has(VMX)
    }

    /// What is left on an engine that can run `offered`, and what the user must be told of that.
    pub fn within(self, offered: Features) -> (Self, Option<String>) {
        let lacking = self.features.without(offered).without(Features::V2);
        if lacking.iter().any(|feature| Features::V3.has(feature)) {
            let warning = "this host is below x86-64-v3, so the guest has no AVX and runs as with \
                           --isa v2";
            return (Self::V2, Some(warning.into()));
        }
        let warning = (lacking.without(MINOR) != Features::default()).then(|| {
            format!(
                "this host's KVM lacks {}, so the guest does too; --engine soft has the model's \
                 whole instruction set",
                names(lacking)
            )
        });
        (Self { features: self.features.without(lacking), ..self }, warning)
    }
}

/// All that any model has.
pub const OF_ANY_MODEL: Features = SAPPHIRE_RAPIDS;

/// What the host's processor has, and its kernel has turned on.
pub fn of_host() -> Features {
    let announced = Features::from_cpuid(|leaf, subleaf| {
        let CpuidResult { eax, ebx, ecx, edx } = __cpuid_count(leaf.0, subleaf);
        [eax, ebx, ecx, edx]
    });
    announced.without(Features::default().with_if(!is_x86_feature_detected!("avx"), &[AVX]))
}

/// The software CPU leaves x86-64-v3's arithmetic to the host, and can compute the rest.
pub fn of_software_cpu() -> Features {
    let has_v3 = Features::V3.without(Features::V2).without(of_host()) == Features::default();
    if has_v3 { softcpu::IMPLEMENTED } else { Features::V2 }
}

pub fn names(features: Features) -> String {
    features.iter().map(|feature: Feature| format!("{feature:?}")).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lacking(features: &[Feature]) -> Features {
        OF_ANY_MODEL.without(Features::of(features))
    }

    #[test]
    fn the_software_cpu_has_all_of_every_model() {
        assert_eq!(OF_ANY_MODEL, softcpu::IMPLEMENTED);
        for set in Model::all().map(InstructionSet::of) {
            assert_eq!(set.within(softcpu::IMPLEMENTED), (set, None));
        }
    }

    #[test]
    fn a_host_below_v3_gives_v2_and_says_so_if_that_is_less() {
        let (set, warning) = InstructionSet::of(Model::Haswell).within(lacking(&[MOVBE]));
        assert_eq!((set, warning.is_some()), (InstructionSet::V2, true));
        assert_eq!(InstructionSet::of(Model::Nehalem).within(Features::V2).1, None);
    }

    #[test]
    fn a_guest_is_promised_nothing_that_kvm_lacks() {
        let offered = lacking(&[SHA, XSAVEC]);
        let (set, warning) = InstructionSet::of(Model::SapphireRapids).within(offered);
        assert_eq!(set.features, offered);
        assert!(warning.unwrap().contains("lacks SHA, XSAVEC,"));
        let (set, warning) = InstructionSet::of(Model::Skylake).within(offered);
        assert!(set.features.has(AVX2) && !set.features.has(XSAVEC) && warning.is_none());
    }
}
