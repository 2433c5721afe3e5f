//! Recording with perf in the guest, and reading the result on the host.

use std::path::PathBuf;

use guest_tests::{Guest, Output, Program, Result, files, run};

/// PERF_RECORD_MISC_EXACT_IP.
const EXACT_IP: u64 = 1 << 14;

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub ip: u64,
    pub exact: bool,
    pub address: u64,
    pub data_source: u64,
    /// Sources and targets, newest first.
    pub branches: Vec<(u64, u64)>,
    /// The calls that have not returned, innermost first.
    pub call_sites: Vec<u64>,
}

/// A command that runs `perf SUBCOMMAND` on `program` and prints perf.data.
pub fn command(subcommand: &str, program: &Program) -> String {
    let options = "--quiet --no-buildid --no-bpf-event";
    format!("perf {subcommand} {options} {program} && cat perf.data")
}

/// A perf.data that has no lost or throttled samples.
pub struct Recording(PathBuf);

impl Recording {
    pub fn make(guest: &mut Guest, options: &str, program: &Program) -> Result<Self> {
        Self::from(guest.run(command(&format!("record {options}"), program))?)
    }

    /// Takes the output of a [`command`].
    pub fn from(output: Output) -> Result<Self> {
        let recording = Self(files::new_file("perf.data", output.success()?.stdout)?);
        let kinds = recording.read("report --stats")?;
        assert!(!kinds.contains("THROTTLE") && !kinds.contains("LOST"), "{kinds}");
        Ok(recording)
    }

    /// What the host's perf prints of it.
    pub fn read(&self, arguments: &str) -> Result<String> {
        let mut perf = files::host_perf()?;
        Ok(run(perf.args(arguments.split(' ')).arg("-i").arg(&self.0))?.success()?.stdout())
    }

    /// The sources and targets that perf decodes from a trace. If `kinds` has `e`, it must find no error.
    pub fn decoded_branches(&self, kinds: &str) -> Result<Vec<(u64, u64)>> {
        let branch = |line: &str| {
            let (from, to) =
                line.split_once("=>").unwrap_or_else(|| panic!("not a branch: {line}"));
            Ok((hex(from.trim())?, hex(to.trim())?))
        };
        self.read(&format!("script --itrace={kinds} -F ip,addr"))?.lines().map(branch).collect()
    }

    /// The samples as the kernel wrote them, which only perf's raw dump shows in full.
    pub fn samples(&self) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        let mut in_call_stack = false;
        for line in self.read("report --dump-raw-trace")?.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            if let [.., "PERF_RECORD_SAMPLE(IP,", misc, _, ip, "period:", _, "addr:", address] =
                words[..]
            {
                let exact = hex(misc.trim_end_matches("):"))? & EXACT_IP != 0;
                samples.push(Sample {
                    ip: hex(ip)?,
                    exact,
                    address: hex(address)?,
                    ..Sample::default()
                });
            }
            let Some(sample) = samples.last_mut() else { continue };
            match words[..] {
                ["...", ..] => in_call_stack = line.contains("branch callstack"),
                [".....", _, from, "->", to, ..] => sample.branches.push((hex(from)?, hex(to)?)),
                // The dump begins a call stack with the innermost call's target.
                [".....", "0:", _] => {}
                [".....", _, site] if in_call_stack => sample.call_sites.push(hex(site)?),
                [".", "data_src:", source] => sample.data_source = hex(source)?,
                _ => {}
            }
        }
        Ok(samples)
    }
}

pub fn hex(word: &str) -> Result<u64> {
    Ok(u64::from_str_radix(word.trim_start_matches("0x"), 16)?)
}

/// Fails at the first difference between two long lists, and shows only that.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: &[T]) {
    let length = found.len().max(expected.len());
    if let Some(at) = (0..length).find(|&at| found.get(at) != expected.get(at)) {
        let (found, expected) = ((found.get(at), found.len()), (expected.get(at), expected.len()));
        panic!(
            "item {at} is {:x?} of {}, not {:x?} of {}",
            found.0, found.1, expected.0, expected.1
        );
    }
}
