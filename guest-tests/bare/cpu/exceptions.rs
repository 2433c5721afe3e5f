//! Which exception an instruction raises, and that it then has no other effect.

use bare::cpu::{self, IA32_EFER, IA32_LSTAR};
use bare::interrupts::*;
use bare::segments::{self, KERNEL_DATA, SPARE};
use bare::{Ending, Hex, Mode, Snippet, expect, memory, snippet, try_write_msr};

use crate::{HOT, NON_CANONICAL, expect_fault, with_cr0_flipped};

bare::tests![
    divide_error,
    invalid_opcode,
    instruction_length,
    privileged_instructions,
    non_canonical_addresses,
    aligned_operands,
    alignment_check,
    segment_loads,
    control_registers,
    device_not_available,
    floating_point_errors,
    a_fault_deep_in_a_loop,
];

const GP: Ending = Ending::GENERAL_PROTECTION;

fn divide_error() {
    let fault = Ending::vector(DIVIDE_ERROR);
    expect_fault("DIV by zero", fault, snippet!("div ecx"));
    expect_fault("DIV too large", fault, snippet!("div rcx").with(|r| (r.rdx, r.rcx) = (7, 7)));
    expect_fault("8-bit DIV", fault, snippet!("div cl").with(|r| (r.rax, r.rcx) = (0x100, 1)));
    let least = snippet!("idiv rcx").with(|r| (r.rdx, r.rax, r.rcx) = (!0, 1 << 63, !0));
    expect_fault("IDIV of the least number by -1", fault, least);
}

fn invalid_opcode() {
    for (label, code) in [
        ("UD2", snippet!("ud2")),
        ("LOCK NOP", snippet!(".byte 0xF0, 0x90")),
        ("LOCK ADD to a register", snippet!(".byte 0xF0, 0x01, 0xC0")),
        ("PUSH ES in 64-bit mode", snippet!(".byte 0x06")),
        ("AAA in 64-bit mode", snippet!(".byte 0x37")),
        ("MOV to CS", snippet!(".byte 0x8E, 0xC8")),
        ("MOV from CR1", snippet!(".byte 0x0F, 0x20, 0xC8")),
        ("AVX without CR4.OSXSAVE", snippet!("vpxor xmm0, xmm0, xmm0")),
    ] {
        expect_fault(label, Ending::INVALID_OPCODE, code);
    }
}

fn instruction_length() {
    expect("15 bytes", Ending::Finished, snippet!(".fill 14, 1, 0x66", "nop").run().ending());
    expect_fault("16 bytes", GP, snippet!(".fill 15, 1, 0x66", "nop"));
}

fn privileged_instructions() {
    macro_rules! labelled {
        ($($line:literal),*) => { [$(($line, snippet!($line))),*] };
    }
    for (label, code) in labelled!(
        "hlt",
        "cli",
        "sti",
        "in al, 0x80",
        "out 0x80, al",
        "mov rax, cr0",
        "mov cr3, rax",
        "mov rax, dr7",
        "lgdt [rsp]",
        "lidt [rsp]",
        "ltr ax",
        "invlpg [rsp]",
        "wrmsr",
        "swapgs",
        "clts",
        "wbinvd",
        "sysretq"
    ) {
        expect_fault(label, GP, code.mode(Mode::User).with(|r| r.rflags |= cpu::RFLAGS_IF));
    }
}

fn non_canonical_addresses() {
    let stack_fault = Ending::vector(STACK_FAULT);
    let bad = |code: Snippet| code.with(|r| (r.rdi, r.rbp) = (NON_CANONICAL, NON_CANONICAL));
    expect_fault("a load", GP, bad(snippet!("mov rax, [rdi]")));
    expect_fault("a store", GP, bad(snippet!("mov [rdi], rax")));
    expect_fault("a load through RBP", stack_fault, bad(snippet!("mov rax, [rbp]")));
    expect_fault("PUSH", stack_fault, snippet!("push rax").with(|r| r.rsp = NON_CANONICAL + 8));
    expect_fault("JMP", GP, bad(snippet!("jmp rdi")));
    expect_fault("CALL", GP, bad(snippet!("call rdi")));
    let ret = snippet!("ret").with(|r| r.rsp -= 8);
    memory::write(ret.rsp, NON_CANONICAL);
    expect_fault("RET", GP, ret);
    expect("a prefetch", Ending::Finished, bad(snippet!("prefetcht0 [rdi]")).run().ending());
}

