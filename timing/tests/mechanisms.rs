//! Each mechanism by itself, on made-up instructions. Expected cycles follow from Skylake's figures
//! in `docs/timing.md`.

use softcpu::{
    Access, AccessKind, BranchKind, Class, Code, Cpu, Limits, Observer, Retired, Shape, Straight,
    Stretch,
};
use timing::{Departures, Machine};
use vpmu::modelled::{Budget, Report, Signal, Signals};
use vpmu::{Config, Model};
use x86::{Linear, Physical};

const IP: u64 = 0x1000;
/// Its physical address.
const CODE: u64 = 1 << 30;
const LENGTH: u8 = 2;

#[derive(Clone, Copy)]
struct Step {
    shape: Shape,
    access: Option<(AccessKind, u64)>,
    next: u64,
}

fn plain(class: Class) -> Step {
    Step { shape: Shape::new(class, LENGTH), access: None, next: IP + u64::from(LENGTH) }
}

impl Step {
    /// It needs its own last result.
    fn chained(mut self) -> Self {
        (self.shape.reads[0], self.shape.address[0], self.shape.writes[0]) = (0, 0, 0);
        self
    }
}

fn access(kind: AccessKind, address: u64) -> Step {
    let mut step = Step { access: Some((kind, address)), ..plain(Class::Move) };
    step.shape.reaches_memory = true;
    step
}

fn branch(is_taken: bool) -> Step {
    let mut step = plain(Class::Move);
    step.shape.branch = Some(BranchKind::Conditional);
    Step { next: if is_taken { IP } else { step.next }, ..step }
}

/// Loads that no cache has and no prefetcher expects, in pages that the second TLB can hold.
fn scattered() -> impl Iterator<Item = Step> {
    let mut lines: Vec<u64> = (0..50_000).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut lines);
    lines.into_iter().take(20_000).map(|line| access(AccessKind::Load, 64 * line))
}

struct Rig {
    machine: Machine,
    /// It runs nothing.
    cpu: Cpu,
    now: u64,
}

impl Rig {
    fn new(departures: Departures) -> Self {
        let departures = Departures { thinning: Some(1), ..departures };
        let machine = Machine::new(&Config::new(Model::Skylake), departures, 2);
        Self { machine, cpu: Cpu::new(Default::default(), 1), now: 0 }
    }

    /// Returns the report, and how many steps were run.
    fn run(
        &mut self,
        cpu: usize,
        budget: &Budget,
        steps: impl Iterator<Item = Step>,
    ) -> (Report, u64) {
        let mut processor = self.machine.processor(cpu);
        processor.begin(&mut self.cpu, *budget, Limits::cycles(u64::MAX), [self.now; 2]);
        let mut count = 0;
        for Step { shape, access, next } in steps {
            let access = access.map(|(kind, address)| Access {
                linear: Linear(address),
                physical: Physical(address),
                kind,
                user: true,
                first: true,
                last: true,
            });
            let shapes = &[shape];
            let code = Code::single(Straight { linear: IP, physical: CODE, shapes });
            let accesses = access.as_slice();
            count += 1;
            let stretch =
                Stretch { user: true, delivered: false, unfinished: false, code, accesses, next };
            if processor.observe(stretch).is_some() {
                break;
            }
        }
        let report = processor.take_report(&Retired::default());
        self.now += report.cycles[1];
        (report, count)
    }

    fn cycles_each(&mut self, cpu: usize, steps: impl Iterator<Item = Step>) -> f64 {
        let (report, count) = self.run(cpu, &Budget::NONE, steps);
        report.cycles[1] as f64 / count as f64
    }
}

#[track_caller]
fn assert_costs(steps: impl Iterator<Item = Step>, cycles: f64) {
    let each = Rig::new(Departures::default()).cycles_each(0, steps);
    assert!((each / cycles - 1.0).abs() < 0.1, "{each} cycles each");
}

fn often(step: Step) -> impl Iterator<Item = Step> {
    std::iter::repeat_n(step, 20_000)
}

