//! The oracle itself, against a program whose counts follow from its text.

use guest_tests::oracle::Trace;
use guest_tests::{Program, Result, Suite};

pub fn register(suite: &mut Suite) {
    suite.test("oracle/agrees_with_the_text_of_a_loop", agrees_with_the_text_of_a_loop);
}

fn agrees_with_the_text_of_a_loop() -> Result {
    const N: usize = 1000;
    let program = Program::build("loop.S", &format!("-DN={N}"))?;
    let trace = Trace::of(&program)?;
    assert_eq!(trace.instructions.len(), 6 * N + 4);
    assert_eq!(trace.branches().count(), 3 * N + 1);
    let taken = trace.taken_branches();
    assert_eq!(taken.len(), 3 * N - 1);
    assert_eq!(taken[0], (program.symbol("body")?, program.symbol("leaf")?));
    Ok(())
}
