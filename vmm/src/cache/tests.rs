use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use tempfile::TempDir;
use vm_memory::{Bytes, GuestAddress};

use super::*;
use crate::layout::{MIB, PAGE_SIZE};

/// Its last block is short.
const RAM: u64 = 2 * MIB + PAGE_SIZE;
const MARKED: [u64; 3] = [0, MIB, RAM - 8];

fn key(name: &str) -> Key {
    Key(blake3::hash(name.as_bytes()))
}

fn save(cache: &Cache, name: &str) -> PathBuf {
    let ram = Ram::new(RAM).unwrap();
    MARKED.iter().for_each(|&address| ram.put(address, &(!address).to_le_bytes()));
    cache.reserve(key(name)).unwrap().fill(&ram, &name).unwrap();
    cache.folder.join(format!("{}.boot", key(name)))
}

fn has(cache: &Cache, name: &str) -> bool {
    cache.find::<String>(&key(name)).is_ok()
}

#[test]
fn ram_comes_back_and_a_guests_writes_stay_its_own() {
    let folder = TempDir::new().unwrap();
    let cache = Cache::new(folder.path().join("new/folder"));
    save(&cache, "a");
    for _ in 0..2 {
        let (entry, ram) = (cache.find::<String>(&key("a")).unwrap(), Ram::new(RAM).unwrap());
        entry.map_into(&ram).unwrap();
        assert_eq!(entry.state, "a");
        for address in (0..RAM).step_by(8) {
            let expected = if MARKED.contains(&address) { !address } else { 0 };
            assert_eq!(ram.memory().read_obj::<u64>(GuestAddress(address)).unwrap(), expected);
        }
        ram.put(MIB, b"changed");
    }
}

#[test]
fn a_cut_changed_foreign_or_unsealed_entry_is_a_miss() {
    let folder = TempDir::new().unwrap();
    let cache = Cache::new(folder.path().into());
    let open = |path: &Path| {
        fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        rustix::fs::fchmod(&file, SEALED).unwrap();
        file
    };
    let harms: [&dyn Fn(&Path); 6] = [
        &|path| open(path).set_len(0).unwrap(),
        &|path| open(path).set_len(fs::metadata(path).unwrap().len() - 1).unwrap(),
        &|path| open(path).write_all_at(b"!", 5000).unwrap(),
        &|path| fs::rename(save(&cache, "b"), path).unwrap(),
        &|path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap(),
        &|path| {
            fs::remove_file(path).unwrap();
            rustix::fs::mkfifoat(rustix::fs::CWD, path, SEALED).unwrap();
        },
    ];
    for (number, harm) in harms.into_iter().enumerate() {
        let path = save(&cache, "a");
        assert!(has(&cache, "a"));
        harm(&path);
        assert!(!has(&cache, "a"), "harm {number}");
    }
}

#[test]
fn only_the_caches_own_oldest_files_are_evicted() {
    let folder = TempDir::new().unwrap();
    let mut cache = Cache::new(folder.path().into());
    let abandoned = cache.reserve(key("killed")).unwrap();
    let users = File::create(folder.path().join("notes.boot")).unwrap();
    users.set_len(GIB).unwrap();
    let [a, b] = ["a", "b"].map(|name| File::open(save(&cache, name)).unwrap());
    cache.size_limit = 2 * a.metadata().unwrap().len();
    for (seconds, file) in (0..).zip([&users, &abandoned.file, &a, &b]) {
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
    }
    assert!(has(&cache, "a"));
    save(&cache, "c");
    assert_eq!(["a", "b", "c"].map(|name| has(&cache, name)), [true, false, true]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
}

#[test]
fn a_key_tells_where_one_file_ends() {
    let key = |settings: u8, files: &[&[u8]]| Key::new(settings, files).unwrap().to_string();
    assert_eq!(key(1, &[b"ab", b"c"]), key(1, &[b"ab", b"c"]));
    assert_ne!(key(1, &[b"ab", b"c"]), key(1, &[b"a", b"bc"]));
    assert_ne!(key(1, &[b"ab", b"c"]), key(2, &[b"ab", b"c"]));
}
