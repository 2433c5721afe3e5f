//! What instructions add to the retired counts, by the manual's description of each.

use x86::Gpr::RCX;
use x86::Vector;

use crate::case::Case;
use crate::soft::Soft;

const UD2: &[u8] = &[0x0F, 0x0B];
const LOAD: u8 = 1 << 0;
const STORE: u8 = 1 << 1;
const BRANCH: u8 = 1 << 2;
const CONDITIONAL: u8 = 1 << 3;

/// RCX is 3. Every branch but the indirect ones, which find zero, goes to the next instruction.
const TABLE: &[(&str, &[u8], u8)] = &[
    ("add eax, ecx", &[0x01, 0xC8], 0),
    ("add eax, [rbx]", &[0x03, 0x03], LOAD),
    ("add [rbx], eax", &[0x01, 0x03], LOAD | STORE),
    ("cmp [rbx], eax", &[0x39, 0x03], LOAD),
    ("test [rbx], eax", &[0x85, 0x03], LOAD),
    ("mov [rbx], eax", &[0x89, 0x03], STORE),
    ("mov eax, [rbx]", &[0x8B, 0x03], LOAD),
    ("lea eax, [rbx]", &[0x8D, 0x03], 0),
    ("nop [rbx]", &[0x0F, 0x1F, 0x03], 0),
    ("prefetcht0 [rbx]", &[0x0F, 0x18, 0x0B], 0),
    ("clflush [rbx]", &[0x0F, 0xAE, 0x3B], 0),
    ("mfence", &[0x0F, 0xAE, 0xF0], 0),
    ("cmove eax, [rbx], not moved", &[0x0F, 0x44, 0x03], LOAD),
    ("sete [rbx]", &[0x0F, 0x94, 0x03], STORE),
    ("xchg [rbx], eax", &[0x87, 0x03], LOAD | STORE),
    ("lock xadd [rbx], eax", &[0xF0, 0x0F, 0xC1, 0x03], LOAD | STORE),
    ("cmpxchg [rbx], ecx", &[0x0F, 0xB1, 0x0B], LOAD | STORE),
    ("cmpxchg16b [rbx]", &[0x48, 0x0F, 0xC7, 0x0B], LOAD | STORE),
    ("bt [rbx], ecx", &[0x0F, 0xA3, 0x0B], LOAD),
    ("bts [rbx], ecx", &[0x0F, 0xAB, 0x0B], LOAD | STORE),
    ("shl dword [rbx], cl", &[0xD3, 0x23], LOAD | STORE),
    ("mul dword [rbx]", &[0xF7, 0x23], LOAD),
    ("xlat", &[0xD7], LOAD),
    ("movnti [rbx], eax", &[0x0F, 0xC3, 0x03], STORE),
    ("push rax", &[0x50], STORE),
    ("push [rbx]", &[0xFF, 0x33], LOAD | STORE),
    ("pop rax", &[0x58], LOAD),
    ("pop [rbx]", &[0x8F, 0x03], LOAD | STORE),
    ("pushf", &[0x9C], STORE),
    ("popf", &[0x9D], LOAD),
    ("enter 16, 0", &[0xC8, 16, 0, 0], STORE),
    ("enter 16, 2", &[0xC8, 16, 0, 2], LOAD | STORE),
    ("leave", &[0xC9], LOAD),
    ("lodsb", &[0xAC], LOAD),
    ("rep stosb", &[0xF3, 0xAA], STORE),
    ("rep movsq", &[0xF3, 0x48, 0xA5], LOAD | STORE),
    ("repe cmpsb", &[0xF3, 0xA6], LOAD),
    ("repe scasb", &[0xF3, 0xAE], LOAD),
    ("jmp", &[0xEB, 0], BRANCH),
    ("jne, taken", &[0x75, 0], BRANCH | CONDITIONAL),
    ("je, not taken", &[0x74, 0], BRANCH | CONDITIONAL),
    ("loop", &[0xE2, 0], BRANCH | CONDITIONAL),
    ("jrcxz", &[0xE3, 0], BRANCH | CONDITIONAL),
    ("call", &[0xE8, 0, 0, 0, 0], BRANCH | STORE),
    ("call rax", &[0xFF, 0xD0], BRANCH | STORE),
    ("call [rbx]", &[0xFF, 0x13], BRANCH | LOAD | STORE),
    ("jmp rax", &[0xFF, 0xE0], BRANCH),
    ("jmp [rbx]", &[0xFF, 0x23], BRANCH | LOAD),
    ("ret", &[0xC3], BRANCH | LOAD),
    ("fld1", &[0xD9, 0xE8], 0),
    ("fld qword [rbx]", &[0xDD, 0x03], LOAD),
    ("fstp tword [rbx]", &[0xDB, 0x3B], STORE),
    ("fxsave [rbx]", &[0x0F, 0xAE, 0x03], STORE),
    ("fxrstor [rbx]", &[0x0F, 0xAE, 0x0B], LOAD),
    ("stmxcsr [rbx]", &[0x0F, 0xAE, 0x1B], STORE),
    ("addps xmm0, xmm1", &[0x0F, 0x58, 0xC1], 0),
    ("addps xmm0, [rbx]", &[0x0F, 0x58, 0x03], LOAD),
    ("movups [rbx], xmm0", &[0x0F, 0x11, 0x03], STORE),
    ("movq mm0, [rbx]", &[0x0F, 0x6F, 0x03], LOAD),
    ("pextrb [rbx], xmm0, 0", &[0x66, 0x0F, 0x3A, 0x14, 0x03, 0], STORE),
    ("maskmovdqu xmm0, xmm1", &[0x66, 0x0F, 0xF7, 0xC1], STORE),
];

