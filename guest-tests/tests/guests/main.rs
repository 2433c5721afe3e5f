//! Every test that runs in a guest. Each module adds its own to the suite.

mod cpu;
mod oracle;
mod self_test;

fn main() -> std::process::ExitCode {
    guest_tests::Suite::main(|suite| {
        cpu::register(suite);
        oracle::register(suite);
        self_test::register(suite);
    })
}
