//! The KVM engine on a host that has a PMU: Linux under `vmm --nested`, with each vendor's KVM.

use std::sync::Arc;

use guest_tests::{Check, Engine, Guest, Hypervisor, Kernel, Launcher, Program, Result, Setup};
use guest_tests::{Suite, Vmm, checks, files, statistic};

use super::host_counters;
use crate::perf;

/// By the text of `loop.S`, it retires 6 instructions, 3 branches of which 1 is conditional, 2 loads
/// and 2 stores in a lap.
const LAPS: u64 = 10_000_000;

pub fn register(suite: &mut Suite) {
    for host in Hypervisor::BOTH {
        let name = |test: &str| format!("host_counters/on_hardware/of_{}/{test}", host.model);
        let setup = |host: Hypervisor, options: &str| {
            let launcher: Option<Arc<dyn Launcher>> = Some(Arc::new(host));
            let setup = Setup { engine: Engine::Kvm, launcher, ..Setup::soft(Kernel::V6_12) };
            setup.options("--stats").options(options)
        };
        let anywhere = host_counters::ANYWHERE.map(|test| {
            Check::new(test, move |guest| host_counters::in_guest(guest, test).map(drop))
        });
        let on_host = Setup::soft(Kernel::V6_12).options("--nested --cpu").options(host.model);
        suite.boot(&name("thread"), on_host, anywhere.into());

        let counting = checks![
            only_the_guest_is_counted,
            an_overflow_ends_kvm_run,
            conditional_branches_need_no_move,
            nothing_has_moved,
        ];
        let folding = || super::nested::pick(perf::folding::checks(24), &["folding_is_exact"]);
        let of_intel =
            if host.model == "skylake" { checks![so_do_loads_and_stores] } else { vec![] };
        let all = [counting.clone(), folding(), of_intel].concat();
        suite.boot(&name("perf"), setup(host, "--pmu width=24"), all);
        let skidding = Hypervisor { options: "--pmu skid=20..400", ..host };
        suite.boot(
            &name("skid"),
            setup(skidding, "--pmu width=24"),
            [counting, folding()].concat(),
        );

        suite.test(name("the_self_test_passes"), move || the_self_test_passes(host));
        suite.test(name("an_unprivileged_user"), move || an_unprivileged_user(host));
        suite.test(name("a_lost_pin_is_announced"), move || a_lost_pin_is_announced(host));
        suite.test(name("rr_records_with_no_move"), move || rr_records_with_no_move(host));
    }
}

fn stat(guest: &mut Guest, events: &[(&str, u64)]) -> Result {
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let names: Vec<_> = events.iter().map(|&(name, _)| name).collect();
    let stat = guest.run(format!("perf stat -x, -e {} {program}", names.join(",")))?;
    events
        .iter()
        .try_for_each(|&(name, count)| stat.count(name).map(|it| assert_eq!(it, count, "{name}")))
}

/// vmm's own code runs in ring 3 of the same thread at every tick, and this host does not overcount.
fn only_the_guest_is_counted(guest: &mut Guest) -> Result {
    stat(guest, &[("instructions:u", 6 * LAPS + 4), ("branches:u", 3 * LAPS + 1)])
}

/// A PMI that waited for the next tick would leave only a few of these samples.
fn an_overflow_ends_kvm_run(guest: &mut Guest) -> Result {
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let record = format!("perf record -q -o data -e instructions:u -c 1000003 {program}");
    let samples =
        guest.run(format!("{record} && echo samples $(perf script -i data -F ip | wc -l)"))?;
    assert!((58..=60).contains(&samples.number("samples")?), "{samples}");
    Ok(())
}

fn conditional_branches_need_no_move(guest: &mut Guest) -> Result {
    stat(guest, &[("r1c4:u", LAPS)])
}

fn so_do_loads_and_stores(guest: &mut Guest) -> Result {
    stat(guest, &[("r81d0:u", 2 * LAPS), ("r82d0:u", 2 * LAPS)])
}

fn nothing_has_moved(guest: &mut Guest) -> Result {
    guest.run("true")?;
    let report = &guest.vmm_stderr;
    assert_eq!(statistic(report, "moves to the software CPU")?, 0.0, "{report}");
    assert!(report.contains("instructions in user mode, from a host counter"), "{report}");
    Ok(())
}

