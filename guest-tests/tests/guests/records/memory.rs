//! `perf mem`.

use guest_tests::{Check, Guest, Program, Result, checks};

use super::recording::{self, Recording, Sample, assert_same};

pub const LINE: u64 = 64;
const PAGE: u64 = 4096;
/// Half the smallest first-level cache, and twice the largest last level.
pub const SMALL: u64 = 16 << 10;
pub const LARGE: u64 = 64 << 20;
const LOADS: u64 = LARGE / LINE / 2;
const PERIOD: u64 = 1009;

/// Levels in a sample's `data_src`.
pub const FROM_L1: u64 = 1 << 8;
const FROM_RAM: u64 = 1 << 12;

pub fn checks(model: &str) -> Vec<Check> {
    match model {
        "core2" => Vec::new(),
        "nehalem" => checks![loads_have_exact_addresses_and_miss_in_a_large_array],
        _ => checks![
            loads_have_exact_addresses_and_miss_in_a_large_array,
            the_defaults_sample_slow_loads_and_stores
        ],
    }
}

fn walk(guest: &mut Guest, size: u64) -> Result<Program> {
    guest.program("walk.S", &format!("-DSIZE={size} -DLOADS={LOADS}"))
}

fn loads_have_exact_addresses_and_miss_in_a_large_array(guest: &mut Guest) -> Result {
    let programs = [walk(guest, SMALL)?, walk(guest, LARGE)?];
    // Every load takes longer than 3 cycles.
    let record = format!("mem -t load record --ldlat 3 --all-user -c {PERIOD}");
    let outputs =
        guest.run_all(programs.each_ref().map(|program| recording::command(&record, program)))?;
    for ((size, program), output) in [SMALL, LARGE].into_iter().zip(programs).zip(outputs) {
        let samples = Recording::from(output)?.samples()?;
        let (site, array) = (program.symbol("load_site")?, program.symbol("array")?);
        let sampled = (PERIOD - 1..LOADS).step_by(PERIOD as usize);
        let expected: Vec<_> = sampled.map(|load| (site, array + load * LINE % size)).collect();
        let found: Vec<_> = samples.iter().map(|sample| (sample.ip, sample.address)).collect();
        assert_same(&found, &expected);

        let percent = |level| {
            100 * samples.iter().filter(|sample| sample.data_source & level != 0).count()
                / samples.len()
        };
        let (l1, ram) = (percent(FROM_L1), percent(FROM_RAM));
        // The prefetcher saves every second miss. The kernel's own accesses evict a few lines.
        let plausible =
            if size == SMALL { l1 >= 90 && ram == 0 } else { l1 == 0 && (40..=60).contains(&ram) };
        assert!(plausible, "{size} bytes: {l1}% from L1, {ram}% from RAM");
    }
    Ok(())
}

fn the_defaults_sample_slow_loads_and_stores(guest: &mut Guest) -> Result {
    // On sapphirerapids Linux gives the two events turns on counter 0, so the loads last a few ticks.
    let loads =
        if guest.setup.arguments.contains(&"sapphirerapids".into()) { 12 * LOADS } else { LOADS };
    let program = guest.program("walk.S", &format!("-DSIZE={LARGE} -DLOADS={loads}"))?;
    let samples =
        Recording::from(guest.run(recording::command("mem record --all-user", &program))?)?
            .samples()?;
    let array = program.symbol("array")?;
    let mut seen = 0;
    for (site, step) in [("load_site", LINE), ("store_site", PAGE)] {
        let site = program.symbol(site)?;
        let here: Vec<&Sample> = samples.iter().filter(|sample| sample.ip == site).collect();
        let fits = |offset: u64| offset < LARGE && offset.is_multiple_of(step);
        assert!(!here.is_empty() && here.iter().all(|sample| fits(sample.address - array)));
        seen += here.len();
    }
    assert_eq!(seen, samples.len());
    Ok(())
}
