//! What the targets share.

mod number;
mod script;
mod site;

pub use number::Number;
pub use script::Script;
pub use site::{Path, SECRET, Site};
