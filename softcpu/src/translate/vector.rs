//! SSE and AVX on the host's own unit, under the guest's MXCSR.

use iced_x86::{
    CpuidFeature, EncodingKind, Instruction, InstructionInfoOptions, Mnemonic, OpAccess, Register,
};

use super::builder::Builder;
use super::copies::{Part, vector_registers};
use super::gate::{self, Registers};
use super::item::Item;
use super::operands::{Usage, registers, rename};

/// Whether this host gives the interpreter's result, from the operands that are named.
fn host_can_run(instruction: &Instruction) -> bool {
    use CpuidFeature::{AES, AVX, AVX2, F16C, FMA, PCLMULQDQ, SHA};
    use CpuidFeature::{SSE, SSE2, SSE3, SSE4_1, SSE4_2, SSSE3};
    use Mnemonic::*;
    let suits = match instruction.mnemonic() {
        // Vendors choose the estimate, or which NaN a sum passes on.
        Rcpps | Rcpss | Rsqrtps | Rsqrtss | Vrcpps | Vrcpss | Vrsqrtps | Vrsqrtss => false,
        Dpps | Dppd | Haddps | Haddpd | Hsubps | Hsubpd => false,
        Vdpps | Vdppd | Vhaddps | Vhaddpd | Vhsubps | Vhsubpd => false,
        // The mask decides which bytes are reached, and so which pages become accessed or dirty.
        Maskmovdqu | Vmaskmovdqu | Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => false,
        // These have hidden operands.
        Cvtpi2ps | Cvtpi2pd | Pcmpistrm | Vpcmpistrm => false,
        Pcmpestri | Pcmpestri64 | Pcmpestrm | Pcmpestrm64 => false,
        Vpcmpestri | Vpcmpestri64 | Vpcmpestrm | Vpcmpestrm64 => false,
        _ => true,
    };
    let is_vector = |register: Register| register.is_xmm() || register.is_ymm();
    matches!(
        instruction.cpuid_features(),
        [SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2 | AVX | AVX2 | FMA | F16C | SHA]
            | [AES | PCLMULQDQ]
            | [AES | PCLMULQDQ, AVX]
    ) && suits
        && registers(instruction).any(|(_, register)| is_vector(register))
        && registers(instruction).all(|(_, register)| is_vector(register) || register.is_gpr())
        && !instruction.is_vsib()
        && gate::host_has_all_of(instruction)
}

fn is_vex(item: &Item) -> bool {
    item.instruction.encoding() == EncodingKind::VEX
}

impl Builder {
    /// Emits `item` and returns true, or emits nothing.
    pub fn vector(&mut self, item: &Item, following: &[Item]) -> bool {
        use Mnemonic::{Blendvpd, Blendvps, Pblendvb, Sha256rnds2, Vcvtps2ph, Vzeroupper};
        let instruction = &item.instruction;
        if instruction.mnemonic() == Vzeroupper
            && self.word() == 8
            && gate::host_has_all_of(instruction)
        {
            self.zero_upper_halves();
            return true;
        }
        // This one traps before its store marks a page accessed.
        let traps_first = instruction.mnemonic() == Vcvtps2ph && self.variant.has_unmasked_simd();
        if !host_can_run(instruction) || traps_first {
            return false;
        }
        // A general register in first place is a result.
        let Some(mut renamed) = rename(item, Usage::REPLACE) else { return false };
        let options =
            InstructionInfoOptions::NO_MEMORY_USAGE | InstructionInfoOptions::NO_REGISTER_USAGE;
        let first = self.info.info_options(instruction, options).op0_access();

        self.ready_vectors(is_vex(item));
        if self.variant.has_unmasked_simd() {
            self.clobber_flags();
        }
        let memory = self.provide_operands(item, &renamed, following);
        if matches!(instruction.mnemonic(), Blendvps | Blendvpd | Pblendvb | Sha256rnds2) {
            self.copy_of(0, Part::Lower, 0, following);
        }
        let (mut taken, mut result) = (0, None);
        // A result that is also a source is loaded as that, so it comes last.
        let sources = vector_registers(item).filter(|&(operand, _)| operand != 0);
        for (operand, guest) in sources.chain(vector_registers(item).filter(|&(at, _)| at == 0)) {
            let is_ymm = instruction.op_register(operand).is_ymm();
            let read = match is_ymm {
                _ if operand == 0 && first == OpAccess::Write => Part::None,
                true => Part::Whole,
                false => Part::Lower,
            };
            let host = self.copy_of(guest, read, taken, following);
            taken |= 1 << host;
            renamed.lent = renamed.lent.with(Registers::vector(host));
            self.vectors.wide |= is_ymm;
            let file = if is_ymm { Register::YMM0 } else { Register::XMM0 };
            renamed.instruction.set_op_register(operand, file + u32::from(host));
            result = (operand == 0 && first != OpAccess::Read).then_some(host);
        }
        self.vectors.wide |= instruction.memory_size().size() > 16 && item.has_memory;
        if !is_vex(item) {
            self.narrow_vectors();
        }
        self.emit_renamed(&renamed, memory);
        self.note_flags(instruction);
        if let Some(host) = result {
            // VEX clears what it does not write of a register, and legacy SSE keeps it.
            self.vectors.note_written(host, if is_vex(item) { Part::Whole } else { Part::Lower });
        }
        true
    }
}
