//! perf's recordings, on their way to the host.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use guest_tests::{Program, Result, Suite, Vmm, files, run};

use super::{Shell, tests, timeout_beyond, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "recordings":
        the_host_reports_what_the_guest_recorded_with_the_kernels_symbols,
        a_timeout_leaves_a_whole_recording,
        symbols_come_back_beside_new_recordings_and_a_lost_one_gets_a_hint,
    );
}

/// Ends the command line with `-- perf record -o FOLDER/perf.data`.
fn recording_in(folder: &Path, vmm: Vmm) -> Result<Vmm> {
    let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?).file("--out", folder);
    let vmm = vmm.file("--", Program::perf()?.0).options("record --no-bpf-event");
    Ok(vmm.file("-o", folder.join("perf.data")))
}

/// The names of the symbols in a recording, the hottest first, as the manual's recipe gives them.
fn symbols(folder: &Path) -> Result<Vec<String>> {
    let mut report = files::host_perf()?;
    let arguments = "report -f -q --stdio --sort symbol -i perf.data --kallsyms perf.data.kallsyms";
    let report = run(report.args(arguments.split(' ')).current_dir(folder))?.success()?.stdout();
    // As in `99.9% [.] lap`.
    Ok(report.lines().filter_map(|row| row.split_whitespace().nth(2)).map(String::from).collect())
}

fn the_host_reports_what_the_guest_recorded_with_the_kernels_symbols() -> Result {
    let (program, out) =
        (Program::build("migrate.S", "-DCPUS=1 -DHOPS=1 -DN=200000000")?, files::new_folder()?);
    // Enough reads for hundreds of samples, as few of those fall in any one function.
    let script = format!("{program}; dd if=/dev/zero of=/dev/null bs=1 count=400000");
    let vmm = recording_in(&out, vmm()?.file("--with", &program.0))?;
    vmm.args(["sh", "-c", &script]).run()?.success()?;
    let symbols = symbols(&out)?;
    assert_eq!(symbols[0], "lap", "{symbols:?}");
    assert!(symbols.iter().any(|symbol| symbol == "vfs_read"), "{symbols:?}");
    Ok(())
}

fn a_timeout_leaves_a_whole_recording() -> Result {
    let out = files::new_folder()?;
    let event = "-e instructions:u -c 10000019";
    let limit = timeout_beyond(recording_in(&out, vmm()?)?.options(event).options("true"))?;
    let vmm = recording_in(&out, vmm()?.options(&limit))?;
    vmm.options(event).args(["sh", "-c", "while :; do :; done"]).run()?.expect_status(124)?;
    assert!(!symbols(&out)?.is_empty());
    Ok(())
}

fn symbols_come_back_beside_new_recordings_and_a_lost_one_gets_a_hint() -> Result {
    const MAP: &str = "1000 10 compiled\n";
    let (share, out) = (files::new_folder()?, files::new_folder()?);
    fs::write(share.join("old.data"), "PERFILE2")?;
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 3600);
    fs::File::open(share.join("old.data"))?.set_modified(yesterday)?;
    let script = format!(
        "printf '{MAP}' >/tmp/perf-7.map; : -o old.data; printf PERFILE2 >perf.data; cd {}
         mkdir deep; printf PERFILE2 >deep/named; echo text >perf.data",
        out.display()
    );
    let mut command = vmm()?.options("--share .").file("--out", &out).sh(&script).command()?;
    assert_eq!(run(command.current_dir(&share))?.success()?.stderr(), "");
    for recording in [share.join("perf.data"), out.join("deep/named")] {
        assert_eq!(fs::read_to_string(recording.with_file_name("perf-7.map"))?, MAP);
        let kernel = fs::read_to_string(recording.with_added_extension("kallsyms"))?;
        assert!(kernel.lines().any(|line| line.starts_with("ffff") && line.ends_with(" vfs_read")));
    }
    assert_eq!([fs::read_dir(share)?.count(), fs::read_dir(out)?.count()], [4, 2]);

    let record = format!("{} record --no-bpf-event -e branches true >/dev/null", Program::perf()?);
    for (options, script) in [("", &*record), ("--root /", "mkdir ~/a; : >~/a/perf.data")] {
        let vmm = vmm()?.env("LD_LIBRARY_PATH", files::tool_libraries()?).options(options);
        let errors = vmm.sh(script).run()?.success()?.stderr();
        assert!(errors.contains("/perf.data") && errors.contains("--out"), "{errors}");
    }
    Ok(())
}
