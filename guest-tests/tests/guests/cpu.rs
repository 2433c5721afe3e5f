//! The processor's system behaviour, from bare metal.

use guest_tests::Suite;

pub fn register(suite: &mut Suite) {
    suite.bare_metal("cpu", Some("cpu"), "--cpus 4");
}
