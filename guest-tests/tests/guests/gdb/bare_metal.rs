//! gdb's commands, on the code in `bare/debugged`.

use guest_tests::{Output, Result, Suite, Vmm};

use super::{Debugged, assert_same_run, bare, monitored, printed, tests};
use crate::isa::require_v3;

pub fn register(suite: &mut Suite) {
    tests!(suite, "bare_metal":
        the_guest_waits_at_its_first_instruction,
        each_step_is_one_instruction_to_the_pmu,
        watchpoints_stop_after_their_kind_of_access,
        written_registers_and_memory_reach_the_guest,
        impossible_accesses_are_errors,
        each_cpu_is_a_thread_and_no_hit_is_lost,
        a_cpu_can_be_stopped_in_real_mode,
        stepping_one_cpu_keeps_the_interleaving,
        stops_leave_records_as_they_were,
        stops_leave_a_trace_as_it_was,
    );
}

/// gdb's output, having checked that the run was as without it.
fn watch(vmm: Vmm, script: &str) -> Result<Output> {
    let debugged = Debugged::start(vmm.clone())?;
    let gdb = debugged.debug(script)?;
    assert_same_run(&debugged.end()?, &vmm.run()?.success()?);
    Ok(gdb)
}

fn the_guest_waits_at_its_first_instruction() -> Result {
    // Multiboot gives its magic number in EAX, with paging off. The breakpoint is set before paging.
    let script = r#"
        printf "> %d %x %d\n", $pc == &multiboot_entry, $eax, (unsigned) $cr0 >> 31
        hbreak *lap
        continue
        printf "> %d %ld %d\n", $pc == &lap, $rdi, (unsigned) $cr0 >> 31
        info registers efer
        monitor help"#;
    let gdb = watch(bare("debugged", "laps")?, script)?;
    assert_eq!(printed(&gdb), ["1 2badb002 0", "1 100 1"]);
    assert!(gdb.stdout().contains("[ SCE LME LMA NXE ]"), "{gdb}");
    assert!(gdb.stderr().contains("monitor pmu"), "{gdb}");
    Ok(())
}

fn each_step_is_one_instruction_to_the_pmu() -> Result {
    let script = r#"
        break *lap if $rdi == 50 || $rdi == 10
        continue
        monitor pmu
        stepi
        printf "> %d\n", $pc == &after_store
        monitor pmu
        stepi 4
        printf "> %d %ld\n", $pc == &lap, $rdi
        monitor pmu
        continue
        monitor pmu"#;
    let gdb = watch(bare("debugged", "laps")?, script)?;
    assert_eq!(printed(&gdb), ["1", "1 49"]);
    let counts = monitored(&gdb, "IA32_PMC0");
    assert_eq!(Vec::from_iter(counts.iter().map(|count| count - counts[0])), [0, 1, 5, 5 * 40]);
    Ok(())
}

fn watchpoints_stop_after_their_kind_of_access() -> Result {
    let script = r#"
        define next_two
          continue
          printf "> %d%d %ld\n", $pc == &after_store, $pc == &after_load, $rdi
          continue
          printf "> %d%d %ld\n", $pc == &after_store, $pc == &after_load, $rdi
          delete
        end
        watch *(long *) &CELL
        next_two
        awatch *(long *) &CELL
        next_two
        rwatch *(long *) &CELL
        next_two"#;
    let gdb = watch(bare("debugged", "laps")?, script)?;
    assert_eq!(printed(&gdb), ["10 100", "10 99", "01 99", "10 98", "01 98", "01 97"]);
    Ok(())
}

fn written_registers_and_memory_reach_the_guest() -> Result {
    let debugged = Debugged::start(bare("debugged", "sum")?)?;
    let gdb = debugged.debug(
        r#"break *sum_ready
           continue
           printf "> %x\n", $ftag
           set $rax = 1
           set *(long *) &CELL = 2
           set $xmm3.v2_int64[0] = 4
           set $ymm3.v4_int64[3] = 0x77
           set $st0 = 8
           set $gs_base = 0x1234
           stepi
           printf "> %x %lx %lx\n", $ftag, $gs_base, $ymm3.v4_int64[3]
           continue
           printf "> %d\n", $_exitcode"#,
    )?;
    // The one value on the x87 stack is in R7: zero at first, and then valid.
    assert_eq!(printed(&gdb), ["7fff", "3fff 1234 77", "15"]);
    debugged.end()?.expect_status(15).map(drop)
}

