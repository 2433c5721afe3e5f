//! Privileged instructions, and the names of the processor's control bits.

use core::arch::asm;

pub const IA32_EFER: u32 = 0xC000_0080;
pub const IA32_STAR: u32 = 0xC000_0081;
pub const IA32_LSTAR: u32 = 0xC000_0082;
pub const IA32_FMASK: u32 = 0xC000_0084;

pub const CR4_PCE: u64 = 1 << 8;

pub const RFLAGS_FIXED: u64 = 1 << 1;
pub const RFLAGS_TF: u64 = 1 << 8;
pub const RFLAGS_IF: u64 = 1 << 9;
pub const RFLAGS_RF: u64 = 1 << 16;

/// Runs assembly whose effects lie outside Rust's view of the program.
macro_rules! privileged {
    ($($argument:tt)*) => {
        // SAFETY: each use names the registers that it writes, and leaves the stack alone.
        unsafe { asm!($($argument)*, options(nostack)) }
    };
}

macro_rules! system_registers {
    ($($register:ident $setter:ident),*) => {$(
        pub fn $register() -> u64 {
            let value;
            privileged!(concat!("mov {}, ", stringify!($register)), out(reg) value);
            value
        }

        pub fn $setter(value: u64) {
            privileged!(concat!("mov ", stringify!($register), ", {}"), in(reg) value);
        }
    )*};
}

system_registers!(cr0 set_cr0, cr2 set_cr2, cr3 set_cr3, cr4 set_cr4, cr8 set_cr8);
system_registers!(dr0 set_dr0, dr1 set_dr1, dr2 set_dr2, dr3 set_dr3, dr6 set_dr6, dr7 set_dr7);

pub fn read_msr(msr: u32) -> u64 {
    let (low, high): (u64, u64);
    privileged!("rdmsr", in("ecx") msr, out("rax") low, out("rdx") high);
    high << 32 | low
}

pub fn write_msr(msr: u32, value: u64) {
    privileged!("wrmsr", in("ecx") msr, in("eax") value as u32, in("edx") (value >> 32) as u32);
}

pub fn read_port(port: u16) -> u8 {
    let value;
    privileged!("in al, dx", in("dx") port, out("al") value);
    value
}

pub fn write_port(port: u16, value: u8) {
    privileged!("out dx, al", in("dx") port, in("al") value);
}

pub fn write_port_16(port: u16, value: u16) {
    privileged!("out dx, ax", in("dx") port, in("ax") value);
}

pub fn write_port_32(port: u16, value: u32) {
    privileged!("out dx, eax", in("dx") port, in("eax") value);
}

pub fn invlpg(address: u64) {
    privileged!("invlpg [{}]", in(reg) address);
}

/// Halts until an interrupt has been handled. Elsewhere, Rust code runs with interrupts off.
pub fn wait_for_interrupt() {
    privileged!("sti", "hlt", "cli");
}

/// The operand of LGDT, LIDT, SGDT and SIDT.
#[repr(C, packed)]
#[derive(Clone, Copy, Default)]
pub struct TablePointer {
    pub limit: u16,
    pub base: u64,
}

pub fn gdt() -> TablePointer {
    let mut table = TablePointer::default();
    privileged!("sgdt [{}]", in(reg) &raw mut table);
    table
}

pub fn set_gdt(table: TablePointer) {
    privileged!("lgdt [{}]", in(reg) &raw const table);
}

pub fn set_idt(table: TablePointer) {
    privileged!("lidt [{}]", in(reg) &raw const table);
}

pub fn set_task_register(selector: u16) {
    privileged!("ltr {:x}", in(reg) selector);
}
