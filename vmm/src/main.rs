//! The program vmm.

#[global_allocator]
static ALLOCATOR: vmm::Allocator = vmm::Allocator;

fn main() -> std::process::ExitCode {
    vmm::main()
}
