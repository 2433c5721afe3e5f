//! Builds what the guest of command mode is given: an initramfs that is the same for every command,
//! and then the plan and the files that this one needs.

mod accounts;
mod archive;
mod boot;
mod elf;
mod environment;
mod files;
mod import;
mod initrd;
mod loader;
mod modules;
mod mounts;
mod results;
mod script;
mod tree;
mod view;

use std::collections::BTreeSet;
use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use firmware::protocol::{Step, Stream};

use self::accounts::User;
use self::environment::Environment;
pub use self::environment::chosen_variables;
use self::import::Importer;
use self::tree::{Area, Node, Tree};
pub use self::view::View;
use super::error::{Context, Error};
use super::plan::{OnFailure, Plan};
use super::streams::Streams;
use super::upload::Upload;
use super::{Options, Share};

/// The kernel runs this when it wants a module.
const MODPROBE: &str = "/sbin/modprobe";

/// Otherwise addresses and process IDs would depend on the boot, and Linux uses huge pages only in a
/// machine of over 512 MiB.
const HERMETIC_SETTINGS: [(&str, &str); 3] = [
    ("/proc/sys/kernel/randomize_va_space", "0"),
    ("/sys/kernel/mm/transparent_hugepage/enabled", "never"),
    ("/proc/sys/kernel/ns_last_pid", "9999"),
];

pub struct Image {
    pub archive: Vec<u8>,
    pub kernel_arguments: String,
    pub shares: Vec<Share>,
    pub manifest: Manifest,
    pub sources: Sources,
}

/// Where the host has the guest's files.
#[derive(Default)]
pub struct Sources(Option<Tree>);

impl Sources {
    /// The path is the guest's word.
    pub fn of(&self, path: &Path) -> Option<PathBuf> {
        let is_plain = path.has_root() && !path.components().any(|it| it == Component::ParentDir);
        let tree = self.0.as_ref().filter(|_| is_plain)?;
        match tree.nodes.get(path) {
            Some(Node::HostFile { .. }) => Some(tree.view.on_host(path).into()),
            _ => tree.live_source(path),
        }
    }

    /// Those of which the guest has copies.
    pub fn copies(&self) -> impl Iterator<Item = PathBuf> {
        let nodes = self.0.iter().flat_map(|tree| &tree.nodes);
        nodes
            .filter(|(_, node)| matches!(node, Node::HostFile { .. }))
            .filter_map(|(path, _)| self.of(path))
    }
}

/// What the channel must know of the image, to answer init's requests.
pub struct Manifest {
    pub upload: Upload,
    /// For each step of the boot plan, and of the command's.
    pub on_boot_failure: Vec<OnFailure>,
    pub on_failure: Vec<OnFailure>,
    pub program: PathBuf,
    /// The host's folder and the guest's for each `Collect` step.
    pub out: results::Folders,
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
    // A file that cannot be opened is taken for no program or library, so rule this cause out.
    io::pipe().to("read", "the files for the guest".as_ref())?;
    let root = options.root.as_deref().map(|root| host_folder("use as root", root)).transpose()?;
    let listing = initrd::list(initrd.as_deref().unwrap_or_default())?;
    let mut tree = Tree::new(root.clone(), listing, memory / 3);
    if options.counted_cpus.is_some() {
        tree.view = View::of_this_process().to("find", &folder)?;
    }
    let (view, folder) = (tree.view.clone(), tree.view.folder(folder));
    boot::lay_out(&mut tree)?;
    mounts::lay_out(&mut tree)?;
    let user = options.user.as_deref().map(|name| User::find(name, &tree)).transpose()?;
    let home = home(&tree, user.as_ref());
    let real_home = tree.add_folder(&home)?;
    let mut environment = environment(options, streams, &folder, &tree, &home, user.as_ref())?;