fn impossible_accesses_are_errors() -> Result {
    let vmm = bare("debugged", "laps")?;
    let debugged = Debugged::start(vmm.clone())?;
    let mut gdb = debugged.gdb("break *lap\ncontinue")?;
    // The local APIC, an unmapped address, and values that the processor would refuse.
    let commands = ["x/x 0xfee00030", "set *(int *) (1L << 40) = 1", "set $cr4 = 0", "set $cs = 0"];
    gdb.args(commands.into_iter().flat_map(|command| ["-ex", command]));
    let errors = guest_tests::run(gdb.args(["-ex", "monitor pmu 1", "-ex", "monitor x"]))?.stderr();
    let counts = ["Cannot access memory", "Could not write register", "no CPU 1", "monitor help"]
        .map(|error| errors.matches(error).count());
    assert_eq!(counts, [2, 2, 1, 1], "{errors}");
    assert_same_run(&debugged.end()?, &vmm.run()?.success()?);
    Ok(())
}

fn each_cpu_is_a_thread_and_no_hit_is_lost() -> Result {
    // PAUSE ends a turn, so here the other CPU is due at each step over the breakpoint.
    let script = r#"
        info threads
        break *after_load
        commands
          printf "> %d %ld\n", $_thread, $rdi
          continue
        end
        continue"#;
    let gdb = watch(bare("debugged", "two_processors --cpus 3")?, script)?;
    assert!(gdb.stdout().contains("CPU 0, running"), "{gdb}");
    assert!(gdb.stdout().contains("CPU 2, not started"), "{gdb}");
    for thread in ["1 ", "2 "] {
        let laps = printed(&gdb).into_iter().filter(|line| line.starts_with(thread));
        assert!(laps.eq((1..=100).rev().map(|lap| format!("{thread}{lap}"))), "{gdb}");
    }
    Ok(())
}

fn a_cpu_can_be_stopped_in_real_mode() -> Result {
    // The start-up page. Its first instruction has seven bytes.
    let script = r#"
        break *0x80000
        continue
        printf "> %d %x:%x\n", $_thread, $cs, $pc
        stepi
        printf "> %d %x:%x\n", $_thread, $cs, $pc
        continue"#;
    let gdb = watch(bare("debugged", "two_processors --cpus 2")?, script)?;
    assert_eq!(printed(&gdb), ["2 8000:0", "2 8000:7"]);
    Ok(())
}

fn stepping_one_cpu_keeps_the_interleaving() -> Result {
    let script = r#"
        break *lap thread 2 if $rdi == 80
        continue
        delete
        thread 1
        set $before = $rdi
        thread 2
        set scheduler-locking on
        stepi 50
        printf "> %d %d %ld\n", $_thread, $pc == &lap, $rdi
        maintenance flush register-cache
        thread 1
        printf "> %d\n", $rdi < $before
        monitor pmu"#;
    let gdb = watch(bare("debugged", "two_processors --cpus 2")?, script)?;
    assert_eq!(printed(&gdb), ["2 1 70", "1"]);
    assert_eq!(monitored(&gdb, "IA32_PMC0").len(), 2);
    Ok(())
}

/// Steps and looks all through the tests of PEBS, BTS and LBR, whose records are in RAM.
fn stops_leave_records_as_they_were() -> Result {
    let script = r#"
        break *run_frame
        continue
        while $_isvoid($_exitcode)
          stepi 30
          monitor pmu
          continue
        end"#;
    let gdb = watch(bare("records", "repeat=1")?, script)?;
    assert!(!monitored(&gdb, "IA32_PEBS_ENABLE").is_empty());
    assert!(!monitored(&gdb, "IA32_DEBUGCTL").is_empty());
    Ok(())
}

fn stops_leave_a_trace_as_it_was() -> Result {
    require_v3()?;
    let script = r#"
        break *lap if $rdi == 70 || $rdi == 10
        continue
        monitor pmu
        stepi 7
        continue
        monitor pmu
        continue"#;
    let gdb = watch(bare("debugged", "traced_laps")?, script)?;
    assert_eq!(monitored(&gdb, "IA32_RTIT_CTL"), [0x2005; 2]);
    let ends = monitored(&gdb, "IA32_RTIT_OUTPUT_MASK_PTRS");
    assert_eq!((ends[1] - ends[0]) >> 32, 10, "sixty outcomes fill ten packets");
    Ok(())
}
