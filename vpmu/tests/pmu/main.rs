//! Tests of the PMU through its public interface. They spell out MSR numbers and encodings from
//! the manuals, and share no constant with the code under test.

mod activity;
mod arch_lbr;
mod arithmetic;
mod bts;
mod counting;
mod decoding;
mod events;
mod ibs;
mod lbr;
mod modelled;
mod pair;
mod pebs;
mod property;
mod reference;
mod registers;
mod rig;
mod skid;
mod trace;
mod trials;
