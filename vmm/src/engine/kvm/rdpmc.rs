//! Catching RDPMC, which KVM never hands over: with its own PMU off, it raises #GP in the guest.
//!
//! So the first byte of the guest's #GP handler is replaced by an IN, which always exits. If the
//! frame points at an RDPMC, the exception is undone and the instruction finished here. Any other
//! #GP goes on to the handler, with the byte put back for one step on the software CPU.
//!
//! A hardware breakpoint would leave memory alone, but KVM would take all four debug registers from
//! the guest for it. A HLT need not exit while an interrupt waits (SVM's INTERCEPT_IDLE_HLT), and
//! after an OUT, KVM may or may not have advanced RIP.
//!
//! Only long mode is handled, and a change to the IDT is seen at the next exit.

use std::sync::{Arc, Mutex};

use kvm_bindings::{kvm_segment, kvm_sregs};
use kvm_ioctls::SyncReg;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Attributes, Cr4, Efer, Gate, MAX_INSTRUCTION_LENGTH, Rflags, Segment, Vector, selector};

use super::fd::Fd;
use super::state::segment_to_kvm;
use crate::layout::PAGE_SIZE;

const IN_AL_DX: u8 = 0xEC;
const RDPMC: [u8; 2] = [0x0F, 0x33];
/// Those that RDPMC ignores: all but LOCK.
const PREFIXES: [u8; 10] = [0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF2, 0xF3];
const REX: std::ops::Range<u8> = 0x40..0x50;

const GATE_SIZE: u64 = Gate::size(true);

/// The bytes that have been replaced. Processors usually share a handler.
pub struct Patches {
    memory: GuestMemoryMmap,
    list: Mutex<Vec<Patch>>,
}

struct Patch {
    address: GuestAddress,
    original: u8,
    /// A bit for each processor that relies on it.
    users: u64,
}

impl Patches {
    pub fn new(memory: GuestMemoryMmap) -> Self {
        Self { memory, list: Mutex::default() }
    }

    fn is_in_place(&self, address: GuestAddress) -> bool {
        self.memory.read_obj::<u8>(address).is_ok_and(|byte| byte == IN_AL_DX)
    }

    fn add(&self, address: GuestAddress, cpu: usize) -> Option<()> {
        let mut list = self.list.lock().unwrap();
        let byte = self.memory.read_obj(address).ok()?;
        match list.iter_mut().find(|patch| patch.address == address) {
            Some(patch) => {
                patch.users |= 1 << cpu;
                // The guest has written new code over it.
                if byte != IN_AL_DX {
                    patch.original = byte;
                }
            }
            None => list.push(Patch { address, original: byte, users: 1 << cpu }),
        }
        self.memory.write_obj(IN_AL_DX, address).ok()
    }

    fn remove(&self, cpu: usize) {
        self.list.lock().unwrap().retain_mut(|patch| {
            patch.users &= !(1 << cpu);
            if patch.users == 0 && self.is_in_place(patch.address) {
                self.memory.write_obj(patch.original, patch.address).expect("it was just read");
            }
            patch.users != 0
        });
    }
}

/// Where one processor's #GP handler was found.
struct Site {
    idt_base: u64,
    gate_address: GuestAddress,
    gate: u128,
    handler: u64,
    handler_address: GuestAddress,
}

/// One processor's catch.
pub struct Trap {
    patches: Arc<Patches>,
    cpu: usize,
    site: Option<Site>,
}

/// An RDPMC that has just raised #GP.
pub struct Rdpmc {
    pub counter: u32,
    pub user: bool,
    pub rip: u64,
    length: u64,
    rsp: u64,
    rflags: u64,
    cs: kvm_segment,
    ss: kvm_segment,
}

impl Trap {
    pub fn new(patches: Arc<Patches>, cpu: usize) -> Self {
        Self { patches, cpu, site: None }
    }

    /// The linear address of the IN.
    pub fn address(&self) -> Option<u64> {
        self.site.as_ref().map(|site| site.handler)
    }

    /// Sets the trap, or moves it after the guest. Says whether it is set.
    pub fn set(&mut self, fd: &mut Fd) -> bool {
        let sregs = &fd.registers().sregs;
        let gate_end = (u64::from(Vector::GP.0) + 1) * GATE_SIZE;
        let has_gate =
            Efer(sregs.efer).has(Efer::LMA) && u64::from(sregs.idt.limit) >= gate_end - 1;
        let idt_base = sregs.idt.base;
        let unchanged = |site: &Site| {
            site.idt_base == idt_base
                && self.patches.memory.read_obj(site.gate_address).ok() == Some(site.gate)
                && self.patches.is_in_place(site.handler_address)
        };
        if !(has_gate && self.site.as_ref().is_some_and(unchanged)) {
            self.lift();
            self.site = has_gate.then(|| self.place(fd, idt_base)).flatten();
        }
        self.site.is_some()
    }

    pub fn lift(&mut self) {
        if self.site.take().is_some() {
            self.patches.remove(self.cpu);
        }
    }

    fn place(&self, fd: &Fd, idt_base: u64) -> Option<Site> {
        let mut linear = LinearMemory::new(fd, &self.patches.memory);
        let at = idt_base.wrapping_add(u64::from(Vector::GP.0) * GATE_SIZE);
        let gate_address =
            linear.translate(at).filter(|_| at % PAGE_SIZE <= PAGE_SIZE - GATE_SIZE)?;
        let gate: u128 = linear
            .memory
            .read_obj(gate_address)
            .ok()
            .filter(|&gate| Gate(gate).attributes().has(Attributes::P))?;
        let handler = Gate(gate).offset();
        let handler_address = linear.translate(handler)?;
        self.patches.add(handler_address, self.cpu)?;
        Some(Site { idt_base, gate_address, gate, handler, handler_address })
    }

