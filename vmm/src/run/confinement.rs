//! What a run's options leave vmm able to do on the host.

use std::path::Path;

use super::Counting;
use crate::cli::Options;
use crate::command::{Share, Sources};
use crate::engine::Engine;
use crate::profile::DEBUG_FILES;
use crate::sandbox::{Needs, Paths, Sandbox};

/// `vmm stat` reads symbols as the command maps their files, and writes its own files at the end.
pub fn for_counting(counting: &Counting, sources: &Sources) -> Paths {
    let readable = sources.copies().chain([DEBUG_FILES.into()]).collect();
    Paths { readable, writable: counting.folders.clone(), ..Paths::default() }
}

/// With a `cache` it is only for the boot, and a narrower one must follow.
pub fn sandbox(
    options: &Options,
    engine: &Engine,
    shares: &[Share],
    for_counting: Option<Paths>,
    cache: Option<&Path>,
) -> Sandbox {
    if options.no_sandbox {
        return Sandbox::OFF;
    }
    let needs = Needs {
        kvm: matches!(engine, Engine::Kvm(_)),
        shares: !shares.is_empty(),
        writable_shares: shares.iter().any(|share| share.writable),
        out: !options.command.out.is_empty(),
        disks: !options.disk.is_empty(),
        gdb: options.gdb.is_some(),
        boot_cache: cache.is_some(),
        counting: for_counting.is_some(),
        narrowing: cache.is_some(),
    };
    let mut paths = for_counting.unwrap_or_default();
    paths.writable.extend_from_slice(&options.command.out);
    for Share { path, writable, .. } in shares {
        if *writable { &mut paths.writable } else { &mut paths.readable }.push(path.clone());
    }
    paths.writable.extend(cache.map(Path::to_owned));
    let socket_folder = options.gdb.as_deref().and_then(Path::parent);
    paths.removable.extend(socket_folder.map(|folder| Path::new(".").join(folder)));
    Sandbox::new(needs, paths)
}
