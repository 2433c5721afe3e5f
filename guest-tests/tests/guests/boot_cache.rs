//! The boot cache: a guest cannot tell a warm start from a cold one, and nothing spoils the cache.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use guest_tests::{Engine, Kernel, Output, Program, Result, Suite, Vmm, fail, files, run};

/// Counts in both rings, samples and randomness, with work for every CPU.
const WORK: &str = r#"
    $1 cat /proc/sys/kernel/random/uuid /proc/uptime
    work="for i in 1 2 3; do $1 seq 2000 | $1 sha256sum & done; wait"
    $2 stat -x, -e instructions:k,instructions:u,cycles,branch-misses $1 sh -c "$work"
    $2 record -q -B -N --no-bpf-event -e cycles -c 50021 -o /tmp/samples $1 sh -c "$work"
    $1 sha256sum /tmp/samples"#;

const MACHINES: [(Kernel, &str); 4] = [
    (Kernel::V6_12, "--cpu skylake --cpus 1 --seed 0"),
    (Kernel::V6_12, "--cpu icelake --cpus 4 --seed 7 --pmu skid=0..50"),
    (Kernel::V6_1, "--cpu zen2 --cpus 2 --seed 1"),
    (Kernel::LATEST, "--cpu core2 --cpus 3 --seed 99 --memory 3200M"),
];

pub fn register(suite: &mut Suite) {
    for (kernel, options) in MACHINES {
        let model = options.split(' ').nth(1).unwrap_or_default();
        suite.test(format!("boot_cache/a_guest_cannot_tell/{model}"), move || {
            a_guest_cannot_tell(kernel, options)
        });
    }
    suite.test("boot_cache/one_boot_serves_any_command", one_boot_serves_any_command);
    suite.test("boot_cache/sixteen_runs_share_an_empty_one", sixteen_runs_share_an_empty_one);
    suite.test("boot_cache/a_run_killed_while_saving", a_run_killed_while_saving);
    suite.test("boot_cache/a_guest_cannot_change_it", a_guest_cannot_change_it);
    suite.test("boot_cache/it_is_no_input", it_is_no_input);
    suite.test("boot_cache/an_unwritable_folder_costs_only_time", an_unwritable_folder);
}

fn with_cache(folder: &Path) -> Result<Vmm> {
    Ok(Vmm::linux(Kernel::V6_12)?.file("--boot-cache", folder).options("--stats=json"))
}

fn was_warm(output: &Output) -> Result<bool> {
    Ok(output.statistics()?["boot_cache"] == "hit")
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn a_guest_cannot_tell(kernel: Kernel, options: &str) -> Result {
    let (busybox, perf) = (Program::busybox()?, Program::perf()?);
    let (cache, home) = (files::new_folder()?, files::new_folder()?);
    let disk = format!("{},ro", files::new_file("disk", [1; 4096])?.display());
    let records = files::new_folder()?;
    let run = |cache: &Path| {
        let (trace, log) = (records.join("trace"), records.join("log"));
        let vmm = Vmm::linux(kernel)?.options(options).file("--boot-cache", cache);
        let mut vmm = vmm.options("--stats=json");
        if options.contains("zen2") {
            vmm = vmm.args(["--disk", &disk]).file("--modules", kernel.modules()?);
        }
        let vmm = vmm.file("--pmu-trace", &trace).file("--console-log", &log);
        let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?);
        let vmm = vmm.env("VMM_TEST_TRANSLATION", "hot").file("--with", &perf.0);
        let vmm = vmm.file("--", &busybox.0).args(["sh", "-c", WORK, "sh"]);
        // The guest sees its working directory.
        let mut command = vmm.args([&busybox.0, &perf.0]).command()?;
        let output = run(command.current_dir(&home).env("HOME", &home))?.success()?;
        assert!(output.count("instructions:k")? > 0 && output.stderr().contains("digest: "));
        let texts = [fs::read_to_string(trace)?, fs::read_to_string(log)?];
        assert!(texts[0].contains("PMI") && texts[1].contains("Linux version"));
        let seen = [output.stdout(), output.stderr_without_statistics()];
        Ok::<_, guest_tests::Stop>((was_warm(&output)?, seen, texts))
    };
    let cold = run(&cache)?;
    // Once is enough to show that saving changes nothing either.
    let uncached = options.contains("skylake").then_some((Path::new("off"), false));
    for (cache, is_warm) in [(&*cache, true)].into_iter().chain(uncached) {
        let other = run(cache)?;
        assert_eq!((cold.0, other.0), (false, is_warm));
        assert_eq!(cold.1, other.1);
        assert!(cold.2 == other.2, "the traces or the console logs differ");
    }
    Ok(())
}

