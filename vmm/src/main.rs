//! A virtual machine monitor whose guest gets a whole x86 PMU on any host.

mod host;
mod outcome;

fn main() {}