fn aligned_operands() {
    let address = memory::reserve(1) + 8;
    for (label, code) in [
        ("MOVAPS", snippet!("movaps xmm0, [rdi]")),
        ("PADDD", snippet!("paddd xmm0, [rdi]")),
        ("CMPXCHG16B", snippet!("cmpxchg16b [rdi]")),
        ("FXSAVE", snippet!("fxsave [rdi]")),
    ] {
        expect_fault(label, GP, code.with(|r| r.rdi = address));
    }
}

fn alignment_check() {
    const CR0_AM: u64 = 1 << 18;
    const RFLAGS_AC: u64 = 1 << 18;
    let page = memory::reserve(1);
    let load = |mode, offset| {
        let flags = RFLAGS_AC | cpu::RFLAGS_IF;
        snippet!("mov eax, [rdi]")
            .mode(mode)
            .with(|r| (r.rdi, r.rflags) = (page + offset, r.rflags | flags))
    };
    expect("without CR0.AM", Ending::Finished, load(Mode::User, 2).run().ending());
    with_cr0_flipped(CR0_AM, || {
        expect("aligned", Ending::Finished, load(Mode::User, 4).run().ending());
        expect("misaligned in ring 0", Ending::Finished, load(Mode::Kernel, 2).run().ending());
        expect_fault("misaligned in ring 3", Ending::vector(ALIGNMENT_CHECK), load(Mode::User, 2));
    });
}

fn segment_loads() {
    const ABSENT_DATA: u64 = 0x00CF_1200_0000_FFFF;
    const EXECUTE_ONLY: u64 = 0x00CF_9800_0000_FFFF;
    const UNTOUCHED_DATA: u64 = 0x00CF_9200_0000_FFFF;
    const ACCESSED: u64 = 1 << 40;
    let load_fs = |selector: u16| snippet!("mov fs, eax").with(|r| r.rax = selector.into());
    let load_ss = |selector: u16| snippet!("mov ss, eax").with(|r| r.rax = selector.into());
    let naming = |vector, selector: u16| Ending::with_code(vector, selector.into());

    expect_fault("past the GDT's limit", naming(GENERAL_PROTECTION, 0x1000), load_fs(0x1003));
    expect_fault("a TSS", naming(GENERAL_PROTECTION, segments::TSS), load_fs(segments::TSS));
    expect_fault(
        "RPL above DPL",
        naming(GENERAL_PROTECTION, KERNEL_DATA),
        load_fs(KERNEL_DATA | 3),
    );
    segments::set_spare(ABSENT_DATA);
    expect_fault("not present", naming(SEGMENT_NOT_PRESENT, SPARE), load_fs(SPARE));
    expect_fault("a stack that is not present", naming(STACK_FAULT, SPARE), load_ss(SPARE));
    segments::set_spare(EXECUTE_ONLY);
    expect_fault("execute-only code", naming(GENERAL_PROTECTION, SPARE), load_fs(SPARE));
    expect("a null stack in ring 0", Ending::Finished, load_ss(0).run().ending());
    expect("a null stack in ring 3", GP, load_ss(3).mode(Mode::User).run().ending());

    let descriptor = segments::set_spare(UNTOUCHED_DATA);
    load_fs(SPARE).finish();
    expect("the accessed bit", Hex(UNTOUCHED_DATA | ACCESSED), Hex(memory::read(descriptor)));
    load_fs(0).finish();
}

