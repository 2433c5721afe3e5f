//! What CPUID tells the guest, on either engine.
//!
//! It offers only what the software CPU implements, since a guest on KVM may move there at any
//! moment. The model gives the identity, the caches and the PMU. The processors are the cores of
//! one package, with no SMT. There are no paravirtual leaves.

use vpmu::{CacheGeometry, Config, Model, Vendor};
use x86::cpuid::{AMD_REPEATED, EBX, ECX, EDX, Leaf};
use x86::xsave::YMM_HI128;
use x86::{Feature, Features, LINEAR_BITS, PHYSICAL_BITS, Xcr0};

use super::isa::InstructionSet;
use super::speculation::Immunity;

pub const BUS_HZ: u64 = 100_000_000;
/// Leaf 2's way to say that leaf 4 describes the caches.
const SEE_CACHE_PARAMETERS: u32 = 0xFF01;
/// Leaf 0x8000_0006's way to say that leaf 0x8000_001D gives the associativity.
const SEE_AMD_CACHE_PARAMETERS: u32 = 9;
/// Those that the PMU fills alone.
const PMU_LEAVES: [Leaf; 5] = [
    Leaf::PERFORMANCE_MONITORING,
    // Linux would take the rate of the APIC's timer from it, were it not given `tsc_early_khz`.
    Leaf::CRYSTAL_CLOCK,
    Leaf::LAST_BRANCH_RECORDS,
    Leaf::AMD_IBS,
    Leaf::AMD_PERFORMANCE_MONITORING,
];

/// What the processors of one machine have in common.
#[derive(Clone, Copy)]
pub struct Identity {
    pub pmu: Config,
    pub isa: InstructionSet,
    pub cpus: usize,
    pub clock_hz: u64,
    pub immunity: Immunity,
    /// The APIC's timer is said to have TSC-deadline mode.
    pub tsc_deadline: bool,
}

impl Identity {
    /// As on the software CPU.
    pub fn new(pmu: Config, isa: InstructionSet, cpus: usize, clock_hz: u64) -> Self {
        let whole = pmu
            .with_ibs()
            .with_trace((clock_hz / BUS_HZ) as u8, isa.features.has(Feature::PTWRITE));
        // `--isa v2` gives the CPUID of 0.1.0.
        let pmu = if isa.features.has(Feature::XSAVE) { whole } else { pmu };
        Self { pmu, isa, cpus, clock_hz, immunity: Immunity::of_software_cpu(), tsc_deadline: true }
    }

    /// All that CPUID announces, but for the PMU.
    pub fn features(&self) -> Features {
        use Feature::*;
        let &Self { pmu, isa, cpus, immunity, tsc_deadline, .. } = self;
        let amd = pmu.model().vendor() == Vendor::Amd;
        isa.features
            .with(&[HYPERVISOR, ARAT, INVARIANT_TSC, ARCH_CAPABILITIES])
            .with(&[FDP_EXCPTN_ONLY, ZERO_FCS_FDS, ERMS, FSRM])
            // With this, Linux trusts the TSC without watching it against a slower clock.
            .with(&[TSC_ADJUST])
            .with_if(tsc_deadline, &[TSC_DEADLINE])
            .with_if(cpus > 1, &[HTT])
            .with_if(amd, &[TOPOLOGY_EXTENSIONS])
            .with_if(pmu.has_ibs(), &[EXT_APIC_SPACE])
            .with_if(amd && cpus > 1, &[CMP_LEGACY])
            .with_if(immunity.has_controls, &[IBRS_IBPB, BHI_CTRL])
            .with_if(immunity.retbleed, &[BTC_NO])
            .with_if(amd && immunity.srso, &[SRSO_NO])
            .with_if(amd && immunity.tsa, &[TSA_SQ_NO, TSA_L1_NO, TSA_FILL_NO])
    }

    /// Of the Ice Lakes, Linux lets only the server's KVM give its guests PEBS: see `pebs_ept`.
    fn signature(&self) -> u32 {
        const ICE_LAKE_SERVER: u32 = 0x6_06A6;
        match self.pmu.model() {
            Model::Icelake if self.isa.is_nested() => ICE_LAKE_SERVER,
            model => model.signature(),
        }
    }

    /// Whether the PMU has anything to say there.
    fn has_leaf(&self, leaf: Leaf) -> bool {
        self.pmu.cpuid(leaf.0) != [0; 4]
    }

