//! The work that is timed, and the places where it runs. All of it is one static busybox.

use std::process::Command;

use guest_tests::{Kernel, Program, Result, Vmm, fail, files};

use crate::measure::{Bench, Timed};

pub const KERNEL: Kernel = Kernel::V6_12;
/// vmm's default, given to QEMU too.
pub const GUEST_MIB: u64 = 512;

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// A shell command that prints one line. `$B` is busybox, and `$SCALE` multiplies the work.
    script: &'static str,
    pub mostly_user_mode: bool,
}

pub const ALL: [Workload; 4] = [
    Workload {
        name: "sha256",
        script: "$B head -c $((60000000 * SCALE)) /dev/zero | $B sha256sum",
        mostly_user_mode: true,
    },
    Workload {
        name: "gzip",
        script: "for i in $($B seq $((8 * SCALE))); do $B gzip <$B | $B gunzip; done | $B wc -c",
        mostly_user_mode: true,
    },
    Workload {
        name: "awk",
        script: "$B awk -v n=$((1000000 * SCALE)) \
                 'BEGIN { for (i = 0; i < n; i++) t[i % 50021] += i % 7; for (k in t) s += t[k]; print s }'",
        mostly_user_mode: true,
    },
    Workload {
        name: "fork",
        script: "i=0; while [ $i -lt $((1500 * SCALE)) ]; do $B true; i=$((i + 1)); done; echo $i",
        mostly_user_mode: false,
    },
];

/// No work: what is left is the boot, and starting any tool.
pub const NOTHING: Workload =
    Workload { name: "nothing", script: "echo ready", mostly_user_mode: true };

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Host,
    Cachegrind,
    Qemu,
    /// vmm, on the same initramfs as QEMU.
    Vmm,
    /// vmm in command mode, under perf with these arguments.
    Perf(&'static str),
    /// The same, with `--pmu-trace` to a file.
    Traced(&'static str),
}

impl Workload {
    fn script(self, busybox: &str, scale: u32) -> String {
        format!("B={busybox} SCALE={scale}; {}", self.script)
    }

    pub fn command(self, bench: &Bench, place: Place, scale: u32) -> Result<Command> {
        let busybox = Program::busybox()?;
        let script = self.script(&busybox.to_string(), scale);
        let shell = [busybox.0.as_os_str(), "sh".as_ref(), "-c".as_ref(), script.as_ref()];
        // stty waits until the serial port has sent the result.
        let init = self.script("/bin/busybox", scale) + "; $B stty -echo";
        let initramfs = || files::once(&init, || files::initramfs(&init));
        let mut command;
        match place {
            Place::Host => {
                command = busybox.command();
                command.args(&shell[1..]);
            }
            Place::Cachegrind => {
                command = bench.peer("valgrind")?;
                command.args(["--tool=cachegrind", "--cache-sim=no", "--trace-children=yes"]);
                command.arg("--cachegrind-out-file=/dev/null").args(shell);
            }
            Place::Qemu => {
                command = bench.peer("qemu-system-x86_64")?;
                let options =
                    "-accel tcg -nic none -display none -monitor none -serial stdio -no-reboot";
                command.args(options.split(' ')).args(["-m", &GUEST_MIB.to_string()]);
                command.arg("-kernel").arg(KERNEL.path()?).arg("-initrd").arg(initramfs()?);
                command.args(["-append", "console=ttyS0 quiet panic=-1"]);
            }
            Place::Vmm => {
                let vmm = Vmm::linux(KERNEL)?.file("--initrd", initramfs()?);
                command = vmm.options("--append quiet").command()?;
            }
            Place::Perf(arguments) | Place::Traced(arguments) => {
                let mut vmm = Vmm::linux(KERNEL)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
                if let Place::Traced(_) = place {
                    vmm = vmm.options("--pmu-trace trace.json");
                }
                let vmm = vmm.file("--with", &busybox.0).file("--", Program::perf()?.0);
                command = vmm.options(arguments).args(shell).command()?;
            }
        }
        Ok(command)
    }

    /// Times a whole run, and checks that it printed what it prints on the host.
    pub fn time(self, bench: &Bench, place: Place, scale: u32) -> Result<Timed> {
        let time = |place| {
            let name = format!("{} x{scale} in {place:?}", self.name);
            bench.time(&name, || self.command(bench, place, scale))
        };
        let (timed, answer) = (time(place)?, time(Place::Host)?.output.stdout());
        if !timed.output.stdout().lines().any(|line| line == answer.trim_end()) {
            return fail(format!(
                "{} in {place:?} did not print {answer}{}",
                self.name, timed.output
            ));
        }
        Ok(timed)
    }

    /// The time of the work alone: that of a run, less that of a run with nothing to do.
    pub fn seconds(self, bench: &Bench, place: Place, scale: u32) -> Result<f64> {
        Ok(self.time(bench, place, scale)?.seconds - NOTHING.time(bench, place, 1)?.seconds)
    }
}

/// Those that the command line asks for.
pub fn chosen(bench: &Bench) -> impl Iterator<Item = Workload> {
    let wanted = &bench.options.workload;
    ALL.into_iter().filter(|work| wanted.is_empty() || wanted.iter().any(|name| name == work.name))
}
