//! `--modules`: the modules that virtio-fs needs, and a tree for `modprobe` to find the rest in.

mod index;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use firmware::protocol::Step;
use object::LittleEndian;
use object::read::elf::ElfFile64;
use object::read::{Object, ObjectSection};

use super::tree::{Area, Node, Tree, sorted_entries};
use crate::command::error::{Context, Error};
use crate::command::plan::{OnFailure, Plan};
use crate::command::{Options, Share};

pub const TAG: &str = "modules";
/// Init loads these, if they are modules, since they are the way to all the others.
const DRIVERS: [&str; 2] = ["virtio_pci", "virtiofs"];
const DISK_DRIVER: &str = "virtio_blk";
const SUFFIXES: [&str; 4] = [".ko", ".ko.gz", ".ko.xz", ".ko.zst"];
/// Where a kernel package has the module through which init serves /dev/stdout.
const FUSE: &str = "kernel/fs/fuse/fuse";
/// Where the folder is mounted if we have to put something beside it.
const INNER: &str = "tree";
/// These lead to the kernel's headers, which BCC and out-of-tree modules are built with.
const HEADERS: [&str; 2] = ["build", "source"];

/// A folder of modules.
struct Modules {
    folder: PathBuf,
    /// By name, which has no dashes.
    paths: BTreeMap<String, PathBuf>,
}

/// The `key=value` strings of a module's .modinfo section.
struct Info(String);

/// Gives the guest the drivers that it needs, and returns the folder to serve, if any.
pub fn add(
    tree: &mut Tree,
    plan: &mut Plan,
    options: &Options,
    wants_fuse: bool,
) -> Result<Option<Share>, Error> {
    let Some(folder) = options.modules() else {
        let found = options.found_modules.iter().filter(|_| wants_fuse);
        let mut paths =
            found.flat_map(|top| SUFFIXES.map(|suffix| top.join(FUSE.to_owned() + suffix)));
        if let Some(path) = paths.find(|path| path.is_file()) {
            load(tree, plan, "fuse", &path)?;
        }
        return Ok(None);
    };
    let modules = Modules::find(folder)?;
    if options.modules.is_none() && modules.paths.is_empty() {
        return Ok(None);
    }
    let mut infos = BTreeMap::new();
    let mut load_order = Vec::new();
    for driver in DRIVERS.into_iter().chain((options.disks > 0).then_some(DISK_DRIVER)) {
        modules.order(driver, &mut infos, &mut load_order)?;
    }
    for name in load_order {
        let path = &modules.paths[name];
        let failure = format!("the kernel refuses {}, which may be another's", path.display());
        *load(tree, plan, name, path)? = OnFailure::Stop(failure);
    }
    // Indexing can take seconds, which a command that only wants a share should not pay.
    if !options.may_load_modules() && !modules.is_indexed() {
        return Ok(None);
    }
    mount(tree, &modules)?;
    Ok(Some(Share::read_only(TAG, modules.folder)))
}

fn load<'a>(
    tree: &mut Tree,
    plan: &'a mut Plan,
    name: &str,
    path: &Path,
) -> Result<&'a mut OnFailure, Error> {
    let in_guest = PathBuf::from(format!("/.vmm/{name}.ko"));
    tree.insert(in_guest.clone(), Node::File { executable: false, bytes: read(path)? })?;
    Ok(plan.step(Step::LoadModule, &[&in_guest]))
}

/// Puts the folder at /lib/modules/RELEASE, with an index, and without hiding the headers there.
fn mount(tree: &mut Tree, modules: &Modules) -> Result<(), Error> {
    let top = tree.add_folder(&Path::new("/lib/modules").join(modules.release()?))?;
    let covered = tree.live_source(&top).unwrap_or_else(|| top.clone());
    let has_headers = |name| Some((name, Node::of(&covered.join(name)).ok()?));
    let headers = Vec::from_iter(HEADERS.into_iter().filter_map(has_headers));
    let share = Area::Share { tag: TAG.into(), source: modules.folder.clone(), writable: false };
    if modules.is_indexed() && (headers.is_empty() || covered == modules.folder) {
        return tree.mark(&top, share).map(drop);
    }

    let is_in_root = *tree.area(&top).1 == Area::Root;
    tree.mark(&top, Area::Private)?;
    for entry in sorted_entries(&modules.folder)? {
        let name = entry.file_name().expect("an entry has a name");
        if name != INNER && (modules.is_indexed() || HEADERS.iter().any(|header| name == *header)) {
            tree.insert(top.join(name), Node::Link(Path::new(INNER).join(name)))?;
        }
    }
    if !modules.is_indexed() {
        for (name, bytes) in index::files(modules, INNER.as_ref())? {
            tree.insert(top.join(name), Node::File { executable: false, bytes })?;
        }
    }
    for (name, node) in headers {
        match node {
            Node::Link(_) => tree.insert(top.join(name), node)?,
            Node::Folder => {
                tree.insert(top.join(name), node)?;
                tree.areas.extend(is_in_root.then(|| (top.join(name), Area::Root)));
            }
            _ => {}
        }
    }
    tree.mark(&top.join(INNER), share).map(drop)
}

