//! What vmm says of the processors when a run goes wrong.

use guest_tests::{Engine, Kernel, Program, Result, Suite, Vmm};

pub fn register(suite: &mut Suite) {
    for kernel in [Kernel::V6_12, Kernel::LATEST] {
        suite.test(format!("diagnosis/{kernel}/a_missing_instruction_is_named"), move || {
            a_missing_instruction_is_named(kernel)
        });
    }
    suite.test("diagnosis/strict_hears_a_console_that_is_turned_down", strict_hears_everything);
    suite.test("diagnosis/a_timeout_finds_the_command", a_timeout_finds_the_command);
    for engine in Engine::BOTH {
        suite.test(format!("diagnosis/{engine}/a_timeout_finds_each_cpu"), move || {
            a_timeout_finds_each_cpu(engine)
        });
    }
}

fn a_missing_instruction_is_named(kernel: Kernel) -> Result {
    const SIGILL: i32 = 128 + libc::SIGILL;
    let program = Program::build("missing.c", "")?;
    for (script, status, is_named) in
        [("$0", SIGILL, true), ("$0; true", 0, true), ("$0 catch", 0, false)]
    {
        let vmm = Vmm::linux(kernel)?.file("--with", &program.0);
        let output = vmm.args(["--", "sh", "-c", script]).args([&program.0]).run()?;
        let said = output.expect_status(status)?.stderr();
        let named = ["vaddps zmm0,zmm1,zmm2", "AVX-512"].map(|text| said.contains(text));
        assert_eq!(named, [is_named; 2], "{script}: {said}");
    }
    Ok(())
}

/// This kernel prints from a thread, after the command has ended.
fn strict_hears_everything() -> Result {
    let script = "echo 1 >/proc/sys/kernel/printk; echo 'WARNING: CPU: 0 PID: 1 at x' >/dev/kmsg";
    let vmm = Vmm::linux(Kernel::LATEST)?.args(["--strict", "--", "sh", "-c", script]);
    vmm.run()?.expect_status(123).map(drop)
}

/// The command is sent SIGINT, and has ended by the time that the machine does.
fn a_timeout_finds_the_command() -> Result {
    let program = Program::build("loop.S", "-DN=2000000000")?;
    let vmm = Vmm::linux(Kernel::V6_12)?.file("--with", &program.0);
    // This leaves the boot in the cache.
    vmm.clone().options("-- true").run()?.success()?;
    let endless = vmm.args(["--timeout", "5s", "--", "sh", "-c", "while $0; do :; done"]);
    let endless = endless.args([&program.0]);
    // A timer's handler may be running at that moment, but not twice.
    let mut said = String::new();
    for _ in 0..2 {
        said = endless.run()?.expect_status(124)?.stderr();
        if said.contains("CPU 0 was running at 0x401") && said.contains("in ring 3") {
            return Ok(());
        }
    }
    guest_tests::fail(said)
}

fn a_timeout_finds_each_cpu(engine: Engine) -> Result {
    let vmm = Vmm::bare_metal(engine, Some("stalled"))?;
    let output = vmm.options("--cpus 2 --timeout 3s --append halted/with_nothing_set").run()?;
    let said = output.expect_status(124)?.stderr();
    assert!(said.contains("CPU 0 was idle at 0x10") && said.contains("in ring 0"), "{said}");
    assert!(said.contains("CPU 1 had not been started"), "{said}");
    Ok(())
}
