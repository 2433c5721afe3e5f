//! Builds the images that `src/lib.rs` exports.

mod compiler;

use compiler::Compiler;

fn main() {
    let compiler = Compiler::new("guest");
    compiler.bare_metal_runtime();
    compiler.bare_metal_program("guest/self_test");
    println!("cargo::rerun-if-changed=src");
    compiler.bare_metal_program("guest/trial");
    compiler::run(&mut compiler.program("guest/init"));
}
