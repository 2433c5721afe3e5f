//! `vmm probe`, `auto`, and a host with no KVM.

use guest_tests::{Guest, Kernel, Program, Result, Setup, Suite, Vmm, checks, files};

pub fn register(suite: &mut Suite) {
    suite.test("engines/auto_does_what_probe_says", auto_does_what_probe_says);
    // vmm's own guest is a host with no /dev/kvm, whatever this host has.
    let checks = checks![kvm_names_the_cause, auto_uses_the_software_cpu];
    suite.boot("engines/without_kvm", Setup::soft(Kernel::V6_12), checks);
}

/// The word after `label` on the line that begins with it.
pub fn word_after(text: &str, label: &str) -> Option<String> {
    let rest = text.lines().find_map(|line| line.trim_start().strip_prefix(label))?;
    rest.split([' ', ',']).find(|word| !word.is_empty()).map(String::from)
}

fn auto_does_what_probe_says() -> Result {
    let probe = Vmm::default().options("probe").run()?.success()?.stdout();
    let run = Vmm::default().options("--stats --append registers").run()?.success()?.stderr();
    assert!(word_after(&probe, "auto picks").is_some(), "{probe}");
    assert_eq!(word_after(&probe, "auto picks"), word_after(&run, "engine"), "{probe}{run}");
    Ok(())
}

fn vmm_in(guest: &mut Guest) -> Result<Program> {
    guest.bring(files::vmm()?);
    Ok(Program(files::vmm()?))
}

fn kvm_names_the_cause(guest: &mut Guest) -> Result {
    let vmm = vmm_in(guest)?;
    let unreadable =
        "touch /dev/kvm && chmod 0 /dev/kvm && echo nobody:x:65534:65534::/: >>/etc/passwd";
    let [missing, forbidden] = guest.run_all([
        format!("{vmm} --engine kvm"),
        format!(
            "mkdir -p /etc; {unreadable} && su -s /tmp/bin/sh nobody -c \"{vmm} --engine kvm\""
        ),
    ])?;
    let (missing, forbidden) =
        (missing.expect_status(125)?.stderr(), forbidden.expect_status(125)?.stderr());
    assert!(missing.contains("cannot open /dev/kvm: No such file"), "{missing}");
    assert!(
        forbidden.contains("Permission denied") && forbidden.contains("group kvm"),
        "{forbidden}"
    );
    Ok(())
}

fn auto_uses_the_software_cpu(guest: &mut Guest) -> Result {
    let vmm = vmm_in(guest)?;
    let [probe, run] = guest
        .run_all([format!("{vmm} probe"), format!("{vmm} --memory 32M --stats --append rdpmc")])?;
    assert_eq!(word_after(&probe.success()?.stdout(), "auto picks").as_deref(), Some("soft"));
    run.verdict()?;
    assert_eq!(word_after(&run.stderr(), "engine").as_deref(), Some("soft"));
    Ok(())
}
