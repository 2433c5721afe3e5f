//! Finding a kernel when none is named, and the modules that lie beside one.

use std::env;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const VARIABLE: &str = "VMM_KERNEL";
/// The folder of the cache that scripts/demo fills.
const PREFERRED: &str = "linux-6.12";
const MODULE_FOLDERS: [&str; 2] = ["lib/modules", "usr/lib/modules"];

#[derive(Debug, thiserror::Error)]
pub enum NoKernel {
    #[error("cannot read the kernel {0}, which ${VARIABLE} names: {1}")]
    Named(PathBuf, io::Error),
    #[error(
        "found no Linux kernel that you can read: name one with --kernel or ${VARIABLE}, or get \
         Debian's with `scripts/fetch kernel 6.12` in vmm's source"
    )]
    Anywhere,
}

pub fn find() -> Result<PathBuf, NoKernel> {
    match variable(VARIABLE) {
        Some(path) => match fs::metadata(&path) {
            Ok(_) => Ok(path),
            Err(error) => Err(NoKernel::Named(path, error)),
        },
        None => search(cache().as_deref(), "/".as_ref()).ok_or(NoKernel::Anywhere),
    }
}

/// The modules of this very kernel, in the package, the system or the build that holds it.
pub fn modules_beside(kernel: &Path) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok().filter(|path| path.is_file())?;
    let folder = kernel.parent()?;
    let own = if folder.ends_with("arch/x86/boot") { folder.ancestors().nth(3)? } else { folder };
    // A build lists its modules so, even if there are none, and so does an installed tree.
    if fs::metadata(own.join("modules.order")).is_ok_and(|list| list.len() > 0) {
        return Some(own.into());
    }
    let release = release(&kernel)?;
    let tops = folder.ancestors().take(2);
    let trees = tops.flat_map(|top| MODULE_FOLDERS.map(|below| top.join(below).join(&release)));
    trees.into_iter().find(|tree| tree.join("kernel").is_dir())
}

/// As in scripts/fetch.
fn cache() -> Option<PathBuf> {
    variable("VMM_CACHE").or_else(user_cache)
}

/// vmm's folder among the user's caches. The XDG specification has a relative path ignored.
pub fn user_cache() -> Option<PathBuf> {
    let named = variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(variable("HOME")?.join(".cache")))?.join("vmm"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `root` is the host's.
fn search(cache: Option<&Path>, root: &Path) -> Option<PathBuf> {
    let images = |top: PathBuf| entries(&top.join("boot"), "vmlinuz");
    let cached = |cache: &Path| {
        newest(images(cache.join(PREFERRED)))
            .or_else(|| newest(entries(cache, "linux-").into_iter().flat_map(images)))
    };
    // Fedora and Arch keep a kernel among its modules, where anyone can read it.
    let trees = MODULE_FOLDERS.into_iter().flat_map(|below| entries(&root.join(below), ""));
    let installed = trees.map(|tree| tree.join("vmlinuz"));
    cache.and_then(cached).or_else(|| newest(images(root.into()).into_iter().chain(installed)))
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named.map(|entry| entry.path()).collect()
}

/// Of those that are readable bzImages.
fn newest(kernels: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let numbered = |path: PathBuf| {
        let release = release_in_header(&path)?;
        let numbers = release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u64>);
        Some((numbers.collect::<Vec<_>>(), path))
    };
    kernels.into_iter().filter_map(numbered).max().map(|(_, path)| path)
}

/// What `uname -r` gives in this kernel. A vmlinux has only its name to go by.
fn release(kernel: &Path) -> Option<String> {
    release_in_header(kernel)
        .or_else(|| Some(kernel.file_name()?.to_str()?.split_once('-')?.1.into()))
}

/// See `kernel_version` in Linux's Documentation/arch/x86/boot.rst.
fn release_in_header(kernel: &Path) -> Option<String> {
    const SETUP: usize = 0x200;
    const HEADER: usize = 0x202;
    const KERNEL_VERSION: usize = 0x20E;
    const SETUP_LIMIT: u64 = 0x8000;
    let mut head = Vec::new();
    let file = kernel.is_file().then(|| File::open(kernel))?.ok()?;
    file.take(SETUP_LIMIT).read_to_end(&mut head).ok()?;
    head.get(HEADER..)?.strip_prefix(b"HdrS")?;
    let offset = u16::from_le_bytes(*head.get(KERNEL_VERSION..)?.first_chunk()?);
    let text = CStr::from_bytes_until_nul(head.get(SETUP + usize::from(offset)..)?).ok()?;
    let release = text.to_str().ok()?.split(' ').next()?;
    (release.starts_with(char::is_numeric) && !release.contains('/')).then(|| release.into())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn put(top: &TempDir, path: &str, bytes: &[u8]) -> PathBuf {
        let path = top.path().canonicalize().unwrap().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn kernel(top: &TempDir, path: &str, release: &str) -> PathBuf {
        let mut image = vec![0; 0x300];
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20F] = 1;
        put(top, path, &[&image, release.as_bytes(), b" (who@where) #1\0"].concat())
    }

    #[test]
    fn the_cache_comes_before_the_host_and_the_newest_before_the_rest() {
        let top = TempDir::new().unwrap();
        let top_path = top.path().canonicalize().unwrap();
        let found = || search(Some(&top_path.join("cache")), &top_path);
        put(&top, "boot/vmlinuz-9.9.sig", b"not a kernel");
        assert_eq!(found(), None);
        for (path, release) in [
            ("boot/vmlinuz-6.9.0-9", "6.9.0-9"),
            ("boot/vmlinuz-6.9.0-10", "6.9.0-10"),
            ("usr/lib/modules/6.10.1/vmlinuz", "6.10.1"),
            ("cache/linux-6.1/boot/vmlinuz-6.1.0", "6.1.0"),
            ("cache/linux-latest/boot/vmlinuz-7.0.0", "7.0.0"),
            ("cache/linux-6.12/boot/vmlinuz-6.12.0", "6.12.0"),
        ] {
            let better = kernel(&top, path, release);
            assert_eq!(found(), Some(better));
        }
    }

    #[test]
    fn only_a_kernels_own_modules_are_found() {
        let top = TempDir::new().unwrap();
        for (image, file, depth) in [
            ("a/boot/vmlinuz", "a/lib/modules/6.1.0/kernel/x.ko", 2),
            ("b/bzImage", "b/usr/lib/modules/6.1.0/kernel/x.ko", 2),
            ("c/arch/x86/boot/bzImage", "c/modules.order", 1),
            ("d/6.1.0/vmlinuz", "d/6.1.0/modules.order", 1),
        ] {
            let (image, file) = (kernel(&top, image, "6.1.0"), put(&top, file, b"x"));
            assert_eq!(modules_beside(&image).as_deref(), file.ancestors().nth(depth));
        }
        assert_eq!(modules_beside(&kernel(&top, "a/boot/vmlinuz-other", "6.2.0")), None);
    }
}