    /// That of the real processor, if it has XSAVE. rr takes any that has leaf 0xD to have that.
    fn last_basic_leaf(&self) -> Leaf {
        match self.pmu.model() {
            // Its LBR's leaf lies beyond that one.
            Model::SapphireRapids => Leaf(0x20),
            _ if !self.isa.features.has(Feature::XSAVE) => Leaf::TOPOLOGY,
            Model::Skylake => Leaf::FREQUENCIES,
            Model::Icelake => Leaf(0x1B),
            Model::Zen2 | Model::Zen4 => Leaf(0x10),
            _ => Leaf::EXTENDED_STATE,
        }
    }
}

pub struct Entry {
    pub leaf: Leaf,
    /// `None` if the leaf ignores ECX.
    pub subleaf: Option<u32>,
    /// EAX, EBX, ECX and EDX.
    pub registers: [u32; 4],
}

/// The leaves of one processor.
pub struct Cpuid {
    pub isa: InstructionSet,
    leaves: Vec<Entry>,
    vendor: Vendor,
    apic_id: u32,
}

impl Cpuid {
    pub fn new(identity: &Identity, cpu: usize) -> Self {
        let vendor = identity.pmu.model().vendor();
        let mut cpuid = Self { isa: identity.isa, leaves: Vec::new(), vendor, apic_id: cpu as u32 };
        cpuid.add_names(identity);
        cpuid.add_features(identity);
        cpuid.add_extended_state();
        cpuid.add_caches(identity);
        cpuid.add_topology(identity);
        if vendor == Vendor::Amd {
            cpuid.add_amd();
        }
        for leaf in PMU_LEAVES.into_iter().filter(|&leaf| identity.has_leaf(leaf)) {
            cpuid.add(leaf, [0; 4]);
        }
        if identity.has_leaf(Leaf::PROCESSOR_TRACE) {
            cpuid.add_subleaves(Leaf::PROCESSOR_TRACE, [[0; 4]; 2]);
        }
        let features = identity.features();
        for Entry { leaf, subleaf, registers } in &mut cpuid.leaves {
            let flags = features.cpuid(*leaf, subleaf.unwrap_or(0));
            let of_pmu = identity.pmu.cpuid_subleaf(leaf.0, subleaf.unwrap_or(0));
            *registers = std::array::from_fn(|i| registers[i] | flags[i] | of_pmu[i]);
        }
        cpuid
    }

    pub fn leaves(&self) -> &[Entry] {
        &self.leaves
    }

    /// Answers as hardware does, and as KVM does when it is given [`Self::leaves`].
    pub fn answer(&self, number: u32, subleaf: u32, osxsave: bool, xcr0: Xcr0) -> [u32; 4] {
        let leaf = self.redirect(Leaf(number));
        let mut registers = self.find(leaf, subleaf).unwrap_or_default();
        match (leaf, subleaf) {
            (Leaf::FEATURES, _) if osxsave => {
                registers[ECX] |= Features::of(&[Feature::OSXSAVE]).cpuid(leaf, 0)[ECX];
            }
            (Leaf::TOPOLOGY, 2..) => registers = [0, 0, subleaf & 0xFF, self.apic_id],
            (Leaf::EXTENDED_STATE, 0 | 1) => {
                let format = if subleaf == 0 { Feature::XSAVE } else { Feature::XSAVEC };
                registers[EBX] = when(self.isa.features.has(format), xcr0.area_size() as u32);
            }
            _ => {}
        }
        registers
    }

    /// Intel answers a leaf that is out of range with its last basic one.
    fn redirect(&self, leaf: Leaf) -> Leaf {
        let last_of = |first| self.find(first, 0).map_or(first, |[last, ..]| Leaf(last));
        let in_range = |first| (first..=last_of(first)).contains(&leaf);
        let exists = [Leaf::BASIC, Leaf::HYPERVISOR, Leaf::EXTENDED].into_iter().any(in_range);
        if exists || self.vendor == Vendor::Amd { leaf } else { last_of(Leaf::BASIC) }
    }

    fn find(&self, leaf: Leaf, subleaf: u32) -> Option<[u32; 4]> {
        let matches =
            |entry: &&Entry| entry.leaf == leaf && entry.subleaf.is_none_or(|s| s == subleaf);
        self.leaves.iter().find(matches).map(|entry| entry.registers)
    }

