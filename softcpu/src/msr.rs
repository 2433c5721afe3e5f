//! The MSRs that the CPU holds itself. The rest are the embedder's.

use crate::core::Core;
use crate::exit::Request;
use crate::fault::{GP, Result, require};
use crate::memory::is_canonical;
use crate::state::{cr0, efer, sreg};

const SYSENTER_CS: u32 = 0x174;
const SYSENTER_ESP: u32 = 0x175;
const SYSENTER_EIP: u32 = 0x176;
const PAT: u32 = 0x277;
const EFER: u32 = 0xC000_0080;
const STAR: u32 = 0xC000_0081;
const LSTAR: u32 = 0xC000_0082;
const CSTAR: u32 = 0xC000_0083;
const FMASK: u32 = 0xC000_0084;
const FS_BASE: u32 = 0xC000_0100;
const GS_BASE: u32 = 0xC000_0101;
const KERNEL_GS_BASE: u32 = 0xC000_0102;
const TSC_AUX: u32 = 0xC000_0103;

impl Core {
    fn own_msr(&mut self, msr: u32) -> Option<&mut u64> {
        let sys = &mut self.sys;
        Some(match msr {
            SYSENTER_CS => &mut sys.sysenter_cs,
            SYSENTER_ESP => &mut sys.sysenter_esp,
            SYSENTER_EIP => &mut sys.sysenter_eip,
            PAT => &mut sys.pat,
            EFER => &mut sys.efer,
            STAR => &mut sys.star,
            LSTAR => &mut sys.lstar,
            CSTAR => &mut sys.cstar,
            FMASK => &mut sys.fmask,
            FS_BASE => &mut sys.segments[sreg::FS].base,
            GS_BASE => &mut sys.segments[sreg::GS].base,
            KERNEL_GS_BASE => &mut sys.kernel_gs_base,
            TSC_AUX => &mut sys.tsc_aux,
            _ => return None,
        })
    }

    pub fn read_msr(&mut self, msr: u32) -> Result<u64> {
        match self.own_msr(msr) {
            Some(&mut value) => Ok(value),
            None => self.ask_value(Request::ReadMsr { msr }),
        }
    }

    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result {
        let valid = match msr {
            EFER => return self.write_efer(value),
            SYSENTER_ESP | SYSENTER_EIP | LSTAR | CSTAR | FS_BASE | GS_BASE | KERNEL_GS_BASE => {
                is_canonical(value)
            }
            PAT => value.to_le_bytes().iter().all(|kind| matches!(kind, 0 | 1 | 4..=7)),
            TSC_AUX => value >> 32 == 0,
            _ => true,
        };
        require(valid, GP)?;
        match self.own_msr(msr) {
            Some(register) => *register = value,
            None => drop(self.ask(Request::WriteMsr { msr, value })?),
        }
        Ok(())
    }

    pub fn write_efer(&mut self, value: u64) -> Result {
        let changed = (value ^ self.sys.efer) & !efer::LMA;
        let paging = self.sys.cr0 & cr0::PG != 0;
        let changeable = efer::SCE | efer::NXE | if paging { 0 } else { efer::LME };
        require(changed & !changeable == 0, GP)?;
        self.sys.efer ^= changed;
        if changed & efer::NXE != 0 {
            self.tlb.flush_all();
        }
        Ok(())
    }
}
