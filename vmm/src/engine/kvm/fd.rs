//! One vCPU's descriptor: its exits as plain values, and the ioctls that kvm-ioctls leaves out.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::slice;

use kvm_bindings::{
    KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr, kvm_interrupt, kvm_run,
    kvm_signal_mask, kvm_sync_regs,
};
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::signal::get_blocked_signals;

use super::error::{During, Error};
use crate::engine::isa::InstructionSet;

mod request {
    use super::{KVMIO, kvm_device_attr, kvm_interrupt, kvm_signal_mask};
    use vmm_sys_util::ioctl_iow_nr;

    ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);
    ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8B, kvm_signal_mask);
    ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xE1, kvm_device_attr);
    ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xE2, kvm_device_attr);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The data of both are in [`Fd::port_data`].
    PortRead(u16),
    PortWrite(u16),
    MmioRead {
        address: u64,
        size: u8,
    },
    MmioWrite {
        address: u64,
        size: u8,
        value: u64,
    },
    ReadMsr(u32),
    WriteMsr(u32, u64),
    /// RIP is past the HLT.
    Halt,
    /// An interrupt can be taken, or CR8 has dropped.
    Window,
    /// A signal is pending, or the run was only to finish an instruction.
    Interrupted,
    /// KVM cannot run the instruction at RIP.
    Stuck,
    Shutdown,
}

impl Exit {
    /// Whether the instruction ends only with the next KVM_RUN. Until then the vCPU's state is
    /// not all to be had.
    pub fn is_unfinished(self) -> bool {
        !matches!(
            self,
            Self::Halt | Self::Window | Self::Interrupted | Self::Stuck | Self::Shutdown
        )
    }
}

pub struct Fd {
    pub kvm: VcpuFd,
    pub isa: InstructionSet,
    /// XCR0 is kept at every component, since the guest could not raise it.
    pub loses_xsetbv: bool,
}

impl Fd {
    pub fn new(mut kvm: VcpuFd, isa: InstructionSet) -> Self {
        kvm.set_sync_valid_reg(SyncReg::Register);
        kvm.set_sync_valid_reg(SyncReg::SystemRegister);
        Self { kvm, isa, loses_xsetbv: false }
    }

    /// The page that KVM shares with us.
    pub fn page(&mut self) -> &mut kvm_run {
        self.kvm.get_kvm_run()
    }

    /// The general and system registers, which KVM copies out at each exit.
    pub fn registers(&mut self) -> &mut kvm_sync_regs {
        self.kvm.sync_regs_mut()
    }

    /// With `finish_only`, ends the last exit's instruction and begins no other.
    pub fn run(&mut self, finish_only: bool) -> Result<Exit, Error> {
        self.kvm.set_kvm_immediate_exit(finish_only.into());
        Ok(match self.kvm.run() {
            Ok(VcpuExit::IoIn(port, _)) => Exit::PortRead(port),
            Ok(VcpuExit::IoOut(port, _)) => Exit::PortWrite(port),
            Ok(VcpuExit::MmioRead(address, data)) => {
                Exit::MmioRead { address, size: data.len() as u8 }
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                Exit::MmioWrite { address, size: data.len() as u8, value: little_endian(data) }
            }
            Ok(VcpuExit::X86Rdmsr(access)) => Exit::ReadMsr(access.index),
            Ok(VcpuExit::X86Wrmsr(access)) => Exit::WriteMsr(access.index, access.data),
            Ok(VcpuExit::Hlt) => Exit::Halt,
            Ok(VcpuExit::IrqWindowOpen | VcpuExit::SetTpr) => Exit::Window,
            Ok(VcpuExit::InternalError) => Exit::Stuck,
            Ok(VcpuExit::Shutdown) => Exit::Shutdown,
            Ok(other) => return Err(Error::Exit(format!("{other:x?}"))),
            Err(error) if error.errno() == libc::EINTR => Exit::Interrupted,
            Err(error) => return Err(error).during("KVM_RUN"),
        })
    }

