//! The guest cannot tell translated code from interpreted code.

use guest_tests::{Kernel, Output, Program, Result, Suite, Vmm, files, run};

/// Forks, pipes, floating point and 32-bit code, while counted, sampled and traced in both rings.
const WORK: &str = r#"
    work="for i in 1 2 3; do $1 seq 3000 | $1 gzip | $1 sha256sum; $3; $4; done
          $1 awk 'BEGIN { for (i = 1; i < 3000; i++) s += 1 / i; print s }'"
    $2 stat -x, -e instructions:k,instructions:u,cycles,branch-misses,cache-misses $1 sh -c "$work"
    $2 record -q -B -N -b -d -e cycles:pp -c 50021 -o /tmp/samples $1 sh -c "$work"
    $1 sha256sum /tmp/samples"#;

pub fn register(suite: &mut Suite) {
    suite.test("translator/linux_ends_in_the_same_state_without_it", same_state_without_it);
    suite.test("translator/a_short_period_of_a_rare_event_leaves_it_running", rare_event);
}

fn rare_event() -> Result {
    const LAPS: u64 = 100;
    const GAP: u64 = 500_000;
    let program = Program::build("arithmetic.S", &format!("-DN={LAPS} -DGAP={GAP}"))?;
    let vmm = Vmm::linux(Kernel::V6_12)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let vmm = vmm.options("--stats=json --timing fixed").file("--with", &program.0);
    let vmm = vmm.file("--", Program::perf()?.0);
    let record = "record -B -N -o /tmp/samples -e r01c7:u,branch-misses:u -c 5";
    let output = vmm.options(record).args([&program.0]).run()?.success()?;
    let interpreted = output.statistics()?["interpreted_instructions"].as_u64();
    // The loop alone has two instructions for each of these.
    assert!(interpreted.is_some_and(|count| count < LAPS * GAP), "{output}");
    Ok(())
}

fn same_state_without_it() -> Result {
    let freestanding = "-O2 -nostdlib -ffreestanding -fno-stack-protector";
    let programs = [
        Program::busybox()?,
        Program::perf()?,
        Program::build("mixed.c", freestanding)?,
        Program::build("mixed.c", &format!("{freestanding} -m32"))?,
    ];
    let mut vmm =
        Vmm::linux(Kernel::V6_12)?.options("--cpus 2 --memory 256M --boot-cache off --stats=json");
    for program in &programs {
        vmm = vmm.file("--with", &program.0);
    }
    let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?).file("--", &programs[0].0);
    let vmm = vmm.args(["sh", "-c", WORK, "sh"]).args(programs.iter().map(|program| &program.0));
    // One command for all, since the guest sees its working directory.
    let mut command = vmm.command()?;
    let mut run = |translation| run(command.env("VMM_TEST_TRANSLATION", translation))?.success();

    let interpreted = run("off")?;
    assert!(interpreted.count("instructions:k")? > 0 && interpreted.count("cache-misses")? > 0);
    assert!(interpreted.stdout().contains("/tmp/samples"), "{interpreted}");
    assert!(interpreted.stderr().contains("digest: "), "{interpreted}");
    assert_eq!(share_of_the_work(&interpreted)?[0], 0);
    for translation in ["hot", "eager"] {
        let translated = run(translation)?;
        assert_eq!(translated.stdout(), interpreted.stdout(), "{translation}");
        let said = [&translated, &interpreted].map(Output::stderr_without_statistics);
        assert_eq!(said[0], said[1], "{translation}");
        let [in_host_code, others] = share_of_the_work(&translated)?;
        assert!(in_host_code > others, "{translated}");
    }
    Ok(())
}

/// The instructions that were translated and interpreted, which must be all that there were.
fn share_of_the_work(output: &Output) -> Result<[u64; 2]> {
    let statistics = output.statistics()?;
    let [translated, interpreted, all] = ["translated", "interpreted", "soft"]
        .map(|kind| statistics[format!("{kind}_instructions")].as_u64().expect("it is a count"));
    assert_eq!(translated + interpreted, all);
    Ok([translated, interpreted])
}
