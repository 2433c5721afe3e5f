//! `host_counters TEST`: tests vmm's host-counter code on whatever PMU this program finds.
//!
//! A loop on its own thread stands in for the KVM guest, so `exclude_host` is left clear. That
//! makes it work inside vmm's own guest too, which has a PMU on every host.

#[path = "../../../vmm/src/engine/counters/mod.rs"]
pub mod counters;
#[path = "../../../vmm/src/engine/rate.rs"]
pub mod rate;

use std::arch::asm;
use std::arch::x86_64::{_mm_clflush, _mm_mfence};
use std::mem::zeroed;
use std::ptr::null_mut;
use std::{env, fs};

use counters::{Backing, Counters, KnownLoop, Obstacle, Quantity, Source, Unserved};
use perf_event_open_sys::{bindings as perf, perf_event_open};
use rate::Rate;
use vpmu::{Config, Counts, Model, Pmu};

const IA32_PERFEVTSEL0: u32 = 0x186;
const IA32_PERF_GLOBAL_CTRL: u32 = 0x38F;
const IA32_A_PMC0: u32 = 0x4C1;
/// Event selects that are enabled and interrupt, for ring 3.
const INSTRUCTIONS: u64 = 0x51_00C0;
const BRANCHES: u64 = 0x51_00C4;
const CYCLES: u64 = 0x51_003C;
const OS: u64 = 1 << 17;

const LAPS: u64 = 1_000_000;
/// The host's counters also see this program's own code, and may overcount.
const TOLERANCE: u64 = LAPS / 50;

fn main() {
    // SAFETY: the set is initialised, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &sigio(), null_mut()) };
    log::set_logger(&Stderr).expect("nothing else sets a logger");
    log::set_max_level(log::LevelFilter::Warn);
    match env::args().nth(1).unwrap_or_default().as_str() {
        "trusts_only_what_counts_the_known_loop" => trusts_only_what_counts_the_known_loop(),
        "counters_with_one_select_stay_distinct" => counters_with_one_select_stay_distinct(),
        "events_are_reused" => events_are_reused(),
        "an_overflow_signals" => an_overflow_signals(),
        "a_late_signal_loses_no_count" => a_late_signal_loses_no_count(),
        "too_few_counters_are_noticed" => too_few_counters_are_noticed(),
        "a_clash_rules_out_only_itself" => a_clash_rules_out_only_itself(),
        "only_last_level_cache_events_are_used" => only_last_level_cache_events_are_used(),
        "a_lost_pin_is_noticed" => a_lost_pin_is_noticed(),
        "privilege_decides_the_source" => privilege_decides_the_source(),
        other => panic!("there is no test named {other}"),
    }
}

/// Two instructions a lap, of which one is a branch.
fn spin(laps: u64) {
    // SAFETY: the loop only counts its register down.
    unsafe { asm!("2: dec {0}", "jnz 2b", inout(reg) laps => _) };
}

fn find_backing(claimed_laps: u64) -> (Backing, Option<Obstacle>) {
    let run = &mut || {
        let line = 0_u8;
        // SAFETY: the address is that of a live byte.
        unsafe {
            _mm_clflush(&line);
            _mm_mfence();
            (&raw const line).read_volatile();
        }
        // SAFETY: the loop touches only this word and the registers that it names.
        unsafe {
            asm!(
                "2: add [rsi], eax", "mov eax, [rsi]", "mov eax, [rsi]", "mov rdi, rsi", "cmpsd",
                "sub rsi, 4", "jz 3f", "jmp 3f", "3: dec {0}", "jnz 2b",
                inout(reg) LAPS / 10 => _, in("rsi") &mut 0_u32, out("rdi") _, out("eax") _,
            );
        }
    };
    let [instructions, branches, conditional_branches, loads, stores] =
        [10, 3, 2, 4, 1].map(|in_a_lap| in_a_lap * claimed_laps / 10);
    let counts = Counts { cycles: 0, instructions, branches, conditional_branches, loads, stores };
    Backing::find(&mut KnownLoop { counts, run }, false)
}

/// A guest's PMU, and the host's counters behind it.
struct Rig {
    pmu: Pmu,
    counters: Counters,
    sources: Vec<Source>,
}

impl Rig {
    fn new(width: u32) -> Self {
        let config = Config::new(Model::Icelake).with_width(width).unwrap();
        let counters = Counters::new(find_backing(LAPS).0, Rate { hz: 3_000_000_000 });
        Self { pmu: Pmu::new(&config), counters, sources: Vec::new() }
    }