    /// After a port exit, the bytes of each access. A string instruction makes several at once.
    pub fn port_data(&mut self) -> slice::ChunksExactMut<'_, u8> {
        let page = self.page();
        assert_eq!(page.exit_reason, kvm_bindings::KVM_EXIT_IO);
        // SAFETY: the exit's reason says that this member of the union is the one in use.
        let io = unsafe { page.__bindgen_anon_1.io };
        let (start, size) = (&raw mut *page, usize::from(io.size));
        // SAFETY: KVM puts the data at this offset of the same mapping, which `self` keeps.
        let data = unsafe {
            slice::from_raw_parts_mut(
                start.cast::<u8>().add(io.data_offset as usize),
                size * io.count as usize,
            )
        };
        data.chunks_exact_mut(size)
    }

    pub fn reply_to_mmio(&mut self, value: u64) {
        self.page().__bindgen_anon_1.mmio.data = value.to_le_bytes();
    }

    /// `None` raises #GP. The value is ignored for a write.
    pub fn reply_to_msr(&mut self, value: Option<u64>) {
        let exit = &mut self.page().__bindgen_anon_1;
        exit.msr.error = value.is_none().into();
        exit.msr.data = value.unwrap_or(0);
    }

    /// KVM delivers it at the next entry, whether or not the guest can take it.
    pub fn interrupt(&self, vector: u8) -> Result<(), Error> {
        // SAFETY: this ioctl reads a `kvm_interrupt`.
        unsafe { self.ioctl(request::KVM_INTERRUPT(), &kvm_interrupt { irq: vector.into() }) }
            .during("KVM_INTERRUPT")
    }

    /// Lets a signal that this thread has blocked end KVM_RUN.
    pub fn unblock_while_running(&self, signal: c_int) -> Result<(), Error> {
        let blocked = get_blocked_signals().map_err(|error| io::Error::other(error.to_string()));
        let others =
            blocked.during("pthread_sigmask")?.into_iter().filter(|&other| other != signal);
        let set = others.fold(0_u64, |set, signal| set | 1 << (signal - 1));
        let mask = [size_of_val(&set) as u32, set as u32, (set >> 32) as u32];
        // SAFETY: this ioctl reads a length and then that many bytes.
        unsafe { self.ioctl(request::KVM_SET_SIGNAL_MASK(), &mask) }.during("KVM_SET_SIGNAL_MASK")
    }

    /// The guest's TSC is the host's plus this. Small writes to the MSR itself are ignored by KVM.
    pub fn set_tsc_offset(&self, mut offset: u64) -> Result<(), Error> {
        self.tsc_offset_ioctl(request::KVM_SET_DEVICE_ATTR(), &mut offset)
    }

    pub fn tsc_offset(&self) -> Result<u64, Error> {
        let mut offset = 0;
        self.tsc_offset_ioctl(request::KVM_GET_DEVICE_ATTR(), &mut offset)?;
        Ok(offset)
    }

    fn tsc_offset_ioctl(&self, request: c_ulong, offset: &mut u64) -> Result<(), Error> {
        let attribute = kvm_device_attr {
            flags: 0,
            group: KVM_VCPU_TSC_CTRL,
            attr: KVM_VCPU_TSC_OFFSET.into(),
            addr: &raw mut *offset as u64,
        };
        // SAFETY: both requests read a `kvm_device_attr`, and touch one u64 at its address.
        unsafe { self.ioctl(request, &attribute) }.during("KVM_VCPU_TSC_OFFSET")
    }

    /// # Safety
    ///
    /// `argument` must be what the request reads.
    unsafe fn ioctl<T>(&self, request: c_ulong, argument: &T) -> io::Result<()> {
        // SAFETY: the caller vouches for the argument.
        let result = unsafe { ioctl_with_ref(&self.kvm, request, argument) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
