//! Debugging Linux's PMU driver.

use std::fs;
use std::process::Command;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files, run};

use super::{Debugged, assert_same_run, monitored, printed, tests};

/// 6,000,004 instructions, counted and then sampled.
const WORK: &str = r#"
    $1 grep -w intel_pmu_handle_irq /proc/kallsyms
    $2 stat -x, -e instructions:u,instructions:k,cycles,cache-misses $3
    $2 record -q -B -N -e instructions:u -c 100003 -o /tmp/samples $3
    $1 grep PMI /proc/interrupts"#;
const PMIS: u64 = 6_000_004 / 100_003;

pub fn register(suite: &mut Suite) {
    tests!(suite, "linux": a_break_in_the_pmi_handler_shows_the_overflow_and_changes_no_count);
}

fn a_break_in_the_pmi_handler_shows_the_overflow_and_changes_no_count() -> Result {
    Program::installed("gdb")?;
    let programs =
        [Program::busybox()?, Program::perf()?, Program::build("loop.S", "-DN=1000000")?];
    let mut vmm = Vmm::linux(Kernel::V6_12)?.options("--cpus 2 --memory 256M --pmu-trace trace");
    for program in &programs {
        vmm = vmm.file("--with", &program.0);
    }
    let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?).file("--", &programs[0].0);
    let vmm = vmm.args(["sh", "-c", WORK, "sh"]).args(programs.iter().map(|program| &program.0));
    let vmm = vmm.env("VMM_TEST_TRANSLATION", "hot");
    // The guest sees its working directory.
    let folder = files::new_folder()?;
    let in_folder = |command: &mut Command| _ = command.current_dir(&folder).env("HOME", &folder);

    let mut command = vmm.command()?;
    in_folder(&mut command);
    let plain = run(&mut command)?.success()?;
    assert_eq!(plain.count("instructions:u")?, 6_000_004);
    let trace = fs::read(folder.join("trace"))?;
    fs::remove_file(folder.join("trace"))?;
    let handler = plain.stdout().split(' ').next().unwrap_or_default().to_string();

    let mut debugged = Debugged::start_at(files::new_folder()?.join("gdb.sock"), vmm, in_folder)?;
    debugged.kernel = None;
    let gdb = debugged.debug(&format!(
        r#"break *0x{handler}
           continue
           printf "> %lx\n", $pc
           eval "monitor pmu %d", $_thread - 1
           stepi 200
           ignore 1 1000
           continue
           info breakpoints
           printf "> %d\n", $_exitcode"#
    ))?;
    assert_eq!(printed(&gdb), [&handler, "0"]);
    // Linux counts instructions on fixed counter 0, whose overflow is bit 32.
    assert_eq!(monitored(&gdb, "IA32_PERF_GLOBAL_STATUS"), [1 << 32], "{gdb}");
    assert!(gdb.stdout().contains(&format!("already hit {PMIS} times")), "{gdb}");
    assert_same_run(&debugged.end()?, &plain);
    assert!(fs::read(folder.join("trace"))? == trace, "the traces differ");
    Ok(())
}
