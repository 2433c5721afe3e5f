//! The commands of docs/experiments.md must print what that page says, which it works out from
//! the programs' text.

use std::num::NonZeroU64;
use std::os::unix::fs::symlink;
use std::{env, fs};

use guest_tests::{Kernel, Program, Result, Suite, files, run};

const PAGE: &str = include_str!("../../../../docs/experiments.md");
/// Stands for output that depends on the build.
const SOME_COUNTS: &str = "…";

pub fn register(suite: &mut Suite) {
    let mut sections = PAGE.split("\n## ");
    let set_up = sections.next().expect("a page has a beginning");
    for section in sections {
        let title = section.lines().next().unwrap_or_default().to_lowercase().replace(' ', "_");
        let title = title.replace('\'', "");
        suite.test(format!("research/experiments/{title}"), move || experiment(set_up, section));
    }
}

/// Each command in the `console` blocks of `text`, with what it prints.
fn commands(text: &str) -> Vec<(String, String)> {
    let blocks = text.split("```console").skip(1).filter_map(|rest| rest.split("```").next());
    let command = |entry: &str| {
        let entry = entry.replace("\\\n", "");
        let (command, output) = entry.split_once('\n').unwrap_or((&entry, ""));
        (command.into(), output.into())
    };
    blocks.flat_map(|block| block.split("\n$ ").skip(1)).map(command).collect()
}

fn experiment(set_up: &str, section: &str) -> Result {
    let folder = files::new_folder()?;
    fs::copy(Kernel::V6_12.path()?, folder.join("vmlinuz"))?;
    let (modules, beside) = (Kernel::V6_12.modules()?, folder.join("lib/modules"));
    fs::create_dir_all(&beside)?;
    symlink(&modules, beside.join(modules.file_name().unwrap_or_default()))?;
    symlink(files::in_repository("guest-tests"), folder.join("guest-tests"))?;
    let tools = [files::vmm()?, Program::perf()?.0, Program::installed("jq")?.0];
    for tool in ["cpio", "qemu-system-x86_64"].into_iter().filter(|it| section.contains(it)) {
        Program::installed(tool)?;
    }
    fs::create_dir(folder.join("bin"))?;
    for (tool, name) in tools.iter().zip(["vmm", "perf", "jq"]) {
        symlink(tool, folder.join("bin").join(name))?;
    }
    let path = format!("{}/bin:{}", folder.display(), env::var("PATH")?);

    assert!(!commands(section).is_empty());
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    for (command, expected) in [commands(set_up), commands(section)].concat() {
        let mut shell = Program::installed("sh")?.command();
        shell.args(["-c", &format!("exec 2>&1; {command}")]).current_dir(&folder);
        shell.env("PATH", &path).env("LD_LIBRARY_PATH", files::tool_libraries()?);
        let printed = run(&mut shell)?.success()?.stdout();
        if expected.trim() == SOME_COUNTS {
            let mut counts = printed.trim().split('\n').map(str::parse::<NonZeroU64>);
            assert!(counts.all(|count| count.is_ok()), "{command}: {printed}");
        } else {
            assert_eq!(words(&printed), words(&expected), "{command}");
        }
    }
    Ok(())
}
