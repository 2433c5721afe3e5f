//! The small models behind the cache, TLB and misprediction events.
//!
//! Each logical processor has its own. They see traced branches and accesses only while some
//! event needs them, take no memory until then, and never affect the cycle count.

mod cache;
mod data;
mod fetch;
mod predictor;

pub use cache::Cache;
pub use data::{DataSide, Level, Served};
pub use fetch::FetchSide;
pub use predictor::Predictor;
