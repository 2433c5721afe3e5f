//! Builds the initramfs of command mode: our init, its plan, and the files that the command needs.

mod archive;
mod elf;
mod environment;
mod import;
mod initrd;
mod loader;
mod modules;
mod mounts;
mod script;
mod tree;

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use firmware::protocol::{PLAN, SERIAL_PORT, Step};

use self::environment::Environment;
use self::import::Importer;
use self::tree::{Area, Node, Tree};
use super::error::{Context, Error};
use super::plan::{OnFailure, Plan};
use super::streams::Streams;
use super::{Options, Share};

pub const INIT: &str = "/.vmm/init";
const SERIAL_DEVICE: Node = Node::Device { major: 4, minor: 64 };
/// The kernel runs this when it wants a module.
const MODPROBE: &str = "/sbin/modprobe";
const MAX_SIZE: u64 = 1 << 30;

const ACCOUNTS: [(&str, &str); 3] = [
    ("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
    ("/etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    ("/etc/hosts", "127.0.0.1 localhost vmm\n::1 localhost\n"),
];

pub struct Image {
    pub archive: Vec<u8>,
    pub shares: Vec<Share>,
    pub manifest: Manifest,
}

/// What the channel must know of the image, to make sense of init's requests.
#[derive(Default)]
pub struct Manifest {
    /// For each step of the plan.
    pub on_failure: Vec<OnFailure>,
    pub program: PathBuf,
    /// The host's folder for each `Collect` step.
    pub out: Vec<PathBuf>,
    /// The host files that were copied into those folders.
    pub inputs: BTreeSet<PathBuf>,
}

pub fn build(
    options: &Options,
    streams: Streams,
    initrd: Option<Vec<u8>>,
    memory: u64,
) -> Result<Image, Error> {
    let folder = env::current_dir().to("find", "the working directory".as_ref())?;
    let root = options.root.as_deref().map(|root| host_folder("use as root", root)).transpose()?;
    let listing = initrd::list(initrd.as_deref().unwrap_or_default())?;
    // The archive and its unpacked copy are in memory together, and the copy may fill half the rest.
    let mut tree = Tree::new(root.clone(), listing, (memory / 3).min(MAX_SIZE));
    let mut plan = Plan::default();
    let mut shares = Vec::from_iter(root.map(|path| Share::read_only(mounts::ROOT_TAG, path)));
    let environment = environment(options, streams, &folder, &tree)?;

    mounts::lay_out(&mut tree)?;
    tree.add_folder(home(&tree))?;
    for (index, path) in options.share.iter().enumerate() {
        shares.push(add_share(&mut tree, path, format!("share{index}"))?);
    }
    if let Some(folder) = options.modules() {
        shares.push(modules::add(&mut tree, &mut plan, folder, options.disks > 0)?);
    }
    let out = add_out_folders(&mut tree, &mut plan, &options.out)?;
    add_working_folders(&mut tree, &folder, &environment, &out)?;

    let words = command_words(options, streams);
    let mut importer = Importer::new(&mut tree, &folder, &environment);
    options.with.iter().try_for_each(|name| importer.with(name))?;
    let program = importer.command(&words)?;
    if options.modules().is_some() {
        importer.program(MODPROBE.as_ref())?;
    }
    if tree.root.is_none() {
        for (path, text) in ACCOUNTS {
            tree.provide(path.as_ref(), text.into())?;
        }
    }

    mounts::assemble(&mut tree, &mut plan)?;
    mounts::require_disks(&mut plan, options.disks);
    mounts::link_streams(&mut plan, streams);
    let failure = format!("cannot enter {} in the guest", folder.display());
    plan.require(Step::ChangeDirectory, &[&folder], failure);
    if let Some((date, clock_hz)) = options.date {
        plan_date(&mut plan, date, clock_hz);
    }
    plan_command(&mut plan, &program, &words, &environment, streams);
    add_init(&mut tree, plan.bytes);

    let mut archive = initrd.unwrap_or_default();
    archive::append(&mut archive, &tree)?;
    let is_in_out = |path: &PathBuf| out.iter().any(|folder| path.starts_with(folder));
    let inputs = tree.nodes.into_keys().filter(is_in_out).collect();
    let manifest = Manifest { on_failure: plan.on_failure, program, out, inputs };
    Ok(Image { archive, shares, manifest })
}

/// The path of an existing host folder, with no link in it.
fn host_folder(action: &'static str, path: &Path) -> Result<PathBuf, Error> {
    let real = path.canonicalize().to(action, path)?;
    if real.is_dir() { Ok(real) } else { Err(ErrorKind::NotADirectory).to(action, path) }
}

/// Under `--root` it is a new folder, so as to hide none of the root's.
fn home(tree: &Tree) -> &'static Path {
    if tree.root.is_some() { "/run/home" } else { "/root" }.as_ref()
}

fn environment(
    options: &Options,
    streams: Streams,
    folder: &Path,
    tree: &Tree,
) -> Result<Environment, Error> {
    let mut environment = Environment::new();
    environment.set("HOME", home(tree));
    environment.set("PWD", folder);
    let is_foreign = tree.root.as_ref().is_some_and(|root| root != Path::new("/"));
    if is_foreign || !tree.initrd.is_empty() || options.modules().is_some() {
        environment.extend_path();
    }
    if streams.on_terminal() {
        environment.inherit("TERM");
        if tree.root.is_none() {
            // Tools take this to mean that there is no pager, and otherwise lose their output.
            environment.set("PAGER", "cat");
        }
    }
    options.env.iter().try_for_each(|option| environment.apply(option))?;
    Ok(environment)
}

fn add_share(tree: &mut Tree, path: &Path, tag: String) -> Result<Share, Error> {
    let source = host_folder("share", path)?;
    if source.parent().is_none() {
        return Err(Error::ShareOfEverything);
    }
    let area = Area::Share { tag: tag.clone(), source: source.clone() };
    tree.mark(&path::absolute(path).to("share", path)?, area)?;
    Ok(Share { tag, path: source, writable: true, owner: (0, 0) })
}

/// Returns the host's folders. They are made now, so that a bad one does not waste a run.
fn add_out_folders(
    tree: &mut Tree,
    plan: &mut Plan,
    out: &[PathBuf],
) -> Result<Vec<PathBuf>, Error> {
    let mut folders = Vec::new();
    for path in out {
        let action = "write results to";
        fs::create_dir_all(path).to(action, path)?;
        tempfile::tempfile_in(path).to(action, path)?;
        let in_guest = tree.add_folder(&path::absolute(path).to(action, path)?)?;
        match tree.area(&in_guest) {
            _ if in_guest.parent().is_none() => return Err(Error::ShareOfEverything),
            (_, Area::Kernel) => return Err(Error::KernelFolder(in_guest)),
            // The host already has whatever is written there.
            (_, Area::Share { .. }) => {}
            _ => {
                plan.step(Step::Collect, &[&tree.mark(&in_guest, Area::Private)?]);
                folders.push(host_folder(action, path)?);
            }
        }
    }
    Ok(folders)
}

/// Makes the working directory. Under `--root /`, it and the folders on PATH stay the host's even
/// inside a private folder such as /tmp.
fn add_working_folders(
    tree: &mut Tree,
    folder: &Path,
    environment: &Environment,
    out: &[PathBuf],
) -> Result<(), Error> {
    if tree.root.as_deref() == Some("/".as_ref()) {
        let search_path = environment.get("PATH");
        let wanted = env::split_paths(&search_path).chain([folder.into()]);
        let wanted: BTreeSet<_> = wanted.filter_map(|path| path.canonicalize().ok()).collect();
        for path in wanted.iter().filter(|path| path.is_dir()) {
            if matches!(tree.area(path), (top, Area::Private) if top != path)
                && !out.iter().any(|folder| path.starts_with(folder))
            {
                tree.mark(path, Area::Root)?;
            }
        }
    } else if !tree.walk(folder).is_ok_and(|walk| walk.is_in_guest()) {
        tree.mark(folder, Area::Private)?;
    }
    Ok(())
}

fn command_words(options: &Options, streams: Streams) -> Vec<OsString> {
    match (&options.command[..], streams.on_terminal()) {
        ([], true) => vec!["sh".into()],
        // It prompts and survives mistakes as on a console, but has no terminal for job control.
        ([], false) => ["sh", "-i", "+m"].map(OsString::from).into(),
        (words, _) => words.into(),
    }
}

fn plan_date(plan: &mut Plan, date: SystemTime, clock_hz: u64) {
    let date = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let [seconds, nanoseconds, clock_hz] =
        [date.as_secs(), date.subsec_nanos().into(), clock_hz].map(|number| number.to_string());
    let failure = "cannot set the guest's date".into();
    plan.require(Step::SetDate, &[&seconds, &nanoseconds, &clock_hz], failure);
}

fn plan_command(
    plan: &mut Plan,
    program: &Path,
    words: &[OsString],
    environment: &Environment,
    streams: Streams,
) {
    plan.step(Step::Program, &[&program]);
    for word in words {
        plan.step(Step::Argument, &[word]);
    }
    for entry in environment.entries() {
        plan.step(Step::Variable, &[&entry]);
    }
    let kinds = [streams.input, streams.output, streams.errors].map(|kind| kind as u8);
    plan.step(Step::Streams, &[&OsStr::from_bytes(&kinds)]);
}

fn add_init(tree: &mut Tree, plan: Vec<u8>) {
    let path = |name: &CStr| PathBuf::from(OsStr::from_bytes(name.to_bytes()));
    tree.nodes.extend([
        (INIT.into(), Node::File { executable: true, bytes: firmware::LINUX_INIT.into() }),
        (path(PLAN), Node::File { executable: false, bytes: plan }),
        (path(SERIAL_PORT), SERIAL_DEVICE),
    ]);
}
