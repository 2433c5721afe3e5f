//! The work that is timed, and the places where it runs. All of it is one static busybox.

use std::process::Command;
use std::sync::LazyLock;

use guest_tests::{Kernel, Output, Program, Result, Vmm, fail, files, run};

use crate::measure::{Bench, Ratio, time_together};
use crate::turns::{Job, Timed};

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
                command.args(["-append", &kernel_arguments()?]);
            }
            Place::Vmm => {
                let vmm = Vmm::linux(KERNEL)?.file("--initrd", initramfs()?);
                command = vmm.options("--append quiet").command()?;
            }
            Place::Perf(arguments) | Place::Traced(arguments) => {
                let mut vmm = Vmm::linux(KERNEL)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
                // Each side of a comparison then pays for the same boot. The timing model has a section
                // of its own.
                vmm = vmm.options("--boot-cache off --timing fixed");
                if let Place::Traced(_) = place {
                    vmm = vmm.options("--pmu-trace trace.json");
                }
                let vmm = vmm.file("--with", &busybox.0).file("--", Program::perf()?.0);
                command = vmm.options(arguments).args(shell).command()?;
            }
        }
        Ok(command)
    }

    /// Compares the times of the work alone: those of whole runs, less those of runs with nothing
    /// to do. `expected` is a guess at the ratio, which sets the length of the turns.
    pub fn compare(self, bench: &Bench, sides: [(Place, u32); 2], expected: f64) -> Result<Ratio> {
        let answer = |(_, scale)| run(&mut self.command(bench, Place::Host, scale)?)?.success();
        let answers = [answer(sides[0])?.stdout(), answer(sides[1])?.stdout()];
        let job = |work: Self, side: usize| {
            let (place, scale) = sides[side];
            work.command(bench, place, scale).map(|command| Job(command, [expected, 1.0][side]))
        };
        bench.compare(|| {
            let jobs = [job(self, 0)?, job(NOTHING, 0)?, job(self, 1)?, job(NOTHING, 1)?];
            let [first, first_boot, second, second_boot] = time_together(jobs)?;
            for (Timed { output, .. }, answer) in [&first, &second].into_iter().zip(&answers) {
                if !output.stdout().lines().any(|line| line == answer.trim_end()) {
                    return fail(format!("{} did not print {answer}{output}", self.name));
                }
            }
            Ok([first.seconds - first_boot.seconds, second.seconds - second_boot.seconds])
        })
    }
}

/// vmm's own, some of which halve a boot, less the rate of its TSC.
fn kernel_arguments() -> Result<String> {
    static PRINTED: LazyLock<Result<Output>> = LazyLock::new(|| {
        let initramfs =
            files::initramfs("/bin/busybox cat /proc/cmdline; /bin/busybox stty -echo")?;
        Vmm::linux(KERNEL)?.file("--initrd", initramfs).options("--append quiet").run()?.success()
    });
    let printed = PRINTED.clone()?.stdout();
    let Some(line) = printed.lines().find(|line| line.starts_with("console=")) else {
        return fail(format!("the guest did not print its arguments: {printed}"));
    };
    let words = line.split_whitespace().filter(|word| !word.starts_with("tsc_early_khz="));
    Ok(words.collect::<Vec<_>>().join(" "))
}

/// Those that the command line asks for.
pub fn chosen(bench: &Bench) -> impl Iterator<Item = Workload> {
    let wanted = &bench.options.workload;
    ALL.into_iter().filter(|work| wanted.is_empty() || wanted.iter().any(|name| name == work.name))
}
