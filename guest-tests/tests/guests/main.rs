//! Every test that runs in a guest. Each module adds its own to the suite.

mod boot;
mod command;
mod cpu;
mod engines;
mod gdb;
mod machine;
mod misbehaving;
mod oracle;
mod perf;
mod records;
mod research;
mod sandbox;
mod self_test;
mod translator;

fn main() -> std::process::ExitCode {
    guest_tests::Suite::main(|suite| {
        boot::register(suite);
        cpu::register(suite);
        command::register(suite);
        engines::register(suite);
        gdb::register(suite);
        machine::register(suite);
        misbehaving::register(suite);
        oracle::register(suite);
        perf::register(suite);
        records::register(suite);
        research::register(suite);
        sandbox::register(suite);
        self_test::register(suite);
        translator::register(suite);
    })
}
