//! Requests that no honest kernel sends, against a share that lies beside a secret.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use proptest::prelude::*;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use tempfile::TempDir;
use zerocopy::FromBytes;

use super::protocol::*;
use super::*;

const SECRET: &[u8] = b"not for the guest";

struct Guest {
    server: Server,
    /// Holds `share`, and beside it `outside/secret`.
    top: TempDir,
}

impl Guest {
    fn new(writable: bool) -> Self {
        let top = TempDir::new().unwrap();
        let at = |path| top.path().join(path);
        fs::create_dir_all(at("share/folder")).unwrap();
        fs::create_dir(at("outside")).unwrap();
        fs::write(at("share/folder/file"), "contents").unwrap();
        fs::write(at("outside/secret"), SECRET).unwrap();
        symlink(at("outside"), at("share/to-folder")).unwrap();
        symlink("../outside/secret", at("share/to-file")).unwrap();
        Self { server: Server::new(&at("share"), writable).unwrap(), top }
    }

    fn at(&self, path: &str) -> PathBuf {
        self.top.path().join(path)
    }

    fn ask(&mut self, opcode: u32, nodeid: u64, arguments: &[&[u8]]) -> Result<Vec<u8>> {
        let header = InHeader { opcode, nodeid, ..InHeader::default() };
        let mut reply = Vec::new();
        self.server.answer(0, &[header.as_bytes(), &arguments.concat()].concat(), &mut reply);
        match OutHeader::read_from_prefix(&reply).unwrap() {
            (OutHeader { error: 0, .. }, body) => Ok(body.to_vec()),
            (OutHeader { error, .. }, _) => Err(Errno::from_raw_os_error(-error)),
        }
    }

    /// For replies that start with a node ID, a handle or an inode number.
    fn ask_id(&mut self, opcode: u32, node: u64, arguments: &[&[u8]]) -> Result<u64> {
        Ok(u64::read_from_prefix(&self.ask(opcode, node, arguments)?).unwrap().0)
    }

    fn node(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT_ID, |parent, name| {
            self.ask_id(opcode::LOOKUP, parent, &[name.as_bytes(), b"\0"]).unwrap()
        })
    }

    fn open(&mut self, node: u64, flags: OFlags) -> Result<u64> {
        self.ask_id(opcode::OPEN, node, &[flags.bits().as_bytes()])
    }

    fn read(&mut self, node: u64) -> Result<Vec<u8>> {
        let fh = self.open(node, OFlags::RDONLY)?;
        let request = TransferIn { fh, size: u32::MAX, ..TransferIn::default() };
        let contents = self.ask(opcode::READ, node, &[request.as_bytes()]);
        self.ask(opcode::RELEASE, node, &[fh.as_bytes()])?;
        contents
    }

    fn create(&mut self, parent: u64, name: &[u8], mode: u32) -> Result<u64> {
        let flags = (OFlags::WRONLY | OFlags::TRUNC).bits();
        let request = CreateIn { flags, mode, ..CreateIn::default() };
        self.ask_id(opcode::CREATE, parent, &[request.as_bytes(), name])
    }

    fn set(&mut self, node: u64, valid: u32, mode: u32) -> Result<Vec<u8>> {
        let request = SetattrIn { valid, mode, ..SetattrIn::default() };
        self.ask(opcode::SETATTR, node, &[request.as_bytes()])
    }

    /// Enough of everything in `folder` to show any change to it.
    fn snapshot(&self, folder: &str) -> Vec<(PathBuf, [i64; 4])> {
        let describe = |path: PathBuf| {
            let it = fs::symlink_metadata(&path).unwrap();
            (path, [it.mode().into(), it.len() as i64, it.nlink() as i64, it.mtime()])
        };
        let entries = fs::read_dir(self.at(folder)).unwrap().map(|entry| entry.unwrap().path());
        entries.chain([self.at(folder)]).map(describe).collect()
    }
}