    /// As the engine does for a WRMSR.
    fn write(&mut self, msr: u32, value: u64) -> Result<(), Unserved> {
        self.counters.collect(&mut self.pmu);
        self.pmu.write_msr(msr, value).unwrap();
        self.follow()
    }

    fn follow(&mut self) -> Result<(), Unserved> {
        self.counters.follow(&self.pmu, |_, source| self.sources.push(source))
    }

    fn select(&mut self, counter: u32, select: u64) -> Result<(), Unserved> {
        self.write(IA32_PERFEVTSEL0 + counter, select)
    }

    fn read(&mut self, counter: u32) -> u64 {
        self.counters.collect(&mut self.pmu);
        self.follow().unwrap();
        self.pmu.rdpmc(counter).unwrap()
    }
}

#[track_caller]
fn assert_near(counted: u64, expected: u64) {
    assert!(counted.abs_diff(expected) <= TOLERANCE, "counted {counted}, expected {expected}");
}

fn sigio() -> libc::sigset_t {
    // SAFETY: a set of signals is plain data, and is empty when zeroed.
    unsafe {
        let mut set = zeroed();
        libc::sigaddset(&mut set, libc::SIGIO);
        set
    }
}

fn take_signal() -> bool {
    // SAFETY: the set and the time are initialised, and no details are asked for.
    unsafe { libc::sigtimedwait(&sigio(), null_mut(), &zeroed()) == libc::SIGIO }
}

fn trusts_only_what_counts_the_known_loop() {
    let (backing, obstacle) = find_backing(LAPS);
    assert!(obstacle.is_none(), "{obstacle:?}");
    for quantity in [Quantity::Cycles, Quantity::Instructions, Quantity::Branches] {
        assert!(backing.code(quantity).is_some(), "{quantity:?}");
    }
    let (backing, obstacle) = find_backing(LAPS + LAPS / 10);
    assert!(matches!(obstacle, Some(Obstacle::Miscounted { .. })), "{obstacle:?}");
    assert_eq!(backing.hardware, []);
}

fn counters_with_one_select_stay_distinct() {
    let mut rig = Rig::new(48);
    rig.select(0, INSTRUCTIONS).unwrap();
    spin(LAPS);
    rig.select(1, INSTRUCTIONS).unwrap();
    rig.select(2, BRANCHES).unwrap();
    spin(LAPS);
    assert_near(rig.read(0), 4 * LAPS);
    assert_near(rig.read(1), 2 * LAPS);
    assert_near(rig.read(2), LAPS);
    assert_eq!(rig.sources, [Source::Hardware; 3]);

    rig.write(IA32_PERF_GLOBAL_CTRL, 0b110).unwrap();
    let before = [0, 1, 2].map(|counter| rig.pmu.rdpmc(counter).unwrap());
    assert!(!rig.counters.add_back(&mut rig.pmu, false, None));
    assert!(rig.counters.add_back(&mut rig.pmu, true, None));
    assert_eq!(
        [0, 1, 2].map(|counter| rig.pmu.rdpmc(counter).unwrap() - before[counter as usize]),
        [0, 1, 0]
    );
}

fn events_are_reused() {
    // The host's kernel numbers events as they are opened.
    let next_id = || {
        let mut id = 0;
        // SAFETY: the ioctl writes one u64.
        assert_eq!(unsafe { perf_event_open_sys::ioctls::ID(open_event(0, -1), &mut id) }, 0);
        id
    };
    let mut rig = Rig::new(48);
    let first_id = next_id();
    rig.select(0, BRANCHES).unwrap();
    for _ in 0..10 {
        spin(LAPS / 10);
        rig.write(IA32_PERF_GLOBAL_CTRL, 0).unwrap();
        spin(LAPS / 10);
        rig.write(IA32_PERF_GLOBAL_CTRL, 1).unwrap();
    }
    assert_near(rig.read(0), LAPS);
    assert_eq!(next_id() - first_id, 2);
}

fn an_overflow_signals() {
    let mut rig = Rig::new(48);
    rig.select(0, INSTRUCTIONS).unwrap();
    // Each period is longer than the last, so one that was not set would signal early.
    for laps in [LAPS, 2 * LAPS, 4 * LAPS] {
        rig.write(IA32_A_PMC0, (1 << 48) - 2 * laps).unwrap();
        spin(laps - LAPS / 10);
        assert!(!take_signal());
        spin(LAPS / 5);
        assert!(take_signal());
        assert_near(rig.read(0), LAPS / 5);
        assert!(rig.pmu.take_pmi());
    }
}

