//! Builds each folder under `bare/` into a Multiboot kernel, on the firmware's runtime.

#[path = "../firmware/build/compiler.rs"]
mod compiler;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=bare");
    let compiler = compiler::Compiler::new("../firmware/guest");
    compiler.bare_metal_runtime();
    for folder in std::fs::read_dir("bare")? {
        compiler.bare_metal_program(&folder?.path().to_string_lossy());
    }
    Ok(())
}