#[test]
fn independent_work_is_bound_by_width_and_units_and_a_chain_by_latency() {
    for (class, alone, chained) in [
        (Class::Integer, 0.25, 1.0),
        (Class::Multiply, 1.0, 3.0),
        (Class::FloatAdd, 0.5, 4.0),
        (Class::Divide, 8.0, 24.0),
    ] {
        assert_costs(often(plain(class)), alone);
        assert_costs(often(plain(class).chained()), chained);
    }
    assert_costs(often(access(AccessKind::Load, 0)), 0.5);
    assert_costs(often(access(AccessKind::Load, 0).chained()), 4.0);
    assert_costs(often(access(AccessKind::Store, 0)), 1.0);
}

#[test]
fn independent_misses_overlap_and_dependent_ones_do_not() {
    assert_costs(scattered().map(Step::chained), 200.0 + 8.0);
    assert_costs(scattered(), 200.0 / 10.0);
    let slower = Departures { memory_latency: Some(1000), ..Departures::default() };
    assert!(Rig::new(slower).cycles_each(0, scattered().map(Step::chained)) > 950.0);
}

#[test]
fn streams_and_strides_come_at_the_rate_of_memory() {
    for lines in [1, 5] {
        let walk = (0..20_000).map(|step| access(AccessKind::Load, 64 * lines * step));
        assert_costs(walk, 12.0);
    }
}

#[test]
fn a_pattern_is_learnt_and_chance_is_not() {
    let misses = |outcomes: &mut dyn FnMut(u64) -> bool| {
        let steps = (0..20_000).flat_map(|lap| {
            let mut again = branch(true);
            again.shape.branch = Some(BranchKind::Jump);
            again.shape.length *= 2;
            [branch(outcomes(lap)), again]
        });
        let (report, _) = Rig::new(Departures::default()).run(0, &Budget::NONE, steps);
        (report.tallies[1].sum(Signals::FROM_PREDICTOR), report.cycles[1])
    };
    assert!(misses(&mut |lap| lap % 7 != 0).0 < 100);
    let mut rng = fastrand::Rng::with_seed(1);
    let (missed, cycles) = misses(&mut |_| rng.bool());
    assert!((9_500..10_500).contains(&missed), "{missed}");
    assert!((15 * missed..20 * missed).contains(&cycles), "{cycles}");
}

#[test]
fn a_line_is_contested_only_while_two_processors_keep_writing_it() {
    let modified = |writes: usize, other_line: u64| {
        let mut rig = Rig::new(Departures::default());
        let updates = |line: u64| {
            [AccessKind::Load, AccessKind::Store].map(|kind| access(kind, 64 * line).chained())
        };
        rig.run(0, &Budget::NONE, std::iter::repeat_n(updates(0), writes).flatten());
        let (report, _) =
            rig.run(1, &Budget::NONE, std::iter::repeat_n(updates(other_line), 1000).flatten());
        report.tallies[1].get(Signal::LoadModified)
    };
    assert_eq!((modified(10_000, 1), modified(1, 0)), (0, 1));
    assert!(modified(10_000, 0) > 100);
}

#[test]
fn a_run_ends_with_the_instruction_that_spends_its_budget() {
    let miss_at_the_hundredth = || often(plain(Class::Integer)).take(99).chain(scattered());
    let watched = [Signals::of(&[Signal::LoadRam]); 2];
    for budget in
        [Budget { cycles: 100, ..Budget::NONE }, Budget { events: 1, watched, ..Budget::NONE }]
    {
        let mut rig = Rig::new(Departures::default());
        rig.cycles_each(0, often(plain(Class::Integer)));
        assert_eq!(rig.run(0, &budget, miss_at_the_hundredth()).1, 100);
    }
}

#[test]
fn code_that_flushes_itself_misses_the_last_level_each_time() {
    let misses = |flushed: u64| {
        let steps = std::iter::repeat_n(access(AccessKind::Flush, flushed), 100);
        let (report, _) = Rig::new(Departures::default()).run(0, &Budget::NONE, steps);
        report.tallies[1].sum(Signals::of(&[Signal::FetchRam]))
    };
    assert_eq!([misses(0), misses(CODE)], [1, 100]);
}
