//! `--with`, `--out` and `--initrd`: the files that need no guest driver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use guest_tests::{Kernel, Output, Program, Result, Suite, Vmm, files, run, skip};

use super::{Shell, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "files":
        programs_bring_their_interpreters_and_libraries,
        a_32_bit_program_brings_its_own_libraries,
        a_command_runs_among_the_files_of_an_initrd,
        results_come_back_after_a_failure,
        the_host_reports_what_the_guest_recorded,
    );
}

/// Makes files with a script on the host, in a new folder, and runs vmm there.
fn run_among(script: &str, vmm: Vmm) -> Result<(Output, impl AsRef<Path> + use<>)> {
    let folder = files::new_folder()?;
    let script = format!("umask 022\n{script}");
    run(Command::new("sh").args(["-ec", &script]).current_dir(&folder))?.success()?;
    Ok((run(vmm.command()?.current_dir(&folder))?, folder))
}

fn programs_bring_their_interpreters_and_libraries() -> Result {
    Program::installed("cc")?;
    let make = r#"
        mkdir bin by-runpath by-variable data
        echo 'int two(void) { return 2; }' | cc -xc -shared -o by-variable/libtwo.so.1 - \
            -Wl,-soname,libtwo.so
        ln -s libtwo.so.1 by-variable/libtwo.so
        echo 'int two(); int six(void) { return 3 * two(); }' |
            cc -xc -shared -o by-runpath/libsix.so - -Lby-variable -ltwo
        echo 'int six(); int main(void) { return six(); }' | cc -xc -o bin/six - \
            -Lby-runpath -lsix -Wl,-rpath-link,by-variable,-rpath,'$ORIGIN/../by-runpath'
        ln -s bin/six link
        printf '#!/usr/bin/env tac\nscript\n' >bin/script
        printf '#!../secret\n' >data/lure
        chmod +x bin/script data/lure
        echo secret >secret
        echo text >"data/$(printf 'a b\377')"
        ln -s ../secret data/outside"#;
    let script = r#"env ./link; echo $?; env bin/script | head -1; cat data/a*
        test -L data/outside && test ! -e secret && echo hidden"#;
    let vmm = vmm()?.env("LD_LIBRARY_PATH", "by-variable");
    let vmm = vmm.options("--with link --with bin/script --with data").sh(script);
    assert_eq!(run_among(make, vmm)?.0.success()?.stdout(), "6\nscript\ntext\nhidden\n");
    Ok(())
}

fn a_32_bit_program_brings_its_own_libraries() -> Result {
    let Ok(program) = Program::build("map_file.c", "-m32 -lm") else {
        return skip("cc cannot link a 32-bit program");
    };
    let vmm = vmm()?.options("--with text").file("--", &program.0).options("text");
    assert_eq!(run_among("echo hello >text", vmm)?.0.success()?.stdout(), "hello\n");
    Ok(())
}

/// Its /bin and /lib are folders, where the host's may be links.
fn a_command_runs_among_the_files_of_an_initrd() -> Result {
    let busybox = Program::busybox()?;
    let make = format!(
        "mkdir -p tree/bin tree/lib tree/etc && cd tree
         cp {busybox} bin/busybox && ln -s busybox bin/sh && printf '1\\n2\\n' >etc/own
         find . | {busybox} cpio -o -H newc | gzip -1 >../initrd"
    );
    let vmm = vmm()?.options("--initrd initrd").sh("readlink /proc/$$/exe; /usr/bin/tac /etc/own");
    assert_eq!(run_among(&make, vmm)?.0.success()?.stdout(), "/bin/busybox\n2\n1\n");
    Ok(())
}

fn results_come_back_after_a_failure() -> Result {
    let script = "mkdir -p a/b empty; seq 100000 >a/b/numbers; ln -s b/numbers a/link; : >none
                  ln -s /etc/passwd outside; mkfifo fifo; echo new >old; chmod 4755 old; kill -9 $$";
    let vmm = vmm()?.options("--with input --out .").sh(script);
    let (output, folder) = run_among("echo old >old; echo in >input; ln input twin", vmm)?;
    output.expect_status(128 + libc::SIGKILL)?;
    let path = |name: &str| folder.as_ref().join(name);
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(fs::read_to_string(path("a/link"))? == numbers);
    assert_eq!(fs::read_to_string(path("old"))?, "new\n");
    assert_eq!(fs::metadata(path("old"))?.mode() & 0o7100, 0o100);
    assert_eq!(fs::metadata(path("input"))?.nlink(), 2, "an unchanged input is left alone");
    let mut names: Vec<_> =
        fs::read_dir(&folder)?.flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    assert_eq!(names, ["a", "empty", "input", "none", "old", "twin"]);
    Ok(())
}

fn the_host_reports_what_the_guest_recorded() -> Result {
    let program = Program::build("migrate.S", "-DCPUS=1 -DHOPS=1 -DN=30000000")?;
    let vmm = Vmm::linux(Kernel::V6_12)?
        .env("LD_LIBRARY_PATH", files::tool_libraries()?)
        .options("--out out")
        .file("--with", &program.0)
        .file("--", Program::perf()?.0)
        .options("record -o out/perf.data")
        .args([&program.0]);
    let (output, folder) = run_among("", vmm)?;
    output.success()?;
    let mut report = files::host_perf()?;
    report.args("report -f -q --stdio --sort symbol -i out/perf.data".split(' '));
    let report = run(report.current_dir(folder))?.success()?;
    // The first row is the hottest, as in `99.9% [.] lap`.
    assert_eq!(report.stdout().split_whitespace().nth(2), Some("lap"), "{report}");
    Ok(())
}
