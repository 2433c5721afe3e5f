//! `--root`, `--share` and `--modules`, as a command sees them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use guest_tests::files::{self, shell_word};
use guest_tests::{Kernel, Program, Result, Suite, Vmm, run, skip};

use super::{Shell, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "folders":
        the_root_is_read_only_but_for_private_folders,
        a_share_is_live_and_leads_nowhere_else,
        another_root_keeps_its_programs_and_gains_the_hosts,
    );
    for kernel in Kernel::BOTH {
        let name = format!("command/folders/modules_give_virtio_fs_and_modprobe/{kernel}");
        suite.test(name, move || modules_give_virtio_fs_and_modprobe(kernel));
    }
}

fn the_root_is_read_only_but_for_private_folders() -> Result {
    let (here, hidden) = (files::new_file("here", "here\n")?, files::new_file("hidden", "")?);
    let folder = here.parent().expect("a file has a folder");
    let script = format!(
        "cat here; cp /etc/passwd out/copy; test -e {} || echo hidden
         for folder in / /etc . /tmp /run /var/tmp /dev/shm ~; do
             touch $folder/vmm-test-mark 2>/dev/null && printf w || printf r
         done",
        shell_word(hidden)
    );
    let mut command = vmm()?.options("--root / --out out").sh(&script).command()?;
    let output = run(command.current_dir(folder))?.success()?.stdout();
    // The scratch folder is under /tmp unless TMPDIR says otherwise.
    let hidden = if folder.starts_with("/tmp") { "hidden\n" } else { "" };
    assert_eq!(output, format!("here\n{hidden}rrrwwwww"));
    assert_eq!(fs::read(folder.join("out/copy"))?, fs::read("/etc/passwd")?);
    assert!(!Path::new("/tmp/vmm-test-mark").exists());
    Ok(())
}

fn a_share_is_live_and_leads_nowhere_else() -> Result {
    let (share, secret) = (files::new_folder()?, files::new_file("secret", "secret")?);
    let beside = Path::new("..").join(secret.strip_prefix(share.parent().expect("it is nested"))?);
    symlink(&secret, share.join("absolute"))?;
    symlink(&beside, share.join("relative"))?;
    let script = format!(
        "echo mapped >file; {} file; mkdir folder; mv file folder; cat absolute relative {}",
        Program::build("map_file.c", "")?,
        shell_word(beside),
    );
    let mut command = vmm()?.options("--share .").sh(&script).command()?;
    let output = run(command.current_dir(&share))?.expect_status(1)?;
    assert_eq!(output.stdout(), "mapped\n");
    assert_eq!(output.stderr().matches("No such file").count(), 3, "{output}");
    assert_eq!(fs::read_to_string(share.join("folder/file"))?, "Xapped\n");
    Ok(())
}

fn another_root_keeps_its_programs_and_gains_the_hosts() -> Result {
    let root = files::new_folder()?;
    for folder in ["bin", "lib", "etc"] {
        fs::create_dir(root.join(folder))?;
    }
    fs::hard_link(Program::busybox()?.0, root.join("bin/busybox"))?;
    symlink("/bin/busybox", root.join("bin/sh"))?;
    fs::write(root.join("etc/own"), "1\n2\n")?;
    let script = "readlink /proc/$$/exe; /usr/bin/tac /etc/own; ls /etc/passwd";
    let output = vmm()?.file("--root", root).sh(script).run()?.expect_status(1)?;
    assert_eq!(output.stdout(), "/bin/busybox\n2\n1\n");
    Ok(())
}

/// Debian's 6.1 has virtio-fs as modules, and its 6.12 compresses its modules. Neither package
/// holds an index.
fn modules_give_virtio_fs_and_modprobe(kernel: Kernel) -> Result {
    if !Path::new("/sbin/modprobe").exists() {
        return skip("modprobe is not installed");
    }
    // One is built in, one is spelt with dashes, and one needs others. The mount makes the kernel
    // ask for one by its alias.
    let script = "modprobe ext4 && modprobe nf-defrag-ipv6 && modprobe vxlan &&
                  mount -t binfmt_misc none /tmp && cut -d' ' -f1 /proc/modules";
    let vmm = Vmm::linux(kernel)?.options("--root /").file("--modules", kernel.modules()?);
    let output = vmm.sh(script).run()?.success()?;
    for module in ["nf_defrag_ipv6", "vxlan", "udp_tunnel", "binfmt_misc"] {
        assert!(output.stdout().lines().any(|line| line == module), "no {module}: {output}");
    }
    Ok(())
}
