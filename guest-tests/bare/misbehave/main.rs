//! A guest that does its worst. Its one argument names how; the host judges what vmm makes of it.
#![no_std]
#![no_main]

mod debug_store;
mod endless;
mod probing;

use bare::{cpu, println, snippet};

/// Each prints "begun" first. One that returns ends the machine with status 0.
const MISDEEDS: &[(&str, fn())] = &[
    ("triple_fault", triple_fault),
    ("code_from_nowhere", probing::code_from_nowhere),
    ("page_tables_in_a_device", probing::page_tables_in_a_device),
    ("every_port", probing::every_port),
    ("device_memory", probing::device_memory),
    ("every_pmu_register", probing::every_pmu_register),
    ("every_event", probing::every_event),
    ("debug_store_anywhere", debug_store::anywhere),
    ("debug_store_over_page_tables", debug_store::over_page_tables),
    ("halt", endless::halt),
    ("spin", endless::spin),
    ("rep", endless::rep),
    ("exceptions", endless::exceptions),
    ("nmis", endless::nmis),
    ("timer", endless::timer),
    ("console_flood", endless::console_flood),
    ("new_code", endless::new_code),
];

#[unsafe(no_mangle)]
fn bare_main() -> ! {
    let wanted = bare::arguments().next();
    let misdeed = MISDEEDS.iter().find(|(name, _)| Some(*name) == wanted);
    let (_, misdeed) = misdeed.expect("no such misdeed");
    println!("begun");
    misdeed();
    bare::exit(0)
}

fn triple_fault() {
    cpu::set_idt(cpu::TablePointer::default());
    snippet!("ud2").run();
}
