//! The oracle: what a program retires on the host's own processor, single-stepped with ptrace.
//!
//! It holds for a program that takes the same path on every machine: one built with `-nostdlib`
//! that reads no CPUID, auxiliary vector, environment or vDSO, and has one thread. Its signals must
//! come from its own instructions, and none may be SIGTRAP.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

pub use iced_x86::FlowControl;
use iced_x86::{Decoder, DecoderOptions, Instruction};

use crate::{Program, Result, fail, skip};

const LONGEST_INSTRUCTION: usize = 15;
/// The code segment of Linux's 32-bit processes.
const USER32_CS: u64 = 0x23;

/// Every instruction that a program retired, the system call that ended it included.
pub struct Trace {
    /// Their addresses, in order. A whole REP string instruction or gather appears once.
    pub instructions: Vec<u64>,
    pub exit_status: i32,
    /// For each signal, the place of its handler in `instructions`, and the address it interrupted.
    pub signals: BTreeMap<usize, u64>,
    decoded: HashMap<u64, Instruction>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Branch {
    pub from: u64,
    /// The next instruction in ring 3, or 0 if there was none.
    pub to: u64,
    pub flow: FlowControl,
    pub taken: bool,
    /// A system call.
    pub enters_kernel: bool,
}

impl Trace {
    pub fn of(program: &Program) -> Result<Self> {
        let mut command = program.command();
        command.stdin(Stdio::null()).stdout(Stdio::null());
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| ptrace(libc::PTRACE_TRACEME, 0, std::ptr::null_mut())) };
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => return skip(format!("cannot run {program} under ptrace: {error}")),
        };
        let trace = Self::follow(child.id() as libc::pid_t);
        if trace.is_err() {
            child.kill()?;
            child.wait()?;
        }
        trace
    }

    fn follow(pid: libc::pid_t) -> Result<Self> {
        let mut status = wait(pid)?;
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        let (mut instructions, mut decoded) = (Vec::new(), HashMap::new());
        let mut signals = BTreeMap::new();
        while libc::WIFSTOPPED(status) {
            let registers = registers(pid)?;
            if libc::WSTOPSIG(status) != libc::SIGTRAP {
                // That instruction has not retired. The next stop is at the handler.
                instructions.pop_if(|last| *last == registers.rip);
                signals.insert(instructions.len(), registers.rip);
                let signal = std::ptr::without_provenance_mut(libc::WSTOPSIG(status) as usize);
                ptrace(libc::PTRACE_SINGLESTEP, pid, signal)?;
                status = wait(pid)?;
                continue;
            }
            let instruction = match decoded.entry(registers.rip) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(decode(&memory, &registers)?),
            };
            // Stepping stops after each iteration of a REP, and where a gather meets a page fault.
            let has_parts = instruction.is_string_instruction() || instruction.is_vsib();
            if !(has_parts && instructions.last() == Some(&registers.rip)) {
                instructions.push(registers.rip);
            }
            ptrace(libc::PTRACE_SINGLESTEP, pid, std::ptr::null_mut())?;
            status = wait(pid)?;
        }
        if !libc::WIFEXITED(status) {
            return fail(format!("the traced program died of a signal: wait status {status:#x}"));
        }
        Ok(Self { instructions, exit_status: libc::WEXITSTATUS(status), signals, decoded })
    }

    /// The instruction at an address in the trace.
    pub fn instruction_at(&self, address: u64) -> &Instruction {
        &self.decoded[&address]
    }

    /// Every retired branch, taken or not.
    pub fn branches(&self) -> impl Iterator<Item = Branch> {
        let successors = self.instructions.iter().chain(&[0]).enumerate().skip(1);
        let successors = successors.map(|(place, next)| self.signals.get(&place).unwrap_or(next));
        self.instructions.iter().zip(successors).filter_map(|(&from, &to)| {
            let instruction = self.instruction_at(from);
            let flow = instruction.flow_control();
            let taken = flow != FlowControl::ConditionalBranch || to != instruction.next_ip();
            let enters_kernel = flow == FlowControl::Interrupt
                || flow == FlowControl::Call && !instruction.is_call_near();
            (flow != FlowControl::Next).then_some(Branch { from, to, flow, taken, enters_kernel })
        })
    }

    /// The source and target of each taken branch from ring 3 to ring 3.
    pub fn taken_branches(&self) -> Vec<(u64, u64)> {
        let taken = self.branches().filter(|branch| branch.taken && !branch.enters_kernel);
        taken.map(|branch| (branch.from, branch.to)).collect()
    }
}

fn decode(memory: &File, registers: &libc::user_regs_struct) -> io::Result<Instruction> {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let length = memory.read_at(&mut bytes, registers.rip)?;
    let bitness = if registers.cs == USER32_CS { 32 } else { 64 };
    Ok(Decoder::with_ip(bitness, &bytes[..length], registers.rip, DecoderOptions::NONE).decode())
}

fn registers(pid: libc::pid_t) -> io::Result<libc::user_regs_struct> {
    let mut registers = MaybeUninit::uninit();
    ptrace(libc::PTRACE_GETREGS, pid, registers.as_mut_ptr())?;
    // SAFETY: PTRACE_GETREGS succeeded, so it filled the structure.
    Ok(unsafe { registers.assume_init() })
}

fn ptrace(request: u32, pid: libc::pid_t, data: *mut libc::user_regs_struct) -> io::Result<()> {
    // SAFETY: of the requests made here only PTRACE_GETREGS follows `data`, and it gets a valid one.
    match unsafe { libc::ptrace(request, pid, 0usize, data) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn wait(pid: libc::pid_t) -> io::Result<i32> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    match unsafe { libc::waitpid(pid, &mut status, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(status),
    }
}
