//! The commands of `docs/ci.md`, as they stand there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use guest_tests::{Kernel, Program, Result, files, run};

use super::{Checkout, LAPS, tests};

tests![the_manuals_commands_run, the_cargo_runner_may_write_to_target];

/// The blocks of code in one language, but for that of perf's own tests, which takes an hour.
fn blocks(language: &str) -> Result<Vec<String>> {
    let page = fs::read_to_string(files::in_repository("docs/ci.md"))?;
    let (page, _) = page.split_once("## perf's own tests").expect("it has that section");
    let blocks =
        page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language));
    Ok(blocks.map(String::from).collect())
}

/// Runs a program as a job would, with vmm on its PATH and a kernel.
fn in_job(checkout: &Checkout, program: &str) -> Result<Command> {
    let (mut command, vmm) = (Command::new(program), files::vmm()?);
    let path = format!("{}:/usr/bin:/bin", vmm.parent().expect("it has a folder").display());
    command.current_dir(&checkout.0).env_clear().env("PATH", path).env("HOME", &checkout.0);
    command.env("VMM_KERNEL", Kernel::V6_12.path()?).env("GITHUB_STEP_SUMMARY", "summary.md");
    Ok(command)
}

fn the_manuals_commands_run() -> Result {
    Program::installed("make")?;
    let checkout = Checkout::new()?;
    fs::write(checkout.0.join("Makefile"), "check:\n\t./bench && touch checked\n")?;
    let text = [blocks("sh")?, blocks("yaml")?].concat().concat().replace("\\\n", "");
    let commands =
        Vec::from_iter(text.lines().map(str::trim).filter(|line| line.starts_with("vmm ")));
    let run_one = |command: &str| run(in_job(&checkout, "sh")?.args(["-c", command]));
    for command in &commands {
        run_one(command)?.success()?;
    }
    assert!(checkout.read("summary.md")?.contains("| instructions | exact |"));
    assert!(checkout.0.join("checked").exists() && checkout.read("diff.svg")?.contains("multiply"));

    checkout.build(2 * LAPS)?;
    let gates = Vec::from_iter(commands.iter().filter(|command| command.contains("--limit")));
    assert!(gates.len() >= 2);
    gates.into_iter().try_for_each(|gate| run_one(gate)?.expect_status(122).map(drop))
}

/// Cargo runs a test in its package's folder, and names it by its whole path.
fn the_cargo_runner_may_write_to_target() -> Result {
    let (workspace, config) = (Checkout::new()?, blocks("toml")?.concat());
    let (_, list) = config.split_once("runner = ").expect("it has a runner");
    let words: Vec<String> = serde_json::from_str(list)?;
    let (package, test) = (workspace.0.join("package"), workspace.0.join("target/debug/deps/test"));
    fs::create_dir_all(test.parent().expect("it has a folder"))?;
    fs::create_dir(&package)?;
    fs::write(&test, "#!/bin/sh\necho \"$1\" >\"$CARGO_TARGET_TMPDIR/result\"\n")?;
    fs::set_permissions(&test, fs::Permissions::from_mode(0o755))?;
    let mut command = in_job(&workspace, &words[0])?;
    command.current_dir(package).env("CARGO_TARGET_TMPDIR", workspace.0.join("target"));
    run(command.args(&words[1..]).arg(test).arg("two words"))?.success()?;
    assert_eq!(workspace.read("target/result")?, "two words\n");
    Ok(())
}