    let mut shares = Vec::from_iter(root.map(|path| Share::read_only(mounts::ROOT_TAG, path)));
    if view.is_hermetic() && tree.root.as_deref() == Some("/".as_ref()) {
        let (tag, source) = ("folder", view.on_host(&folder).into_owned());
        tree.mark(
            &folder,
            Area::Share { tag: tag.into(), source: source.clone(), writable: false },
        )?;
        shares.push(Share::read_only(tag, source));
    }
    for (index, path) in options.share.iter().enumerate() {
        shares.push(add_share(&mut tree, path, format!("share{index}"))?);
    }
    let mut drivers = Plan::default();
    let modules = modules::add(&mut tree, &mut drivers, options, streams.output == Stream::Socket)?;
    let mut ending = Plan::default();
    let out = results::add_out(&mut tree, &mut ending, &options.out)?;
    let real_folder = add_working_folders(&mut tree, &folder, &environment, &out.on_host)?;

    let words = Vec::from_iter(command_words(options, streams).iter().map(|it| view.in_guest(it)));
    let mut importer =
        Importer::new(&mut tree, &folder, &environment, options.cache_folder.as_deref());
    options.with.iter().try_for_each(|name| importer.with(view.in_guest(name).as_ref()))?;
    let program = importer.command(&words)?;
    if modules.is_some() {
        importer.program(MODPROBE.as_ref())?;
    }
    if view.is_hermetic() {
        environment.trim_search_paths(&importer.searched, &options.env);
    }
    shares.extend(modules);
    let accounts = accounts::add(&mut tree, user.as_ref(), &home)?;

    let mut setup = Plan::default();
    if let Some(user) = &user {
        let folders = out.in_guest.iter().chain([&real_home, &real_folder]);
        user.own(&tree, &mut setup, &Vec::from_iter(folders.map(PathBuf::as_path)));
        shares.iter_mut().for_each(|share| share.owner = (user.id, user.group));
    }
    if !shares.is_empty() || options.disks > 0 {
        // A boot that is to serve every command has none of these devices.
        setup.step(Step::Write, &[&"/sys/bus/pci/rescan", &"1"]);
    }
    if options.strict {
        // The command may turn the console down, as `dmesg -n 1` does.
        setup.step(Step::Write, &[&"/sys/module/printk/parameters/ignore_loglevel", &"1"]);
    }
    setup.extend(drivers);
    let optional = options.modules.is_none().then_some(modules::TAG);
    mounts::assemble(&mut tree, &mut setup, optional.as_slice())?;
    setup.extend(accounts);
    mounts::require_disks(&mut setup, options.disks);
    mounts::link_streams(&mut tree, &mut setup, streams);
    let failure = format!("cannot enter {} in the guest", folder.display());
    setup.require(Step::ChangeDirectory, &[&folder], failure);
    if let Some((date, clock_hz)) = options.date {
        // How long the boot took would otherwise show.
        plan_date(&mut setup, date, if view.is_hermetic() { 0 } else { clock_hz });
    }
    for (path, value) in HERMETIC_SETTINGS.iter().filter(|_| view.is_hermetic()) {
        setup.step(Step::Write, &[path, value]);
    }
    results::watch_for_recordings(&tree, &mut ending, &folder, &words);
    if !options.share.is_empty() || options.disks > 0 {
        ending.step(Step::Sync, &[]);
    }

    let (mut plan, sources) = files::plan(&mut tree);
    plan.extend(setup);
    plan_command(&mut plan, &program, &words, &environment, streams, user.as_ref());
    if let Some(cpus) = options.counted_cpus {
        plan.step(Step::Profile, &[&cpus.to_string()]);
    }
    plan.extend(ending);
    let upload = Upload::new(plan.bytes, sources, &options.overwritten)?;