fn control_registers() {
    const CR0_PE: u64 = 1;
    const CR0_NW_AND_CD: u64 = 3 << 29;
    const CR0_NW: u64 = 1 << 29;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LME: u64 = 1 << 8;
    let (to_cr0, to_cr4) = (snippet!("mov cr0, rax"), snippet!("mov cr4, rax"));
    for (label, code, value) in [
        ("CR0.PG without PE", to_cr0, cpu::cr0() & !CR0_PE),
        ("CR0.NW without CD", to_cr0, cpu::cr0() & !CR0_NW_AND_CD | CR0_NW),
        ("CR0's upper half", to_cr0, cpu::cr0() | 1 << 32),
        ("CR3 past the address width", snippet!("mov cr3, rax"), cpu::cr3() | 1 << 52),
        ("long mode without CR4.PAE", to_cr4, cpu::cr4() & !CR4_PAE),
        ("a reserved bit of CR4", to_cr4, cpu::cr4() | 1 << 63),
        ("a reserved bit of CR8", snippet!("mov cr8, rax"), 0x10),
    ] {
        expect_fault(label, GP, code.with(|r| r.rax = value));
    }
    let efer = cpu::read_msr(IA32_EFER);
    expect("a reserved bit of EFER", GP, try_write_msr(IA32_EFER, efer | 1 << 63));
    expect("clearing EFER.LME with paging on", GP, try_write_msr(IA32_EFER, efer & !EFER_LME));
    expect("a non-canonical LSTAR", GP, try_write_msr(IA32_LSTAR, 1 << 62));
    expect("an MSR that does not exist", Err(GP), bare::try_read_msr(0x0BAD_0BAD));
}

fn device_not_available() {
    // The runtime clears CR0.TS at the next exception.
    macro_rules! with_ts {
        ($line:literal) => {
            ($line, snippet!("mov rax, cr0", "or al, 8", "mov cr0, rax", $line))
        };
    }
    for (label, code) in [
        with_ts!("fnop"),
        with_ts!("fwait"),
        with_ts!("pxor mm0, mm0"),
        with_ts!("movaps xmm0, xmm1"),
    ] {
        expect(label, Ending::vector(DEVICE_NOT_AVAILABLE), code.run().ending());
    }
}

fn floating_point_errors() {
    const MXCSR_DEFAULT: u64 = 0x1F80;
    const MXCSR_ZM: u64 = 1 << 9;
    const MXCSR_ZE: u64 = 1 << 2;
    const FCW_ZERO_DIVIDE_UNMASKED: u64 = 0x37B;
    let divide = snippet!(
        "push rax",
        "ldmxcsr [rsp]",
        "cvtsi2ss xmm0, eax",
        "xorps xmm1, xmm1",
        "divss xmm0, xmm1",
    );
    let swap_mxcsr =
        snippet!("push 0", "stmxcsr [rsp]", "push rax", "ldmxcsr [rsp]", "pop rax", "pop rax");
    let ending = divide.with(|r| r.rax = MXCSR_DEFAULT & !MXCSR_ZM).run().ending();
    let mxcsr = swap_mxcsr.with(|r| r.rax = MXCSR_DEFAULT).finish().rax;
    expect("an unmasked SSE exception", Ending::vector(SIMD_ERROR), ending);
    expect("its flag", Hex(MXCSR_DEFAULT & !MXCSR_ZM | MXCSR_ZE), Hex(mxcsr));

    let x87 =
        snippet!("fninit", "push rax", "fldcw [rsp]", "fld1", "fldz", "fdivp", "inc ebx", "fwait");
    let after = x87.with(|r| r.rax = FCW_ZERO_DIVIDE_UNMASKED).run();
    snippet!("fninit").finish();
    expect("an unmasked x87 exception", Ending::vector(X87_ERROR), after.ending());
    expect("it waits for FWAIT", Hex(after.end - 1), Hex(after.rip));
}

fn a_fault_deep_in_a_loop() {
    const CF_PF_AF_ZF_SF_OF: u64 = 0x8D5;
    const PF_AND_ZF: u64 = 0x44;
    let laps = snippet!(
        "2: add rbx, 3",
        "lea r15, [rip + 3f]",
        "xor edx, edx",
        "mov eax, 1000",
        "sub ecx, 1",
        "3: div ecx",
        "add rsi, 5",
        "jmp 2b",
    );
    let after = laps.with(|r| r.rcx = HOT).run();
    expect("the lap that divides by zero", Ending::vector(DIVIDE_ERROR), after.ending());
    expect("RIP", Hex(after.r15), Hex(after.rip));
    expect("a register written before the fault", 3 * HOT, after.rbx);
    expect("a register written after it", 5 * (HOT - 1), after.rsi);
    expect("the flags of the SUB", Hex(PF_AND_ZF), Hex(after.rflags & CF_PF_AF_ZF_SF_OF));
}
