//! String instructions. With a REP prefix each iteration commits, and the whole retires once.

use std::ptr::with_exposed_provenance_mut;

use iced_x86::{Instruction, Mnemonic, OpKind};
use x86::Gpr::{RAX, RCX, RDI, RDX, RSI};
use x86::{Dr6, Gpr, Linear, PAGE_SIZE, Rflags, Sreg};

use super::alone;
use super::arithmetic::subtract;
use super::external::{begin_io, read_port, write_port};
use crate::core::Core;
use crate::decode::segment_register;
use crate::fault::{Fault, Result, require};
use crate::memory::{Intent, LINE_SIZE};
use crate::nested::Io;
use crate::op::{Handler, Op};
use crate::retired::AccessKind;
use crate::run::MAX_ITERATIONS;
use crate::status::Status;
use crate::word::{Word, mask, sized};

const MOVS: u8 = 0;
const STOS: u8 = 1;
const LODS: u8 = 2;
const CMPS: u8 = 3;
const SCAS: u8 = 4;
const INS: u8 = 5;
const OUTS: u8 = 6;

/// Values of [`Op::aux`].
const ONCE: u8 = 0;
const REPE: u8 = 1;
const REPNE: u8 = 2;

/// The iterations after which the run loop gets a turn.
const BURST: u64 = 1 << 16;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    if !instruction.is_string_instruction() {
        return None;
    }
    op.address_size = instruction.op_kinds().find_map(|kind| match kind {
        OpKind::MemorySegSI | OpKind::MemoryESDI => Some(2),
        OpKind::MemorySegESI | OpKind::MemoryESEDI => Some(4),
        OpKind::MemorySegRSI | OpKind::MemoryESRDI => Some(8),
        _ => None,
    })?;
    op.segment = segment_register(instruction.memory_segment());
    if instruction.has_repe_prefix() || instruction.has_repne_prefix() {
        op.aux = if instruction.has_repe_prefix() { REPE } else { REPNE };
        // Whether it loads or stores depends on its count, so the handler reports that.
        op.traits &= !(Op::LOADS | Op::STORES);
    }
    let size = instruction.memory_size().size();
    Some(match instruction.mnemonic() {
        Movsb | Movsw | Movsd | Movsq => sized!(size, string, MOVS),
        Stosb | Stosw | Stosd | Stosq => sized!(size, string, STOS),
        Lodsb | Lodsw | Lodsd | Lodsq => sized!(size, string, LODS),
        Cmpsb | Cmpsw | Cmpsd | Cmpsq => sized!(size, string, CMPS),
        Scasb | Scasw | Scasd | Scasq => sized!(size, string, SCAS),
        Insb | Insw | Insd => alone(op, sized!(size, string, INS)),
        _ => alone(op, sized!(size, string, OUTS)),
    })
}

const fn uses_source(kind: u8) -> bool {
    matches!(kind, MOVS | LODS | CMPS | OUTS)
}

const fn uses_destination(kind: u8) -> bool {
    !matches!(kind, LODS | OUTS)
}

const fn stores(kind: u8) -> bool {
    matches!(kind, MOVS | STOS | INS)
}

fn string<T: Word, const KIND: u8>(core: &mut Core, op: &Op) -> Result {
    if KIND == INS || KIND == OUTS {
        let (port, size) = (core.arch.regs[RDX] as u16, T::BYTES as u8);
        begin_io(
            core,
            Io { port, size, is_in: KIND == INS, is_string: true, repeats: op.aux != ONCE },
        )?;
    }
    if op.aux == ONCE {
        return iteration::<T, KIND>(core, op);
    }
    // An unfinished CMPS or SCAS leaves the flags as they were (Intel SDM volume 2, "REP").
    let before = core.arch.status;
    repeat::<T, KIND>(core, op).inspect_err(|_| core.arch.status = before)
}

