//! Brings host files into the guest's tree, with whatever they need in order to run.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf::Elf;
use super::environment::Environment;
use super::loader::Loader;
use super::script::{self, BASIC_TOOLS};
use super::tree::{Area, Node, Tree, Walk, sorted_entries};
use crate::cache;
use crate::command::error::{Context, Error};

pub struct Importer<'a> {
    tree: &'a mut Tree,
    folder: &'a Path,
    /// Its entries are no input, and would make a warm run differ from a cold one.
    boot_cache: Option<&'a Path>,
    search_path: Vec<PathBuf>,
    loader: Loader,
    examined: HashSet<PathBuf>,
    /// The folders in which it has found programs and libraries, as the search paths spell them.
    pub searched: HashSet<PathBuf>,
}

/// Whether the user named a program, and so should hear of a library that it lacks.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Named,
    Implied,
}

impl<'a> Importer<'a> {
    /// `folder` is the working directory.
    pub fn new(
        tree: &'a mut Tree,
        folder: &'a Path,
        environment: &Environment,
        boot_cache: Option<&'a Path>,
    ) -> Self {
        let search_path = std::env::split_paths(&environment.get("PATH")).collect();
        let loader = Loader::new(environment.get("LD_LIBRARY_PATH"), tree.view.clone());
        let (examined, searched) = Default::default();
        Self { tree, folder, boot_cache, search_path, loader, examined, searched }
    }

