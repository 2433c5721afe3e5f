//! Which causes SVM intercepts, and what it says of each (APM 2, 15.8 to 15.14, and 15.33).

use iced_x86::Mnemonic;
use x86::Gpr::RCX;
use x86::nested::SvmControls;
use x86::svm::ExitCode;
use x86::{Cr0, Rflags, Vector};

use crate::core::Core;
use crate::interrupt::Origin;
use crate::nested::{Cause, Io, TaskSource, VmExit};

/// The first MSR of each quarter of the permissions map but the last.
const MSR_RANGES: [u64; 3] = [0, 0xC000_0000, 0xC001_0000];
const MSRS_IN_A_RANGE: u64 = 0x2000;

pub(super) fn is_set(controls: &SvmControls, ExitCode(code): ExitCode) -> bool {
    controls.intercepts[code as usize / 32] >> (code % 32) & 1 != 0
}

impl Core {
    pub(in crate::nested) fn svm_exit_code(
        &self,
        controls: &SvmControls,
        cause: Cause,
    ) -> Option<ExitCode> {
        let write_cr0 = |is_selected: bool| {
            let is_plain = is_set(controls, ExitCode::CR0_WRITE) || !is_selected;
            if is_plain { ExitCode::CR0_WRITE } else { ExitCode::CR0_SEL_WRITE }
        };
        let code = match cause {
            Cause::NestedFault(_) => return Some(ExitCode::NPF),
            Cause::Instruction(mnemonic @ (Mnemonic::Rdmsr | Mnemonic::Wrmsr)) => self
                .is_in_msr_map(controls, mnemonic == Mnemonic::Wrmsr)
                .then_some(ExitCode::MSR)?,
            Cause::Instruction(mnemonic) => of_instruction(mnemonic)?,
            Cause::ReadCr { number, .. } => ExitCode::CR0_READ.nth(number),
            Cause::WriteCr { number: 0, value, .. } => {
                write_cr0(!(Cr0::TS | Cr0::MP).has(Cr0(value) ^ self.arch.sys.cr0))
            }
            Cause::WriteCr { number, .. } => ExitCode::CR0_WRITE.nth(number),
            Cause::Lmsw { .. } => write_cr0(true),
            Cause::MoveDr { number, write: false, .. } => ExitCode::DR_READ.nth(number),
            Cause::MoveDr { number, write: true, .. } => ExitCode::DR_WRITE.nth(number),
            Cause::Io(Io { port, size, .. }) => {
                let mut ports = (0..size.into()).map(|byte: u64| u64::from(port) + byte);
                ports
                    .any(|port| self.bitmap_has(controls.io_map, port))
                    .then_some(ExitCode::IOIO)?
            }
            Cause::Invlpg(_) => ExitCode::INVLPG,
            Cause::Exception(event) if event.origin == Origin::Int1 => ExitCode::ICEBP,
            Cause::Exception(_) | Cause::Debug(_) => ExitCode::EXCP.nth(cause.vector()?.0),
            Cause::TaskSwitch { .. } => ExitCode::TASK_SWITCH,
            Cause::Interrupt => ExitCode::INTR,
            Cause::Nmi => ExitCode::NMI,
            Cause::Init => ExitCode::INIT,
            Cause::InterruptWindow => ExitCode::VINTR,
            Cause::Shutdown => ExitCode::SHUTDOWN,
            Cause::NmiWindow | Cause::PreemptionTimer => return None,
        };
        is_set(controls, code).then_some(code)
    }

    /// An MSR that the map does not cover is always intercepted.
    fn is_in_msr_map(&self, controls: &SvmControls, write: bool) -> bool {
        let msr = u64::from(self.arch.regs[RCX] as u32);
        let (first, within) = (msr - msr % MSRS_IN_A_RANGE, msr % MSRS_IN_A_RANGE);
        MSR_RANGES.iter().position(|&range| range == first).is_none_or(|range| {
            let place = range as u64 * MSRS_IN_A_RANGE + within;
            self.bitmap_has(controls.msr_map, 2 * place + u64::from(write))
        })
    }
}

