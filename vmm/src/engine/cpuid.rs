//! What CPUID tells the guest, on either engine.
//!
//! The instruction set is the software CPU's whatever the model and the host, since a guest on KVM
//! may move there at any moment. The model gives the identity, the caches and the PMU. The
//! processors are the cores of one package, with no SMT. There are no paravirtual leaves.

use vpmu::{CacheGeometry, Config, Vendor};

use super::speculation::Immunity;

const FEATURES: u32 = 1;
const CACHE_DESCRIPTORS: u32 = 2;
const CACHE_PARAMETERS: u32 = 4;
const POWER: u32 = 6;
const MORE_FEATURES: u32 = 7;
const PERFMON: u32 = 0xA;
/// The last basic leaf. rr takes a processor that has leaf 0xD to have XSAVE, and cannot replay.
const TOPOLOGY: u32 = 0xB;
const HYPERVISOR: u32 = 0x4000_0000;
const EXTENDED: u32 = 0x8000_0000;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const BRAND: u32 = 0x8000_0002;
const AMD_L1: u32 = 0x8000_0005;
const L2_AND_L3: u32 = 0x8000_0006;
const EXTENDED_POWER: u32 = 0x8000_0007;
const SIZES: u32 = 0x8000_0008;
const AMD_CACHE_PARAMETERS: u32 = 0x8000_001D;
const AMD_TOPOLOGY: u32 = 0x8000_001E;
const AMD_MORE_FEATURES: u32 = 0x8000_0021;

/// SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2 and POPCNT.
const FEATURES_ECX: u32 = bits(&[0, 9, 13, 19, 20, 23]);
/// FPU, DE, PSE, TSC, MSR, PAE, MCE, CX8, APIC, SEP, PGE, MCA, CMOV, PAT, CLFSH, MMX, FXSR, SSE
/// and SSE2.
const FEATURES_EDX: u32 =
    bits(&[0, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 14, 15, 16, 19, 23, 24, 25, 26]);
/// LAHF.
const EXTENDED_FEATURES_ECX: u32 = bits(&[0]);
/// SYSCALL, NX, 1 GiB pages, RDTSCP and long mode.
const EXTENDED_FEATURES_EDX: u32 = bits(&[11, 20, 26, 27, 29]);
/// The bits of leaf 1's EDX that AMD repeats in leaf 0x8000_0001.
const AMD_REPEATED: u32 = 0x0183_F3FF;

/// What a host must have to run the guest itself: a leaf, with its bits of ECX and of EDX.
pub const INSTRUCTION_SET: [(u32, u32, u32); 2] = [
    (FEATURES, FEATURES_ECX, FEATURES_EDX),
    (EXTENDED_FEATURES, EXTENDED_FEATURES_ECX, EXTENDED_FEATURES_EDX),
];

const TSC_DEADLINE: u32 = 1 << 24;
const UNDER_HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
const ARAT: u32 = 1 << 2;
const TSC_ADJUST: u32 = 1 << 1;
const FDP_EXCPTN_ONLY: u32 = 1 << 6;
const ERMS: u32 = 1 << 9;
const ZERO_FCS_FDS: u32 = 1 << 13;
const FSRM: u32 = 1 << 4;
const IBRS_IBPB: u32 = 1 << 26;
const ARCH_CAPABILITIES: u32 = 1 << 29;
const BHI_CTRL: u32 = 1 << 4;
const CMP_LEGACY: u32 = 1 << 1;
const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;
const INVARIANT_TSC: u32 = 1 << 8;
const BTC_NO: u32 = 1 << 29;
const SRSO_NO: u32 = 1 << 29;
const TSA_NO: u32 = bits(&[1, 2, 7]);

const PHYSICAL_ADDRESS_BITS: u32 = 40;
const LINEAR_ADDRESS_BITS: u32 = 48;
/// Leaf 2's way to say that leaf 4 describes the caches.
const SEE_CACHE_PARAMETERS: u32 = 0xFF01;
/// Leaf 0x8000_0006's way to say that leaf 0x8000_001D gives the associativity.
const SEE_AMD_CACHE_PARAMETERS: u32 = 9;

