//! The programs that a script or a shell command line names, as far as its text tells.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// How much of a `#!` line Linux reads.
const LINE_LIMIT: u64 = 256;

const SHELLS: [&str; 6] = ["sh", "ash", "bash", "dash", "ksh", "zsh"];

/// Words after which a shell still expects a command.
const PREFIXES: [&str; 12] =
    ["!", "{", "command", "do", "elif", "else", "exec", "if", "then", "time", "until", "while"];

/// What comes along with a shell, since little can be done in one without them.
pub const BASIC_TOOLS: [&str; 57] = [
    "sh",
    "awk",
    "basename",
    "cat",
    "chmod",
    "cmp",
    "cp",
    "cut",
    "date",
    "dd",
    "df",
    "diff",
    "dirname",
    "dmesg",
    "du",
    "echo",
    "env",
    "expr",
    "false",
    "find",
    "free",
    "grep",
    "gzip",
    "head",
    "id",
    "kill",
    "ln",
    "ls",
    "mkdir",
    "mkfifo",
    "mktemp",
    "mount",
    "mv",
    "nproc",
    "od",
    "printf",
    "ps",
    "readlink",
    "rm",
    "sed",
    "seq",
    "sha256sum",
    "sleep",
    "sort",
    "stty",
    "tail",
    "taskset",
    "tee",
    "timeout",
    "touch",
    "tr",
    "true",
    "tty",
    "uname",
    "uniq",
    "wc",
    "xargs",
];

pub fn is_shell(program: &OsStr) -> bool {
    Path::new(program).file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

/// The interpreter on a file's `#!` line, and after `env` the program that it will look for.
pub fn interpreters(path: &Path) -> Option<Vec<OsString>> {
    let mut head = Vec::new();
    File::open(path).ok()?.take(LINE_LIMIT).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    // A carriage return is part of the name, as it is to the kernel.
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let interpreter = words.next()?;
    let program = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
    let program = program.filter(|_| interpreter.ends_with(b"/env"));
    Some([interpreter].into_iter().chain(program).map(owned).collect())
}

/// The simple commands of a shell command line, as words. It knows nothing of quoting, so it may
/// find too many, which only brings a program that is not needed.
pub fn commands(line: &OsStr) -> impl Iterator<Item = Vec<OsString>> {
    line.as_bytes().split(|byte| b";&|()`\n".contains(byte)).map(|command| {
        let words =
            command.split(|byte| b" \t'\"<>".contains(byte)).filter(|word| !word.is_empty());
        let is_prefix = |word: &&[u8]| {
            word.contains(&b'=') || PREFIXES.iter().any(|prefix| prefix.as_bytes() == *word)
        };
        words.skip_while(is_prefix).map(owned).collect()
    })
}

fn owned(word: &[u8]) -> OsString {
    OsStr::from_bytes(word).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_start_after_operators_keywords_and_assignments() {
        let line = "perf record ./a; if X=1 gcc -v | less; then echo $(rr ps)>b; fi";
        let programs: Vec<_> =
            commands(line.as_ref()).filter_map(|words| words.first().cloned()).collect();
        assert_eq!(programs, ["perf", "gcc", "less", "echo", "rr", "b", "fi"]);
    }

    #[test]
    fn env_names_a_second_interpreter() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "#! /usr/bin/env -S A=1 perl -w\n").unwrap();
        assert_eq!(interpreters(file.path()).unwrap(), ["/usr/bin/env", "perl"]);
        std::fs::write(&file, "#!/bin/sh -e\n").unwrap();
        assert_eq!(interpreters(file.path()).unwrap(), ["/bin/sh"]);
    }
}
