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

use std::collections::BTreeSet;
use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use firmware::protocol::{Step, Stream};

use self::accounts::User;
use self::environment::Environment;
use self::import::Importer;
use self::tree::{Area, Tree};
use super::error::{Context, Error};
use super::plan::{OnFailure, Plan};
use super::streams::Streams;
use super::upload::Upload;
use super::{Options, Share};

/// The kernel runs this when it wants a module.
const MODPROBE: &str = "/sbin/modprobe";

pub struct Image {
    pub archive: Vec<u8>,
    pub kernel_arguments: String,
    pub shares: Vec<Share>,
    pub manifest: Manifest,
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
    boot::lay_out(&mut tree)?;
    mounts::lay_out(&mut tree)?;
    let user = options.user.as_deref().map(|name| User::find(name, &tree)).transpose()?;
    let home = home(&tree, user.as_ref());
    let real_home = tree.add_folder(&home)?;
    let environment = environment(options, streams, &folder, &tree, &home, user.as_ref())?;

    let mut shares = Vec::from_iter(root.map(|path| Share::read_only(mounts::ROOT_TAG, path)));
    for (index, path) in options.share.iter().enumerate() {
        shares.push(add_share(&mut tree, path, format!("share{index}"))?);
    }
    let mut drivers = Plan::default();
    let modules = modules::add(&mut tree, &mut drivers, options, streams.output == Stream::Socket)?;
    let mut ending = Plan::default();
    let out = results::add_out(&mut tree, &mut ending, &options.out)?;
    let real_folder = add_working_folders(&mut tree, &folder, &environment, &out.on_host)?;

    let words = command_words(options, streams);
    let mut importer =
        Importer::new(&mut tree, &folder, &environment, options.cache_folder.as_deref());
    options.with.iter().try_for_each(|name| importer.with(name))?;
    let program = importer.command(&words)?;
    if modules.is_some() {
        importer.program(MODPROBE.as_ref())?;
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
        plan_date(&mut setup, date, clock_hz);
    }
    results::watch_for_recordings(&tree, &mut ending, &folder, &words);
    if !options.share.is_empty() || options.disks > 0 {
        ending.step(Step::Sync, &[]);
    }

    let (mut plan, sources) = files::plan(&mut tree);
    plan.extend(setup);
    plan_command(&mut plan, &program, &words, &environment, streams, user.as_ref());
    plan.extend(ending);
    let upload = Upload::new(plan.bytes, sources, &options.overwritten)?;

    let is_quiet = !options.command.is_empty() && options.console_log.is_none();
    let mut archive = initrd.unwrap_or_default();
    let on_boot_failure = boot::build(&mut archive, is_quiet);
    let is_in_out = |path: &PathBuf| out.on_host.iter().any(|folder| path.starts_with(folder));
    let inputs = tree.nodes.into_keys().filter(is_in_out).collect();
    let on_failure = plan.on_failure;
    let manifest = Manifest { upload, on_boot_failure, on_failure, program, out, inputs };
    Ok(Image { archive, kernel_arguments: boot::kernel_arguments(is_quiet), shares, manifest })
}

/// One of the protocol's paths.
fn path_of(name: &CStr) -> &Path {
    OsStr::from_bytes(name.to_bytes()).as_ref()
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

/// Makes the working directory. Under `--root /`, it and the folders on PATH stay the host's even
/// inside a private folder such as /tmp. Returns its path in the guest, with no link in it.
fn add_working_folders(
    tree: &mut Tree,
    folder: &Path,
    environment: &Environment,
    out: &[PathBuf],
) -> Result<PathBuf, Error> {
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