const fn bits(positions: &[u32]) -> u32 {
    match positions {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

/// What the processors of one machine have in common.
#[derive(Clone, Copy)]
pub struct Identity {
    pub pmu: Config,
    pub cpus: usize,
    pub clock_hz: u64,
    pub immunity: Immunity,
    /// The APIC's timer is said to have TSC-deadline mode.
    pub tsc_deadline: bool,
}

impl Identity {
    /// As on the software CPU.
    pub fn new(pmu: Config, cpus: usize, clock_hz: u64) -> Self {
        Self { pmu, cpus, clock_hz, immunity: Immunity::of_software_cpu(), tsc_deadline: true }
    }
}

pub struct Leaf {
    pub number: u32,
    /// `None` if the leaf ignores ECX.
    pub subleaf: Option<u32>,
    /// EAX, EBX, ECX and EDX.
    pub registers: [u32; 4],
}

/// The leaves of one processor.
pub struct Cpuid {
    leaves: Vec<Leaf>,
    vendor: Vendor,
    apic_id: u32,
}

impl Cpuid {
    pub fn new(identity: &Identity, cpu: usize) -> Self {
        let vendor = identity.pmu.model().vendor();
        let mut cpuid = Self { leaves: Vec::new(), vendor, apic_id: cpu as u32 };
        cpuid.add_names(identity);
        cpuid.add_features(identity);
        cpuid.add_caches(identity);
        cpuid.add_topology(identity);
        match vendor {
            Vendor::Intel => cpuid.add(PERFMON, [0; 4]),
            Vendor::Amd => cpuid.add_amd(identity),
        }
        for leaf in &mut cpuid.leaves {
            let of_pmu = identity.pmu.cpuid(leaf.number);
            leaf.registers = std::array::from_fn(|i| leaf.registers[i] | of_pmu[i]);
        }
        cpuid
    }

    pub fn leaves(&self) -> &[Leaf] {
        &self.leaves
    }

    /// Answers as hardware does, and as KVM does when it is given [`Self::leaves`].
    pub fn query(&self, number: u32, subleaf: u32) -> [u32; 4] {
        let last_of = |first| self.find(first, 0).map(|[last, ..]| last);
        let in_range = |first| last_of(first).is_some_and(|last| (first..=last).contains(&number));
        match self.find(number, subleaf) {
            Some(registers) => registers,
            None if number == TOPOLOGY => [0, 0, subleaf & 0xFF, self.apic_id],
            None if self.vendor == Vendor::Amd => [0; 4],
            None if [0, HYPERVISOR, EXTENDED].into_iter().any(in_range) => [0; 4],
            // Intel answers a leaf that is out of range with its last basic one.
            None => self.query(TOPOLOGY, subleaf),
        }
    }

    fn find(&self, number: u32, subleaf: u32) -> Option<[u32; 4]> {
        let matches =
            |leaf: &&Leaf| leaf.number == number && leaf.subleaf.is_none_or(|s| s == subleaf);
        self.leaves.iter().find(matches).map(|leaf| leaf.registers)
    }

    fn add(&mut self, number: u32, registers: [u32; 4]) {
        self.leaves.push(Leaf { number, subleaf: None, registers });
    }

    fn add_subleaves(&mut self, number: u32, subleaves: impl IntoIterator<Item = [u32; 4]>) {
        for (subleaf, registers) in (0..).zip(subleaves) {
            self.leaves.push(Leaf { number, subleaf: Some(subleaf), registers });
        }
    }

    fn add_names(&mut self, identity: &Identity) {
        let [ebx, edx, ecx] = words(self.vendor.id());
        let last_extended = match self.vendor {
            Vendor::Intel => SIZES,
            Vendor::Amd => AMD_MORE_FEATURES,
        };
        self.add(0, [TOPOLOGY, ebx, ecx, edx]);
        let amd = self.vendor == Vendor::Amd;
        self.add(EXTENDED, [last_extended, when(amd, ebx), when(amd, ecx), when(amd, edx)]);

        let [ebx, ecx, edx] = words(b"vmm");
        self.add(HYPERVISOR, [HYPERVISOR, ebx, ecx, edx]);

        // perf's metrics take the TSC's rate from the end of an Intel processor's name.
        let rate = format!(" @ {:.2}GHz", identity.clock_hz as f64 / 1e9);
        let brand = [identity.pmu.model().brand(), if amd { "" } else { &rate }].concat();
        let brand: [u32; 12] = words(brand.as_bytes());
        for (number, &registers) in (BRAND..).zip(brand.as_chunks().0) {
            self.add(number, registers);
        }
    }

    fn add_features(&mut self, &Identity { pmu, cpus, immunity, tsc_deadline, .. }: &Identity) {
        let (amd, several) = (self.vendor == Vendor::Amd, cpus > 1);
        let signature = pmu.model().signature();
        let ebx = self.apic_id << 24 | (cpus as u32) << 16 | (CacheGeometry::LINE / 8) << 8;
        let ecx = FEATURES_ECX | when(tsc_deadline, TSC_DEADLINE) | UNDER_HYPERVISOR;
        self.add(FEATURES, [signature, ebx, ecx, FEATURES_EDX | when(several, HTT)]);
        self.add(POWER, [ARAT, 0, 0, 0]);

        // With IA32_TSC_ADJUST, Linux trusts the TSC without watching it against a slower clock.
        let ebx = TSC_ADJUST | FDP_EXCPTN_ONLY | ERMS | ZERO_FCS_FDS;
        let edx = FSRM | ARCH_CAPABILITIES | when(immunity.has_controls, IBRS_IBPB);
        let controls = [0, 0, 0, when(immunity.has_controls, BHI_CTRL)];
        self.add_subleaves(MORE_FEATURES, [[2, ebx, 0, edx], [0; 4], controls]);

        let ecx = when(amd, TOPOLOGY_EXTENSIONS | when(several, CMP_LEGACY));
        let edx = when(amd, FEATURES_EDX & AMD_REPEATED);
        self.add(
            EXTENDED_FEATURES,
            [when(amd, signature), 0, EXTENDED_FEATURES_ECX | ecx, EXTENDED_FEATURES_EDX | edx],
        );
        self.add(EXTENDED_POWER, [0, 0, 0, INVARIANT_TSC]);

        let eax = LINEAR_ADDRESS_BITS << 8 | PHYSICAL_ADDRESS_BITS;
        let cores = when(amd, core_id_bits(cpus) << 12 | (cpus as u32 - 1));
        self.add(SIZES, [eax, when(immunity.retbleed, BTC_NO), cores, 0]);
    }

    fn add_caches(&mut self, identity: &Identity) {
        const DATA: u32 = 1;
        const INSTRUCTION: u32 = 2;
        const UNIFIED: u32 = 3;
        const SELF_INITIALIZING: u32 = 1 << 8;
        const LINE: u32 = CacheGeometry::LINE;

        let intel = self.vendor == Vendor::Intel;
        let caches = identity.pmu.model().caches();
        let others = identity.cpus as u32 - 1;
        let last_level = if caches.l3.is_some() { 3 } else { 2 };
        let private =
            [(1, DATA, caches.l1d), (1, INSTRUCTION, caches.l1i), (2, UNIFIED, caches.l2)];
        let all = private.into_iter().chain(caches.l3.map(|l3| (3, UNIFIED, l3)));
        let parameters = all.map(|(level, kind, cache)| {
            let sharing = when(intel, others << 26) | when(level == last_level, others << 14);
            let eax = sharing | SELF_INITIALIZING | level << 5 | kind;
            [eax, (cache.ways - 1) << 22 | (LINE - 1), cache.sets - 1, 0]
        });
        self.add_subleaves(if intel { CACHE_PARAMETERS } else { AMD_CACHE_PARAMETERS }, parameters);

        let kib = |cache: CacheGeometry| cache.bytes() / 1024;
        let outer = |cache| associativity(self.vendor, cache) << 12 | when(!intel, 1 << 8) | LINE;
        let l3 = caches.l3.map_or(0, |l3| (kib(l3) / 512) << 18 | outer(l3));
        self.add(L2_AND_L3, [0, 0, kib(caches.l2) << 16 | outer(caches.l2), when(!intel, l3)]);
        if intel {
            self.add(CACHE_DESCRIPTORS, [SEE_CACHE_PARAMETERS, 0, 0, 0]);
        } else {
            let l1 = |cache: CacheGeometry| kib(cache) << 24 | cache.ways << 16 | 1 << 8 | LINE;
            self.add(AMD_L1, [0, 0, l1(caches.l1d), l1(caches.l1i)]);
        }
    }

    fn add_topology(&mut self, &Identity { cpus, .. }: &Identity) {
        const THREAD_LEVEL: u32 = 1 << 8;
        const CORE_LEVEL: u32 = 2 << 8 | 1;
        let cores = [core_id_bits(cpus), cpus as u32, CORE_LEVEL, self.apic_id];
        self.add_subleaves(TOPOLOGY, [[0, 1, THREAD_LEVEL, self.apic_id], cores]);
    }

    fn add_amd(&mut self, &Identity { immunity, .. }: &Identity) {
        self.add(AMD_TOPOLOGY, [self.apic_id, self.apic_id, 0, 0]);
        self.add(
            AMD_MORE_FEATURES,
            [when(immunity.srso, SRSO_NO), 0, when(immunity.tsa, TSA_NO), 0],
        );
    }
}

fn when(condition: bool, bits: u32) -> u32 {
    if condition { bits } else { 0 }
}

fn core_id_bits(cpus: usize) -> u32 {
    cpus.next_power_of_two().ilog2()
}

/// Leaf 0x8000_0006's code for the number of ways.
fn associativity(vendor: Vendor, cache: CacheGeometry) -> u32 {
    const SEE_LEAF_4: u32 = 7;
    match (cache.ways, vendor) {
        (4, _) => 4,
        (8, _) => 6,
        (16, _) => 8,
        (_, Vendor::Intel) => SEE_LEAF_4,
        (_, Vendor::Amd) => SEE_AMD_CACHE_PARAMETERS,
    }
}

/// Text as CPUID returns it, padded with zeros.
fn words<const N: usize>(text: &[u8]) -> [u32; N] {
    let byte = |at: usize| text.get(at).copied().unwrap_or(0);
    std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|i| byte(4 * word + i))))
}

