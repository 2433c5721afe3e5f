//! Accesses to the PMU's registers, decoded into members of a JSON object.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use vpmu::Config;

const MAX_DESCRIPTIONS: usize = 256;

/// A use of a register. The value is `None` where a read has faulted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    Rdmsr {
        msr: u32,
        value: Option<u64>,
    },
    Wrmsr {
        msr: u32,
        value: u64,
        faulted: bool,
    },
    Rdpmc {
        ecx: u32,
        value: Option<u64>,
    },
    /// By a VM entry or exit.
    Load {
        msr: u32,
        value: u64,
    },
}

impl Access {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rdmsr { .. } => "RDMSR",
            Self::Wrmsr { .. } => "WRMSR",
            Self::Rdpmc { .. } => "RDPMC",
            Self::Load { .. } => "MSR load",
        }
    }

    /// Each member comes after a comma.
    fn describe(self, config: &Config) -> impl Display {
        let ((key, number), msr, value, fault) = match self {
            Self::Rdmsr { msr, value } => (("msr", msr), Some(msr), value, value.is_none()),
            Self::Wrmsr { msr, value, faulted } => (("msr", msr), Some(msr), Some(value), faulted),
            Self::Load { msr, value } => (("msr", msr), Some(msr), Some(value), false),
            Self::Rdpmc { ecx, value } => {
                (("ecx", ecx), config.rdpmc_msr(ecx), value, value.is_none())
            }
        };
        let decoded = msr.zip(value).and_then(|(msr, value)| config.decode(msr, value));
        fmt::from_fn(move |f| {
            write!(f, r#","{key}":"{number:#x}""#)?;
            match (decoded, value) {
                (Some(decoded), _) => {
                    register(decoded.name(), decoded.value(), || decoded.fields()).fmt(f)?;
                    decoded.event().map_or(Ok(()), |event| write!(f, r#","event":"{event}""#))?;
                }
                (None, Some(value)) => write!(f, r#","value":"{value:#x}""#)?,
                (None, None) => {}
            }
            if fault { f.write_str(r#","fault":true"#) } else { Ok(()) }
        })
    }
}

/// Those of one PMU's recent accesses. Linux repeats the same few at every context switch.
#[derive(Default)]
pub(super) struct Descriptions(HashMap<Access, Arc<str>>);

impl Descriptions {
    pub fn of(&mut self, access: Access, config: &Config) -> Arc<str> {
        if self.0.len() == MAX_DESCRIPTIONS {
            self.0.clear();
        }
        self.0.entry(access).or_insert_with(|| access.describe(config).to_string().into()).clone()
    }
}

/// Whole registers are text, since many readers of JSON round a number to 53 bits.
pub(super) fn register<Fields: Iterator<Item = (&'static str, u64)>>(
    name: impl Display,
    value: u64,
    fields: impl Fn() -> Fields,
) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, r#","register":"{name}","value":"{value:#x}","fields":{{"#)?;
        for (index, (name, value)) in fields().enumerate() {
            write!(f, r#"{}"{name}":{value}"#, if index == 0 { "" } else { "," })?;
        }
        f.write_str("}")
    })
}
