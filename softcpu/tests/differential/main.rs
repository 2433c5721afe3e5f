//! Runs every user instruction form on the host's processor and on softcpu, with seeded operands,
//! and compares registers, memory and faults.
//!
//! Every host gets the same cases, and skips those of an extension that it lacks. [`forms`]
//! names the forms that cannot be compared, and [`undefined`] and [`faults`] hold what a processor may choose.
//!
//! `DIFFERENTIAL_SEED` picks other cases, and `DIFFERENTIAL_SCALE` multiplies their number.

mod aim;
mod avx;
mod bench;
mod case;
mod counts;
mod encode;
mod faults;
mod forms;
mod generate;
mod host;
mod layout;
mod manual;
mod masked;
mod simd;
mod soft;
mod transfer;
mod undefined;
mod values;
mod watchdog;
mod x87;
mod xsave;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{LazyLock, Mutex, PoisonError};

use iced_x86::{Code, MemorySize};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use x86::Features;

use crate::bench::Bench;
use crate::case::Case;
use crate::forms::Family;
use crate::host::Host;
use crate::values::Values;

static HOST: LazyLock<Mutex<Host>> = LazyLock::new(|| Mutex::new(Host::new()));

/// Tests that need softcpu to offer the features, if any are given.
macro_rules! trials {
    ($needs:expr; $($test:path),*) => {
        vec![$(Trial::ignorable_test(stringify!($test), || {
            Ok(skip_without($needs, soft::features()).unwrap_or_else(|| {
                $test();
                Completion::Completed
            }))
        })),*]
    };
}

fn skip_without(needed: Features, present: Features) -> Option<Completion> {
    let missing = needed.without(present).iter().next().is_some();
    let lacking = needed.without(*host::FEATURES);
    missing
        .then(|| Completion::ignored_with(format!("missing hardware: the host lacks {lacking:?}")))
}

fn main() -> ExitCode {
    let mut trials = trials![Features::default();
        counts::each_kind_of_instruction_counts_as_described,
        counts::an_instruction_that_faults_counts_as_nothing,
        manual::forms_that_are_not_compared_run_or_need_privilege,
        manual::a_non_canonical_stack_is_ss_beside_a_memory_operand,
        x87::manual::forms_obey_cr0,
        x87::manual::an_unmasked_exception_is_raised_by_the_next_wait,
        x87::manual::a_masked_exception_records_only_the_instruction_pointer,
        x87::manual::real_mode_environments_hold_linear_addresses,
        manual::a_nested_enter_that_faults_copies_its_links_once,
        manual::a_far_return_releases_up_to_64_kib,
        manual::an_unfinished_comparison_of_strings_keeps_the_flags,
        manual::bound_reads_both_bounds_first,
        manual::a_missing_extension_is_reported_by_name,
        manual::lzcnt_is_noticed_though_it_runs_as_bsr,
        a_case_that_never_ends_on_the_host_fails,
        manual::vector_forms_obey_cr0_and_cr4,
        manual::an_unmasked_exception_is_ud_without_osxmmexcpt
    ];
    trials.extend(trials![Features::V3;
        counts::each_kind_of_extension_counts_as_described,
        avx::vex_forms_obey_cr0_cr4_and_xcr0,
        avx::a_gather_goes_on_from_its_fault_and_counts_once,
        avx::only_selected_elements_fault_and_none_for_alignment,
        avx::only_selected_elements_hit_watchpoints,
        avx::a_watchpoint_in_a_gather_traps_before_a_later_fault,
        avx::sha_needs_an_aligned_operand,
        avx::a_narrowing_whose_store_faults_raises_no_flag,
        avx::a_denormal_that_underflows_to_half_precision_is_inexact
    ]);
    for bitness in [64, 32, 16] {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for code in forms::implemented(bitness).filter(|&code| forms::is_comparable(code, bitness))
        {
            groups.entry(forms::group(code)).or_default().push(code);
        }
        for (group, forms) in groups {
            let name = format!("{group}_forms_match_the_host_in_{bitness}_bit_code");
            trials.push(Trial::ignorable_test(name, move || compare_forms(&forms, bitness)));
        }
    }
    // The host and the translator take turns to handle SIGFPE.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn a_case_that_never_ends_on_the_host_fails() {
    const JUMP_TO_ITSELF: [u8; 2] = [0xEB, 0xFE];
    let mut host = HOST.lock().unwrap_or_else(PoisonError::into_inner);
    let problem = host.run(&Case::of_bytes(&JUMP_TO_ITSELF)).err().expect("it cannot end");
    assert!(problem.contains("did not end"), "{problem}");
    assert!(host.run(&Case::of_bytes(&[0x90])).is_ok(), "the next case runs");
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a setting is a number"))
}

/// Floating-point forms have the most corners, and 64-bit mode the most users.
fn cases(code: Code, bitness: u32) -> u64 {
    let element = code.op_code().memory_size().element_type();
    let floating = forms::family(code) == Family::X87
        || matches!(element, MemorySize::Float32 | MemorySize::Float64);
    let cases = if bitness == 64 { 400 } else { 80 } * if floating { 3 } else { 1 };
    // These share their operations with the SSE forms, or with one another.
    let shared = forms::is_vex(code) && forms::family(code) == Family::Vector;
    let cases = if shared { cases / 2 } else { cases };
    cases * setting("DIFFERENTIAL_SCALE").unwrap_or(1)
}

/// Reports the first case that fails for each form. They all need the same features. If the host
/// lacks those and softcpu does not, its ways of running are still compared with one another.
fn compare_forms(forms: &[Code], bitness: u32) -> Result<Completion, Failed> {
    let needed = forms::extensions(forms[0]);
    if needed.without(soft::features()) != Features::default() {
        return Ok(skip_without(Features::V3, soft::features()).expect("it offers all or none"));
    }
    let skipped = skip_without(needed, *host::FEATURES);
    let mut host = HOST.lock().unwrap_or_else(PoisonError::into_inner);
    let mut bench = Bench::new(skipped.is_none().then_some(&mut host));
    let seed = setting("DIFFERENTIAL_SEED").unwrap_or(0);
    let (mut compared, mut translated) = (0, 0);
    let failures: Vec<_> = forms
        .iter()
        .filter_map(|&code| {
            let mut values = Values::new(seed << 32 | u64::from(bitness) << 16 | code as u64);
            let before = bench.translated();
            let failure = (0..cases(code, bitness)).find_map(|_| {
                let Some(case) = generate::generate(code, bitness, &mut values) else {
                    return Some("no case could be made\n".into());
                };
                bench.compare(&case).err().map(|problem| format!("{case}{problem}"))
            });
            compared += 1;
            translated += u32::from(bench.translated() > before);
            Some(format!("{code:?}: {}", failure?))
        })
        .collect();
    match failures.len() {
        0 if bitness == 64 && skipped.is_none() && translated < compared * 3 / 4 => {
            Err(format!("only {translated} of {compared} forms ran in translated code").into())
        }
        0 => Ok(skipped.unwrap_or(Completion::Completed)),
        count => Err(format!("{count} forms fail\n{}", failures.concat()).into()),
    }
}
