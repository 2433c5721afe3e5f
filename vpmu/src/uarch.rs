//! The small models behind the cache, TLB and misprediction events.
//!
//! Each logical processor has its own. They see traced branches and accesses only while some
//! event needs them, take no memory until then, and never affect the cycle count. vmm's timing
//! model takes their place while it runs, and is built on their caches.

mod cache;
mod data;
mod fetch;
mod predictor;

pub use cache::{Cache, LINE_SHIFT, PAGE_SHIFT, Tlb, Translation};
pub use data::{DataSide, Level, Served, latency};
pub use fetch::FetchSide;
pub use predictor::Predictor;