#[inline(always)]
fn repeat<T: Word, const KIND: u8>(core: &mut Core, op: &Op) -> Result {
    let mut count = core.arch.regs[RCX] & mask(op.address_size);
    if count == 0 {
        return Ok(());
    }
    if matches!(KIND, MOVS | STOS) {
        announce::<T, KIND>(core, op, count)?;
    }
    let short = count <= BURST && core.run.iterations + count < MAX_ITERATIONS;
    // A string that is stepped from half way would trace a second first access.
    let whole = short && (!core.run.checks_accesses || cannot_fail::<T, KIND>(core, op, count));
    require(whole || core.run.stepping, Fault::Retry)?;
    let mut allowance = if core.flight.single_step { 1 } else { BURST };
    let mut first = true;
    while count > 0 {
        // A watchpoint that a load of SS has put off waits for the first iteration.
        require(
            first || allowance > 0 && core.arch.sys.pending_debug == Dr6::NONE,
            Fault::Unfinished,
        )?;
        let traces_all = first && core.run.checks_accesses;
        let mut done =
            if traces_all { 0 } else { in_bulk::<T, KIND>(core, op, count.min(allowance)) };
        if done == 0 {
            iteration::<T, KIND>(core, op)?;
            if !first {
                keep_accesses_that_enter_lines::<T>(core);
            }
            done = 1;
        }
        (count, allowance, first) = (count - done, allowance - done, false);
        core.arch.set_gpr_sized(RCX, op.address_size, count);
        core.run.iterations += done;
        core.commit_progress();
        if matches!(KIND, CMPS | SCAS) && core.arch.status.has(Status::ZF) != (op.aux == REPE) {
            break;
        }
    }
    let counts = &mut core.records.retired.rings[core.arch.privilege()];
    counts.loads += u64::from(!matches!(KIND, STOS | INS));
    counts.stores += u64::from(stores(KIND));
    Ok(())
}

/// Tells a model that is looking away of a MOVS or STOS.
#[inline(always)]
fn announce<T: Word, const KIND: u8>(core: &mut Core, op: &Op, count: u64) -> Result {
    let size = T::BYTES as u64;
    if count > PAGE_SIZE / size {
        let yields = core.run.limits.yield_before_long_string && !core.arch.rflags.has(Rflags::TF);
        return require(!yields, Fault::LongString);
    }
    if core.run.limits.footprints && !core.arch.rflags.has(Rflags::DF) {
        // These are counted from the end, so that starting again half way changes nothing.
        let last = (count - 1) * size;
        let registers: &[Gpr] = if KIND == MOVS { &[RSI, RDI] } else { &[RDI] };
        for offset in (last % LINE_SIZE..=last).step_by(LINE_SIZE as usize) {
            for &register in registers {
                let address = core.arch.regs[register].wrapping_add(offset);
                core.footprints.leave(address & mask(op.address_size));
            }
        }
    }
    Ok(())
}

/// Whether it is a forward MOVS or STOS within pages that the TLB has ready.
fn cannot_fail<T: Word, const KIND: u8>(core: &Core, op: &Op, count: u64) -> bool {
    let bytes = count as usize * T::BYTES;
    let ready = |linear: Result<Linear>, write| {
        linear.is_ok_and(|at| {
            core.tlb.host_address(at, bytes, write, core.arch.privilege()).is_some()
        })
    };
    matches!(KIND, MOVS | STOS)
        && !core.arch.rflags.has(Rflags::DF)
        && op.address_size == 8
        && bytes <= PAGE_SIZE as usize
        && ready(destination(core, op, bytes, true), true)
        && (KIND == STOS || ready(source(core, op, bytes), false))
}

fn source(core: &Core, op: &Op, size: usize) -> Result<Linear> {
    core.segmented(op.segment, core.arch.regs[RSI] & mask(op.address_size), size, false)
}

fn destination(core: &Core, op: &Op, size: usize, write: bool) -> Result<Linear> {
    core.segmented(Sreg::ES, core.arch.regs[RDI] & mask(op.address_size), size, write)
}

fn advance<const KIND: u8>(core: &mut Core, op: &Op, bytes: u64) {
    let step = if !core.arch.rflags.has(Rflags::DF) { bytes } else { bytes.wrapping_neg() };
    for (used, register) in [(uses_source(KIND), RSI), (uses_destination(KIND), RDI)] {
        if used {
            core.arch.set_gpr_sized(
                register,
                op.address_size,
                core.arch.regs[register].wrapping_add(step),
            );
        }
    }
}

