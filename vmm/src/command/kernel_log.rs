//! The guest's console output: where it goes, and what it says of how the kernel is faring.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, LineWriter, Write};
use std::sync::atomic::Ordering::SeqCst;

use super::trouble::Trouble;
use crate::host::{Control, Output};
use crate::outcome::Outcome;

const LINE_LIMIT: usize = 1024;
/// Enough for an oops and the panic after it.
const LINES_KEPT: usize = 200;
/// How many are shown when the time runs out.
const LAST_LINES: usize = 20;
/// How many lines of reports go to standard error in one run.
const MOST_TOLD: usize = 1000;

const PANIC: &str = "Kernel panic - not syncing";
/// What a panicking kernel says last, if it is not going to reboot at once.
const PANIC_ENDS: [&str; 2] = ["---[ end Kernel panic", "Rebooting in "];
/// How the report of a panic's cause may begin.
const CAUSES: [&str; 7] = [
    "BUG: ",
    "Oops: ",
    "[#1]",
    "[ cut here ]",
    "sysrq: ",
    "invoked oom-killer",
    "Failed to execute",
];

/// What a kernel says before it halts for good, as one without ACPI does in place of powering off.
const HALTS: [&str; 2] = ["reboot: System halted", "reboot: Power off not available"];

/// What a kernel says when it cannot start our init, and what that means.
const START_FAILURES: [(&str, &str); 6] = [
    ("Initramfs unpacking failed: write error", "the guest's files do not fit: raise --memory"),
    (
        "Initramfs unpacking failed",
        "the kernel cannot unpack the initrd: see its CONFIG_RD_ options",
    ),
    ("deadlocked on memory", "the kernel ran out of memory while it started: raise --memory"),
    ("(error -8)", "the kernel cannot run programs: it needs CONFIG_BINFMT_ELF"),
    ("Unable to mount root fs", NO_INITRAMFS),
    ("No working init found", NO_INITRAMFS),
];
const NO_INITRAMFS: &str = "the kernel ignored the initramfs: it needs CONFIG_BLK_DEV_INITRD";
const NO_SERIAL_PORT: &str = "the kernel stopped without a word on its serial port: it needs \
                              CONFIG_SERIAL_8250, CONFIG_SERIAL_8250_CONSOLE, \
                              CONFIG_BLK_DEV_INITRD and CONFIG_BINFMT_ELF";
const SILENT_RESET: &str = "the guest reset itself without a word before its command ended, as \
                            after a panic. To say why, its kernel needs CONFIG_PRINTK";

const STRICT: &str = "the guest kernel has reported a fault, and --strict makes that a failure";

struct Line {
    text: String,
    /// It has gone to standard error.
    was_told: bool,
}

pub struct KernelLog {
    control: Control,
    /// Whether the console is on standard output.
    shown: bool,
    file: Option<LineWriter<File>>,
    line: Vec<u8>,
    lines: VecDeque<Line>,
    trouble: Trouble,
    /// How many lines have been part of a report.
    told: usize,
    pub is_strict: bool,
    panicked: bool,
    halted: bool,
    /// Programs write through our init, so that all this is the kernel's own.
    has_init: bool,
    /// The kernel is to start our init, which has not started the command yet.
    pub awaits_init: bool,
}

impl KernelLog {
    pub fn new(control: &Control, shown: bool, file: Option<File>, has_init: bool) -> Self {
        Self {
            control: control.clone(),
            shown,
            file: file.map(LineWriter::new),
            line: Vec::new(),
            lines: VecDeque::new(),
            trouble: Trouble::default(),
            told: 0,
            is_strict: false,
            panicked: false,
            halted: false,
            has_init,
            awaits_init: has_init,
        }
    }

