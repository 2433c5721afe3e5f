//! Choosing tests, and printing what each expected beside what it found.
//!
//! | kernel argument | meaning |
//! |---|---|
//! | `GROUP`, `GROUP/TEST` | run only these |
//! | `list` | print the names of the tests, and run none |
//! | `repeat=N` | run each test N times, so that its code gets hot. Only failures print twice |
//! | any other `KEY=VALUE` | left to the program |
//! | `inexact` | the counters may overcount and skid, so compare counts with a tolerance |

use core::fmt::{self, Display, Write};
use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use crate::{Ending, arguments, exit, memory, println};

const LIST: &str = "list";
const INEXACT: &str = "inexact";
const REPEAT: &str = "repeat=";

const FAILED_STATUS: u8 = 1;
const USAGE_STATUS: u8 = 2;

/// What a host's counter may add to a count: this many events, and this share of the count.
const INEXACT_EVENTS: u64 = 2000;
const INEXACT_PERCENT: u64 = 2;

const LABEL_WIDTH: usize = 50;
const VALUE_WIDTH: usize = 19;

static CHECKS: AtomicU32 = AtomicU32::new(0);
static FAILED: AtomicBool = AtomicBool::new(false);
static REPEATING: AtomicBool = AtomicBool::new(false);
static SKIPPED: AtomicBool = AtomicBool::new(false);

pub struct Test {
    pub name: &'static str,
    pub run: fn(),
}

pub struct Group {
    pub name: &'static str,
    pub tests: &'static [Test],
}

/// Defines a module's `TESTS` from the names of its test functions.
#[macro_export]
macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        pub const TESTS: &[$crate::Test] =
            &[$($crate::Test { name: stringify!($test), run: $test }),+];
    };
}

/// Defines the program: a function to call before each test, and the modules that have [`tests!`].
#[macro_export]
macro_rules! suite {
    (title: $title:expr, before_each: $before_each:expr, groups: [$($group:ident),+ $(,)?] $(,)?) => {
        #[unsafe(no_mangle)]
        fn bare_main() -> ! {
            let groups = [$($crate::Group { name: stringify!($group), tests: $group::TESTS }),+];
            $crate::run_suite(&$title, $before_each, &groups)
        }
    };
}

pub fn run_suite(title: &dyn Display, before_each: fn(), groups: &[Group]) -> ! {
    let tests = groups.iter().flat_map(|group| group.tests.iter().map(move |test| (group, test)));
    if arguments().any(|word| word == LIST) {
        tests.for_each(|(group, test)| println!("{}/{}", group.name, test.name));
        exit(0);
    }
    let filters = arguments().filter(|&word| word != INEXACT && !word.contains('='));
    for filter in filters.clone() {
        if !tests.clone().any(|(group, test)| selects(filter, group, test)) {
            println!("There is no test named {filter}. The kernel argument `{LIST}` names them.");
            exit(USAGE_STATUS);
        }
    }

    let rounds = arguments().find_map(|word| word.strip_prefix(REPEAT));
    let rounds = rounds.map_or(1, |text| text.parse::<u32>().expect("repeat= takes a number"));

    println!("{title}\r\n");
    print_row("", &"", &"expected", &"counted");
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    let everything = filters.clone().next().is_none();
    for (group, test) in tests {
        if !everything && !filters.clone().any(|filter| selects(filter, group, test)) {
            continue;
        }
        println!("{}/{}", group.name, test.name);
        for round in 0..rounds {
            REPEATING.store(round > 0, Relaxed);
            before_each();
            memory::scoped(test.run);
            if FAILED.load(Relaxed) || SKIPPED.load(Relaxed) {
                break;
            }
        }
        let checks = CHECKS.swap(0, Relaxed);
        match (FAILED.swap(false, Relaxed), SKIPPED.swap(false, Relaxed)) {
            (true, _) => failed += 1,
            (false, true) => skipped += 1,
            (false, false) if checks == 0 => panic!("the test checked nothing"),
            (false, false) => passed += 1,
        }
    }
    println!("\r\n{passed} passed, {failed} failed, {skipped} skipped");
    exit(if failed == 0 { 0 } else { FAILED_STATUS })
}

fn selects(filter: &str, group: &Group, test: &Test) -> bool {
    filter == group.name || filter.split_once('/') == Some((group.name, test.name))
}

/// Whether counts and the positions of PMIs are promised to be exact.
pub fn is_exact() -> bool {
    !arguments().any(|word| word == INEXACT)
}

/// Marks the running test as skipped. The test should then return.
pub fn skip(reason: &str) {
    SKIPPED.store(true, Relaxed);
    println!("  skip {reason}");
}

pub fn expect<T: Value>(label: impl Display, expected: T, found: T) {
    record(expected == found, &label, expected.show(), found.show());
}

pub fn expect_within(label: impl Display, expected: RangeInclusive<u64>, found: u64) {
    let passed = expected.contains(&found);
    match expected.into_inner() {
        (least, most) if least == most => record(passed, &label, &least, &found),
        (least, u64::MAX) => record(passed, &label, &format_args!("{least} or more"), &found),
        (least, most) => record(passed, &label, &format_args!("{least} to {most}"), &found),
    }
}

/// Compares a count of events: exactly, unless the counters are the host's.
pub fn expect_count(label: impl Display, expected: u64, counted: u64) {
    if is_exact() {
        return expect(label, expected, counted);
    }
    let slack = INEXACT_EVENTS + expected / 100 * INEXACT_PERCENT;
    expect_within(label, expected.saturating_sub(slack)..=expected + slack, counted);
}

fn record(passed: bool, label: &dyn Display, expected: &dyn Display, found: &dyn Display) {
    CHECKS.fetch_add(1, Relaxed);
    FAILED.fetch_or(!passed, Relaxed);
    if !passed || !REPEATING.load(Relaxed) {
        print_row(if passed { "ok" } else { "FAIL" }, label, expected, found);
    }
}

fn print_row(verdict: &str, label: &dyn Display, expected: &dyn Display, found: &dyn Display) {
    let gap = |column: usize, text| column.saturating_sub(width(text)).max(1);
    let first_gap = gap((LABEL_WIDTH + VALUE_WIDTH).saturating_sub(width(label)), expected);
    let second_gap = gap(VALUE_WIDTH, found);
    println!("  {verdict:4} {label}{:first_gap$}{expected}{:second_gap$}{found}", "", "");
}

/// The length of `text`. Format strings can pad only those values that cooperate.
fn width(text: &dyn Display) -> usize {
    struct Length(usize);
    impl Write for Length {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0 += text.len();
            Ok(())
        }
    }
    let mut length = Length(0);
    write!(length, "{text}").map_or(0, |()| length.0)
}

/// A number that is shown in hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Hex(pub u64);

impl Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// What [`expect`] can compare and show.
pub trait Value: PartialEq {
    fn show(&self) -> &dyn Display;
}

macro_rules! shown_by_display {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn show(&self) -> &dyn Display {
                self
            }
        }
    )*};
}

shown_by_display!(bool, u64, Hex, Ending);

impl<T: Value> Value for Result<T, Ending> {
    fn show(&self) -> &dyn Display {
        match self {
            Ok(value) => value.show(),
            Err(fault) => fault,
        }
    }
}
