//! A virtual machine monitor whose guest gets a whole x86 PMU on any host.

mod command;
mod devices;
mod host;
mod layout;
mod outcome;

fn main() {}