    /// Brings what `--with` names. A bare name may be both a file and a program on PATH.
    pub fn with(&mut self, name: &Path) -> Result<(), Error> {
        let program = self.find_program(name.as_os_str()).filter(|_| is_bare(name.as_os_str()));
        let is_program = program.is_some();
        if let Some((_, walk)) = program {
            self.bring(walk, Origin::Named)?;
        }
        match self.tree.walk(&self.folder.join(name)) {
            Err(_) if is_program => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::WithNotFound(name.into()))
            }
            walk => {
                let path = self.tree.add(walk.to("copy", name)?)?;
                match self.tree.area(&path).1 {
                    Area::Kernel => Err(Error::KernelFolder(path)),
                    _ => self.copy(&path, Origin::Named),
                }
            }
        }
    }

    /// Brings the command's program, and returns the path to execute.
    pub fn command(&mut self, words: &[OsString]) -> Result<PathBuf, Error> {
        let name = &words[0];
        let Some((path, walk)) = self.find_program(name) else {
            return Err(match self.candidates(name).next() {
                Some((_, walk)) if walk.node.is_folder() && !is_bare(name) => {
                    Error::NotExecutable(name.into(), "it is a folder")
                }
                Some((_, walk)) if !walk.node.is_folder() => {
                    Error::NotExecutable(name.into(), "it is not marked executable")
                }
                _ => Error::CommandNotFound(name.into()),
            });
        };
        self.bring(walk, Origin::Named)?;
        self.arguments(words)?;
        Ok(path)
    }

    /// Brings the basic tools among a command's words, and what a shell among them is to run.
    fn arguments(&mut self, words: &[OsString]) -> Result<(), Error> {
        for (index, word) in words.iter().enumerate() {
            if script::is_shell(word) {
                self.program(word)?;
                self.basic_tools()?;
                self.shell_arguments(&words[index + 1..])?;
            } else if BASIC_TOOLS.iter().any(|tool| word == tool) {
                self.program(word)?;
            }
        }
        Ok(())
    }

    fn shell_arguments(&mut self, words: &[OsString]) -> Result<(), Error> {
        let is_option = |word: &OsString| word.as_bytes().starts_with(b"-");
        let is_dash_c = |word: &OsString| {
            is_option(word)
                && !word.as_bytes().starts_with(b"--")
                && word.as_bytes().contains(&b'c')
        };
        let dash_c = words.iter().position(is_dash_c);
        let Some(operand) = words[dash_c.unwrap_or(0)..].iter().find(|word| !is_option(word))
        else {
            return Ok(());
        };
        if dash_c.is_some() {
            for command in script::commands(operand) {
                command.first().map(|name| self.program(name)).transpose()?;
            }
        } else if let Ok(walk) = self.tree.walk(&self.folder.join(operand))
            && matches!(walk.node, Node::HostFile { .. })
        {
            self.bring(walk, Origin::Named)?;
        }
        Ok(())
    }

    fn basic_tools(&mut self) -> Result<(), Error> {
        // A root or an initrd has its own.
        if self.tree.root.is_none() && self.tree.initrd.is_empty() {
            for tool in BASIC_TOOLS.into_iter().chain(["/bin/sh"]) {
                self.program(tool.as_ref())?;
            }
        }
        Ok(())
    }

    /// Brings a program that may be of use, if there is one of that name that we can read.
    pub fn program(&mut self, name: &OsStr) -> Result<(), Error> {
        let found = self.find_program(name);
        let found =
            found.filter(|(_, walk)| File::open(self.tree.view.on_host(&walk.path)).is_ok());
        found.map_or(Ok(()), |(_, walk)| self.bring(walk, Origin::Implied))
    }

    /// The first program of that name, and its path as the guest will spell it. One that a root or
    /// an initrd has of its own comes before the host's.
    fn find_program(&mut self, name: &OsStr) -> Option<(PathBuf, Walk)> {
        let programs = self.candidates(name).filter(|(_, walk)| walk.node.is_executable());
        let (path, walk) = programs
            .min_by_key(|(_, walk)| !walk.is_in_guest() || self.tree.is_from_host(&walk.path))?;
        self.searched.extend(path.parent().filter(|_| is_bare(name)).map(PathBuf::from));
        Some((path, walk))
    }

    fn candidates(&self, name: &OsStr) -> impl Iterator<Item = (PathBuf, Walk)> {
        let paths = match is_bare(name) {
            true => self.search_path.iter().map(|folder| folder.join(name)).collect(),
            false => vec![PathBuf::from(name)],
        };
        paths.into_iter().filter_map(|path| {
            let walk = self.tree.walk(&self.folder.join(&path)).ok()?;
            (*self.tree.area(&walk.path).1 != Area::Kernel).then_some((path, walk))
        })
    }

    fn bring(&mut self, walk: Walk, origin: Origin) -> Result<(), Error> {
        let path = self.tree.add(walk)?;
        self.examine(&path, origin)
    }

    /// Copies a file or a folder over whatever the guest has there. Links inside stay links, and
    /// do not bring their targets: a folder gives the guest nothing from outside itself.
    fn copy(&mut self, path: &Path, origin: Origin) -> Result<(), Error> {
        let source = self.tree.view.on_host(path);
        if source.parent() == self.boot_cache && path.file_name().is_some_and(cache::owns) {
            return Ok(());
        }
        let node = Node::of(&source).to("copy", &source)?;
        let existing = self.tree.existing(path);
        let is_live = self.tree.is_live(path);
        match node {
            _ if *self.tree.area(path).1 == Area::Kernel => Ok(()),
            Node::Special => Ok(()),
            Node::Folder if is_live => Ok(()),
            Node::Folder => {
                match existing {
                    None => self.tree.insert(path.into(), Node::Folder)?,
                    Some(node) if node.is_folder() => {}
                    Some(_) => return Err(ErrorKind::NotADirectory).to("make the guest's", path),
                }
                let entries = sorted_entries(&source)?;
                let mut names = entries.iter().filter_map(|entry| entry.file_name());
                names.try_for_each(|name| self.copy(&path.join(name), Origin::Implied))
            }
            _ if existing.is_some_and(|node| node.is_folder()) => {
                Err(ErrorKind::IsADirectory).to("replace the guest's", path)
            }
            Node::Link(_) => self.tree.insert(path.into(), node),
            _ => {
                if !is_live {
                    self.tree.insert(path.into(), node)?;
                }
                self.examine(path, origin)
            }
        }
    }

    /// Brings a file's interpreter and libraries. A file can name any path for those, so only
    /// programs and ELF libraries are taken.
    fn examine(&mut self, path: &Path, origin: Origin) -> Result<(), Error> {
        if !self.tree.is_from_host(path) || !self.examined.insert(path.into()) {
            return Ok(());
        }
        let source = self.tree.view.on_host(path);
        let Some(elf) = Elf::read(&source) else { return self.examine_script(&source) };
        if let Some(interpreter) = &elf.interpreter {
            self.program(interpreter.as_os_str())?;
        }
        let needs = self.loader.needs(path, elf);
        for file in needs.files {
            self.searched.extend(file.parent().map(PathBuf::from));
            // It can only fail where a root or an initrd has something else in the way.
            if let Ok(walk) = self.tree.walk(&self.folder.join(file)) {
                self.tree.add(walk)?;
            }
        }
        for name in needs.missing.iter().filter(|_| origin == Origin::Named) {
            log::warn!("{} needs {}, which is not on the host", source.display(), name.display());
        }
        Ok(())
    }

    fn examine_script(&mut self, path: &Path) -> Result<(), Error> {
        if !Node::of(path).is_ok_and(|node| node.is_executable()) {
            return Ok(());
        }
        for interpreter in script::interpreters(path).unwrap_or_default() {
            self.program(&interpreter)?;
            if script::is_shell(&interpreter) {
                self.basic_tools()?;
            }
        }
        Ok(())
    }
}

/// Whether a name is to be looked up on PATH.
fn is_bare(name: &OsStr) -> bool {
    !name.as_bytes().contains(&b'/')
}
