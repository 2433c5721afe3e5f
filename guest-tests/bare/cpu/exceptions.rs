//! Which exception an instruction raises, and the state that its handler sees.

use bare::interrupts::DIVIDE_ERROR;
use bare::{Ending, expect, snippet};

bare::tests![divide_error];

fn divide_error() {
    expect("DIV by zero", Ending::vector(DIVIDE_ERROR), snippet!("div ecx").run().ending());
}
