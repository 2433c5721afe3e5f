//! What the targets share. vmm is a program with no library, so its modules are compiled here
//! again, under the names by which they know each other.

#[path = "../../vmm/src/boot/mod.rs"]
pub mod boot;
#[path = "../../vmm/src/command/mod.rs"]
pub mod command;
#[path = "../../vmm/src/devices/mod.rs"]
pub mod devices;
#[path = "../../vmm/src/fuse/mod.rs"]
pub mod fuse;
#[path = "../../vmm/src/host/mod.rs"]
pub mod host;
#[path = "../../vmm/src/layout.rs"]
pub mod layout;
#[path = "../../vmm/src/memory.rs"]
pub mod memory;
#[path = "../../vmm/src/outcome.rs"]
pub mod outcome;

mod number;
mod script;
mod site;

pub use number::Number;
pub use script::Script;
pub use site::{Path, SECRET, Site};