fn self_test(tests: &str) -> Vmm {
    Vmm::new(Engine::Kvm).args(["--stats", "--append", tests])
}

/// Were KVM's own PMU on in the machine, it would answer RDPMC, and wrongly.
fn the_self_test_passes(host: Hypervisor) -> Result {
    let wrapper = r#"[ $($BUSYBOX cat /sys/module/kvm/parameters/enable_pmu) = Y ] && "$@""#;
    let output = Hypervisor { wrapper, ..host }.launch(&self_test(""))?;
    output.verdict()?;
    let report = output.stderr();
    assert!(report.contains("instructions in user mode, from a host counter"), "{report}");
    assert!(statistic(&report, "exits for RDPMC or #GP")? > 0.0, "{report}");
    Ok(())
}

fn an_unprivileged_user(host: Hypervisor) -> Result {
    const WRAPPER: &str = r#"
        echo 2 >/proc/sys/kernel/perf_event_paranoid && $BUSYBOX chmod 666 /dev/kvm &&
        $BUSYBOX start-stop-daemon -S -c 65534:65534 -p /none -x "$1" -- "$2" "$3" "$4" "$5" "$6""#;
    let output = Hypervisor { wrapper: WRAPPER, ..host }.launch(&self_test("counting"))?;
    output.verdict()?;
    let report = output.stderr();
    assert!(report.contains("instructions in user mode, from a host counter"), "{report}");
    assert!(report.contains("instructions in kernel mode, from the software CPU"), "{report}");
    Ok(())
}

/// Pinned events of the whole CPU outrank a thread's, and six take every counter that has branches.
fn a_lost_pin_is_announced(host: Hypervisor) -> Result {
    const WRAPPER: &str = r#"
        e=branches:D; "$@" | { read started; $PERF stat -o /dev/null -a -e $e,$e,$e,$e,$e,$e $BUSYBOX cat; }"#;
    let (perf, busybox) = (Program::perf()?, Program::busybox()?);
    let program = Program::build("loop.S", &format!("-DN={}", 10 * LAPS))?;
    let vmm = Vmm::new(Engine::Kvm).file("--kernel", Kernel::V6_12.path()?).options("--stats");
    let vmm = vmm.env("LD_LIBRARY_PATH", files::tool_libraries()?).env("PERF", &perf.0);
    let vmm = vmm.file("--with", &program.0).file("--with", &busybox.0).file("--", perf.0);
    let vmm = vmm.options("stat -x, -e branches:u").args([&busybox.0]);
    let vmm = vmm.args(["sh", "-c", &format!("echo; {program}")]);
    let output = Hypervisor { wrapper: WRAPPER, ..host }.launch(&vmm)?.success()?;
    assert!(output.stderr().contains("has missed some branches"), "{output}");
    assert!(statistic(&output.stderr(), "moves to the software CPU")? > 0.0, "{output}");
    assert!(output.count("branches:u")? > 0);
    Ok(())
}

fn rr_records_with_no_move(host: Hypervisor) -> Result {
    let (rr, program) =
        (Program::installed("rr")?, Program::build("racing_threads.c", "-lpthread")?);
    let vmm = Vmm::new(Engine::Kvm).file("--kernel", Kernel::V6_12.path()?);
    let vmm =
        vmm.options("--stats --root / --memory 1G --modules").args([Kernel::V6_12.modules()?]);
    let script = format!("{rr} record {program} && {rr} replay -a");
    let vmm = vmm.file("--with", program.0).args(["--", "sh", "-c", &script]);
    let machine = host.machine()?.options("--root / --share").args([Kernel::V6_12.modules()?]);
    let output = host.launch_on(machine, &vmm)?.success()?;
    let printed = output.stdout();
    let (recorded, replayed) = printed.split_at(printed.len() / 2);
    assert!(output.number("signals")? >= 20 && recorded == replayed, "{output}");
    let report = output.stderr();
    assert_eq!(statistic(&report, "moves to the software CPU")?, 0.0, "{report}");
    assert!(report.contains("conditional branches in user mode, from a host counter"), "{report}");
    Ok(())
}
