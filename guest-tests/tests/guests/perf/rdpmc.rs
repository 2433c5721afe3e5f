//! RDPMC from a process.

use guest_tests::{Check, Guest, Result, checks};

pub fn checks() -> Vec<Check> {
    checks![rdpmc_agrees_with_read, rdpmc_with_no_event_kills_only_its_process]
}

fn rdpmc_agrees_with_read(guest: &mut Guest) -> Result {
    let program = guest.program("rdpmc.c", "")?;
    let counts = guest.run(format!("{program} mapped"))?;
    assert!(counts.number("rdpmc")? > 3_000_000);
    assert_eq!(counts.number("read")?, counts.number("rdpmc")? + 6);
    Ok(())
}

fn rdpmc_with_no_event_kills_only_its_process(guest: &mut Guest) -> Result {
    let program = guest.program("rdpmc.c", "")?;
    let [killed, next] = guest.run_all([program.to_string(), format!("{program} mapped")])?;
    killed.expect_status(128 + libc::SIGSEGV)?;
    next.success().map(drop)
}
