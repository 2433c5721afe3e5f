//! What programs expect of any Linux: a user, a host name, /dev/stdout and the kernel's headers.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Stdio;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files, run};

use super::{Shell, TIMEOUT, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "environment":
        a_user_has_a_name_a_home_results_and_streams,
        a_user_owns_a_share_under_a_root,
        the_host_name_resolves,
        dev_stdout_opens_when_it_leads_to_a_file,
        modules_leave_the_kernels_headers_in_sight,
    );
}

const AS_USER: &str = "id -u; id -G; whoami; echo $USER; touch ~/a out/b /tmp/c ./d; cat /dev/stdin
                       echo o >/dev/stdout; echo e >/dev/stderr; touch /dev/x 2>/dev/null || echo no";

fn a_user_has_a_name_a_home_results_and_streams() -> Result {
    for (user, id, name) in [("nobody", 65534, "nobody"), ("54321", 54321, "user54321")] {
        let vmm = vmm()?.options(&format!("--user {user} --out out")).sh(AS_USER).input("i\n");
        let output = vmm.run()?.success()?;
        assert_eq!(output.stdout(), format!("{id}\n{id}\n{name}\n{name}\ni\no\nno\n"));
        assert_eq!(output.stderr(), "e\n");
    }
    Ok(())
}

fn a_user_owns_a_share_under_a_root() -> Result {
    let folder = files::new_folder()?;
    let script = "whoami; touch ~/a; mkdir -m 700 own; echo x >own/f; stat -c %u:%g own/f";
    let mut command = vmm()?.options("--user 54321 --root / --share .").sh(script).command()?;
    let output = run(command.current_dir(&folder))?.success()?;
    assert_eq!([output.stdout(), output.stderr()], ["user54321\n54321:54321\n", ""]);
    assert_eq!(fs::read_to_string(folder.join("own/f"))?, "x\n");
    Ok(())
}

fn the_host_name_resolves() -> Result {
    for options in ["", "--root /", "--with /etc/hosts"] {
        let script = "hostname -f; hostname -i";
        let output = vmm()?.options(options).sh(script).run()?.success()?;
        assert!(output.stdout().starts_with("vmm\n127.0."), "{options}: {output}");
    }
    Ok(())
}

/// In order, for any user, and still following a redirection inside the guest.
fn dev_stdout_opens_when_it_leads_to_a_file() -> Result {
    let script = "echo 1; echo 2 >/dev/stdout; echo 3; echo 4 >/dev/stderr; echo 5 >&2
                  (echo x >/dev/stdout) | tr x 6; (echo y >/dev/stderr) 2>&1 | tr y 7
                  seq 8 30000 | dd of=/dev/stdout status=none; df >/dev/null; echo 30001";
    let expected: String = (1..=30_001).map(|number| format!("{number}\n")).collect();
    for options in ["", "--cpus 2 --user nobody --root /"] {
        let path = files::new_file("log", "")?;
        let log = File::create(&path)?;
        let mut command = vmm()?.options(TIMEOUT).options(options).sh(script).command()?;
        let status = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?;
        let log = fs::read_to_string(path)?;
        assert!(status.success() && log == expected, "{options}: {status}: {log:.300}");
    }
    Ok(())
}

/// Debian has links there, and others have folders.
fn modules_leave_the_kernels_headers_in_sight() -> Result {
    let (kernel, root) = (Kernel::V6_1, files::new_folder()?);
    let modules = kernel.modules()?;
    let release = Vmm::linux(kernel)?.options("-- uname -r").run()?.success()?.stdout();
    let top = root.join("lib/modules").join(release.trim_end());
    fs::create_dir_all(top.join("source"))?;
    fs::create_dir(root.join("headers"))?;
    symlink("/headers", top.join("build"))?;
    fs::write(root.join("headers/Makefile"), "linked\n")?;
    fs::write(top.join("source/Makefile"), "in place\n")?;
    let vmm = Vmm::linux(kernel)?.file("--root", root).file("--modules", modules);
    let vmm = vmm.file("--", Program::busybox()?.0).args(["sh", "-c"]);
    let script = "cd /lib/modules/*; cat build/Makefile source/Makefile; test -s modules.dep";
    assert_eq!(vmm.args([script]).run()?.success()?.stdout(), "linked\nin place\n");
    Ok(())
}
