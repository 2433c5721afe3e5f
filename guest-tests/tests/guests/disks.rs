//! `--disk`, under Linux's own driver.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files};

use crate::command::Shell;

const SIZE: usize = 8 << 20;

pub fn register(suite: &mut Suite) {
    for kernel in [Kernel::V6_1, Kernel::LATEST] {
        suite.test(format!("disks/one_is_copied_to_another/{kernel}"), move || {
            one_is_copied_to_another(kernel)
        });
    }
    suite.test("disks/a_file_system_repeats_and_persists", a_file_system_repeats_and_persists);
}

fn image(contents: &[u8]) -> Result<PathBuf> {
    let path = files::new_file("disk,1.img", contents)?;
    File::open(&path)?.set_permissions(PermissionsExt::from_mode(0o666))?;
    Ok(path)
}

fn with_modules(kernel: Kernel) -> Result<Vmm> {
    Ok(Vmm::linux(kernel)?.file("--modules", kernel.modules()?))
}

fn one_is_copied_to_another(kernel: Kernel) -> Result {
    let data = Vec::from_iter((0..SIZE as u32 / 4).flat_map(u32::to_le_bytes));
    let (source, target) = (image(&data)?, image(&vec![0; SIZE + 512])?);
    let script = "dd if=/dev/vda of=/dev/vdb bs=4M oflag=direct conv=fsync && cd /sys/block &&
                  cat vda/ro vdb/ro vdb/size vdb/queue/write_cache vdb/serial &&
                  ! echo x >/dev/vda";
    let vmm = with_modules(kernel)?.args(["--disk", &format!("{},ro", source.display())]);
    let output = vmm.file("--disk", &target).sh(script).run()?.success()?;
    assert_eq!(output.stdout(), format!("1\n0\n{}\nwrite back\ndisk1", SIZE / 512 + 1));
    assert!(fs::read(source)? == data && fs::read(target)? == [data, vec![0; 512]].concat());
    Ok(())
}

fn a_file_system_repeats_and_persists() -> Result {
    let busybox = Program::busybox()?;
    let mounted = |disk: &PathBuf, before: &str, work: &str| {
        let script = format!(
            "b={busybox}; {before} $b mount -t ext4 /dev/vda /run && {work} && $b umount /run"
        );
        with_modules(Kernel::V6_12)?.file("--disk", disk).sh(&script).run()?.success()
    };
    let disks = [image(&vec![0; SIZE])?, image(&vec![0; SIZE])?];
    for disk in &disks {
        mounted(disk, "$b mke2fs /dev/vda &&", "$b seq 50000 >/run/numbers")?;
    }
    assert!(fs::read(&disks[0])? == fs::read(&disks[1])?, "two runs left different images");
    assert_eq!(mounted(&disks[0], "", "$b tail -n 1 /run/numbers")?.stdout(), "50000\n");
    Ok(())
}
