//! Which causes lead to a VM exit (SDM 3C, "VMX Non-Root Operation").

use iced_x86::Mnemonic;
use x86::Gpr::RCX;
use x86::nested::VmxControls;
use x86::vmx::{ExitReason, Field, PinControls, ProcessorControls};
use x86::{Cr0, Physical, Vector};

use super::Vmcs;
use crate::core::Core;
use crate::nested::{Cause, Io};

/// The first MSR of the low and the high bitmaps.
const MSR_RANGES: [u64; 2] = [0, 0xC000_0000];
const MSRS_IN_A_RANGE: u64 = 0x2000;
const PORTS_IN_A_BITMAP: u64 = 0x8000;

impl Core {
    pub(in crate::nested) fn vmx_exit_reason(
        &self,
        block: Physical,
        &VmxControls { pin, processor, .. }: &VmxControls,
        cause: Cause,
    ) -> Option<ExitReason> {
        use {ExitReason as R, ProcessorControls as P};
        let field = |field| Vmcs::read_field(&self.ram, block, field);
        let changes_owned = |number, change: &dyn Fn(u64) -> u64| {
            let (mask, shadow) = self.host_owned(number);
            (change(shadow) ^ shadow) & mask != 0
        };
        let (exits, reason) = match cause {
            Cause::Instruction(Mnemonic::Rdmsr) => {
                (self.is_in_msr_bitmaps(block, processor, 0), R::RDMSR)
            }
            Cause::Instruction(Mnemonic::Wrmsr) => {
                (self.is_in_msr_bitmaps(block, processor, 1), R::WRMSR)
            }
            Cause::Instruction(Mnemonic::Clts) => {
                (changes_owned(0, &|shadow| shadow & !Cr0::TS.0), R::CONTROL_REGISTER)
            }
            Cause::Instruction(mnemonic) => {
                let (control, reason) = of_instruction(mnemonic)?;
                (processor.has(control), reason)
            }
            Cause::ReadCr { number: 3, .. } => {
                (processor.has(P::CR3_STORE_EXITING), R::CONTROL_REGISTER)
            }
            Cause::ReadCr { number: 8, .. } => {
                (processor.has(P::CR8_STORE_EXITING), R::CONTROL_REGISTER)
            }
            Cause::ReadCr { .. } => return None,
            Cause::WriteCr { number: 3, .. } => {
                (processor.has(P::CR3_LOAD_EXITING), R::CONTROL_REGISTER)
            }
            Cause::WriteCr { number: 8, .. } => {
                (processor.has(P::CR8_LOAD_EXITING), R::CONTROL_REGISTER)
            }
            Cause::WriteCr { number, value, .. } => {
                (changes_owned(number, &|_| value), R::CONTROL_REGISTER)
            }
            Cause::Lmsw { word, .. } => (
                changes_owned(0, &|shadow| Cr0(shadow).with_status_word(word).0),
                R::CONTROL_REGISTER,
            ),
            Cause::MoveDr { .. } => (processor.has(P::MOV_DR_EXITING), R::MOV_DR),
            Cause::Io(io) if processor.has(P::IO_BITMAPS) => {
                (self.is_in_io_bitmaps(block, io), R::IO)
            }
            Cause::Io(_) => (processor.has(P::UNCONDITIONAL_IO_EXITING), R::IO),
            Cause::Invlpg(_) => (processor.has(P::INVLPG_EXITING), R::INVLPG),
            Cause::Exception(_) | Cause::Debug(_) => {
                let is_marked = field(Field::EXCEPTION_BITMAP) >> cause.vector()?.0 & 1 != 0;
                let is_inverted = matches!(cause, Cause::Exception(event) if event.vector == Vector::PF
                    && u64::from(event.error_code?) & field(Field::PAGE_FAULT_MASK)
                        != field(Field::PAGE_FAULT_MATCH));
                (is_marked != is_inverted, R::EXCEPTION_OR_NMI)
            }
            Cause::TaskSwitch { .. } => (true, R::TASK_SWITCH),
            Cause::NestedFault(fault) if fault.code.is_none() => (true, R::EPT_MISCONFIGURATION),
            Cause::NestedFault(_) => (true, R::EPT_VIOLATION),
            Cause::Interrupt => {
                (pin.has(PinControls::EXTERNAL_INTERRUPT_EXITING), R::EXTERNAL_INTERRUPT)
            }
            Cause::Nmi => (pin.has(PinControls::NMI_EXITING), R::EXCEPTION_OR_NMI),
            Cause::Init => (true, R::INIT),
            Cause::InterruptWindow => {
                (processor.has(P::INTERRUPT_WINDOW_EXITING), R::INTERRUPT_WINDOW)
            }
            Cause::NmiWindow => (processor.has(P::NMI_WINDOW_EXITING), R::NMI_WINDOW),
            Cause::PreemptionTimer => (true, R::PREEMPTION_TIMER),
            Cause::Shutdown => (true, R::TRIPLE_FAULT),
        };
        exits.then_some(reason)
    }