fn of_instruction(mnemonic: Mnemonic) -> Option<ExitCode> {
    use Mnemonic::*;
    Some(match mnemonic {
        Smsw => ExitCode::CR0_READ,
        Clts => ExitCode::CR0_WRITE,
        Sidt => ExitCode::IDTR_READ,
        Sgdt => ExitCode::GDTR_READ,
        Sldt => ExitCode::LDTR_READ,
        Str => ExitCode::TR_READ,
        Lidt => ExitCode::IDTR_WRITE,
        Lgdt => ExitCode::GDTR_WRITE,
        Lldt => ExitCode::LDTR_WRITE,
        Ltr => ExitCode::TR_WRITE,
        Rdtsc => ExitCode::RDTSC,
        Rdpmc => ExitCode::RDPMC,
        Pushf => ExitCode::PUSHF,
        Popf => ExitCode::POPF,
        Cpuid => ExitCode::CPUID,
        Rsm => ExitCode::RSM,
        Iret => ExitCode::IRET,
        Int => ExitCode::SWINT,
        Invd => ExitCode::INVD,
        Pause => ExitCode::PAUSE,
        Hlt => ExitCode::HLT,
        Invlpga => ExitCode::INVLPGA,
        Vmrun => ExitCode::VMRUN,
        Vmmcall => ExitCode::VMMCALL,
        Vmload => ExitCode::VMLOAD,
        Vmsave => ExitCode::VMSAVE,
        Stgi => ExitCode::STGI,
        Clgi => ExitCode::CLGI,
        Rdtscp => ExitCode::RDTSCP,
        Wbinvd => ExitCode::WBINVD,
        Xsetbv => ExitCode::XSETBV,
        _ => return None,
    })
}

/// EXITINFO1 and EXITINFO2.
pub(super) fn information(exit: &VmExit, next_rip: u64, rflags: Rflags) -> [u64; 2] {
    let bit = |condition: bool, number: u32| u64::from(condition) << number;
    match exit.cause {
        Cause::Instruction(Mnemonic::Wrmsr) => [1, 0],
        Cause::Instruction(Mnemonic::Int) => [exit.op.map_or(0, |op| op.imm & 0xFF), 0],
        Cause::ReadCr { gpr, .. } | Cause::WriteCr { gpr, .. } => {
            [bit(true, 63) | u64::from(gpr), 0]
        }
        Cause::MoveDr { gpr, .. } => [gpr.into(), 0],
        Cause::Invlpg(address) => [address.0, 0],
        Cause::Io(Io { port, size, is_in, is_string, repeats }) => {
            let (address_size, segment) = exit.op.filter(|_| is_string).map_or((0, 0), |op| {
                (u64::from(op.address_size / 2), if is_in { 0 } else { op.segment as u64 })
            });
            let flags = bit(is_in, 0) | bit(is_string, 2) | bit(repeats, 3);
            let sizes = u64::from(size) << 4 | address_size << 7;
            [u64::from(port) << 16 | segment << 10 | sizes | flags, next_rip]
        }
        Cause::Exception(event) => {
            let address = if event.vector == Vector::PF { exit.fault_address.0 } else { 0 };
            [event.error_code.unwrap_or(0).into(), address]
        }
        Cause::TaskSwitch { selector, source } => {
            let error_code = exit.during.and_then(|event| event.error_code);
            let flags = bit(source == TaskSource::Iret, 36)
                | bit(source == TaskSource::Jump, 38)
                | bit(error_code.is_some(), 44)
                | bit(rflags.has(Rflags::RF), 48);
            [selector.into(), flags | u64::from(error_code.unwrap_or(0))]
        }
        Cause::NestedFault(fault) => [fault.code.unwrap_or(0), fault.address.0],
        _ => [0, 0],
    }
}