/// It also checks the default place, and that what shapes a boot is in the key.
fn one_boot_serves_any_command() -> Result {
    let (home, share) = (files::new_folder()?, files::new_folder()?);
    let disk = files::new_file("disk", [b'd'; 4096])?;
    let vmm = Vmm::new(Engine::Soft).file("--kernel", Kernel::V6_12.path()?);
    let vmm = vmm.env("XDG_CACHE_HOME", &home).options("--stats=json");
    assert!(!was_warm(&vmm.clone().options("-- true").run()?.success()?)?);
    assert_eq!(files_in(&home.join("vmm/boot"))?.len(), 1);

    let script = format!("date +%Y; head -c 3 /dev/vda >{}/read; cat", share.display());
    let other = vmm.clone().file("--modules", Kernel::V6_12.modules()?).file("--share", &share);
    let other = other.args(["--disk", &format!("{},ro", disk.display()), "--date", "2041-05-06"]);
    let output = other.args(["--", "sh", "-c", &script]).input("in").run()?.success()?;
    assert!(was_warm(&output)?);
    assert_eq!([output.stdout(), fs::read_to_string(share.join("read"))?], ["2041\nin", "ddd"]);

    let output = vmm.options("--append x=1 -- cat /proc/cmdline").run()?.success()?;
    assert!(!was_warm(&output)? && output.stdout().contains("x=1"), "{output}");
    Ok(())
}

fn sixteen_runs_share_an_empty_one() -> Result {
    let cache = files::new_folder()?;
    let vmm = with_cache(&cache)?.options("--memory 128M -- echo done");
    let outputs = thread::scope(|scope| {
        let runs = [(); 16].map(|()| scope.spawn(|| vmm.run()));
        runs.map(|run| run.join().expect("running vmm does not panic"))
    });
    for output in outputs {
        assert_eq!(output?.success()?.stdout(), "done\n");
    }
    assert_eq!(files_in(&cache)?.len(), 1);
    assert!(was_warm(&vmm.run()?.success()?)?);
    Ok(())
}

fn a_run_killed_while_saving() -> Result {
    const ATTEMPTS: usize = 5;
    const TIME_LIMIT: Duration = Duration::from_secs(600);
    let is_partial = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "partial")
            && path.metadata().is_ok_and(|it| it.len() > 0)
    };
    // A busy host may let a save slip by between two looks.
    for _ in 0..ATTEMPTS {
        let cache = files::new_folder()?;
        let vmm = with_cache(&cache)?.options("-- echo done");
        let mut command = vmm.command()?;
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let start = Instant::now();
        while child.try_wait()?.is_none()
            && start.elapsed() < TIME_LIMIT
            && !files_in(&cache)?.iter().any(is_partial)
        {
            thread::sleep(Duration::from_millis(1));
        }
        child.kill()?;
        child.wait()?;
        if files_in(&cache)?.iter().any(is_partial) {
            for is_warm in [false, true] {
                let output = vmm.run()?.success()?;
                assert_eq!((output.stdout().as_str(), was_warm(&output)?), ("done\n", is_warm));
            }
            return Ok(());
        }
    }
    fail("vmm was never caught saving")
}

fn a_guest_cannot_change_it() -> Result {
    const SCRIPT: &str = r#"
        entry=$(echo "$1"/*.boot)
        ! echo x >>"$entry" && ! chmod 600 "$entry" || exit 1
        cat "$entry" >"$1/copy" && chmod 1400 "$1/copy" && mv "$1/copy" "$entry""#;
    let cache = files::new_folder()?;
    let vmm = with_cache(&cache)?;
    let forger = vmm.clone().file("--modules", Kernel::V6_12.modules()?).file("--share", &cache);
    forger.args(["--", "sh", "-c", SCRIPT, "sh"]).args([&cache]).run()?.success()?;
    // Even a faithful copy is not vmm's own.
    for is_warm in [false, true] {
        assert_eq!(was_warm(&vmm.clone().options("-- true").run()?.success()?)?, is_warm);
    }
    Ok(())
}

fn it_is_no_input() -> Result {
    let checkout = files::new_folder()?;
    let vmm = with_cache(&checkout.join("cache"))?.file("--with", &checkout);
    let vmm = vmm.file("--", Program::busybox()?.0).options("find").args([&checkout]);
    let [cold, warm] = [vmm.run()?.success()?, vmm.run()?.success()?];
    assert!(was_warm(&warm)? && cold.stdout() == warm.stdout(), "{cold}{warm}");
    Ok(())
}

fn an_unwritable_folder() -> Result {
    let cache = files::new_folder()?;
    fs::set_permissions(&cache, Permissions::from_mode(0o555))?;
    let output = with_cache(&cache.join("below"))?.options("-- echo done").run()?.success()?;
    assert_eq!([output.stdout(), output.stderr_without_statistics()], ["done\n", ""]);
    Ok(())
}
