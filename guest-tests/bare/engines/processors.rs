//! Several processors, which all move when one must.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bare::interrupts::{self, Frame};
use bare::pmu::Pmu;
use bare::{Hex, apic, cpu, expect, skip, smp, snippet};

use crate::{on_the_software_cpu, return_to_kvm, tsc};

bare::tests![
    one_moves_while_another_reads_its_counter,
    a_halted_one_wakes_after_a_move,
    they_share_one_clock
];

const ONE_PROCESSOR: &str = "needs --cpus 2";

fn one_moves_while_another_reads_its_counter() {
    if smp::processor_count() < 2 {
        return skip(ONE_PROCESSOR);
    }
    let (stop, reads, wrong) = (AtomicBool::new(false), AtomicU64::new(0), AtomicU64::new(0));
    let reader = || {
        Pmu::detect().preset(0, 222);
        while !stop.load(SeqCst) {
            wrong.fetch_add((snippet!("rdpmc").run().edx_eax() != Ok(Hex(222))).into(), SeqCst);
            reads.fetch_add(1, SeqCst);
        }
    };
    let more_reads = || {
        let enough = reads.load(SeqCst) + 50;
        smp::spin_until(|| reads.load(SeqCst) >= enough);
    };
    Pmu::detect().preset(0, 111);
    smp::run_on(1, reader, || {
        more_reads();
        // A real #GP lifts the catch for one step.
        for _ in 0..20 {
            bare::try_read_msr(u32::MAX).ok();
        }
        on_the_software_cpu(more_reads);
        stop.store(true, SeqCst);
    });
    expect("wrong reads on the other processor", 0, wrong.into_inner());
    expect("this one's counter", Ok(Hex(111)), snippet!("rdpmc").run().edx_eax());
}

fn a_halted_one_wakes_after_a_move() {
    const VECTOR: u8 = 0x42;
    if smp::processor_count() < 2 {
        return skip(ONE_PROCESSOR);
    }
    let wakes = AtomicU64::new(0);
    let sleeper = || {
        for _ in 0..2 {
            cpu::wait_for_interrupt();
            wakes.fetch_add(1, SeqCst);
        }
    };
    let wake = |so_far| {
        expect("wakes before the IPI", so_far, wakes.load(SeqCst));
        apic::send(1, VECTOR.into());
        smp::spin_until(|| wakes.load(SeqCst) > so_far);
    };
    interrupts::with_handler(
        VECTOR,
        |_: &mut Frame| apic::end_of_interrupt(),
        || {
            smp::run_on(1, sleeper, || {
                return_to_kvm();
                on_the_software_cpu(|| wake(0));
                return_to_kvm();
                wake(1);
            });
        },
    );
}

fn they_share_one_clock() {
    const TURNS: u64 = 40;
    if smp::processor_count() < 2 {
        return skip(ONE_PROCESSOR);
    }
    let (turn, last, backwards) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
    let take_turn = |number: u64| {
        smp::spin_until(|| turn.load(SeqCst) == number);
        // SAFETY: the fence only keeps RDTSC from running early.
        unsafe { core::arch::x86_64::_mm_lfence() };
        let now = tsc();
        backwards.fetch_add((last.swap(now, SeqCst) > now).into(), SeqCst);
        turn.store(number + 1, SeqCst);
    };
    smp::run_on(
        1,
        || (1..TURNS).step_by(2).for_each(take_turn),
        || {
            (0..TURNS / 2).step_by(2).for_each(take_turn);
            on_the_software_cpu(|| (TURNS / 2..TURNS).step_by(2).for_each(take_turn));
        },
    );
    expect("times that the TSC went back", 0, backwards.into_inner());
}