    let is_quiet = !options.command.is_empty() && options.console_log.is_none();
    let mut archive = initrd.unwrap_or_default();
    let on_boot_failure = boot::build(&mut archive, is_quiet);
    let is_in_out = |path: &PathBuf| out.on_host.iter().any(|folder| path.starts_with(folder));
    let inputs =
        tree.nodes.keys().map(|path| view.on_host(path).into()).filter(is_in_out).collect();
    let on_failure = plan.on_failure;
    let manifest = Manifest { upload, on_boot_failure, on_failure, program, out, inputs };
    let (kernel_arguments, sources) = (boot::kernel_arguments(is_quiet), Sources(Some(tree)));
    Ok(Image { archive, kernel_arguments, shares, manifest, sources })
}

/// One of the protocol's paths.
fn path_of(name: &CStr) -> &Path {
    OsStr::from_bytes(name.to_bytes()).as_ref()
}

/// The guest's absolute path for one of the user's.
fn guest_path(tree: &Tree, action: &'static str, path: &Path) -> Result<PathBuf, Error> {
    let folder = tree.view.folder(env::current_dir().to(action, path)?);
    Ok(folder.join(tree.view.in_guest(path)))
}

/// The path of an existing host folder, with no link in it.
fn host_folder(action: &'static str, path: &Path) -> Result<PathBuf, Error> {
    let real = path.canonicalize().to(action, path)?;
    if real.is_dir() { Ok(real) } else { Err(ErrorKind::NotADirectory).to(action, path) }
}

/// Under `--root` it is a new folder, so as to hide none of the root's.
fn home(tree: &Tree, user: Option<&User>) -> PathBuf {
    match user {
        _ if tree.root.is_some() => "/run/home".into(),
        Some(User { name, id: 1.., .. }) => Path::new("/home").join(name),
        _ => "/root".into(),
    }
}

fn environment(
    options: &Options,
    streams: Streams,
    folder: &Path,
    tree: &Tree,
    home: &Path,
    user: Option<&User>,
) -> Result<Environment, Error> {
    let mut environment = Environment::new();
    environment.set("HOME", home);
    if let Some(user) = user {
        environment.set("USER", &user.name);
        environment.set("LOGNAME", &user.name);
    }
    environment.set("PWD", folder);
    let is_foreign = tree.root.as_ref().is_some_and(|root| root != Path::new("/"));
    if is_foreign || !tree.initrd.is_empty() || options.may_load_modules() {
        environment.extend_path();
    }
    if streams.on_terminal() {
        environment.inherit("TERM");
        if tree.root.is_none() {
            // Tools take this to mean that there is no pager, and otherwise lose their output.
            environment.set("PAGER", "cat");
        }
    }
    if tree.view.is_hermetic() && !is_foreign {
        environment.resolve_search_paths();
    }
    options.env.iter().try_for_each(|option| environment.apply(option))?;
    environment.rename_paths(&tree.view);
    Ok(environment)
}

fn add_share(tree: &mut Tree, path: &Path, tag: String) -> Result<Share, Error> {
    let source = host_folder("share", path)?;
    if source.parent().is_none() {
        return Err(Error::ShareOfEverything);
    }
    let area = Area::Share { tag: tag.clone(), source: source.clone(), writable: true };
    tree.mark(&guest_path(tree, "share", path)?, area)?;
    Ok(Share { tag, path: source, writable: true, owner: (0, 0) })
}

/// Makes the working directory. Under `--root /`, it and the folders on PATH stay the host's even
/// inside a private folder such as /tmp. Returns its path in the guest, with no link in it.
fn add_working_folders(
    tree: &mut Tree,
    folder: &Path,
    environment: &Environment,
    out: &[PathBuf],
) -> Result<PathBuf, Error> {
    if tree.root.as_deref() == Some("/".as_ref()) && !tree.view.is_hermetic() {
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
    Ok(tree.walk(folder).map_or_else(|_| folder.into(), |walk| walk.path))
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
    user: Option<&User>,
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
    if let Some(User { id, group, .. }) = user {
        plan.step(Step::User, &[&id.to_string(), &group.to_string()]);
    }
}
