//! `--with`, `--out` and `--initrd`: the files that need no guest driver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use guest_tests::{Kernel, Output, Program, Result, Suite, Vmm, files, run};

use super::{Shell, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "files":
        programs_bring_their_interpreters_and_libraries,
        a_32_bit_program_brings_its_own_libraries,
        a_command_runs_among_the_files_of_an_initrd,
        results_come_back_after_a_failure,
        results_keep_their_links_times_and_modes_and_none_is_from_the_future,
        many_files_arrive_whole_with_one_date,
        the_mailbox_outlasts_memory_compaction,
        the_boot_is_the_same_whatever_is_to_run,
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
    let program = Program::build("map_file.c", "-m32 -lm")?;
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

fn results_keep_their_links_times_and_modes_and_none_is_from_the_future() -> Result {
    let script = "cd out; mkdir -p sealed/in; echo 1 >sealed/in/one; ln sealed/in/one two
                  ln two ../other/three; touch -d @1500000000.25 old; touch -d 2040-01-01 ahead
                  ln -s old link; touch -h -d @1400000000 link; touch -d @1300000000 sealed
                  chmod 555 sealed/in sealed; touch first; sleep 1000; touch second";
    let folder = files::new_folder()?;
    // The second run finds the folders there, and read-only.
    for _ in 0..2 {
        let start = SystemTime::now() - Duration::from_secs(1);
        let mut command = vmm()?.options("--out out --out other").sh(script).command()?;
        run(command.current_dir(&folder))?.success()?;
        let of = |name: &str| fs::symlink_metadata(folder.join("out").join(name));
        for name in ["sealed/in/one", "../other/three"] {
            assert_eq!((of(name)?.ino(), of(name)?.nlink()), (of("two")?.ino(), 3));
        }
        assert_eq!((of("old")?.mtime(), of("old")?.mtime_nsec()), (1_500_000_000, 250_000_000));
        assert_eq!([of("link")?.mtime(), of("sealed")?.mtime()], [1_400_000_000, 1_300_000_000]);
        assert_eq!([of("sealed")?.mode() & 0o722, of("sealed/in")?.mode() & 0o722], [0o500; 2]);
        let [first, second, ahead] = ["first", "second", "ahead"].map(|name| of(name)?.modified());
        let (first, second) = (first?, second?);
        assert!(first < second && [start, first, second, ahead?, SystemTime::now()].is_sorted());
    }
    run(Command::new("chmod").args(["-R", "u+w"]).arg(folder))?.success().map(drop)
}

/// More large files than vmm keeps open, and sizes on both sides of the mailbox's.
fn many_files_arrive_whole_with_one_date() -> Result {
    let make = "mkdir data; for n in $(seq 300); do seq $n 20000 >data/$n; done; : >data/empty
                seq 500000 >data/long; ln -s long data/link; cat data/* | sha256sum >sum";
    let script = "cat data/* | sha256sum | cmp - sum && stat -c %Y data data/* | uniq";
    let (output, _) = run_among(make, vmm()?.options("--with data --with sum").sh(script))?;
    assert_eq!(output.success()?.stdout(), "1000000000\n");
    Ok(())
}

/// vmm writes to the mailbox by its physical address.
fn the_mailbox_outlasts_memory_compaction() -> Result {
    let script = "for n in 1 2 3; do echo 1 >/proc/sys/vm/compact_memory; echo $n; done; cat";
    let input = "input\n".repeat(100_000);
    let vmm = Vmm::linux(Kernel::LATEST)?.options("--memory 192M").sh(script).input(&*input);
    assert!(vmm.run()?.success()?.stdout() == format!("1\n2\n3\n{input}"));
    Ok(())
}

/// A saved boot can only serve every command if this holds.
fn the_boot_is_the_same_whatever_is_to_run() -> Result {
    let log_of = |options: &str| -> Result<String> {
        let log = files::new_folder()?.join("log");
        vmm()?.file("--console-log", &log).options(options).run()?.success()?;
        Ok(fs::read_to_string(log)?)
    };
    let plain = log_of("-- true")?;
    assert!(plain.contains("Run /.vmm/init") && plain.contains("throttling disabled"), "{plain}");
    assert_eq!(log_of("--with /etc/passwd --out o --env A=b --user nobody -- sh -c :")?, plain);
    Ok(())
}
