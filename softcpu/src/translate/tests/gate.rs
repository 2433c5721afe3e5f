//! The gate by itself, on forms that the CPU offers and on those that it does not.

use iced_x86::{
    Code, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, RflagsBits,
};

use super::{as_the_host_decodes, forms};
use crate::translate::gate::{Gate, Grant, Refusal, Registers};
use crate::translate::memory::Checked;
use crate::translate::section::Section;

/// The code that `instruction` becomes on a host that has it.
fn pass(
    gate: &mut Gate,
    instruction: &Instruction,
    memory: Option<&Checked>,
    lent: Registers,
) -> Result<Vec<Instruction>, Refusal> {
    let mut code = Section::new();
    match gate.emit(
        &mut code,
        instruction,
        Grant { memory, lent, vectors_ready: true, x87_ready: true },
    ) {
        Ok(()) | Err(Refusal::HostLacksIt) => Ok(as_the_host_decodes(&code.ops)),
        Err(refusal) => Err(refusal),
    }
}

/// Judges the bytes that came out, with nothing lent, and `size` bytes checked at R11.
fn assert_harmless(code: &[Instruction], form: Code, size: usize, writable: bool) {
    use Register::*;
    const STATUS: u32 = RflagsBits::OF
        | RflagsBits::SF
        | RflagsBits::ZF
        | RflagsBits::AF
        | RflagsBits::CF
        | RflagsBits::PF;
    const X87_CODES: u32 = RflagsBits::C0 | RflagsBits::C1 | RflagsBits::C2 | RflagsBits::C3;
    let [one] = code else { panic!("{form:?} became {code:?}") };
    let facts = one.op_code();
    assert_eq!(one.code(), form);
    assert!(matches!(one.encoding(), EncodingKind::Legacy | EncodingKind::VEX), "{form:?}");
    assert!(facts.cpl3() && !facts.is_privileged() && !facts.may_require_cpl0(), "{form:?}");
    assert!(!facts.is_save_restore() && !facts.is_input_output(), "{form:?}");
    assert!(one.flow_control() == FlowControl::Next && !one.is_stack_instruction(), "{form:?}");
    assert!(!one.has_lock_prefix() && !one.has_segment_prefix(), "{form:?}");
    assert_eq!((one.rflags_read() | one.rflags_modified()) & !(STATUS | X87_CODES), 0, "{form:?}");

    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(one);
    for used in info.used_memory() {
        let address = (used.base(), used.index(), used.displacement());
        assert_eq!(address, (R11, None, 0), "{form:?}");
        assert!((1..=size).contains(&used.memory_size().size()), "{form:?}");
        let reads = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
        assert!(reads || writable, "{form:?}");
    }
    let mut addresses = info.used_memory().len();
    for used in info.used_registers() {
        match used.register().full_register() {
            R11 if used.access() == OpAccess::Read && addresses > 0 => addresses -= 1,
            RAX | RSP | R11 | R15 | ZMM14 | ZMM15 => panic!("{form:?} uses {used:?}"),
            other => {
                assert!(other.is_gpr() || other.is_zmm() || other.is_st(), "{form:?} uses {used:?}")
            }
        }
    }
}

#[test]
fn whatever_the_gate_admits_is_harmless() {
    use Register::*;
    const ORDINARY: [u8; 5] = [1, 2, 3, 5, 6];
    let mut gate = Gate::new();
    let (mut admitted, mut untried) = (Vec::new(), Vec::new());
    for form in forms::all() {
        let ordinary = [Option::None, Some(R11)].map(|base| forms::instance(form, ORDINARY, base));
        if ordinary.iter().all(|one| forms::encode(one).is_none()) {
            untried.push(form);
        }
        let mut instances = ordinary.to_vec();
        for operand in 0..form.op_code().op_count() as usize {
            for reserved in [0, 4, 11, 14, 15] {
                let mut numbers = ORDINARY;
                numbers[operand] = reserved;
                instances
                    .extend([Option::None, Some(R11)].map(|at| forms::instance(form, numbers, at)));
            }
        }
        let changes: [fn(&mut Instruction); 10] = [
            |one| one.set_memory_base(RBX),
            |one| one.set_memory_base(R15),
            |one| one.set_memory_base(RIP),
            |one| one.set_memory_base(R11D),
            |one| one.set_memory_index(RCX),
            |one| {
                one.set_memory_displacement64(1);
                one.set_memory_displ_size(1);
            },
            |one| one.set_segment_prefix(FS),
            |one| one.set_has_lock_prefix(true),
            |one| one.set_has_rep_prefix(true),
            |one| one.set_has_repne_prefix(true),
        ];
        for change in changes {
            let mut changed = ordinary[1];
            change(&mut changed);
            instances.push(changed);
        }

        let size = ordinary[1].memory_size().size();
        for (size, writable) in
            [(0, false), (size / 2, true), (size, false), (size, true), (128, true)]
        {
            let checked = (size > 0).then(|| Checked::pretend(size, writable, 64));
            for instance in &instances {
                if let Ok(code) = pass(&mut gate, instance, checked.as_ref(), Registers::NONE) {
                    assert_harmless(&code, form, size, writable);
                    admitted.push(form.mnemonic());
                }
            }
        }
    }
    assert_eq!(untried, [], "no sound instance of these was made");
    use Mnemonic::*;
    for expected in [Add, Cmovne, Setb, Shld, Pblendvb, Mulx, Andn, Vaddps, Vpblendvb] {
        assert!(admitted.contains(&expected), "{expected:?}");
    }
    for expected in [Movbe, Lzcnt, Adox, Vfmadd231ps, Vcvtps2ph, Vaesenc, Pclmulqdq, Sha1msg1] {
        assert!(admitted.contains(&expected), "{expected:?}");
    }
    // What these do to the host is not among their operands.
    for unwanted in [
        Div,
        Idiv,
        Ldmxcsr,
        Stmxcsr,
        Vldmxcsr,
        Vzeroupper,
        Emms,
        Fninit,
        Fldcw,
        Fldenv,
        Rdtsc,
        Cpuid,
        Sldt,
        Str,
        Smsw,
        Sgdt,
        Sidt,
        Lar,
        Lsl,
        Verr,
        Rdfsbase,
        Wrgsbase,
        Rdrand,
        Wrpkru,
        Clflush,
        Prefetchnta,
        Cmpxchg16b,
        Ud2,
    ] {
        assert!(!admitted.contains(&unwanted), "{unwanted:?}");
    }
}

