//! Finds a kernel's reports of its own faults among its messages: an oops, a WARN, a lockup, a
//! stall or a hung task.

/// How the first line of a report begins, and what else it may hold.
const STARTS: [&str; 6] =
    ["------------[ cut here ]", "WARNING: ", "BUG: ", "kernel BUG at", "Oops", "UBSAN: "];
const PHRASES: [&str; 7] = [
    " [#1]",
    "soft lockup",
    "hard LOCKUP",
    "detected stall",
    "detected expedited stall",
    "kthread starved for",
    "blocked for more than",
];
const END: &str = "---[ end trace";

/// Lockups and stalls have no last line, so a report also ends with a pause of this many seconds,
/// or at this length.
const PAUSE: f64 = 1.0;
const MOST_LINES: usize = 200;

#[derive(Default)]
pub struct Trouble {
    pub was_seen: bool,
    /// How many more lines the current report may have.
    room: usize,
    /// The time on the last line that had one.
    time: f64,
}

impl Trouble {
    /// Whether the kernel's next line is part of a report.
    pub fn includes(&mut self, line: &str) -> bool {
        let (time, text) = split(line);
        let time = time.unwrap_or(self.time);
        if STARTS.iter().any(|start| text.starts_with(start))
            || PHRASES.iter().any(|phrase| text.contains(phrase))
        {
            (self.was_seen, self.room) = (true, MOST_LINES);
        } else if time - self.time > PAUSE {
            self.room = 0;
        }
        self.time = time;
        let is_included = self.room > 0;
        self.room = if text.starts_with(END) { 0 } else { self.room.saturating_sub(1) };
        is_included
    }
}

/// Parts a line's time from its text. CONFIG_PRINTK_CALLER puts a second field between them.
fn split(line: &str) -> (Option<f64>, &str) {
    let (mut time, mut text) = (None, line);
    while let Some((field, rest)) = text.strip_prefix('[').and_then(|text| text.split_once(']')) {
        (time, text) = (time.or(field.trim().parse().ok()), rest);
    }
    (time, text.strip_prefix(' ').unwrap_or(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line starts with `+` if it is part of a report.
    #[test]
    fn a_report_lasts_to_its_end_or_to_a_pause() {
        let log = "\
-[    0.1] RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable
-[    0.2] traps: a[90] general protection fault ip:401000
+[    1.0][    T1] WARNING: CPU: 0 PID: 1 at mm/util.c:1
+[    1.0] ---[ end trace 0000000000000000 ]---
-[    1.0] later
+[   30.0] rcu: INFO: rcu_preempt self-detected stall on CPU
+[   30.1] Call Trace:
-[   32.0] later
+general protection fault, probably for non-canonical address 0xdead: 0000 [#1] SMP
+RIP: 0010:f+0x1/0x2";
        let mut trouble = Trouble::default();
        for (index, (mark, line)) in log.lines().map(|line| line.split_at(1)).enumerate() {
            assert_eq!(trouble.includes(line), mark == "+", "{line}");
            assert_eq!(trouble.was_seen, index >= 2);
        }
    }
}
