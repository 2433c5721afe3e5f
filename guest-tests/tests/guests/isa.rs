//! Each model's instructions, and `--isa`. rr and numpy are in `command/tools`.

use std::fs;
use std::path::Path;

use guest_tests::oracle::Trace;
use guest_tests::{Check, Engine, Guest, Kernel, Program, Result, Setup, Suite, Vmm};
use guest_tests::{checks, files, run, skip, skip_for_hardware};

/// Linux's names for what each generation adds, after Intel's and AMD's product documents.
const HASWELL: &str = "avx avx2 fma f16c bmi1 bmi2 abm movbe aes pclmulqdq rdrand fsgsbase xsave \
                       xsaveopt";
const SKYLAKE: &str = "adx rdseed 3dnowprefetch clflushopt xsavec";
const ICE_LAKE: &str = "rdpid sha_ni";
const ZEN_2: &str = "clwb";
const FAULTING: &str = "cpuid_fault";
const ALL: [&str; 5] = [HASWELL, SKYLAKE, ICE_LAKE, ZEN_2, FAULTING];

pub fn register(suite: &mut Suite) {
    let modern: [(_, _, &[_]); 4] = [
        ("haswell", Kernel::V6_1, &[HASWELL, FAULTING]),
        ("skylake", Kernel::V6_12, &[HASWELL, SKYLAKE, FAULTING]),
        ("icelake", Kernel::LATEST, &[HASWELL, SKYLAKE, ICE_LAKE, FAULTING]),
        ("zen2", Kernel::V6_12, &[HASWELL, SKYLAKE, ICE_LAKE, ZEN_2]),
    ];
    for (model, kernel, sets) in modern {
        let mut checks = checks![
            compiled_c_matches_the_host,
            openssl_gives_the_hosts_bytes,
            glibc_picks_avx2,
            signals_and_ptrace_keep_ymm,
        ];
        checks.push(Check::new("linux_finds_the_set", |guest| {
            require_v3()?;
            linux_finds(guest, sets)
        }));
        checks.push(Check::new("cpuid_faults_if_offered", |guest| {
            require_v3()?;
            cpuid_faults(guest, sets.contains(&FAULTING))
        }));
        let setup = Setup::soft(kernel).options(&format!("--cpu {model}"));
        suite.boot(&format!("isa/{model}"), setup, checks);
    }
    let old = || {
        vec![
            Check::new("linux_finds_no_more", |guest| linux_finds(guest, &[])),
            Check::new("cpuid_cannot_fault", |guest| cpuid_faults(guest, false)),
        ]
    };
    let setup = Setup::soft(Kernel::V6_12);
    suite.boot("isa/nehalem", setup.clone().options("--cpu nehalem"), old());
    suite.boot("isa/v2", setup.options("--isa v2"), [old(), checks![cpuid_is_frozen]].concat());
    suite.test("isa/random_numbers_follow_the_seed", random_numbers_follow_the_seed);
    suite.test("isa/an_old_host_gives_v2", an_old_host_gives_v2);
}

/// On any other host, guests have x86-64-v2.
pub fn require_v3() -> Result {
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        return Ok(());
    }
    skip_for_hardware("this host is below x86-64-v3")
}

fn linux_finds(guest: &mut Guest, sets: &[&str]) -> Result {
    let [flags, log] = guest.run_all(["grep ^flags /proc/cpuinfo", "dmesg"].map(String::from))?;
    let (flags, log) = (flags.stdout(), log.stdout());
    for set in ALL {
        for flag in set.split(' ') {
            let found = flags.split_whitespace().any(|word| word == flag);
            assert_eq!(found, sets.contains(&set), "{flag}");
        }
    }
    assert_eq!(log.contains("xstate features 0x7, context size is 832 bytes"), !sets.is_empty());
    assert!(!log.contains("Call Trace") && !log.contains("unchecked MSR"));
    Ok(())
}

fn cpuid_faults(guest: &mut Guest, is_offered: bool) -> Result {
    let program = guest.program("extensions.c", "")?;
    let fault = format!("fault at {}\n", program.symbol("the_cpuid")?);
    let expected = if is_offered { &fault } else { "No such device\n" };
    assert_eq!(guest.run(format!("{program} cpuid"))?.stdout(), expected);
    Ok(())
}