    /// At the handler's entry, the RDPMC that led there, if it had the privilege to run.
    pub fn cause(&self, fd: &mut Fd) -> Option<Rdpmc> {
        let (regs, sregs) = (fd.registers().regs, fd.registers().sregs);
        let mut linear = LinearMemory::new(fd, &self.patches.memory);
        let frame: [u8; 48] = linear.read(regs.rsp)?;
        let [error_code, rip, cs, rflags, rsp, ss]: [u64; 6] = zerocopy::transmute!(frame);
        let user = selector::rpl(cs as u16) != 0;
        if error_code != 0 || user && !Cr4(sregs.cr4).has(Cr4::PCE) {
            return None;
        }
        let cs = linear.segment(&sregs, &sregs.cs, cs as u16).filter(|cs| cs.present != 0)?;
        let ss = linear.segment(&sregs, &sregs.ss, ss as u16)?;

        let start = if cs.l != 0 { rip } else { cs.base.wrapping_add(rip) & u64::from(u32::MAX) };
        let is_prefix =
            |[byte]: [u8; 1]| PREFIXES.contains(&byte) || cs.l != 0 && REX.contains(&byte);
        let opcode = (0..=(MAX_INSTRUCTION_LENGTH - RDPMC.len()) as u64)
            .find(|&at| !linear.read(start.wrapping_add(at)).is_some_and(is_prefix))?;
        let length = opcode + RDPMC.len() as u64;
        (linear.read(start.wrapping_add(opcode))? == RDPMC).then_some(Rdpmc {
            counter: regs.rcx as u32,
            user,
            length,
            rip,
            rsp,
            rflags,
            cs,
            ss,
        })
    }
}

impl Rdpmc {
    /// Whether a #DB must follow it.
    pub fn is_single_stepped(&self) -> bool {
        Rflags(self.rflags).has(Rflags::TF)
    }

    /// Undoes the exception, back to just before the instruction. Unlike IRET, this leaves NMIs
    /// blocked: Linux reads its counters in the NMI handler.
    pub fn unwind(&self, fd: &mut Fd) {
        let registers = fd.registers();
        let regs = &mut registers.regs;
        (regs.rip, regs.rsp, regs.rflags) = (self.rip, self.rsp, self.rflags);
        let sregs = &mut registers.sregs;
        if (sregs.cs, sregs.ss) != (self.cs, self.ss) {
            (sregs.cs, sregs.ss) = (self.cs, self.ss);
            // `__get_sregs` never clears a bit here, and KVM would inject that old interrupt again.
            sregs.interrupt_bitmap = Default::default();
            fd.kvm.set_sync_dirty_reg(SyncReg::SystemRegister);
        }
        fd.kvm.set_sync_dirty_reg(SyncReg::Register);
    }

    /// Retires the instruction, after [`Self::unwind`].
    pub fn finish(&self, fd: &mut Fd, value: u64) {
        let regs = &mut fd.registers().regs;
        (regs.rdx, regs.rax) = (value >> 32, value & u64::from(u32::MAX));
        regs.rip = regs.rip.wrapping_add(self.length);
        regs.rflags &= !Rflags::RF.0;
    }
}

/// Guest memory by linear address, with supervisor rights.
struct LinearMemory<'a> {
    fd: &'a Fd,
    memory: &'a GuestMemoryMmap,
    /// The last page that was translated, and its physical address.
    page: Option<(u64, u64)>,
}

impl<'a> LinearMemory<'a> {
    fn new(fd: &'a Fd, memory: &'a GuestMemoryMmap) -> Self {
        Self { fd, memory, page: None }
    }

    fn translate(&mut self, address: u64) -> Option<GuestAddress> {
        let offset = address % PAGE_SIZE;
        let page = address - offset;
        if self.page.is_none_or(|(last, _)| last != page) {
            let found = self.fd.kvm.translate_gva(page).ok().filter(|found| found.valid != 0)?;
            self.page = Some((page, found.physical_address));
        }
        self.page.map(|(_, physical)| GuestAddress(physical + offset))
    }

    fn read<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let in_first_page = N.min((PAGE_SIZE - address % PAGE_SIZE) as usize);
        let (first, second) = bytes.split_at_mut(in_first_page);
        for (part, at) in [(first, address), (second, address.wrapping_add(in_first_page as u64))] {
            if !part.is_empty() {
                self.memory.read_slice(part, self.translate(at)?).ok()?;
            }
        }
        Some(bytes)
    }

    /// What a segment register holds once `selector` is back in it.
    fn segment(
        &mut self,
        sregs: &kvm_sregs,
        now: &kvm_segment,
        selector: u16,
    ) -> Option<kvm_segment> {
        if selector == now.selector {
            return Some(*now);
        }
        if selector::is_null(selector) {
            return Some(kvm_segment {
                selector,
                dpl: selector as u8,
                unusable: 1,
                ..Default::default()
            });
        }
        let table = if selector & selector::TI != 0 { sregs.ldt.base } else { sregs.gdt.base };
        let offset = selector::offset(selector);
        let descriptor = u64::from_le_bytes(self.read(table.wrapping_add(offset))?);
        Some(segment_to_kvm(&Segment::from_descriptor(selector, descriptor)))
    }
}