fn a_late_signal_loses_no_count() {
    const LAP_OF_COUNTER: u64 = 1 << 20;
    let mut rig = Rig::new(20);
    rig.select(0, INSTRUCTIONS).unwrap();
    spin(2 * LAPS);
    assert_near(rig.read(0), 4 * LAPS % LAP_OF_COUNTER);
    assert!(take_signal() && rig.pmu.take_pmi());
}

/// An event on branches. With a `cpu` it is pinned and running, and outranks any thread's own.
fn open_event(pid: i32, cpu: i32) -> i32 {
    let mut attr = perf::perf_event_attr {
        size: size_of::<perf::perf_event_attr>() as u32,
        config: perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS.into(),
        ..Default::default()
    };
    attr.set_exclude_kernel(1);
    attr.set_pinned(1);
    attr.set_disabled((cpu < 0).into());
    // SAFETY: `attr` is whole, and holds its own size.
    let fd = unsafe { perf_event_open(&mut attr, pid, cpu, -1, 0) };
    assert!(fd >= 0, "{}", std::io::Error::last_os_error());
    fd
}

/// For a host with one CPU and four general counters.
fn too_few_counters_are_noticed() {
    let mut rig = Rig::new(48);
    open_event(-1, 0);
    (0..3).for_each(|counter| rig.select(counter, BRANCHES).unwrap());
    assert_eq!(rig.select(3, BRANCHES), Err(Unserved));
    assert!(rig.counters.is_idle() && !rig.counters.backing().covers(&rig.pmu));
    rig.select(0, 0).unwrap();
    spin(LAPS);
    assert_near(rig.read(3), LAPS);
}

/// For a Skylake, where only fixed counter 2 takes perf's reference cycles.
fn a_clash_rules_out_only_itself() {
    const REFERENCE_CYCLES: u64 = 0x51_013C;
    let mut rig = Rig::new(48);
    rig.select(0, REFERENCE_CYCLES).unwrap();
    assert_eq!(rig.select(1, REFERENCE_CYCLES), Err(Unserved));
    rig.select(1, INSTRUCTIONS).unwrap();
    rig.select(2, BRANCHES).unwrap();
    spin(LAPS);
    assert_near(rig.read(2), LAPS);
}

/// On AMD's processors, perf's generic cache events are the L2's.
fn only_last_level_cache_events_are_used() {
    let is_intel = fs::read_to_string("/proc/cpuinfo").unwrap().contains("GenuineIntel");
    let backing = find_backing(LAPS).0;
    assert!(backing.code(Quantity::Instructions).is_some());
    for quantity in [Quantity::CacheReferences, Quantity::CacheMisses] {
        assert_eq!(backing.code(quantity).is_some(), is_intel, "{quantity:?}");
    }
}

/// For the same host as `too_few_counters_are_noticed`.
fn a_lost_pin_is_noticed() {
    let mut rig = Rig::new(48);
    rig.select(0, BRANCHES).unwrap();
    spin(LAPS);
    assert_near(rig.read(0), LAPS);
    (0..4).for_each(|_| _ = open_event(-1, 0));
    spin(LAPS);
    rig.counters.collect(&mut rig.pmu);
    assert_eq!(rig.follow(), Err(Unserved));
}

/// For root, in a guest whose settings do not matter.
fn privilege_decides_the_source() {
    const NOBODY: u32 = 65534;
    let sources_at = |paranoid: &str| {
        // SAFETY: the call takes only an integer.
        let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
        fs::write("/proc/sys/kernel/perf_event_paranoid", paranoid).unwrap();
        become_user(NOBODY);
        let sources = [INSTRUCTIONS, INSTRUCTIONS | OS, CYCLES | OS].map(|select| {
            let mut rig = Rig::new(48);
            rig.select(0, select).map_or(Source::SoftwareCpu, |()| rig.sources[0])
        });
        let forbidden = matches!(find_backing(LAPS).1, Some(Obstacle::Forbidden));
        become_user(0);
        (sources, forbidden)
    };
    use Source::{Hardware, MachineClock, SoftwareCpu};
    assert_eq!(sources_at("3"), ([SoftwareCpu, SoftwareCpu, MachineClock], true));
    assert_eq!(sources_at("2"), ([Hardware, SoftwareCpu, MachineClock], false));
    assert_eq!(sources_at("1"), ([Hardware; 3], false));
}

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}