fn compiled_c_matches_the_host(guest: &mut Guest) -> Result {
    const FLAGS: &str = "-O3 -march=x86-64-v3 -nostdlib -ffreestanding -fno-stack-protector";
    require_v3()?;
    let programs = [guest.program("v3.c", FLAGS)?, guest.program("mixed.c", FLAGS)?];
    let counted = |program| format!("perf stat -x, -e instructions:u,branches:u {program}");
    // perf loses the status of a program that has ended before it waits.
    let commands = programs.iter().flat_map(|program| [program.to_string(), counted(program)]);
    let outputs = guest.run_each(commands.collect())?;
    for (program, [alone, stat]) in programs.iter().zip(outputs.as_chunks().0) {
        let trace = Trace::of(program)?;
        assert_eq!(alone.status, trace.exit_status);
        assert!(stat.stdout == run(&mut program.command())?.stdout, "{program} gives other bytes");
        assert_eq!(stat.count("instructions:u")?, trace.instructions.len() as u64);
        assert_eq!(stat.count("branches:u")?, trace.branches().count() as u64);
    }
    Ok(())
}

fn openssl_gives_the_hosts_bytes(guest: &mut Guest) -> Result {
    /// PCLMULQDQ, MOVBE, AES and AVX, in OPENSSL_ia32cap.
    const FOR_GCM: u64 = 1 << 33 | 1 << 54 | 1 << 57 | 1 << 60;
    require_v3()?;
    if !Path::new("/usr/include/openssl/evp.h").exists() {
        return skip("libssl-dev is not installed");
    }
    let program = guest.program("openssl.c", "-lcrypto")?;
    let (ours, hosts) = (guest.run(program.to_string())?, run(&mut program.command())?.success()?);
    let (ours, hosts) = (ours.stdout(), hosts.stdout());
    let found = ours.split("0x").nth(1).and_then(|rest| rest.split(':').next()).unwrap_or_default();
    assert_eq!(u64::from_str_radix(found, 16)? & FOR_GCM, FOR_GCM);
    assert_eq!(Vec::from_iter(ours.lines().skip(1)), Vec::from_iter(hosts.lines().skip(1)));
    Ok(())
}

/// The place of a fault shows which routine ran. Its first load is near its start.
fn glibc_picks_avx2(guest: &mut Guest) -> Result {
    require_v3()?;
    let program = guest.program("extensions.c", "")?;
    let fault = guest.run(format!("{program} strlen"))?.number("fault at")?;
    let routine = program.symbol("__strlen_avx2")?;
    assert!((routine..routine + 64).contains(&fault));
    Ok(())
}

fn signals_and_ptrace_keep_ymm(guest: &mut Guest) -> Result {
    require_v3()?;
    let program = guest.program("extensions.c", "")?;
    let output = guest.run(format!("{program} signal && {program} ptrace"))?;
    assert_eq!(output.stdout(), "seen 1 kept 1\n".repeat(2));
    Ok(())
}

/// Stored baselines depend on these answers, which are those of vmm 0.1.0.
fn cpuid_is_frozen(guest: &mut Guest) -> Result {
    let expected = fs::read_to_string(files::in_repository("guest-tests/programs/cpuid-v2.txt"))?;
    let program = guest.program("cpuid.c", "")?;
    assert_eq!(guest.run(program.to_string())?.stdout(), expected);
    Ok(())
}

/// A warm start goes on with the stream, and with XCR0 as the boot left it.
fn random_numbers_follow_the_seed() -> Result {
    require_v3()?;
    let (program, cache) = (Program::build("extensions.c", "")?, files::new_folder()?);
    let draw = |seed, boot_cache| {
        let vmm = Vmm::linux(Kernel::V6_12)?.args(["--stats=json", "--seed", seed]);
        let vmm = vmm.file("--boot-cache", &cache).file("--with", &program.0);
        let script = format!("{program} random && {program} signal");
        let output = vmm.file("--", Program::busybox()?.0).args(["sh", "-c", &script]).run()?;
        assert_eq!(output.statistics()?["boot_cache"] == "hit", boot_cache == "warm");
        assert!(output.stdout().ends_with("seen 1 kept 1\n"), "{output}");
        Ok::<_, guest_tests::Stop>(output.success()?.stdout())
    };
    let first = draw("1", "cold")?;
    assert_eq!(draw("1", "warm")?, first);
    assert_ne!(draw("2", "cold")?, first);
    Ok(())
}

/// The old host is a guest with `--isa v2`.
fn an_old_host_gives_v2() -> Result {
    let (vmm, kernel) = (files::vmm()?, files::bare_kernel("engines")?);
    let inner = Vmm::new(Engine::Soft).file("--kernel", &kernel);
    let inner = inner.options("--memory 16M --no-sandbox --append moves/upper_halves");
    let outer = Vmm::linux(Kernel::V6_12)?.options("--isa v2").file("--with", kernel);
    let output = outer.file("--", vmm).args(inner.arguments).run()?.success()?;
    assert!(output.stdout().contains("the processor has no AVX"), "{output}");
    let said = output.stderr();
    assert!(said.lines().count() == 1 && said.contains("below x86-64-v3"), "{output}");
    Ok(())
}
