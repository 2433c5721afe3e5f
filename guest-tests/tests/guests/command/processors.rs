//! perf on several processors.

use std::collections::BTreeSet;

use guest_tests::{Guest, Kernel, Result, Setup, Suite, checks};

const INTERRUPT_FLAG: u64 = 1 << 9;

pub fn register(suite: &mut Suite) {
    for (kernel, cpus) in [(Kernel::V6_1, 2), (Kernel::V6_12, 4)] {
        suite.boot(
            &format!("command/processors/{cpus}"),
            Setup::soft(kernel).options(&format!("--timing fixed --cpus {cpus}")),
            checks![
                a_migrating_thread_keeps_its_exact_count,
                perf_record_samples_each_by_nmi_even_with_interrupts_off,
                perf_top_names_kernel_symbols_on_each,
            ],
        );
    }
}

fn cpus(guest: &Guest) -> Result<u64> {
    Ok(guest.setup.arguments.last().expect("it ends with --cpus N").parse()?)
}

fn a_migrating_thread_keeps_its_exact_count(guest: &mut Guest) -> Result {
    const HOPS: u64 = 40;
    const N: u64 = 50_000;
    let flags = format!("-DCPUS={} -DHOPS={HOPS} -DN={N}", cpus(guest)?);
    let program = guest.program("migrate.S", &flags)?;
    let output = guest.run(format!("perf stat -x, -e instructions:u,migrations {program}"))?;
    assert_eq!(output.count("instructions:u")?, HOPS * (2 * N + 13) + 4);
    assert!(output.count("migrations")? >= HOPS - 1);
    Ok(())
}

/// A command that keeps every processor in the scheduler, much of which runs with interrupts off.
/// It is long enough for each to be sampled there dozens of times.
fn scheduling(guest: &mut Guest) -> Result<String> {
    let flags = format!("-DCPUS={} -DHOPS=20000 -DN=1", cpus(guest)?);
    Ok(guest.program("migrate.S", &flags)?.to_string())
}

fn perf_record_samples_each_by_nmi_even_with_interrupts_off(guest: &mut Guest) -> Result {
    let work = scheduling(guest)?;
    let [before, record, after, samples] = guest.run_all([
        "grep NMI: /proc/interrupts".into(),
        format!("perf record -B -N -a -e cycles -c 50021 -Iflags {work}"),
        "grep NMI: /proc/interrupts".into(),
        "perf script -F cpu,ip,sym,iregs".into(),
    ])?;
    record.success()?;
    let samples = samples.success()?.stdout();
    for cpu in 0..cpus(guest)? as usize {
        let nmis =
            |text: String| text.split_whitespace().nth(1 + cpu).unwrap_or("").parse::<usize>();
        // As in `[001] ffffffff81c5a0f2 __schedule ABI:2 FLAGS:0x46`.
        let rows = samples.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let rows: Vec<_> = rows.filter(|row| row[0] == format!("[{cpu:03}]")).collect();
        assert!(nmis(after.stdout())? - nmis(before.stdout())? >= rows.len(), "CPU {cpu}");
        let has_interrupts_off = |row: &&Vec<&str>| {
            let flags = row.last().and_then(|field| field.strip_prefix("FLAGS:0x")).unwrap_or("");
            u64::from_str_radix(flags, 16).is_ok_and(|flags| flags & INTERRUPT_FLAG == 0)
        };
        let symbols: BTreeSet<_> =
            rows.iter().filter(has_interrupts_off).map(|row| row[2]).collect();
        assert!(symbols.contains("__schedule"), "CPU {cpu} had interrupts off in {symbols:?}");
    }
    Ok(())
}

fn perf_top_names_kernel_symbols_on_each(guest: &mut Guest) -> Result {
    let work = scheduling(guest)?;
    let output = guest.run(format!(
        "{{ until grep -q PerfTop top; do sleep 1; done; {work}; sleep 3; echo q; sleep 1; }} |
         perf top --stdio -d 1 -E 2000 -c 100003 --sort cpu,symbol >top; cat top"
    ))?;
    let text = output.stdout();
    for cpu in 0..cpus(guest)? {
        let wanted = [&format!("{cpu:03}"), "[k]", "__schedule"];
        assert!(text.lines().any(|line| line.split_whitespace().skip(1).eq(wanted)), "CPU {cpu}");
    }
    Ok(())
}
