//! Vector and cryptographic code on the software CPU, beside the host.

use std::process::Command;

use guest_tests::{Program, Result, Vmm, skip};

use crate::measure::{Bench, Target};
use crate::real::guest_and_host_seconds;
use crate::workloads::KERNEL;

/// Hides AVX-512, VAES and VPCLMULQDQ from the host's OpenSSL, so that it runs the guest's code.
const WITHOUT_WIDE_AES: &str = ":~0x60000010000";

pub fn beside_the_host(bench: &Bench) -> Result {
    if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("aes")) {
        return skip("the host lacks AVX2 or AES");
    }
    for (name, source, flags, rounds) in [
        ("AVX2 matrix product", "matrix.c", "-O3 -march=x86-64-v3", 8_000),
        ("OpenSSL's AES-GCM", "aes_gcm.c", "-lcrypto", 400_000),
    ] {
        let program = Program::build(source, flags)?;
        let in_guest = |rounds: u32| {
            let vmm = Vmm::linux(KERNEL)?.options("--boot-cache off").file("--", &program.0);
            vmm.args([rounds.to_string()]).command()
        };
        let on_host = |rounds: u32| -> Command {
            let mut command = program.command();
            command.env("OPENSSL_ia32cap", WITHOUT_WIDE_AES).arg(rounds.to_string());
            command
        };
        let ratio = bench.compare(|| {
            let guest = [in_guest(rounds)?, in_guest(0)?];
            guest_and_host_seconds(name, guest, [on_host(rounds), on_host(0)])
        })?;
        ratio.report(name, "host", Target::AtMost(3.0));
    }
    Ok(())
}
