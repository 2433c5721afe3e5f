//! The PMU self-test.
#![no_std]
#![no_main]

use bare as _;
