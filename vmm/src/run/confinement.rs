//! What a run's options leave vmm able to do on the host.

use std::path::Path;

use crate::cli::Options;
use crate::command::Share;
use crate::engine::Engine;
use crate::sandbox::{Needs, Paths, Sandbox};

/// With a `cache` it is only for the boot, and a narrower one must follow.
pub fn sandbox(
    options: &Options,
    engine: &Engine,
    shares: &[Share],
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
        narrowing: cache.is_some(),
    };
    let mut paths = Paths { writable: options.command.out.clone(), ..Paths::default() };
    for Share { path, writable, .. } in shares {
        if *writable { &mut paths.writable } else { &mut paths.readable }.push(path.clone());
    }
    paths.writable.extend(cache.map(Path::to_owned));
    let socket_folder = options.gdb.as_deref().and_then(Path::parent);
    paths.removable.extend(socket_folder.map(|folder| Path::new(".").join(folder)));
    Sandbox::new(needs, paths)
}