#[cfg(test)]
mod tests {
    use vpmu::Model;

    use super::*;

    fn cpuid(model: Model, cpus: usize, cpu: usize) -> Cpuid {
        Cpuid::new(&Identity::new(Config::new(model), cpus, 4_700_000_000), cpu)
    }

    #[test]
    fn the_vendor_is_spelt_in_ebx_edx_ecx() {
        assert_eq!(
            cpuid(Model::Skylake, 1, 0).query(0, 0)[1..],
            [0x756E_6547, 0x6C65_746E, 0x4965_6E69]
        );
        assert_eq!(
            cpuid(Model::Zen2, 1, 0).query(0, 0)[1..],
            [0x6874_7541, 0x444D_4163, 0x6974_6E65]
        );
    }

    #[test]
    fn the_cache_leaves_describe_the_modelled_caches() {
        for model in Model::ALL {
            let leaf = if model.vendor() == Vendor::Intel { 4 } else { 0x8000_001D };
            let cpuid = cpuid(model, 1, 0);
            let sizes: Vec<_> = (0..)
                .map(|subleaf| cpuid.query(leaf, subleaf))
                .take_while(|[eax, ..]| eax & 0x1F != 0)
                .map(|[_, ebx, ecx, _]| ((ebx >> 22) + 1) * ((ebx & 0xFFF) + 1) * (ecx + 1))
                .collect();
            let caches = model.caches();
            let modelled = [caches.l1d, caches.l1i, caches.l2].into_iter().chain(caches.l3);
            assert_eq!(sizes, modelled.map(CacheGeometry::bytes).collect::<Vec<_>>(), "{model}");
        }
    }

    #[test]
    fn five_cpus_are_five_cores_of_one_package() {
        let cpuid = cpuid(Model::Skylake, 5, 4);
        assert_eq!(cpuid.query(1, 0)[1] >> 24, 4);
        assert_eq!(cpuid.query(0xB, 0), [0, 1, 0x100, 4]);
        assert_eq!(cpuid.query(0xB, 1), [3, 5, 0x201, 4]);
        assert_eq!(cpuid.query(0xB, 2), [0, 0, 2, 4]);
    }

    #[test]
    fn a_leaf_out_of_range_is_the_last_basic_one_on_intel_and_zero_on_amd() {
        let intel = cpuid(Model::Skylake, 1, 0);
        assert_eq!(intel.query(0x4000_0100, 0), intel.query(0xB, 0));
        assert_eq!(intel.query(9, 0), [0; 4]);
        assert_eq!(cpuid(Model::Zen2, 1, 0).query(0x4000_0100, 0), [0; 4]);
    }
}
