//! Kernels built on the firmware's runtime, which judge themselves and print their verdicts.

use crate::{Engine, Output, Result, Vmm, fail, files, host_backs_instructions};
use crate::{skip, skip_for_hardware};

/// How a kernel's reason begins when the host's own counters are what rules a test out.
const INEXACT_HARDWARE: &str = "needs exact counters";

impl Vmm {
    /// vmm with the kernel built from `guest-tests/bare/NAME`, or with its self-test for `None`.
    pub fn bare_metal(engine: Engine, kernel: Option<&str>) -> Result<Self> {
        let inexact = engine == Engine::Kvm && host_backs_instructions()?;
        let vmm = Self::new(engine).options(if inexact { "--append inexact" } else { "" });
        Ok(match kernel {
            Some(name) => vmm.file("--kernel", files::bare_kernel(name)?),
            None => vmm,
        })
    }
}

/// The names of a kernel's tests.
pub(crate) fn list(kernel: Option<&str>) -> Result<Vec<String>> {
    let listing =
        Vmm::bare_metal(Engine::Soft, kernel)?.options("--append list").run()?.success()?;
    let names: Vec<_> = listing.stdout().lines().map(String::from).collect();
    if names.is_empty() { fail("the kernel lists no tests") } else { Ok(names) }
}

impl Output {
    /// The verdict of a bare-metal kernel. It is a skip if every test that ran was skipped.
    pub fn verdict(&self) -> Result {
        let report = self.stdout();
        let summary = report.lines().last().unwrap_or_default();
        if self.status != 0 || !summary.contains(" passed, 0 failed, ") {
            let rows = report.lines().filter(|row| !row.starts_with("  ok "));
            let stdout = rows.collect::<Vec<_>>().join("\n").into();
            return fail(Output { stdout, ..self.clone() }.to_string());
        }
        match report.lines().find_map(|row| row.strip_prefix("  skip ")) {
            Some(_) if !summary.starts_with("0 passed") => Ok(()),
            Some(reason) if reason.starts_with(INEXACT_HARDWARE) => skip_for_hardware(reason),
            Some(reason) => skip(reason),
            None => Ok(()),
        }
    }
}
