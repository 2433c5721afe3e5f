//! The KVM engine on a host that has a PMU, in the instructions that its host retires on both sides.
//! They are read from that host's trace, so they are exact and repeat.

use std::ffi::OsString;
use std::fs;

use guest_tests::{Engine, Hypervisor, Kernel, Output, Program, Result, Vmm, fail, files};
use serde_json::Value;

use crate::measure::{Bench, Target, optional, report};

/// Of `loop.S`: a second's work at 3 GHz.
const LAPS: u64 = 500_000_000;
/// perf's default set, but for the stalled cycles that it adds on AMD, which move the machine.
const EVENTS: &str = "cycles,instructions,branches,branch-misses";
/// Seconds for Linux to finish what it started at boot.
const SETTLING: u32 = 3;
/// These two are in `pmis.c`.
const MARK_PORT: u64 = 0x99;
const PERIOD: u64 = 1_000_003;

/// The host's instructions and the exits so far, and how many of the former were its guest's.
#[derive(Clone, Copy, Default)]
struct Point {
    instructions: u64,
    in_guest: u64,
    exits: u64,
}

#[derive(Default)]
struct Timeline {
    marks: Vec<Point>,
    /// Those after the last mark.
    pmis: Vec<Point>,
}

impl Timeline {
    fn of(host: Hypervisor, run: impl FnOnce(Vmm) -> Result<Output>) -> Result<Self> {
        let path = files::new_folder()?.join("trace.json");
        let output =
            run(host.machine()?.options("--root /").file("--pmu-trace", &path))?.success()?;
        if !output.stdout().contains("samples 59") {
            return fail(format!("the guest has not taken its PMIs: {output}"));
        }
        let events: Vec<Value> = serde_json::from_str(&fs::read_to_string(path)?)?;
        let (mut timeline, mut now) = (Self::default(), Point::default());
        for (name, args) in events.iter().map(|event| (&event["name"], &event["args"])) {
            let Some(instructions) = args["instructions"].as_u64() else { continue };
            now.in_guest +=
                if args["side"] == "guest" { instructions - now.instructions } else { 0 };
            now.instructions = instructions;
            now.exits += u64::from(name == "VM exit");
            let is_io = args["reason"] == "IO" || args["reason"] == "IOIO";
            let information = args["information"][0].as_str().unwrap_or("0x0");
            if is_io && u64::from_str_radix(&information[2..], 16)? >> 16 == MARK_PORT {
                timeline.marks.push(now);
                timeline.pmis.clear();
            } else if name == "PMI" {
                timeline.pmis.push(now);
            }
        }
        Ok(timeline)
    }

    /// From one mark to the next.
    fn span(&self, mark: usize) -> f64 {
        (self.marks[mark + 1].instructions - self.marks[mark].instructions) as f64
    }

    /// The median, which leaves out the periods that have a timer's tick too.
    fn in_a_period(&self, figure: fn(&Point) -> u64) -> u64 {
        let mut all: Vec<_> =
            self.pmis.windows(2).map(|it| figure(&it[1]) - figure(&it[0])).collect();
        all.sort_unstable();
        all[all.len() / 2]
    }

    fn report_pmi(&self, whose: &str) {
        let of_guest = self.in_a_period(|point| point.in_guest) - PERIOD;
        let of_host = self.in_a_period(|point| point.instructions - point.in_guest);
        for (what, figure) in [
            ("VM exits", self.in_a_period(|point| point.exits)),
            ("instructions of the host", of_host),
            ("instructions of the guest", of_guest),
        ] {
            report(&format!("{whose}, one PMI: {what}"), figure as f64, "", Target::None);
        }
    }
}

pub fn beside_kvms_own_pmu(bench: &Bench) -> Result {
    let (looping, pmis) =
        (Program::build("loop.S", &format!("-DN={LAPS}"))?, Program::build("pmis.c", "")?);
    let (perf, busybox, kernel) = (Program::perf()?, Program::busybox()?, Kernel::V6_12.path()?);
    for host in Hypervisor::BOTH {
        // Under the timing model, a counted run would be shorter, and so have fewer ticks.
        let (model, host) = (host.model, Hypervisor { options: "--timing fixed", ..host });
        let work = format!("{pmis} mark; {looping}; {pmis} mark");
        let stat = format!("{perf} stat -o /dev/null -e {EVENTS} {busybox} sh -c '{work}'");
        let script = format!("{busybox} sleep {SETTLING}; {work}; {stat}; {pmis}");
        let vmm = Vmm::new(Engine::Kvm).file("--kernel", &kernel).args(["--cpu", model]);
        let vmm = [&looping, &pmis, &perf].iter().fold(vmm, |vmm, it| vmm.file("--with", &it.0));
        let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?);
        let vmm = vmm.file("--", &busybox.0).args(["sh", "-c", &script]);
        let ours = Timeline::of(host, |machine| host.launch_on(machine, &vmm))?;
        let overhead = |label: &str, plain: f64| {
            let percent = 100.0 * (ours.span(2) / plain - 1.0);
            report(
                &format!("{model}: perf stat, beyond {label}"),
                percent,
                "%",
                Target::AtMost(2.0),
            );
        };
        overhead("a plain run on vmm's KVM engine", ours.span(0));
        report(&format!("{model}: perf's start"), ours.span(1) / 1e6, "million", Target::None);
        ours.report_pmi(&format!("{model}: vmm's PMU"));

        let Some(qemu) = optional(bench.peer("qemu-system-x86_64"))? else { continue };
        let script = format!("busybox sleep {SETTLING}; pmis mark; loop; pmis mark; pmis");
        let initrd = files::initramfs_with(&script, &[&looping, &pmis])?;
        let options =
            "-accel kvm -cpu host -m 512 -nodefaults -display none -serial stdio -no-reboot";
        let mut command = vec![qemu.get_program().into()];
        command.extend(options.split(' ').map(OsString::from));
        command.extend(
            ["-append", "console=ttyS0 quiet nmi_watchdog=0", "-kernel"].map(OsString::from),
        );
        command.extend([kernel.clone().into(), "-initrd".into(), initrd.clone().into()]);
        let theirs = Timeline::of(host, |machine| {
            host.run(machine.file("--with", &kernel).file("--with", initrd), command)
        })?;
        overhead("a plain run under QEMU", theirs.span(0));
        theirs.report_pmi(&format!("{model}: KVM's own PMU"));
    }
    Ok(())
}
