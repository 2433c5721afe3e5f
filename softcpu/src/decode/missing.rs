//! Telling the embedder of a #UD that a processor with more extensions would not have raised.

use iced_x86::{CpuidFeature, Instruction};
use x86::{Features, Linear};

use crate::core::Core;
use crate::cpu::Cpu;

/// An instruction that raised #UD because this CPU lacks its extension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MissingInstruction {
    pub address: Linear,
    pub cpl: u8,
    pub cr3: u64,
    /// In Intel's syntax.
    pub text: String,
    /// As people know it, such as "AVX-512".
    pub extension: String,
}

impl Cpu {
    /// The last such instruction that the selected processor has met since the last call.
    pub fn take_missing_instruction(&mut self) -> Option<MissingInstruction> {
        self.core.records.missing.take()
    }

    /// Whether any processor has come to an LZCNT that it lacks, and so run a BSR in silence.
    /// TZCNT does not count: compilers emit it wherever BSF's result will do.
    pub fn has_met_lzcnt(&self) -> bool {
        self.blocks.maker.met_lzcnt
    }
}

impl Core {
    /// The instruction is at RIP.
    #[cold]
    pub fn note_missing_instruction(&mut self) {
        let Ok((_, bytes)) = self.fetch() else { return };
        let address = self.arch.linear_ip();
        let instruction =
            super::decoder(self.features, self.arch.bitness(), &bytes, address.0).decode();
        self.records.missing = Some(MissingInstruction {
            address,
            cpl: self.arch.cpl(),
            cr3: self.arch.sys.cr3,
            text: instruction.to_string(),
            extension: extension(&instruction, self.features),
        });
    }
}

fn extension(instruction: &Instruction, features: Features) -> String {
    let lacking =
        instruction.cpuid_features().iter().filter(|&&feature| !features.decodes(feature));
    let mut names: Vec<_> = lacking.map(|&feature| name(feature)).collect();
    names.sort();
    names.dedup();
    names.join(" and ")
}

fn name(feature: CpuidFeature) -> String {
    const BY_PREFIX: [(&str, &str); 14] = [
        ("AVX512", "AVX-512"),
        ("AMX", "AMX"),
        ("AESKLE", "Key Locker"),
        ("WIDE_KL", "Key Locker"),
        ("KL", "Key Locker"),
        ("AES", "AES-NI"),
        ("CET", "CET"),
        ("D3NOW", "3DNow!"),
        ("HLE", "TSX"),
        ("RTM", "TSX"),
        ("TSX", "TSX"),
        ("SGX", "SGX"),
        ("SKINIT", "SVM"),
        ("PADLOCK", "PadLock"),
    ];
    let own = format!("{feature:?}");
    let known = BY_PREFIX.iter().find(|(prefix, _)| own.starts_with(prefix));
    known.map_or_else(|| own.replace('_', "-"), |(_, name)| name.to_string())
}
