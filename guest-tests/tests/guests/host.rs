//! What vmm finds on its host, and what it says when the host has too little.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;

use guest_tests::{Engine, Kernel, Result, Suite, Vmm, files, run};

use crate::command::Shell;

pub fn register(suite: &mut Suite) {
    suite.test("host/a_cached_kernel_is_found_with_its_modules", a_cached_kernel_is_found);
    for engine in Engine::BOTH {
        suite.test(format!("host/{engine}/any_limit_on_memory_is_named"), move || {
            any_limit_on_memory_is_named(engine)
        });
    }
}

/// Debian's 6.1 can mount no share without its modules.
fn a_cached_kernel_is_found() -> Result {
    let (kernel, modules) = (Kernel::V6_1.path()?, Kernel::V6_1.modules()?);
    let release = modules.file_name().expect("it is named for the release");
    let cache = files::new_folder()?;
    let (boot, trees) = (cache.join("linux-6.1/boot"), cache.join("linux-6.1/lib/modules"));
    [&boot, &trees].into_iter().try_for_each(fs::create_dir_all)?;
    fs::copy(kernel, boot.join("vmlinuz"))?;
    symlink(&modules, trees.join(release))?;

    let vmm = Vmm::new(Engine::Soft).env("VMM_CACHE", cache).options("--share .").sh("uname -r");
    assert_eq!(Path::new(vmm.run()?.success()?.stdout().trim()), release);
    Ok(())
}

/// The limit rises until the machine runs, in steps that are smaller than a thread's stack.
fn any_limit_on_memory_is_named(engine: Engine) -> Result {
    const MIB: u64 = 1 << 20;
    let vmm = Vmm::new(engine).options("--cpus 8 --memory 32M --append list --pmu-trace trace");
    // With less, the host cannot load vmm's own file.
    let least = fs::metadata(files::vmm()?)?.len() + 8 * MIB;
    for bytes in (least..4096 * MIB).step_by(3 * MIB as usize / 2) {
        let (mut command, limit) =
            (vmm.command()?, libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
        // SAFETY: the closure makes one system call, with a pointer to its own live value.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_AS, &limit);
                Ok(())
            })
        };
        let output = run(&mut command)?;
        if output.status == 0 {
            assert!(bytes > least + 16 * MIB, "the limit had no effect");
            return Ok(());
        }
        let cause = format!("`ulimit -v` is {}", bytes >> 10);
        assert!(output.status == 125 && output.stderr().contains(&cause), "{cause}: {output}");
    }
    guest_tests::fail("no limit was high enough")
}
