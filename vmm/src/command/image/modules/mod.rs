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
use crate::command::Share;
use crate::command::error::{Context, Error};
use crate::command::plan::Plan;

const TAG: &str = "modules";
/// Init loads these, if they are modules, since they are the way to all the others.
const DRIVERS: [&str; 2] = ["virtio_pci", "virtiofs"];
const DISK_DRIVER: &str = "virtio_blk";
const SUFFIXES: [&str; 4] = [".ko", ".ko.gz", ".ko.xz", ".ko.zst"];
/// Where a folder that depmod has not indexed is mounted, beside the index that we write.
const UNINDEXED: &str = "tree";

/// A folder of modules.
struct Modules {
    folder: PathBuf,
    /// By name, which has no dashes.
    paths: BTreeMap<String, PathBuf>,
}

/// The `key=value` strings of a module's .modinfo section.
struct Info(String);

/// Adds the modules to the guest, and returns the folder to serve.
pub fn add(
    tree: &mut Tree,
    plan: &mut Plan,
    folder: &Path,
    has_disks: bool,
) -> Result<Share, Error> {
    let modules = Modules::find(folder)?;
    let mut infos = BTreeMap::new();
    let mut load_order = Vec::new();
    for driver in DRIVERS.into_iter().chain(has_disks.then_some(DISK_DRIVER)) {
        modules.order(driver, &mut infos, &mut load_order)?;
    }
    for name in load_order {
        let path = &modules.paths[name];
        let in_guest = PathBuf::from(format!("/.vmm/{name}.ko"));
        tree.insert(in_guest.clone(), Node::File { executable: false, bytes: read(path)? })?;
        let failure = format!("the kernel refuses {}, which may be another's", path.display());
        plan.require(Step::LoadModule, &[&in_guest], failure);
    }

    let mut mount_point = Path::new("/lib/modules").join(modules.release()?);
    if !modules.folder.join("modules.dep").exists() {
        let top = tree.mark(&mount_point, Area::Private)?;
        for (name, bytes) in index::files(&modules, UNINDEXED.as_ref())? {
            tree.insert(top.join(name), Node::File { executable: false, bytes })?;
        }
        mount_point.push(UNINDEXED);
    }
    tree.mark(&mount_point, Area::Share { tag: TAG.into(), source: modules.folder.clone() })?;
    Ok(Share::read_only(TAG, modules.folder))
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
