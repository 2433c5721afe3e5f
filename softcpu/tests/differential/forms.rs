//! Which instruction forms are tested: all that iced knows, less those ruled out here by name.

use iced_x86::{Code, CpuidFeature as Feature, EncodingKind, Mnemonic};
use x86::Features;

use crate::soft;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Integer,
    /// With WAIT, FXSAVE and FXRSTOR.
    X87,
    /// MMX, SSE, AVX and the other extensions that use their registers.
    Vector,
}

const X87: &[Feature] = &[Feature::FPU, Feature::FPU287, Feature::FPU387, Feature::FXSR];

pub fn family(code: Code) -> Family {
    use iced_x86::OpCodeOperandKind::*;
    let vector = [mm_reg, mm_rm, mm_or_mem, xmm_reg, xmm_rm, xmm_or_mem, ymm_reg, ymm_rm];
    if code == Code::Wait || code.cpuid_features().iter().any(|feature| X87.contains(feature)) {
        Family::X87
    } else if code.op_code().op_kinds().iter().any(|kind| vector.contains(kind))
        || matches!(code.mnemonic(), Mnemonic::Emms | Mnemonic::Ldmxcsr | Mnemonic::Stmxcsr)
        || code.cpuid_features().contains(&Feature::AVX)
    {
        Family::Vector
    } else {
        Family::Integer
    }
}

pub fn is_vex(code: Code) -> bool {
    code.encoding() == EncodingKind::VEX
}

/// What a form needs beyond x86-64-v2.
pub fn extensions(code: Code) -> Features {
    let needed = code.cpuid_features().iter().filter_map(|&one| x86::Feature::of_decoder(one));
    needed.fold(Features::default(), |all, one| all.with(&[one])).without(Features::V2)
}

/// The name of the forms that are compared in one test: their extensions, or else their family.
pub fn group(code: Code) -> String {
    let names: Vec<_> = extensions(code).iter().map(|feature| format!("{feature:?}")).collect();
    if names.is_empty() { format!("{:?}", family(code)) } else { names.join("_") }.to_lowercase()
}

/// The forms that softcpu offers in a mode, on this host.
pub fn advertised(bitness: u32) -> impl Iterator<Item = Code> {
    let offered = soft::features();
    implemented(bitness).filter(move |&code| extensions(code).iter().all(|one| offered.has(one)))
}

/// The forms that softcpu has in a mode.
pub fn implemented(bitness: u32) -> impl Iterator<Item = Code> {
    Code::values().filter(move |code| {
        let info = code.op_code();
        let has = |&feature: &Feature| softcpu::IMPLEMENTED.decodes(feature);
        // These are NOPs until a feature is enabled, so compilers emit them everywhere.
        let hint =
            matches!(code, Code::Endbr32 | Code::Endbr64 | Code::Rdsspd_r32 | Code::Rdsspq_r64);
        info.is_instruction()
            && info.is_available_in_mode(bitness)
            && if bitness == 64 { info.intel_decoder64() } else { info.intel_decoder32() }
            && info.decoder_option() == 0
            // FSTSW and its like are two instructions, WAIT and a form of its own.
            && !info.fwait()
            && (code.cpuid_features().iter().all(has) || hint)
    })
}

/// The form needs ring 0, or I/O privilege.
pub fn is_privileged(code: Code) -> bool {
    use Mnemonic::*;
    let info = code.op_code();
    info.must_be_cpl0() || info.is_input_output() || matches!(code.mnemonic(), Cli | Sti | Rdpmc)
}

/// Whether every host must agree with softcpu on the form.
pub fn is_comparable(code: Code, bitness: u32) -> bool {
    use Mnemonic::*;
    let tells_of_the_host = [Cpuid, Rdtsc, Rdtscp, Sgdt, Sidt, Sldt, Str, Smsw];
    let tells_of_its_kernel_or_chance = [Xgetbv, Rdpid, Rdrand, Rdseed, Ptwrite];
    // These need a kernel that allows them, and a signal's context does not have the bases.
    let uses_a_base = [Rdfsbase, Rdgsbase, Wrfsbase, Wrgsbase];
    let enters_its_kernel_or_hypervisor = [Syscall, Sysenter, Int1, Rsm];
    // AMD ignores REX.W on far pointers, has no ModRM byte in UD0, and faults on some of 0F 0D.
    let vendors_differ = bitness == 64 && !code.op_code().amd_decoder64()
        || code.mnemonic() == Ud0
        || code.mnemonic() == Reservednop && code.op_code().op_code() == 0x0D;
    !(is_privileged(code)
        || tells_of_the_host.contains(&code.mnemonic())
        || tells_of_its_kernel_or_chance.contains(&code.mnemonic())
        || uses_a_base.contains(&code.mnemonic())
        || enters_its_kernel_or_hypervisor.contains(&code.mnemonic())
        || vendors_differ)
}