fn iteration<T: Word, const KIND: u8>(core: &mut Core, op: &Op) -> Result {
    let port = core.arch.regs[RDX] as u16;
    let value = match KIND {
        STOS | SCAS => core.arch.gpr::<T>(RAX as u8),
        INS => {
            core.probe_write(destination(core, op, T::BYTES, true)?, T::BYTES)?;
            read_port::<T>(core, port)?
        }
        _ => core.read::<T>(source(core, op, T::BYTES)?)?.zero_extend(),
    };
    match KIND {
        LODS => core.arch.set_gpr::<T>(RAX as u8, value),
        OUTS => write_port::<T>(core, port, value)?,
        CMPS | SCAS => {
            let other = core.read::<T>(destination(core, op, T::BYTES, false)?)?;
            core.arch.status = subtract::<T>(value, other.zero_extend(), false).1;
        }
        _ => core.write(destination(core, op, T::BYTES, true)?, T::truncate(value))?,
    }
    advance::<KIND>(core, op, T::BYTES as u64);
    Ok(())
}

fn keep_accesses_that_enter_lines<T: Word>(core: &mut Core) {
    let backward = core.arch.rflags.has(Rflags::DF);
    let mut at = core.flight.first_access;
    while let Some(access) =
        core.records.trace.accesses.get(at).filter(|_| core.run.checks_accesses)
    {
        let depth = if backward { !access.linear.0 } else { access.linear.0 } % LINE_SIZE;
        if depth < T::BYTES as u64 {
            at += 1;
        } else {
            core.records.trace.accesses.remove(at);
        }
    }
}

/// Does up to `count` iterations of a forward MOVS or STOS at once, within pages that the TLB has
/// ready. Returns how many.
fn in_bulk<T: Word, const KIND: u8>(core: &mut Core, op: &Op, count: u64) -> u64 {
    if !matches!(KIND, MOVS | STOS) || core.arch.rflags.has(Rflags::DF) || core.checks_alignment() {
        return 0;
    }
    let size = T::BYTES as u64;
    let (Ok(to), Ok(from)) = (destination(core, op, 1, true), source(core, op, 1)) else {
        return 0;
    };
    let from = if KIND == MOVS { from } else { to };
    let room = PAGE_SIZE - to.page_offset().max(from.page_offset());
    let count = count.min(room / size);
    let bytes = (count * size) as usize;
    let wraps = |register: Gpr| !core.arch.regs[register] & mask(op.address_size) < bytes as u64;
    if count == 0
        || wraps(RDI)
        || destination(core, op, bytes, true).is_err()
        || KIND == MOVS && (wraps(RSI) || source(core, op, bytes).is_err())
    {
        return 0;
    }
    let host = |linear, write| core.tlb.host_address(linear, bytes, write, core.arch.privilege());
    let (Some(to_host), Some(from_host)) = (host(to, true), host(from, KIND == STOS)) else {
        return 0;
    };
    let target = with_exposed_provenance_mut::<T>(to_host);
    if KIND == STOS {
        let value = T::truncate(core.arch.regs[RAX]);
        for i in 0..count as usize {
            // SAFETY: the TLB holds only pages of mapped RAM, and `bytes` lie in one of them.
            unsafe { target.add(i).write_unaligned(value) };
        }
    } else if (1..bytes).contains(&to_host.wrapping_sub(from_host)) {
        // The copy would read what it has just written.
        return 0;
    } else {
        // SAFETY: as above, for both ranges.
        unsafe { target.cast::<u8>().copy_from(with_exposed_provenance_mut(from_host), bytes) };
    }
    if core.run.checks_accesses {
        trace_lines::<T>(core, (KIND == MOVS).then_some(from), to, bytes as u64);
    }
    advance::<KIND>(core, op, bytes as u64);
    count
}

/// Records just what single iterations would, in their order. Which way a copy goes depends on the
/// code cache, and the trace must not.
fn trace_lines<T: Word>(core: &mut Core, from: Option<Linear>, to: Linear, bytes: u64) {
    let mut streams =
        [(from, AccessKind::Load), (Some(to), AccessKind::Store)].map(|(start, kind)| {
            let start = start?;
            let physical = core.tlb.physical(start, Intent::Read, core.arch.privilege())?;
            let to_line = (start.0.wrapping_neg() % LINE_SIZE).next_multiple_of(T::BYTES as u64);
            Some((to_line % LINE_SIZE, start, physical, kind))
        });
    streams.sort_by_key(|stream| stream.map(|(lead, ..)| lead));
    for line in (0..bytes).step_by(LINE_SIZE as usize) {
        for &(lead, start, physical, kind) in streams.iter().flatten() {
            if line + lead < bytes {
                core.trace_access(start + line + lead, physical + line + lead, kind);
            }
        }
    }
}