    pub fn push(&mut self, byte: u8) {
        if self.shown
            && let Err(error) = Output::stdout().write_all(&[byte])
        {
            self.control.stop(match error.kind() {
                ErrorKind::BrokenPipe => Outcome::Signal(libc::SIGPIPE),
                _ => Outcome::Failure(format!("cannot write to standard output: {error}")),
            });
        }
        if byte == b'\r' {
            return;
        }
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&[byte])) {
            self.control.stop(Outcome::Failure(format!("cannot write the console log: {error}")));
        }
        if byte == b'\n' {
            self.end_line();
        } else if self.line.len() < LINE_LIMIT {
            self.line.push(byte);
        }
    }

    fn end_line(&mut self) {
        // The text may end up on the user's terminal.
        let line = String::from_utf8_lossy(&self.line).replace(char::is_control, " ");
        self.line.clear();
        if self.awaits_init
            && let Some((_, meaning)) = START_FAILURES.iter().find(|(text, _)| line.contains(text))
        {
            self.control.stop(Outcome::Failure(format!("{meaning}. It said:\n{line}")));
        }
        if HALTS.iter().any(|halt| line.contains(halt)) {
            self.halt();
        }
        let is_last = self.panicked && PANIC_ENDS.iter().any(|end| line.contains(end));
        self.panicked |= line.contains(PANIC);
        if self.lines.len() == LINES_KEPT {
            self.lines.pop_front();
        }
        let was_told = self.trouble.includes(&line) && !self.panicked && self.tell(&line);
        self.lines.push_back(Line { text: line, was_told });
        if is_last {
            self.control.stop(Outcome::Crash(self.panic_text()));
        }
    }

    /// Shows a line of a report at once, since a kernel that has locked up may never end the run.
    fn tell(&mut self, line: &str) -> bool {
        self.told += usize::from(!self.shown);
        match self.told {
            0 => return false,
            1..=MOST_TOLD => log::warn!("kernel: {line}"),
            _ if self.told == MOST_TOLD + 1 => {
                log::warn!("the guest kernel goes on reporting: --console-log FILE keeps it all");
            }
            _ => {}
        }
        self.told <= MOST_TOLD
    }

    fn halt(&mut self) {
        if self.has_init {
            self.control.stop(Outcome::PowerOff);
        } else if !std::mem::replace(&mut self.halted, true) {
            // A program may only be showing another machine's log.
            log::warn!(
                "the guest seems to have halted, and vmm will wait until it is stopped. \
                 A guest ends the run by `reboot -f`, or with CONFIG_ACPI by `poweroff -f`"
            );
        }
    }

    /// Says what else the user should know of how the machine ended, and gives the last word on it.
    pub fn conclude(&mut self, outcome: Outcome) -> Outcome {
        if outcome == Outcome::Timeout && !self.shown {
            self.tell_last_lines();
        }
        if matches!(outcome, Outcome::Timeout | Outcome::Signal(_))
            && !self.awaits_init
            && self.control.news().files_to_save.load(SeqCst)
        {
            log::warn!("the guest had to be stopped before it had saved all its files");
        }
        let is_fault = self.is_strict && self.trouble.was_seen;
        match self.explain(outcome) {
            outcome @ (Outcome::Exit(_)
            | Outcome::PowerOff
            | Outcome::Reboot
            | Outcome::Timeout)
                if is_fault =>
            {
                outcome.message().inspect(|message| log::warn!("{message}"));
                Outcome::Crash(STRICT.into())
            }
            outcome => outcome,
        }
    }

    /// From the line of Linux's `show_signal`.
    pub fn invalid_opcodes(&self) -> impl Iterator<Item = u64> {
        let places =
            self.lines.iter().filter_map(|line| line.text.split_once("invalid opcode ip:"));
        places.filter_map(|(_, rest)| u64::from_str_radix(rest.split(' ').next()?, 16).ok())
    }

    fn tell_last_lines(&self) {
        let lines = self.lines.range(self.lines.len().saturating_sub(LAST_LINES)..);
        let lines = String::from_iter(lines.map(|line| format!("\n{}", line.text)));
        if !lines.is_empty() {
            log::warn!("the guest kernel's last lines were:{lines}");
        }
    }

    /// Tells a kernel that reboots because it has panicked from one that was asked to.
    fn explain(&self, outcome: Outcome) -> Outcome {
        match outcome {
            Outcome::Reboot | Outcome::TripleFault { .. } if self.panicked => {
                Outcome::Crash(self.panic_text())
            }
            Outcome::Reboot | Outcome::PowerOff if self.awaits_init => {
                Outcome::Failure(match self.lines.back() {
                    Some(line) => {
                        format!("the kernel stopped before the command began:\n{}", line.text)
                    }
                    None => NO_SERIAL_PORT.into(),
                })
            }
            // A kernel that can speak announces a reboot, even when it is quiet.
            Outcome::Reboot if self.has_init && self.lines.is_empty() => {
                Outcome::Crash(SILENT_RESET.into())
            }
            outcome => outcome,
        }
    }

    /// From the report of the cause on, or only the panic's own line if the user has seen it all.
    fn panic_text(&self) -> String {
        let lines = self.lines.iter().filter(|line| !line.was_told);
        let lines = Vec::from_iter(lines.map(|line| line.text.as_str()));
        let panic = lines.iter().position(|line| line.contains(PANIC)).unwrap_or(0);
        let is_cause = |line: &&str| CAUSES.iter().any(|cause| line.contains(cause));
        let cause = lines[..panic].iter().position(is_cause).unwrap_or(panic);
        let text = if self.shown { &lines[panic..=panic] } else { &lines[cause..] };
        format!("the guest kernel panicked:\n{}", text.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(text: &str, awaits_init: bool) -> (KernelLog, Control) {
        let control = Control::new();
        let mut log = KernelLog::new(&control, false, None, awaits_init);
        text.bytes().for_each(|byte| log.push(byte));
        (log, control)
    }

    #[test]
    fn a_reboot_after_a_panic_gives_its_text_from_the_cause_on() {
        let text = "boot\r\nsysrq: crash\r\nRIP: \x1bf\r\nKernel panic - not syncing: Fatal\r\n";
        let expected =
            "the guest kernel panicked:\nsysrq: crash\nRIP:  f\nKernel panic - not syncing: Fatal";
        assert_eq!(
            log_of(text, false).0.conclude(Outcome::Reboot),
            Outcome::Crash(expected.into())
        );
        assert_eq!(log_of("boot\r\n", false).0.conclude(Outcome::Reboot), Outcome::Reboot);
    }

    #[test]
    fn a_panic_that_will_not_reboot_stops_the_machine() {
        let (mut log, control) = log_of("Kernel panic - not syncing: x\n", false);
        assert!(!control.stopping());
        "---[ end Kernel panic - not syncing: x ]---\n".bytes().for_each(|byte| log.push(byte));
        assert!(matches!(control.take_outcome(), Some(Outcome::Crash(_))));
    }

    #[test]
    fn a_kernel_that_cannot_start_init_is_told_its_missing_option() {
        let names =
            |outcome, option| matches!(outcome, Outcome::Failure(text) if text.contains(option));
        let (_, control) = log_of("Failed to execute /.vmm/init (error -8)\n", true);
        assert!(names(control.take_outcome().unwrap(), "CONFIG_BINFMT_ELF"));
        assert!(names(log_of("", true).0.conclude(Outcome::Reboot), "CONFIG_SERIAL_8250"));
    }

    #[test]
    fn a_halt_ends_the_run_only_where_no_program_could_have_printed_it() {
        let line = "reboot: Power off not available: System halted instead\r\n";
        assert_eq!(log_of(line, true).1.take_outcome(), Some(Outcome::PowerOff));
        assert!(!log_of(line, false).1.stopping());
    }

    #[test]
    fn a_silent_reset_under_a_command_is_no_success() {
        for (text, status) in [("", 123), ("reboot: Restarting system\r\n", 0)] {
            let (mut log, _) = log_of(text, true);
            log.awaits_init = false;
            assert_eq!(log.conclude(Outcome::Reboot).status(), status);
        }
        assert_eq!(log_of("", false).0.conclude(Outcome::Reboot), Outcome::Reboot);
    }

    #[test]
    fn a_flood_is_not_kept() {
        let (log, _) = log_of(&("x".repeat(5000) + "\n").repeat(300), false);
        assert_eq!(
            log.lines.iter().map(|line| line.text.len()).sum::<usize>(),
            LINES_KEPT * LINE_LIMIT
        );
    }
}
