//! Every test that runs in a guest. Each module adds its own to the suite.

mod boot;
mod boot_cache;
mod command;
mod cpu;
mod diagnosis;
mod disks;
mod engines;
mod gdb;
mod host;
mod hypervisor;
mod isa;
mod machine;
mod misbehaving;
mod oracle;
mod perf;
mod records;
mod research;
mod sandbox;
mod self_test;
mod shares;
mod stat;
mod time;
mod timing;
mod translator;

fn main() -> std::process::ExitCode {
    guest_tests::Suite::main(|suite| {
        boot::register(suite);
        boot_cache::register(suite);
        cpu::register(suite);
        command::register(suite);
        disks::register(suite);
        diagnosis::register(suite);
        engines::register(suite);
        gdb::register(suite);
        host::register(suite);
        hypervisor::register(suite);
        isa::register(suite);
        machine::register(suite);
        misbehaving::register(suite);
        oracle::register(suite);
        perf::register(suite);
        records::register(suite);
        research::register(suite);
        sandbox::register(suite);
        self_test::register(suite);
        shares::register(suite);
        stat::register(suite);
        time::register(suite);
        timing::register(suite);
        translator::register(suite);
    })
}
