//! Runs a case in ring 3 of softcpu, under a kernel whose every exception handler is one HLT.

use softcpu::{Cpu, Exit, Limits, Reply, Retired, Trace};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{
    Attributes, Cr0, Cr4, DescriptorTable, Efer, Features, Gpr, PageEntry, Physical, Rflags,
    Segment, Sreg, State, System, Vector,
};

use crate::case::{Case, Context, Exception, Outcome};
use crate::layout::*;
use crate::{host, xsave};

/// Where ring 0 sees physical memory.
const KERNEL: u64 = 0xFFFF_9000_0000_0000;

// Physical addresses.
const GDT_AT: u64 = 0x1000;
const LDT_AT: u64 = 0x1100;
const TSS_AT: u64 = 0x1200;
const IDT_AT: u64 = 0x2000;
const HANDLERS: u64 = 0x3000;
const STACK_TOP: u64 = 0x5000;
const PML4: u64 = 0x5000;
const FRAMES: u64 = 0x2_0000;
const RAM_SIZE: usize = 0x4_0000;

const PRESENT: u64 = PageEntry::P.0;
const WRITABLE: u64 = PageEntry::RW.0;
const USER: u64 = PageEntry::US.0;
const NO_EXECUTE: u64 = PageEntry::XD.0;
const HLT: u8 = 0xF4;
const TSS_SIZE: u32 = 104;

/// The physical page of an offset in the window. No two are neighbours.
fn frame(offset: u64) -> u64 {
    FRAMES + 2 * offset
}

/// As in vmm, the extensions need an x86-64-v3 host.
pub fn features() -> Features {
    let is_v3 = Features::V3.without(Features::V2).iter().all(|one| host::FEATURES.has(one));
    if is_v3 { softcpu::IMPLEMENTED } else { Features::V2 }
}

/// All that a run shows.
#[derive(Clone, PartialEq, Eq)]
pub struct Report {
    pub outcome: Outcome,
    pub retired: Retired,
    pub trace: Trace,
}

pub struct Soft {
    pub cpu: Cpu,
    pub limits: Limits,
    /// The system registers that each case starts with.
    pub system: System,
    memory: GuestMemoryMmap,
    next_table: u64,
}

