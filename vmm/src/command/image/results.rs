//! What init is to look for, and to send back, when the command has ended.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use firmware::protocol::Step;

use super::tree::{Area, Tree};
use super::{guest_path, host_folder};
use crate::command::error::{Context, Error};
use crate::command::plan::Plan;

/// How many levels of an `--out` folder are searched for recordings. On a share each look is slow.
const LEVELS: &str = "32";
const SHARED_LEVELS: &str = "1";

/// The `--out` folders that init sends back.
#[derive(Default)]
pub struct Folders {
    pub on_host: Vec<PathBuf>,
    pub in_guest: Vec<PathBuf>,
}

/// The host's folders are made now, so that a bad one does not waste a run.
pub fn add_out(tree: &mut Tree, plan: &mut Plan, out: &[PathBuf]) -> Result<Folders, Error> {
    let mut folders = Folders::default();
    for path in out {
        let action = "write results to";
        fs::create_dir_all(path).to(action, path)?;
        tempfile::tempfile_in(path).to(action, path)?;
        let in_guest = tree.add_folder(&guest_path(tree, action, path)?)?;
        match tree.area(&in_guest) {
            _ if in_guest.parent().is_none() => return Err(Error::ShareOfEverything),
            (_, Area::Kernel) => return Err(Error::KernelFolder(in_guest)),
            // The host already has whatever is written there.
            (_, Area::Share { writable: true, .. }) => {
                _ = plan.step(Step::Recordings, &[&in_guest, &SHARED_LEVELS])
            }
            _ => {
                let in_guest = tree.mark(&in_guest, Area::Private)?;
                plan.step(Step::Recordings, &[&in_guest, &LEVELS]);
                plan.step(Step::Collect, &[&in_guest]);
                folders.on_host.push(host_folder(action, path)?);
                folders.in_guest.push(in_guest);
            }
        }
    }
    Ok(folders)
}

/// Says where else `words`, run in `folder`, may leave a recording. The tree must be complete.
pub fn watch_for_recordings(tree: &Tree, plan: &mut Plan, folder: &Path, words: &[OsString]) {
    for (path, area) in &tree.areas {
        if *area == Area::Private && tree.outer_area(path) != Some(&Area::Private) {
            plan.step(Step::Search, &[path]);
        }
    }
    // A share is too large to search, so take perf's default and any output that is named.
    let is_break = |byte: &u8| byte.is_ascii_whitespace() || b";'\"=".contains(byte);
    let pieces = words.iter().flat_map(|word| word.as_bytes().split(is_break));
    let pieces = pieces.filter(|piece| !piece.is_empty()).map(OsStr::from_bytes);
    let words = words.iter().map(OsString::as_os_str);
    let mut names = BTreeSet::from([OsStr::new("perf.data")]);
    for list in [Vec::from_iter(words), Vec::from_iter(pieces)] {
        let named = list.windows(2).filter(|pair| pair[0] == "-o" || pair[0] == "--output");
        names.extend(named.map(|pair| pair[1]));
    }
    for path in names.into_iter().map(|name| folder.join(name)) {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { continue };
        let real = tree.walk(folder).map_or_else(|_| folder.into(), |walk| walk.path);
        if matches!(tree.area(&real).1, Area::Share { .. }) {
            plan.step(Step::Recording, &[&folder, &name]);
        }
    }
}