#[test]
fn structures_have_the_sizes_of_the_protocol() {
    assert_eq!([size_of::<InHeader>(), size_of::<OutHeader>(), size_of::<InitOut>()], [40, 16, 64]);
    assert_eq!([size_of::<Attr>(), size_of::<AttrOut>(), size_of::<EntryOut>()], [88, 104, 128]);
    let sizes = [size_of::<SetattrIn>(), size_of::<StatfsOut>(), size_of::<TransferIn>()];
    assert_eq!(sizes, [88, 80, 40]);
}

#[test]
fn a_name_is_one_component() {
    let mut guest = Guest::new(true);
    let absolute = format!("{}\0", guest.at("outside/secret").display());
    let root = ROOT_ID.as_bytes();
    for name in ["..\0", ".\0", "\0", "../outside\0", "to-folder/secret\0", &absolute, "unended"] {
        let name = name.as_bytes();
        for (opcode, arguments) in [
            (opcode::LOOKUP, &[name][..]),
            (opcode::UNLINK, &[name]),
            (opcode::RMDIR, &[name]),
            (opcode::MKDIR, &[&[0; 8], name]),
            (opcode::MKNOD, &[&[0; 16], name]),
            (opcode::CREATE, &[&[0; 16], name]),
            (opcode::SYMLINK, &[name]),
            (opcode::LINK, &[root, name]),
            (opcode::RENAME, &[root, b"folder\0", name]),
        ] {
            assert_eq!(guest.ask(opcode, ROOT_ID, arguments), Err(Errno::INVAL), "{opcode}");
        }
    }
}

#[test]
fn the_host_follows_no_symlink() {
    let mut guest = Guest::new(true);
    let before = guest.snapshot("outside");
    let (to_file, to_folder) = (guest.node("to-file"), guest.node("to-folder"));
    assert_eq!(guest.ask(opcode::READLINK, to_file, &[]).unwrap(), b"../outside/secret");
    assert_eq!(guest.read(to_file), Err(Errno::ACCESS));
    assert_eq!(guest.create(ROOT_ID, b"to-file\0", 0o644), Err(Errno::ACCESS));
    assert_eq!(guest.set(to_file, fattr::SIZE, 0), Err(Errno::ACCESS));
    assert_eq!(guest.set(to_file, fattr::MODE, 0o777), Err(Errno::OPNOTSUPP));
    assert_eq!(guest.ask(opcode::OPENDIR, to_folder, &[]), Err(Errno::NOTDIR));
    assert_eq!(guest.ask(opcode::LOOKUP, to_folder, &[b"secret\0"]), Err(Errno::NOTDIR));
    assert_eq!(guest.create(to_folder, b"new\0", 0o644), Err(Errno::NOTDIR));

    guest.set(to_file, fattr::MTIME, 0).unwrap();
    guest.ask(opcode::LINK, ROOT_ID, &[to_file.as_bytes(), b"copy\0"]).unwrap();
    let copy = fs::symlink_metadata(guest.at("share/copy")).unwrap();
    assert!(copy.is_symlink() && copy.mtime() == 0);
    assert_eq!(guest.snapshot("outside"), before);
}

#[test]
fn a_folder_that_left_the_share_is_out_of_reach_even_through_a_symlink() {
    let mut guest = Guest::new(true);
    let (folder, file) = (guest.node("folder"), guest.node("folder/file"));
    guest.ask(opcode::RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), b"folder\0folder\0"]).unwrap();
    fs::rename(guest.at("share/folder"), guest.at("outside/folder")).unwrap();
    symlink(guest.at("outside/folder"), guest.at("share/folder")).unwrap();
    assert_eq!(guest.read(file), Err(Errno::STALE));
    assert_eq!(guest.create(folder, b"new\0", 0o644), Err(Errno::STALE));
}