impl Soft {
    pub fn new(has_ldt: bool) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
        let table = |at, limit, attributes| Segment {
            selector: 0,
            base: KERNEL + at,
            limit,
            attributes: Attributes(attributes),
        };
        let ldtr = table(LDT_AT, size_of_val(&LDT) as u32 - 1, 0x82);
        let system = System {
            ldtr: if has_ldt { ldtr } else { Segment::default() },
            tr: table(TSS_AT, TSS_SIZE - 1, 0x8B),
            gdtr: DescriptorTable { base: KERNEL + GDT_AT, limit: size_of_val(&GDT) as u16 - 1 },
            idtr: DescriptorTable { base: KERNEL + IDT_AT, limit: 0xFFF },
            cr0: Cr0::PE | Cr0::MP | Cr0::ET | Cr0::NE | Cr0::WP | Cr0::AM | Cr0::PG,
            cr3: PML4,
            cr4: Cr4::PAE | Cr4::OSFXSR | Cr4::OSXMMEXCPT | Cr4::OSXSAVE | Cr4::FSGSBASE,
            xcr0: xsave::COMPONENTS,
            efer: Efer::LME | Efer::LMA | Efer::NXE,
            ..State::reset().system
        };
        let (mut cpu, limits) = (Cpu::new(memory.clone(), 1), Limits::cycles(1 << 20));
        cpu.set_features(features());
        let mut soft = Self { cpu, limits, system, memory, next_table: PML4 + PAGE };
        soft.build_descriptor_tables();
        soft.build_page_tables();
        soft
    }

    fn put(&self, physical: u64, values: &[u64]) {
        for (at, &value) in (physical..).step_by(8).zip(values) {
            self.memory.write_obj(value, GuestAddress(at)).unwrap();
        }
    }

    fn get(&self, physical: u64) -> u64 {
        self.memory.read_obj(GuestAddress(physical)).unwrap()
    }

    fn build_descriptor_tables(&self) {
        self.put(GDT_AT, &GDT);
        self.put(LDT_AT, &LDT);
        self.put(TSS_AT + 4, &[KERNEL + STACK_TOP]);
        // No I/O permission bitmap.
        self.put(TSS_AT + 102, &[TSS_SIZE.into()]);
        self.memory.write_slice(&[HLT; 256], GuestAddress(HANDLERS)).unwrap();
        for vector in 0..256 {
            // As in Linux, ring 3 may raise #BP and #OF itself.
            let attributes = if vector == 3 || vector == 4 { 0xEE } else { 0x8E };
            let low = (HANDLERS + vector) | u64::from(KERNEL_CODE) << 16 | attributes << 40;
            self.put(IDT_AT + 16 * vector, &[low, KERNEL >> 32]);
        }
    }

    fn build_page_tables(&mut self) {
        for page in (GDT_AT..STACK_TOP).step_by(PAGE as usize) {
            self.map(KERNEL + page, page | WRITABLE);
        }
        for offset in CODE.step_by(PAGE as usize).chain(DATA.step_by(PAGE as usize)) {
            let rights = match offset {
                READ_ONLY => NO_EXECUTE,
                _ if DATA.contains(&offset) => NO_EXECUTE | WRITABLE,
                _ => 0,
            };
            self.map(LOW_WINDOW + offset, frame(offset) | USER | rights);
            self.map(HIGH_WINDOW + offset, frame(offset) | USER | rights);
        }
    }

    fn map(&mut self, linear: u64, entry: u64) {
        let slot = |table: u64, shift: u32| table + 8 * (linear >> shift & 0x1FF);
        let mut table = PML4;
        for shift in [39, 30, 21] {
            if self.get(slot(table, shift)) == 0 {
                self.put(slot(table, shift), &[self.next_table | PRESENT | WRITABLE | USER]);
                self.next_table += PAGE;
            }
            table = self.get(slot(table, shift)) & !(PAGE - 1);
        }
        self.put(slot(table, 12), &[entry | PRESENT]);
    }

    fn load(&mut self, case: &Case) {
        let mut code = [0; (CODE.end - CODE.start) as usize];
        case.write_code(&mut code);
        for (range, bytes) in [(CODE, &code[..]), (DATA, &case.data.0)] {
            for (offset, page) in range.step_by(PAGE as usize).zip(bytes.chunks(PAGE as usize)) {
                self.memory.write_slice(page, GuestAddress(frame(offset))).unwrap();
            }
        }
        self.cpu.memory_changed(Physical(frame(CODE.start))..Physical(frame(CODE.end)));
        let Context { gpr, rip, rflags, selectors, fpu } = case.context.clone();
        let segments = std::array::from_fn(|i| Segment {
            base: case.segment_base(Sreg::ALL[i]),
            ..segment(selectors[i])
        });
        let system = System { segments, ..self.system.clone() };
        self.cpu.set_state(&State { gpr, rip, rflags, system, fpu });
        self.cpu.set_tsc(0);
    }

    /// Fails with the exit of a run that reached no handler.
    pub fn run(&mut self, case: &Case) -> Result<Report, Exit> {
        self.load(case);
        let mut exit = self.cpu.run(&self.limits);
        // A traced run yields often, but no case takes this many turns.
        for _ in 0..1000 {
            exit = match exit {
                Exit::Request(_) => self.cpu.reply(Reply::Cpuid([0; 4])),
                Exit::Yield | Exit::DebugException => self.cpu.run(&self.limits),
                _ => break,
            };
        }
        assert_eq!(self.cpu.statistics().refusals, 0, "the translator's check refuses\n{case}");
        let retired = Retired { last_ip: 0, ..self.cpu.take_retired() };
        let trace = std::mem::take(self.cpu.trace());
        if exit == Exit::Halted {
            Ok(Report { outcome: self.outcome(), retired, trace })
        } else {
            Err(exit)
        }
    }

    /// The state of ring 3, put together from the exception's stack frame.
    fn outcome(&self) -> Outcome {
        let State { mut gpr, rip: after_hlt, system, fpu, .. } = self.cpu.state();
        let [error_code, rip, cs, rflags, rsp, ss] =
            [48, 40, 32, 24, 16, 8].map(|depth| self.get(STACK_TOP - depth));
        let error_code = if gpr[Gpr::RSP] == KERNEL + STACK_TOP - 48 { error_code } else { 0 };
        let vector = Vector((after_hlt - 1 - KERNEL - HANDLERS) as u8);
        let address = if vector == Vector::PF { system.cr2 } else { 0 };
        let mut selectors = system.segments.map(|segment| segment.selector);
        (selectors[Sreg::CS as usize], selectors[Sreg::SS as usize], gpr[Gpr::RSP]) =
            (cs as u16, ss as u16, rsp);
        let mut data = vec![0; Data::SIZE];
        for (offset, page) in DATA.step_by(PAGE as usize).zip(data.chunks_mut(PAGE as usize)) {
            self.memory.read_slice(page, GuestAddress(frame(offset))).unwrap();
        }
        Outcome {
            exception: Exception { vector, error_code, address },
            context: Context { gpr, rip, rflags: Rflags(rflags), selectors, fpu },
            data: Data(data),
        }
    }
}
