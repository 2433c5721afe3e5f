//! The processor's system behaviour. Expected values are those of Intel's and AMD's manuals.
#![no_std]
#![no_main]

mod exceptions;

bare::suite! {
    title: "System behaviour of the processor",
    before_each: || (),
    groups: [exceptions],
}