/// Likewise. The masks select nothing.
const EXTENSIONS: &[(&str, &[u8], u8)] = &[
    ("andn eax, ecx, [rbx]", &[0xC4, 0xE2, 0x70, 0xF2, 0x03], LOAD),
    ("movbe [rbx], eax", &[0x0F, 0x38, 0xF1, 0x03], STORE),
    ("clflushopt [rbx]", &[0x66, 0x0F, 0xAE, 0x3B], 0),
    ("clwb [rbx]", &[0x66, 0x0F, 0xAE, 0x33], 0),
    ("vzeroupper", &[0xC5, 0xF8, 0x77], 0),
    ("vaddps ymm0, ymm0, [rbx]", &[0xC5, 0xFC, 0x58, 0x03], LOAD),
    ("vmovups [rbx], ymm0", &[0xC5, 0xFC, 0x11, 0x03], STORE),
    ("vextracti128 [rbx], ymm0, 1", &[0xC4, 0xE3, 0x7D, 0x39, 0x03, 1], STORE),
    ("vpmaskmovd ymm0, ymm2, [rbx]", &[0xC4, 0xE2, 0x6D, 0x8C, 0x03], LOAD),
    ("vpmaskmovd [rbx], ymm2, ymm0", &[0xC4, 0xE2, 0x6D, 0x8E, 0x03], STORE),
    ("vpgatherdd ymm0, [rbx + 4 * ymm1], ymm2", &[0xC4, 0xE2, 0x6D, 0x90, 0x04, 0x8B], LOAD),
    ("aesenc xmm0, [rbx]", &[0x66, 0x0F, 0x38, 0xDC, 0x03], LOAD),
];

pub fn each_kind_of_instruction_counts_as_described() {
    check(TABLE);
}

pub fn each_kind_of_extension_counts_as_described() {
    check(EXTENSIONS);
}

fn check(table: &[(&str, &[u8], u8)]) {
    let mut soft = Soft::new(true);
    for &(name, bytes, kinds) in table {
        let mut case = Case::of_bytes(&[bytes, UD2].concat());
        case.context.gpr[RCX] = 3;
        let user = soft.run(&case).unwrap().retired.rings[1];
        let counted = [user.loads, user.stores, user.branches, user.conditional_branches];
        let described = [LOAD, STORE, BRANCH, CONDITIONAL].map(|kind| u64::from(kinds & kind != 0));
        assert_eq!((user.instructions, counted), (1, described), "{name}");
    }
}

pub fn an_instruction_that_faults_counts_as_nothing() {
    let mut soft = Soft::new(true);
    // RAX and the memory at RBX are zero.
    let faulting: [(&str, &[u8], Vector); 4] = [
        ("push [rax]", &[0xFF, 0x30], Vector::PF),
        ("call [rax]", &[0xFF, 0x10], Vector::PF),
        ("div dword [rbx]", &[0xF7, 0x33], Vector::DE),
        ("movaps [rbx + 8], xmm0", &[0x0F, 0x29, 0x43, 8], Vector::GP),
    ];
    for (name, bytes, vector) in faulting {
        let report = soft.run(&Case::of_bytes(bytes)).unwrap();
        assert_eq!(report.outcome.exception.vector, vector, "{name}");
        assert_eq!(report.retired.rings[1], Default::default(), "{name}");
    }
}