    /// The bitmaps for writing follow those for reading. An MSR that none covers always exits.
    fn is_in_msr_bitmaps(&self, block: Physical, processor: ProcessorControls, write: u64) -> bool {
        let msr = u64::from(self.arch.regs[RCX] as u32);
        let (first, within) = (msr - msr % MSRS_IN_A_RANGE, msr % MSRS_IN_A_RANGE);
        let range = MSR_RANGES.iter().position(|&range| range == first);
        range.filter(|_| processor.has(ProcessorControls::MSR_BITMAPS)).is_none_or(|range| {
            let bitmaps = Physical(Vmcs::read_field(&self.ram, block, Field::MSR_BITMAPS));
            self.bitmap_has(bitmaps, (2 * write + range as u64) * MSRS_IN_A_RANGE + within)
        })
    }

    /// An access that runs past the last port always exits.
    fn is_in_io_bitmaps(&self, block: Physical, Io { port, size, .. }: Io) -> bool {
        (u64::from(port)..u64::from(port) + u64::from(size)).any(|port| {
            let field = [Field::IO_BITMAP_A, Field::IO_BITMAP_B]
                .get((port / PORTS_IN_A_BITMAP) as usize)
                .copied();
            field.is_none_or(|field| {
                let bitmap = Physical(Vmcs::read_field(&self.ram, block, field));
                self.bitmap_has(bitmap, port % PORTS_IN_A_BITMAP)
            })
        })
    }
}

/// With the control that it takes, if any.
fn of_instruction(mnemonic: Mnemonic) -> Option<(ProcessorControls, ExitReason)> {
    use {ExitReason as R, Mnemonic::*, ProcessorControls as P};
    Some(match mnemonic {
        Hlt => (P::HLT_EXITING, R::HLT),
        Rdpmc => (P::RDPMC_EXITING, R::RDPMC),
        Rdtsc => (P::RDTSC_EXITING, R::RDTSC),
        Rdtscp => (P::RDTSC_EXITING, R::RDTSCP),
        Pause => (P::PAUSE_EXITING, R::PAUSE),
        Wbinvd => (P::WBINVD_EXITING, R::WBINVD),
        Cpuid => (P::NONE, R::CPUID),
        Invd => (P::NONE, R::INVD),
        Xsetbv => (P::NONE, R::XSETBV),
        Vmcall => (P::NONE, R::VMCALL),
        Vmclear => (P::NONE, R::VMCLEAR),
        Vmlaunch => (P::NONE, R::VMLAUNCH),
        Vmptrld => (P::NONE, R::VMPTRLD),
        Vmptrst => (P::NONE, R::VMPTRST),
        Vmread => (P::NONE, R::VMREAD),
        Vmresume => (P::NONE, R::VMRESUME),
        Vmwrite => (P::NONE, R::VMWRITE),
        Vmxoff => (P::NONE, R::VMXOFF),
        Vmxon => (P::NONE, R::VMXON),
        Invept => (P::NONE, R::INVEPT),
        Invvpid => (P::NONE, R::INVVPID),
        _ => return None,
    })
}