impl Modules {
    fn find(named: &Path) -> Result<Self, Error> {
        let mut folder = super::host_folder("read modules from", named)?;
        // An unpacked package, or the folder that `make modules_install` was given.
        let mut inner =
            ["usr/lib/modules", "lib/modules"].map(|path| folder.join(path)).into_iter();
        folder = inner.find(|path| path.is_dir()).unwrap_or(folder);
        let is_top = |path: &PathBuf| path.join("modules.builtin").exists();
        if !is_top(&folder) {
            match &Vec::from_iter(sorted_entries(&folder)?.into_iter().filter(is_top))[..] {
                [] => {}
                [only] => folder = only.clone(),
                [first, ..] => {
                    let reason = format!("it is for several kernels. Name one, as in {first:?}");
                    return Err(Error::Modules(named.into(), reason));
                }
            }
        }
        let folder = super::host_folder("read modules from", &folder)?;
        let mut modules = Self { folder: folder.clone(), paths: BTreeMap::new() };
        modules.search(&folder)?;
        Ok(modules)
    }

    fn is_indexed(&self) -> bool {
        self.folder.join("modules.dep").exists()
    }

    fn search(&mut self, folder: &Path) -> Result<(), Error> {
        for path in sorted_entries(folder)? {
            if let Some(name) = module_name(&path) {
                // A later one wins, as updates/ does over kernel/.
                self.paths.insert(name, path);
            } else if !path.is_symlink() && path.is_dir() {
                self.search(&path)?;
            }
        }
        Ok(())
    }

    /// What `uname -r` gives in the kernel that they were built for.
    fn release(&self) -> Result<String, Error> {
        let error = |reason: &str| Error::Modules(self.folder.clone(), reason.into());
        let path = self.paths.values().next().ok_or_else(|| error("there is no .ko file in it"))?;
        let info = Info::read(path)?;
        let release = info.values("vermagic").next().and_then(|text| text.split(' ').next());
        let release =
            release.filter(|text| !text.contains('/') && text.starts_with(char::is_numeric));
        release.map(String::from).ok_or_else(|| error("its modules do not name their kernel"))
    }

    /// Appends what `name` depends on, and then `name`. One that is not here is built in.
    fn order<'a>(
        &'a self,
        name: &str,
        infos: &mut BTreeMap<&'a str, Info>,
        order: &mut Vec<&'a str>,
    ) -> Result<(), Error> {
        let Some((name, path)) = self.paths.get_key_value(name) else { return Ok(()) };
        if order.contains(&name.as_str()) {
            return Ok(());
        }
        if !infos.contains_key(name.as_str()) {
            infos.insert(name, Info::read(path)?);
        }
        let lists = infos[name.as_str()].values("depends");
        let needs = Vec::from_iter(lists.flat_map(|list| list.split(',')).map(undashed));
        // It holds a place meanwhile, so that a cycle ends.
        let place = order.len();
        order.push(name);
        needs.iter().try_for_each(|need| self.order(need, infos, order))?;
        order[place..].rotate_left(1);
        Ok(())
    }
}

impl Info {
    fn read(path: &Path) -> Result<Self, Error> {
        let image = read(path)?;
        let elf = ElfFile64::<LittleEndian>::parse(&*image).ok();
        let text = elf.and_then(|elf| elf.section_by_name(".modinfo")?.data().ok());
        let text = text.ok_or_else(|| Error::Modules(path.into(), "it is not a module".into()))?;
        Ok(Self(String::from_utf8_lossy(text).into()))
    }

    fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.split('\0').filter_map(move |item| item.strip_prefix(key)?.strip_prefix('='))
    }
}

/// A module's image, decompressed.
fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = fs::read(path).to("read", path)?;
    if path.extension() == Some("ko".as_ref()) {
        return Ok(bytes);
    }
    crate::boot::decompress(&bytes).map_err(|error| Error::Modules(path.into(), error.to_string()))
}

fn module_name(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).map(undashed)
}

/// To the kernel, a dash in a module's name is an underscore.
fn undashed(name: &str) -> String {
    name.replace('-', "_")
}
