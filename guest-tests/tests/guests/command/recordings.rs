//! perf's recordings, on their way to the host.

use std::path::Path;

use guest_tests::{Program, Result, Suite, Vmm, files, run};

use super::{tests, timeout_beyond, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "recordings":
        the_host_reports_what_the_guest_recorded_with_the_kernels_symbols,
        a_timeout_leaves_a_whole_recording,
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
        (Program::build("migrate.S", "-DCPUS=1 -DHOPS=1 -DN=30000000")?, files::new_folder()?);
    let script = format!("{program}; dd if=/dev/zero of=/dev/null bs=1 count=20000");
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