#[test]
fn each_way_past_a_check_is_refused_for_its_own_reason() {
    use Refusal::*;
    const MULX: &[u8] = &[0xC4, 0xC2, 0xE3, 0xF6, 0x0B];
    const VADDPS_YMM: &[u8] = &[0xC4, 0xC1, 0x6C, 0x58, 0x0B];
    const VMOVAPS_YMM: &[u8] = &[0xC4, 0xC1, 0x7C, 0x28, 0x0B];
    const VPGATHERDD: &[u8] = &[0xC4, 0xC2, 0x61, 0x90, 0x0C, 0x13];
    let read = |size, alignment| Some(Checked::pretend(size, false, alignment));
    let write = |size| Some(Checked::pretend(size, true, 1));
    let split = |at| write(4).map(|checked| checked.with_offset_in_rax(at));
    let mut gate = Gate::new();
    for (bytes, memory, expected) in [
        (MULX, read(8, 1), Ok(())),
        (MULX, None, Err(Memory)),
        (MULX, read(4, 1), Err(Memory)),
        (VADDPS_YMM, read(32, 1), Ok(())),
        (VADDPS_YMM, read(16, 16), Err(Memory)),
        (VMOVAPS_YMM, read(32, 32), Ok(())),
        (VMOVAPS_YMM, read(32, 16), Err(Memory)),
        (VPGATHERDD, read(64, 64), Err(Memory)),
        (&code!(; addps xmm1, [r11]), read(16, 1), Err(Memory)),
        (&code!(; add [r11], ecx), read(4, 1), Err(Memory)),
        (&code!(; bts [r11], rcx), write(8), Err(Memory)),
        (&code!(; xchg [r11], rcx), write(8), Err(Memory)),
        (&code!(; maskmovdqu xmm1, xmm2), write(16), Err(Unknown)),
        (&code!(; movsb), write(16), Err(Unknown)),
        (&code!(; push rcx), write(16), Err(Unknown)),
        (&code!(; lock add [r11], ecx), write(4), Err(Prefix)),
        (&code!(; mov r11, [r11]), read(8, 1), Err(Register)),
        (&code!(; mul rcx), None, Err(Register)),
        (&code!(; xor r15d, r15d), None, Err(Register)),
        (&code!(; mov rcx, rsp), None, Err(Register)),
        (&code!(; add [r11 + rax - 8], ecx), split(-8), Ok(())),
        (&code!(; add [r11 + rax], ecx), split(-8), Err(Memory)),
        (&code!(; add [r11 + rax * 2], ecx), split(0), Err(Memory)),
        (&code!(; add [r11], ecx), split(0), Err(Memory)),
        (&code!(; mul DWORD [r11 + rax]), split(0), Err(Register)),
        (&code!(; pxor xmm15, xmm15), None, Err(Register)),
    ] {
        let instruction = as_the_host_decodes(bytes)[0];
        let verdict = pass(&mut gate, &instruction, memory.as_ref(), Registers::NONE);
        assert_eq!(verdict.map(drop), expected, "{:?}", instruction.code());
    }

    let one = |bytes: Vec<u8>| as_the_host_decodes(&bytes)[0];
    for bytes in [code!(; addps xmm1, xmm2), code!(; fadd st0, st1)] {
        assert_eq!(
            gate.emit(&mut Section::new(), &one(bytes), Grant::default()),
            Err(UnitNotReady)
        );
    }
    let reserved = pass(&mut gate, &one(code!(; inc r15)), None, Registers::general(15));
    assert_eq!(reserved, Err(Register), "only a scratch register can be lent");
    let cut = pass(&mut gate, &one(code!(; bts [r11], rax)), write(8).as_ref(), Registers::SCRATCH);
    let [and, _] = cut.unwrap()[..] else { panic!("the bit offset is cut down first") };
    let mask = (and.mnemonic(), and.op0_register(), and.immediate(1));
    assert_eq!(mask, (Mnemonic::And, iced_x86::Register::EAX, 63));
}
