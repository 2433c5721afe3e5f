//! A share that the host and other guests use too: its clock, and writes from several sides.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use guest_tests::{Kernel, Output, Program, Result, Suite, Vmm, files, run};

use crate::command::Shell;

pub fn register(suite: &mut Suite) {
    suite.test("shares/make_rebuilds_what_the_host_edits", make_rebuilds_what_the_host_edits);
    for (name, options) in [("now", ""), ("in_2001", "--date 2001-01-01")] {
        suite.test(format!("shares/files_keep_their_age/{name}"), move || {
            files_keep_their_age(options)
        });
    }
    for kernel in Kernel::BOTH {
        suite.test(format!("shares/the_hosts_writes_survive/{kernel}"), move || {
            the_hosts_writes_survive(kernel)
        });
    }
    suite.test("shares/two_guests_append_whole_lines", two_guests_append_whole_lines);
    suite.test("shares/the_hosts_want_of_descriptors_is_named", want_of_descriptors_is_named);
}

fn sharing(kernel: Kernel, folder: &Path, options: &str, script: &str) -> Result<Command> {
    let vmm = Vmm::linux(kernel)?.file("--modules", kernel.modules()?);
    let mut command =
        vmm.options("--share . --timeout 10m").options(options).sh(script).command()?;
    command.current_dir(folder);
    Ok(command)
}

/// Calls `turn` with each line that the guest prints, and then sends it a line.
pub fn take_turns(mut command: Command, mut turn: impl FnMut(&str) -> Result) -> Result<Output> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let mut input = child.stdin.take().expect("it is piped");
    for line in BufReader::new(child.stdout.take().expect("it is piped")).lines() {
        turn(&line?)?;
        // A guest that has ended is judged by its status.
        let _ = writeln!(input);
    }
    Ok(child.wait_with_output()?.into())
}

/// A file that the guest may write, whoever vmm runs as.
fn open_to_all(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path)?;
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))?;
    Ok(file)
}

fn make_rebuilds_what_the_host_edits() -> Result {
    let (make, share) = (Program::installed("make")?, files::new_folder()?);
    fs::write(share.join("Makefile"), "out: in\n\t@t=$$(mktemp) && cat in >$$t && mv $$t out\n")?;
    fs::write(share.join("in"), "0")?;
    // First the guest's clock is behind the host's, and then it is an hour ahead.
    let script = format!(
        "m() {{ {make} -s && {make} -q && cat out && echo && read _; }}; m && m && sleep 1h && m && m"
    );
    let mut edits = 0;
    let output = take_turns(sharing(Kernel::V6_12, &share, "--root /", &script)?, |built| {
        assert_eq!(built, edits.to_string());
        assert!(fs::metadata(share.join("out"))?.modified()? <= SystemTime::now());
        run(make.command().arg("-q").current_dir(&share))?.success()?;
        edits += 1;
        std::thread::sleep(Duration::from_millis(20));
        fs::write(share.join("in"), edits.to_string())?;
        run(make.command().arg("-q").current_dir(&share))?.expect_status(1).map(drop)
    })?;
    // make warns of any file from the future.
    assert_eq!((edits, output.success()?.stderr().as_str()), (4, ""));
    Ok(())
}

fn files_keep_their_age(options: &str) -> Result {
    let (share, start) = (files::new_folder()?, SystemTime::now());
    File::create(share.join("old"))?.set_modified(start - Duration::from_mins(90))?;
    File::create(share.join("fresh"))?;
    let script = "young() { echo $(find . -type f -mmin -$1 | sort); }
                  young 10; young 100; echo >early; sleep 3600; echo >late; young 10; young 70
                  touch -r early copy; [ $(stat -c %.9Y early) = $(stat -c %.9Y copy) ] || exit 1
                  touch -d @4000000000 future; stat -c %Y future";
    let output = run(&mut sharing(Kernel::V6_12, &share, options, script)?)?.success()?;
    let expected = "./fresh\n./fresh ./old\n./late\n./early ./fresh ./late\n4000000000\n";
    assert_eq!(output.stdout(), expected);
    for name in ["early", "late", "copy", "future"] {
        let modified = fs::metadata(share.join(name))?.modified()?;
        assert!((start..SystemTime::now()).contains(&modified), "{name}");
    }
    Ok(())
}

/// The guest has just seen each file when the host changes it, and no guest time need pass.
fn the_hosts_writes_survive(kernel: Kernel) -> Result {
    let (share, program) = (files::new_folder()?, Program::build("shared_writes.c", "")?);
    let command = sharing(kernel, &share, "--idle wait", &program.to_string())?;
    let output = take_turns(command, |name| {
        if name == "replaced" {
            fs::remove_file(share.join(name))?;
            open_to_all(&share.join(name))?.write_all(b"a")?;
        }
        Ok(File::options().append(true).open(share.join(name))?.write_all(b"b")?)
    });
    output?.success()?;
    for name in ["reopened", "held", "flagged", "sought", "replaced"] {
        assert_eq!(fs::read_to_string(share.join(name))?, "abc", "{name}");
    }
    Ok(())
}

fn two_guests_append_whole_lines() -> Result {
    const LINES: usize = 2000;
    let share = files::new_folder()?;
    let log = open_to_all(&share.join("log"))?;
    let start = |name: &str| -> Result<_> {
        let script = format!(
            "touch {name}; until [ -e first -a -e second ]; do sleep .1; done
             for i in $(seq {LINES}); do echo {name} $i >>log; echo output-of-{name} $i; done"
        );
        let mut command = sharing(Kernel::V6_12, &share, "--idle wait", &script)?;
        Ok(command.stdin(Stdio::null()).stdout(log.try_clone()?).spawn()?)
    };
    for mut guest in [start("first")?, start("second")?] {
        assert!(guest.wait()?.success());
    }
    let text = fs::read_to_string(share.join("log"))?;
    for name in ["first", "second", "output-of-first", "output-of-second"] {
        let numbers =
            text.lines().filter_map(|line| line.strip_prefix(name)?.trim().parse::<usize>().ok());
        assert!(numbers.eq(1..=LINES), "the lines of {name} are damaged");
    }
    Ok(())
}

fn want_of_descriptors_is_named() -> Result {
    let script = "for i in $(seq 100); do echo >$i; done; tail -q $(seq 100) -f --pid 99999";
    let mut command = sharing(Kernel::V6_12, &files::new_folder()?, "", script)?;
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    // SAFETY: the closure makes one system call, with a pointer to its own live value.
    unsafe {
        command.pre_exec(move || {
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
            Ok(())
        })
    };
    let output = run(&mut command)?;
    assert_eq!(output.stderr().matches("host has run out of file desc").count(), 1, "{output}");
    Ok(())
}
