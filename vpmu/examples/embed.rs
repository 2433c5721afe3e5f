//! How a VMM drives the PMU. The "CPU" here runs one endless user-mode loop of four
//! instructions, and the "guest kernel" samples it with PEBS.
//!
//! ```text
//! cargo run -p vpmu --example embed
//! ```

use std::error::Error;

use vpmu::{Config, Counts, Demand, Guest, Model, Pmu, Registers, Unmapped};

const LOOP: [u64; 4] = [0x40_1000, 0x40_1003, 0x40_1007, 0x40_100A];
const PERIOD: u64 = 1001;

const DS_AREA: u64 = 0x100;
const PEBS_BASE: u64 = DS_AREA + 0x20;
const PEBS_INDEX: u64 = DS_AREA + 0x28;
const PEBS_MAXIMUM: u64 = DS_AREA + 0x30;
const PEBS_THRESHOLD: u64 = DS_AREA + 0x38;
const PMC0_RESET: u64 = DS_AREA + 0x40;
const BUFFER: u64 = 0x200;
const RECORD_SIZE: u64 = 200;
const EVENTING_IP: u64 = 0xB0;

const IA32_PMC0: u32 = 0xC1;
const IA32_PERFEVTSEL0: u32 = 0x186;
const IA32_PERF_GLOBAL_STATUS: u32 = 0x38E;
const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
const IA32_PEBS_ENABLE: u32 = 0x3F1;
const IA32_DS_AREA: u32 = 0x600;
const USER_INSTRUCTIONS: u64 = 0x41_00C0;

struct Cpu {
    memory: [u8; 4096],
    retired: u64,
}

impl Cpu {
    /// Runs as far as the PMU allows. Returns what retired, and the last instruction's address.
    ///
    /// Were `demand.branches` or `demand.accesses` set, a real CPU would also pass them to
    /// `Pmu::branches` or `Pmu::accesses`.
    fn run(&mut self, demand: &Demand) -> ([Counts; 2], u64) {
        let cycles = demand.cycles.min(demand.ring_cycles[1]);
        let laps_before = self.retired / 4;
        self.retired += cycles;
        let branches = self.retired / 4 - laps_before;
        let user = Counts { cycles, instructions: cycles, branches, ..Counts::default() };
        ([Counts::default(), user], LOOP[(self.retired - 1) as usize % 4])
    }

    /// A real VMM walks the guest's page tables here.
    fn ram(&mut self, linear: u64, length: usize) -> Result<&mut [u8], Unmapped> {
        let rest = self.memory.get_mut(linear as usize..);
        rest.and_then(|rest| rest.get_mut(..length)).ok_or(Unmapped)
    }

    fn store(&mut self, linear: u64, value: u64) -> Result<(), Unmapped> {
        self.write(linear, &value.to_le_bytes())
    }
}

impl Guest for Cpu {
    fn read(&mut self, linear: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        bytes.copy_from_slice(self.ram(linear, bytes.len())?);
        Ok(())
    }

    fn write(&mut self, linear: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        self.ram(linear, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn registers(&mut self) -> Registers {
        let rip = LOOP[self.retired as usize % 4];
        Registers { rip, code_64: true, tsc: self.retired, ..Registers::default() }
    }
}

/// What a guest kernel does to start sampling. A VMM forwards each WRMSR, and turns
/// `MsrError::GeneralProtection` into a #GP.
fn start_sampling(pmu: &mut Pmu, cpu: &mut Cpu) -> Result<(), Box<dyn Error>> {
    cpu.store(PEBS_BASE, BUFFER)?;
    cpu.store(PEBS_INDEX, BUFFER)?;
    cpu.store(PEBS_MAXIMUM, BUFFER + RECORD_SIZE)?;
    cpu.store(PEBS_THRESHOLD, BUFFER + RECORD_SIZE)?;
    cpu.store(PMC0_RESET, PERIOD.wrapping_neg())?;
    pmu.write_msr(IA32_DS_AREA, DS_AREA)?;
    pmu.write_msr(IA32_PEBS_ENABLE, 1)?;
    pmu.write_msr(IA32_PMC0, PERIOD.wrapping_neg())?;
    pmu.write_msr(IA32_PERFEVTSEL0, USER_INSTRUCTIONS)?;
    Ok(())
}

/// What the guest's PMI handler does. A VMM only raises the local APIC's LVTPC interrupt.
fn handle_pmi(pmu: &mut Pmu, cpu: &mut Cpu) -> Result<(), Box<dyn Error>> {
    let mut ip = [0; 8];
    cpu.read(BUFFER + EVENTING_IP, &mut ip)?;
    println!("instruction {} was at {:#x}", cpu.retired, u64::from_le_bytes(ip));
    cpu.store(PEBS_INDEX, BUFFER)?;
    pmu.write_msr(IA32_PERF_GLOBAL_STATUS_RESET, pmu.read_msr(IA32_PERF_GLOBAL_STATUS)?)?;
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let config = Config::new(Model::Skylake);
    println!("CPUID leaf 0xA: {:08x?}", config.cpuid(0xA));
    let mut pmu = Pmu::new(&config);
    let mut cpu = Cpu { memory: [0; 4096], retired: 0 };
    start_sampling(&mut pmu, &mut cpu)?;

    while cpu.retired < 5 * PERIOD {
        let demand = pmu.demand(&mut cpu);
        let (rings, last_ip) = cpu.run(&demand);
        pmu.retire(&rings, last_ip, &mut cpu);
        if pmu.take_pmi() {
            handle_pmi(&mut pmu, &mut cpu)?;
        }
        while let Some(notice) = pmu.take_notice() {
            eprintln!("{notice}");
        }
    }
    Ok(())
}