#[test]
fn special_files_are_neither_opened_nor_made() {
    let mut guest = Guest::new(true);
    rustix::fs::mknodat(CWD, guest.at("share/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let fifo = guest.node("fifo");
    assert_eq!(guest.read(fifo), Err(Errno::ACCESS));
    assert_eq!(guest.create(ROOT_ID, b"fifo\0", 0o644), Err(Errno::ACCESS));
    for kind in [FileType::CharacterDevice, FileType::BlockDevice] {
        let request = MknodIn { mode: kind.as_raw_mode(), ..MknodIn::default() };
        let reply = guest.ask(opcode::MKNOD, ROOT_ID, &[request.as_bytes(), b"device\0"]);
        assert_eq!(reply, Err(Errno::PERM));
    }
}

#[test]
fn the_proc_file_system_is_not_served() {
    let refusal = Server::new("/proc/self".as_ref(), false).err().unwrap();
    assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
}

#[test]
fn the_guest_leaves_no_set_id_file() {
    let mut guest = Guest::new(true);
    let mode = |guest: &Guest| fs::metadata(guest.at("share/new")).unwrap().mode() & 0o7777;
    let node = guest.create(ROOT_ID, b"new\0", 0o6777).unwrap();
    assert_eq!(mode(&guest), 0o777);
    guest.set(node, fattr::MODE, 0o6755).unwrap();
    assert_eq!(mode(&guest), 0o755);

    let fh = guest.open(node, OFlags::WRONLY).unwrap();
    let write = TransferIn { fh, size: 1, ..TransferIn::default() };
    let resize = |valid| SetattrIn { valid, fh, size: 9, ..SetattrIn::default() };
    let truncate = (OFlags::WRONLY | OFlags::TRUNC).bits();
    for (opcode, node, arguments) in [
        (opcode::WRITE, node, &[write.as_bytes(), b"x"][..]),
        (opcode::FALLOCATE, node, &[[fh, 0, 1, 0].as_bytes()]),
        (opcode::SETATTR, node, &[resize(fattr::SIZE).as_bytes()]),
        (opcode::SETATTR, node, &[resize(fattr::SIZE | fattr::FH).as_bytes()]),
        (opcode::OPEN, node, &[truncate.as_bytes()]),
        (opcode::CREATE, ROOT_ID, &[[truncate, 0, 0, 0].as_bytes(), b"new\0"]),
    ] {
        fs::set_permissions(guest.at("share/new"), fs::Permissions::from_mode(0o6755)).unwrap();
        guest.ask(opcode, node, arguments).unwrap();
        assert_eq!(mode(&guest), 0o755, "{opcode}");
    }
}

#[test]
fn the_guest_can_neither_seal_a_file_nor_change_a_sealed_one() {
    let mut guest = Guest::new(true);
    let mode = |guest: &Guest, path| fs::metadata(guest.at(path)).unwrap().mode() & 0o7777;
    let (node, folder) = (guest.create(ROOT_ID, b"new\0", 0o1666).unwrap(), guest.node("folder"));
    assert_eq!(mode(&guest, "share/new"), 0o666);
    guest.set(node, fattr::MODE, 0o1644).unwrap();
    guest.set(folder, fattr::MODE, 0o1777).unwrap();
    assert_eq!([mode(&guest, "share/new"), mode(&guest, "share/folder")], [0o644, 0o1777]);

    let fh = guest.open(node, OFlags::WRONLY).unwrap();
    fs::write(guest.at("share/new"), "sealed").unwrap();
    fs::set_permissions(guest.at("share/new"), fs::Permissions::from_mode(0o1777)).unwrap();
    guest.open(node, OFlags::WRONLY).unwrap();
    fs::set_permissions(guest.at("share/new"), fs::Permissions::from_mode(0o1400)).unwrap();
    let write = TransferIn { fh, size: 1, ..TransferIn::default() };
    let set = |valid| SetattrIn { valid, fh, ..SetattrIn::default() };
    for (opcode, node, arguments) in [
        (opcode::WRITE, node, &[write.as_bytes(), b"x"][..]),
        (opcode::FALLOCATE, node, &[[fh, 0, 1, 0].as_bytes()]),
        (opcode::SETATTR, node, &[set(fattr::MODE).as_bytes()]),
        (opcode::SETATTR, node, &[set(fattr::SIZE).as_bytes()]),
        (opcode::SETATTR, folder, &[set(fattr::SIZE | fattr::FH).as_bytes()]),
        (opcode::OPEN, node, &[OFlags::RDWR.bits().as_bytes()]),
        (opcode::OPEN, node, &[OFlags::TRUNC.bits().as_bytes()]),
        (opcode::CREATE, ROOT_ID, &[[OFlags::WRONLY.bits(), 0, 0, 0].as_bytes(), b"new\0"]),
        (opcode::SETXATTR, node, &[&[0; 8], b"user.key\0"]),
        (opcode::REMOVEXATTR, node, &[b"user.key\0"]),
    ] {
        assert_eq!(guest.ask(opcode, node, arguments), Err(Errno::PERM), "{opcode}");
    }
    assert_eq!(guest.read(node).unwrap(), b"sealed");
    guest.ask(opcode::UNLINK, ROOT_ID, &[b"new\0"]).unwrap();
}

#[test]
fn a_read_only_share_refuses_every_change() {
    use opcode::*;
    let mut guest = Guest::new(false);
    let file = guest.node("folder/file");
    for flags in [OFlags::WRONLY, OFlags::RDWR, OFlags::TRUNC] {
        assert_eq!(guest.open(file, flags), Err(Errno::ROFS));
    }
    for opcode in [
        SETATTR,
        CREATE,
        MKNOD,
        MKDIR,
        SYMLINK,
        LINK,
        UNLINK,
        RMDIR,
        RENAME,
        RENAME2,
        WRITE,
        FALLOCATE,
        TMPFILE,
        SETXATTR,
        REMOVEXATTR,
    ] {
        assert_eq!(guest.ask(opcode, file, &[&[b'a'; 100], b"\0b\0"]), Err(Errno::ROFS));
    }
    assert_eq!(guest.read(file).unwrap(), b"contents");
}

#[test]
fn a_node_follows_renames_and_outlives_its_name_until_forgotten() {
    let mut guest = Guest::new(true);
    let (folder, file) = (guest.node("folder"), guest.node("folder/file"));
    guest.ask(opcode::RENAME, ROOT_ID, &[ROOT_ID.as_bytes(), b"folder\0moved\0"]).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
    guest.ask(opcode::RENAME, folder, &[ROOT_ID.as_bytes(), b"file\0up\0"]).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
    assert_eq!(guest.ask_id(opcode::LINK, folder, &[file.as_bytes(), b"twin\0"]), Ok(file));
    guest.ask(opcode::UNLINK, folder, &[b"twin\0"]).unwrap();
    guest.ask(opcode::UNLINK, ROOT_ID, &[b"up\0"]).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"contents");
    guest.ask(opcode::FORGET, file, &[2u64.as_bytes()]).unwrap();
    assert_eq!(guest.read(file), Err(Errno::STALE));
}

/// Small numbers that are likely IDs, sizes and flags, and then the names that matter.
fn arguments() -> impl Strategy<Value = Vec<u8>> {
    let names = ["..", "folder", "file", "to-file", "to-folder", "secret", "../outside", "new"];
    let number = prop_oneof![4 => 0..8u64, 1 => Just(64), 1 => Just(u64::MAX)];
    let numbers = prop::sample::select(&[0, 1, 2, 5, 11])
        .prop_flat_map(move |count| prop::collection::vec(number.clone(), count));
    (numbers, prop::collection::vec(prop::sample::select(names.to_vec()), 2)).prop_map(
        |(numbers, names)| [numbers.as_bytes(), names.join("\0").as_bytes(), b"\0"].concat(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_series_of_requests_touches_what_is_outside(
        requests in prop::collection::vec((1..20u32, 1..8u64, arguments(), any::<bool>()), 200),
    ) {
        let mut guest = Guest::new(true);
        let before = guest.snapshot("outside");
        for path in ["to-file", "to-folder", "folder/file"] {
            guest.node(path);
        }
        for (opcode, node, arguments, later) in requests {
            // The later opcodes start past INIT, which would forget the nodes.
            let opcode = if later { opcode + opcode::INIT } else { opcode };
            let reply = guest.ask(opcode, node, &[&arguments]).unwrap_or_default();
            prop_assert!(!reply.windows(SECRET.len()).any(|window| window == SECRET));
        }
        prop_assert_eq!(guest.snapshot("outside"), before);
    }
}
