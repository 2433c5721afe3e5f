//! Instruction-based sampling. Its periods take in the kernel's instructions, and so the end of the
//! handler of the last sample. The self-test has their exact lengths.

use guest_tests::{Check, Guest, Result, checks};

use super::maze::Maze;
use super::memory::{FROM_L1, LARGE, LINE, SMALL};
use super::recording::{self, Recording, Sample};
use crate::isa::require_v3;

const EVENTS: [&str; 2] = ["ibs_op/cnt_ctl=1/", "ibs_fetch//"];
/// More instructions than Linux runs between starting a period and returning to the program.
const HANDLER: u64 = 1500;

pub fn checks() -> Vec<Check> {
    checks![
        samples_name_instructions_in_the_order_that_they_ran,
        samples_come_at_the_period,
        precise_cycles_go_to_ibs,
        perf_mem_has_addresses_and_sources
    ]
}

/// The samples in the program's own code, for each of [`EVENTS`].
fn record_both(
    guest: &mut Guest,
    period: u64,
    program: &guest_tests::Program,
) -> Result<Vec<Vec<Sample>>> {
    require_v3()?;
    let command = |event| recording::command(&format!("record -e {event} -c {period}"), program);
    let read = |output| {
        let mut samples = Recording::from(output)?.samples()?;
        samples.retain(|sample| sample.ip as i64 > 0);
        Ok(samples)
    };
    guest.run_all(EVENTS.map(command))?.into_iter().map(read).collect()
}

fn samples_name_instructions_in_the_order_that_they_ran(guest: &mut Guest) -> Result {
    const PERIOD: usize = 2048;
    let Maze { program, trace } = Maze::new(guest)?;
    let ran = &trace.instructions;
    for samples in record_both(guest, PERIOD as u64, &program)? {
        assert!(samples.len() >= ran.len() / PERIOD * 3 / 4, "{} samples", samples.len());
        // How many instructions may have retired at the last sample. One in the kernel is unseen.
        let mut places = vec![0];
        for sample in samples {
            let reach = places[0]..ran.len().min(places[places.len() - 1] + 4 * PERIOD);
            places = reach.filter(|&at| ran[at] == sample.ip).map(|at| at + 1).collect();
            assert!(sample.exact && !places.is_empty(), "{sample:x?}");
        }
    }
    Ok(())
}

fn samples_come_at_the_period(guest: &mut Guest) -> Result {
    const PERIOD: u64 = 50_000;
    const INSTRUCTIONS: u64 = 6_000_004;
    let program = guest.program("loop.S", "-DN=1000000")?;
    for samples in record_both(guest, PERIOD, &program)? {
        // A timer's tick may take one.
        let expected = INSTRUCTIONS / PERIOD - 1..=INSTRUCTIONS / (PERIOD - HANDLER) + 1;
        assert!(expected.contains(&(samples.len() as u64)), "{} samples", samples.len());
    }
    Ok(())
}

fn precise_cycles_go_to_ibs(guest: &mut Guest) -> Result {
    require_v3()?;
    let Maze { program, trace } = Maze::new(guest)?;
    // Without G and H, Debian 12's perf excludes guests, which IBS cannot.
    let samples = Recording::make(guest, "-e cycles:ppGH -c 4096", &program)?.samples()?;
    let own: Vec<_> = samples.iter().filter(|sample| sample.ip as i64 > 0).collect();
    assert!(!own.is_empty() && samples.iter().all(|sample| sample.exact));
    assert!(own.iter().all(|sample| trace.instructions.contains(&sample.ip)));
    Ok(())
}

fn perf_mem_has_addresses_and_sources(guest: &mut Guest) -> Result {
    const LOAD: u64 = 1 << 1;
    const FROM_L2_L3_OR_RAM: u64 = 0b111 << 10;
    require_v3()?;
    let mut walk = |size| guest.program("walk.S", &format!("-DSIZE={size} -DLOADS=300000"));
    let programs = [walk(SMALL)?, walk(LARGE)?];
    let commands = programs.each_ref().map(|it| recording::command("mem record -c 4112", it));
    for ((size, program), output) in
        [SMALL, LARGE].into_iter().zip(programs).zip(guest.run_all(commands)?)
    {
        let (site, array) = (program.symbol("load_site")?, program.symbol("array")?);
        let mut loads = Recording::from(output)?.samples()?;
        loads.retain(|sample| sample.ip as i64 > 0 && sample.data_source & LOAD != 0);
        assert!(loads.len() >= 20, "{} loads", loads.len());
        for Sample { ip, address, .. } in &loads {
            assert!(*ip == site && address - array < size && address.is_multiple_of(LINE));
        }
        let from = |level| loads.iter().filter(|load| load.data_source & level != 0).count();
        let expected = if size == SMALL { from(FROM_L1) } else { from(FROM_L2_L3_OR_RAM) };
        assert!(
            expected > loads.len() * 3 / 4,
            "{size} bytes: {expected} of {} loads",
            loads.len()
        );
    }
    Ok(())
}