    fn add(&mut self, leaf: Leaf, registers: [u32; 4]) {
        self.leaves.push(Entry { leaf, subleaf: None, registers });
    }

    fn add_subleaves(&mut self, leaf: Leaf, subleaves: impl IntoIterator<Item = [u32; 4]>) {
        for (subleaf, registers) in (0..).zip(subleaves) {
            self.leaves.push(Entry { leaf, subleaf: Some(subleaf), registers });
        }
    }

    fn add_names(&mut self, identity: &Identity) {
        let [ebx, edx, ecx] = words(self.vendor.id());
        let last_extended = match self.vendor {
            Vendor::Intel => Leaf::SIZES,
            Vendor::Amd if identity.has_leaf(Leaf::AMD_PERFORMANCE_MONITORING) => {
                Leaf::AMD_PERFORMANCE_MONITORING
            }
            Vendor::Amd => Leaf::AMD_FEATURES_2,
        };
        self.add(Leaf::BASIC, [identity.last_basic_leaf().0, ebx, ecx, edx]);
        let amd = self.vendor == Vendor::Amd;
        self.add(Leaf::EXTENDED, [last_extended.0, when(amd, ebx), when(amd, ecx), when(amd, edx)]);

        let [ebx, ecx, edx] = words(b"vmm");
        self.add(Leaf::HYPERVISOR, [Leaf::HYPERVISOR.0, ebx, ecx, edx]);

        // perf's metrics take the TSC's rate from the end of an Intel processor's name.
        let rate = format!(" @ {:.2}GHz", identity.clock_hz as f64 / 1e9);
        let brand = [identity.pmu.model().brand(), if amd { "" } else { &rate }].concat();
        let brand: [u32; 12] = words(brand.as_bytes());
        for (number, &registers) in (Leaf::BRAND.0..).zip(brand.as_chunks().0) {
            self.add(Leaf(number), registers);
        }
    }

    /// The leaves of features, without their flags.
    fn add_features(&mut self, identity: &Identity) {
        let (amd, cpus) = (self.vendor == Vendor::Amd, identity.cpus);
        let signature = identity.signature();
        let ebx = self.apic_id << 24 | (cpus as u32) << 16 | (CacheGeometry::LINE / 8) << 8;
        self.add(Leaf::FEATURES, [signature, ebx, 0, 0]);
        self.add(Leaf::POWER, [0; 4]);
        self.add_subleaves(Leaf::STRUCTURED_FEATURES, [[2, 0, 0, 0], [0; 4], [0; 4]]);

        if identity.last_basic_leaf() >= Leaf::FREQUENCIES {
            let [core, bus] = [identity.clock_hz, BUS_HZ].map(|hz| (hz / 1_000_000) as u32);
            self.add(Leaf::FREQUENCIES, [core, core, bus, 0]);
        }

        let repeated = identity.isa.features.cpuid(Leaf::FEATURES, 0)[EDX] & AMD_REPEATED;
        self.add(Leaf::EXTENDED_FEATURES, [when(amd, signature), 0, 0, when(amd, repeated)]);
        self.add(Leaf::EXTENDED_POWER, [0; 4]);

        let cores = when(amd, core_id_bits(cpus) << 12 | (cpus as u32 - 1));
        self.add(Leaf::SIZES, [LINEAR_BITS << 8 | PHYSICAL_BITS, 0, cores, 0]);
    }

    /// [`Self::answer`] fills in the sizes that follow from XCR0.
    fn add_extended_state(&mut self) {
        if self.isa.features.has(Feature::XSAVE) {
            let all = self.isa.features.components();
            let components = [all.0 as u32, 0, all.area_size() as u32, 0];
            let avx = [YMM_HI128.len() as u32, YMM_HI128.start as u32, 0, 0];
            self.add_subleaves(Leaf::EXTENDED_STATE, [components, [0; 4], avx]);
        }
    }

