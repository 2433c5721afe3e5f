//! Nothing of the host's but the files and the arguments may move a count.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Stdio;

use guest_tests::{Result, files, run};

use super::{Checkout, tests, total};

tests![
    checkouts_count_alike,
    memory_leaves_the_program_alone,
    files_are_found_by_their_usual_names
];

const PATHS: [&str; 4] =
    ["a", "somewhat/longer", "with a space/é", "one/two/three/four/five/six/seven"];

fn checkouts_count_alike() -> Result {
    for root in ["", "--root /"] {
        let mut reports = Vec::new();
        for (number, path) in PATHS.into_iter().enumerate() {
            let checkout = Checkout::at(path)?;
            let mut command = checkout.command(&format!("{root} --format json -o report --"))?;
            let spelt = files::new_folder()?.join("link");
            symlink(&checkout.0, &spelt)?;
            let folder = if number == 1 { &spelt } else { &checkout.0 };
            command.env("PWD", folder).arg(folder.join("bench")).arg("surroundings");
            command.arg(format!("--compare={}/this", folder.display()));
            let search_path = ["/usr/bin:/bin", "/bin:/usr/bin", "/opt/x:/usr/bin", ""][number];
            command.env("PATH", search_path).env("LD_LIBRARY_PATH", &checkout.0);
            let output = if number == 0 {
                let (printed, nothing) = (checkout.0.join("printed"), Stdio::piped());
                assert!(command.stdin(nothing).stdout(File::create(&printed)?).status()?.success());
                fs::read_to_string(printed)?
            } else {
                run(&mut command)?.success()?.stdout()
            };
            reports.push(output + &checkout.read("report")?);
        }
        assert!(reports.iter().all(|report| *report == reports[0]), "{root}: {reports:#?}");
    }
    Ok(())
}

fn memory_leaves_the_program_alone() -> Result {
    let checkout = Checkout::new()?;
    let mut runs = Vec::new();
    for memory in ["512M", "256M", "2G"] {
        let words = format!("--memory {memory} --format json -- ./bench surroundings thread");
        let output = checkout.stat(&words)?.success()?;
        let report = serde_json::from_slice(&output.stderr)?;
        let exact = ["instructions", "branches", "loads", "stores"]
            .map(|it| total(&report, it, "user").ok());
        runs.push(((output.stdout(), exact), total(&report, "cycles", "user")?));
    }
    for (exact, cycles) in &runs[1..] {
        assert!(*exact == runs[0].0 && cycles.abs_diff(runs[0].1) < runs[0].1 / 50, "{runs:#?}");
    }
    Ok(())
}

fn files_are_found_by_their_usual_names() -> Result {
    let checkout = Checkout::at("project/build")?;
    fs::write(checkout.0.join("near"), "near ")?;
    fs::write(checkout.0.join("../far"), "far")?;
    for options in
        ["--with near --out out", "--root / --out out", "--share .", "--root / --share ."]
    {
        let mut command = checkout.command(&format!("{options} --with ../far --with bench --"))?;
        run(command.args(["sh", "-c", "./bench && cat near ../far >out/both"]))?.success()?;
        assert_eq!(checkout.read("out/both")?, "near far", "{options}");
        fs::remove_file(checkout.0.join("out/both"))?;
    }
    Ok(())
}
