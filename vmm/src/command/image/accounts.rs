//! `--user`, and the files under /etc that name the guest's users and the guest itself.

use std::fs;
use std::path::{Path, PathBuf};

use firmware::protocol::Step;

use super::boot::HOST_NAME;
use super::mounts;
use super::tree::{Area, Node, Tree};
use crate::command::error::{Context, Error};
use crate::command::plan::Plan;

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const HOSTS: &str = "/etc/hosts";
/// For a guest that has no such files.
const USERS: &str = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
const GROUPS: &str = "root:x:0:\nnogroup:x:65534:\n";
const LOCALHOST: &str = "127.0.0.1 localhost\n::1 localhost\n";

pub struct User {
    pub name: String,
    pub id: u32,
    pub group: u32,
}

impl User {
    /// Looks in the root's /etc/passwd, or without a root in the host's.
    pub fn find(wanted: &str, tree: &Tree) -> Result<Self, Error> {
        let source = live_source(tree, PASSWD).unwrap_or_else(|| PASSWD.into());
        let listed = read_text(&source)?;
        let id = wanted.parse().ok().filter(|&id| id != u32::MAX);
        let mut users = listed.lines().chain(USERS.lines()).filter_map(Self::parse);
        let found = users.find(|user| user.name == wanted || Some(user.id) == id);
        let unlisted = id.map(|id| Self { name: format!("user{id}"), id, group: id });
        found.or(unlisted).ok_or_else(|| Error::NoUser(wanted.into(), source))
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, _, id, group, ..] = Vec::from_iter(line.split(':'))[..] else { return None };
        let name = Some(name).filter(|name| !name.contains(['/', '\0']))?;
        Some(Self { name: name.into(), id: id.parse().ok()?, group: group.parse().ok()? })
    }

    /// Gives the user what the tree has in the guest's memory in and under `folders`.
    pub fn own(&self, tree: &Tree, plan: &mut Plan, folders: &[&Path]) {
        for (path, node) in &tree.nodes {
            let is_under = |top: &&Path| top.parent().is_some() && path.starts_with(top);
            if *node != Node::Scratch
                && *tree.area(path).1 == Area::Private
                && folders.iter().any(is_under)
            {
                plan.step(Step::Own, &[path, &self.id.to_string(), &self.group.to_string()]);
            }
        }
    }
}

/// Makes the guest's name, and that of `user`, resolve. Returns steps that must follow the mounts.
pub fn add(tree: &mut Tree, user: Option<&User>, home: &Path) -> Result<Plan, Error> {
    let mut plan = Plan::default();
    add_line(tree, &mut plan, HOSTS, LOCALHOST, &format!("127.0.1.1 {HOST_NAME}\n"))?;
    if let Some(User { name, id, group }) = user {
        let has = |path, usual, id: &u32| {
            let text =
                live_source(tree, path).map_or(Ok(String::from(usual)), |path| read_text(&path))?;
            Ok::<_, Error>(text.lines().any(|line| line.split(':').nth(2) == Some(&id.to_string())))
        };
        let (has_user, has_group) = (has(PASSWD, USERS, id)?, has(GROUP, GROUPS, group)?);
        if !has_user {
            let line = format!("{name}:x:{id}:{group}::{}:/bin/sh\n", home.display());
            add_line(tree, &mut plan, PASSWD, USERS, &line)?;
        }
        if !has_group {
            add_line(tree, &mut plan, GROUP, GROUPS, &format!("{name}:x:{group}:\n"))?;
        }
    }
    if tree.root.is_none() {
        tree.provide(PASSWD.as_ref(), USERS.into())?;
        tree.provide(GROUP.as_ref(), GROUPS.into())?;
    }
    Ok(plan)
}

/// The host's file that the guest reads as `path`, if that is served live.
fn live_source(tree: &Tree, path: &str) -> Option<PathBuf> {
    let walk = tree.walk(path.as_ref()).ok().filter(|walk| walk.is_in_guest())?;
    tree.live_source(&walk.path).filter(|_| !tree.nodes.contains_key(&walk.path))
}

/// A file that is not there is empty.
fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = if path.is_file() { fs::read(path).to("read", path)? } else { Vec::new() };
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Adds `line` to the guest's `path`, which starts as `usual` if the guest has none.
fn add_line(
    tree: &mut Tree,
    plan: &mut Plan,
    path: &str,
    usual: &str,
    line: &str,
) -> Result<(), Error> {
    if let Some(source) = live_source(tree, path) {
        // One mount, where a new entry in the root's /etc would take one for each of the others.
        let Ok(text) = read_text(&source) else { return Ok(()) };
        let copy = PathBuf::from(path.replace("/etc", "/.vmm"));
        let bytes = format!("{}\n{line}", text.trim_end()).into();
        tree.insert(copy.clone(), Node::File { executable: false, bytes })?;
        mounts::bind(plan, &copy, path.as_ref());
    } else if tree.walk(path.as_ref()).is_ok_and(|walk| walk.is_in_guest()) {
        plan.step(Step::Append, &[&path, &format!("\n{line}")]);
    } else {
        tree.provide(path.as_ref(), [usual, line].concat().into())?;
    }
    Ok(())
}