    fn add_caches(&mut self, identity: &Identity) {
        const DATA: u32 = 1;
        const INSTRUCTION: u32 = 2;
        const UNIFIED: u32 = 3;
        const SELF_INITIALIZING: u32 = 1 << 8;
        const LINE: u32 = CacheGeometry::LINE;

        let intel = self.vendor == Vendor::Intel;
        let caches = identity.pmu.caches();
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
        self.add_subleaves(
            if intel { Leaf::CACHE_PARAMETERS } else { Leaf::AMD_CACHE_PARAMETERS },
            parameters,
        );

        let kib = |cache: CacheGeometry| cache.bytes() / 1024;
        let outer = |cache| associativity(self.vendor, cache) << 12 | when(!intel, 1 << 8) | LINE;
        let l3 = caches.l3.map_or(0, |l3| (kib(l3) / 512) << 18 | outer(l3));
        self.add(
            Leaf::L2_AND_L3,
            [0, 0, kib(caches.l2) << 16 | outer(caches.l2), when(!intel, l3)],
        );
        if intel {
            self.add(Leaf::CACHE_DESCRIPTORS, [SEE_CACHE_PARAMETERS, 0, 0, 0]);
        } else {
            let l1 = |cache: CacheGeometry| kib(cache) << 24 | cache.ways << 16 | 1 << 8 | LINE;
            self.add(Leaf::AMD_L1, [0, 0, l1(caches.l1d), l1(caches.l1i)]);
        }
    }

    fn add_topology(&mut self, &Identity { cpus, .. }: &Identity) {
        const THREAD_LEVEL: u32 = 1 << 8;
        const CORE_LEVEL: u32 = 2 << 8 | 1;
        let cores = [core_id_bits(cpus), cpus as u32, CORE_LEVEL, self.apic_id];
        self.add_subleaves(Leaf::TOPOLOGY, [[0, 1, THREAD_LEVEL, self.apic_id], cores]);
    }

    fn add_amd(&mut self) {
        self.add(Leaf::AMD_TOPOLOGY, [self.apic_id, self.apic_id, 0, 0]);
        self.add(Leaf::AMD_FEATURES_2, [0; 4]);
        if self.isa.is_nested() {
            const REVISION: u32 = 1;
            const ASIDS: u32 = 0x8000;
            self.add(Leaf::AMD_SVM, [REVISION, ASIDS, 0, 0]);
        }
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
    use super::*;

    impl Cpuid {
        /// As after a reset.
        fn query(&self, number: u32, subleaf: u32) -> [u32; 4] {
            self.answer(number, subleaf, false, Xcr0::X87)
        }
    }

    fn cpuid(model: Model, cpus: usize, cpu: usize) -> Cpuid {
        Cpuid::new(
            &Identity::new(Config::new(model), InstructionSet::of(model), cpus, 4_700_000_000),
            cpu,
        )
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
    fn each_feature_has_a_leaf_to_stand_in() {
        for (model, cpus) in Model::all().zip([1, 2].into_iter().cycle()) {
            let identity = Identity::new(Config::new(model), InstructionSet::of(model), cpus, 0);
            let cpuid = Cpuid::new(&identity, 0);
            let read = Features::from_cpuid(|leaf, subleaf| cpuid.query(leaf.0, subleaf));
            assert_eq!(read, identity.features(), "{model}");
        }
    }

    #[test]
    fn the_cache_leaves_describe_the_modelled_caches() {
        for model in Model::all() {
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
    fn what_the_system_has_turned_on_shows() {
        let (haswell, skylake) = (cpuid(Model::Haswell, 1, 0), cpuid(Model::Skylake, 1, 0));
        let osxsave = |on| skylake.answer(1, 0, on, Xcr0(1))[2] >> 27 & 1;
        assert_eq!([false, true].map(osxsave), [0, 1]);
        assert_eq!(skylake.answer(0xD, 0, true, Xcr0(3)), [7, 576, 832, 0]);
        assert_eq!(skylake.answer(0xD, 1, true, Xcr0(7)), [3, 832, 0, 0]);
        assert_eq!(skylake.answer(0xD, 2, true, Xcr0(7)), [256, 576, 0, 0]);
        assert_eq!(haswell.answer(0xD, 1, true, Xcr0(7)), [1, 0, 0, 0]);
        assert_eq!(haswell.answer(0xE, 0, true, Xcr0(7)), [7, 832, 832, 0]);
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
        assert_eq!(intel.query(0x4000_0100, 0), [4700, 4700, 100, 0]);
        assert_eq!(intel.query(9, 0), [0; 4]);
        assert_eq!(cpuid(Model::Zen2, 1, 0).query(0x4000_0100, 0), [0; 4]);
    }
}
