//! The host code that all regions share: the ways in and out, and the calls into Rust.

use x86::{Cr0, Cr4, Linear, PAGE_SIZE, Xcr0};

use super::arena::Arena;
use super::copies::COPIES;
use super::layout::{self, *};
use super::reach::{Need, reach};
use super::section::{Condition, Section};
use super::tally::{MAX_UNCHECKED, SLICE_SHIFT, Tally};
use super::targets::{self, Slot};
use super::{estimates, x87};
use crate::core::Core;
use crate::op::Op;
use crate::status::Status;

#[repr(C)]
pub(super) struct Stopped {
    /// The address of a `Stop`, or 0 if there is no region for the linear address in R11.
    pub record: usize,
    pub r11: Linear,
}

/// The MXCSR that Rust code runs under: every exception masked.
const DEFAULT_MXCSR: i32 = x86::mxcsr::MASKS as i32;

/// The bytes that a call takes on the shadow stack.
pub(super) const SHADOW_FRAME: i64 = 16;

/// Offsets in the arena. Those that come back report success in ZF and keep the guest registers.
#[derive(Clone, Copy, Default)]
pub(super) struct Routines {
    enter: usize,
    /// Called, with a `Stop` after the call.
    pub stop: usize,
    /// Jumped to with a linear address in R11.
    stop_at: usize,
    /// Called when [`targets::look_up`] fails. Points RAX at a slot that leads there, or to a stop.
    pub target_miss: usize,
    /// Jumped to with the linear address in R11, to empty the shadow stack and go on there.
    pub lost_return: usize,
    reach: [[usize; 3]; 2],
    /// Called with the address of an [`Op`] in R11.
    pub interpret: usize,
    /// Called to set `Frame::vector_ready`. They fail if that is set already, and the first does if
    /// an exception is unmasked.
    pub ready_vectors: [usize; 2],
    pub ready_x87: usize,
    /// For reciprocals, and for those of square roots.
    pub estimates: [usize; 2],
}

impl Routines {
    /// The routines, for the start of an arena at this address.
    pub fn assemble(arena: usize) -> (Self, Vec<u8>) {
        let code = &mut Section::new();
        let mut routines = Self::default();
        routines.assemble_entry_and_exits(code);
        routines.assemble_lookup_misses(code, arena);
        routines.assemble_reach(code);
        routines.assemble_interpret(code);
        routines.ready_vectors =
            [DEFAULT_MXCSR, 0].map(|masks| assemble_ready_vectors(code, masks));
        routines.assemble_ready_x87(code);
        routines.estimates = [false, true].map(|of_root| estimates::assemble(code, of_root));
        (routines, std::mem::take(&mut code.ops))
    }

    /// Called with a linear address in RAX, and `Frame::miss_size` in R11B. If it succeeds, RAX is
    /// -1, and RAX and R11 add up to the host address.
    pub fn reach(&self, user: bool, need: Need) -> usize {
        self.reach[usize::from(user)][need as usize]
    }

    /// # Safety
    ///
    /// `arena` must start with these routines, and `code` must be a region in it that suits `core`.
    pub unsafe fn enter(&self, arena: &Arena, core: &mut Core, code: usize) -> Stopped {
        type Enter = unsafe extern "sysv64" fn(*mut Core, usize) -> Stopped;
        let address = std::ptr::with_exposed_provenance::<()>(arena.address(self.enter));
        // SAFETY: the routine has this signature and keeps to its calling convention.
        unsafe { std::mem::transmute::<*const (), Enter>(address)(core, code) }
    }

    fn assemble_entry_and_exits(&mut self, code: &mut Section) {
        self.enter = code.here();
        emit!(code
            ; push rbx ; push rbp ; push r12 ; push r13 ; push r14 ; push r15
            ; lea r15, [rdi + BIAS]
            ; mov r11, rsi
            // Regions run with the stack aligned for a call. The bottom frame of the shadow stack
            // expects a return to address 0, and stops there.
            ; push rax ; push 0
            ; lea rax, [rip + 0]
        );
        let bottom = code.site();
        emit!(code ; push rax ; mov [BYTE r15 + SHADOW_BASE], rsp);
        load_guest(code);
        emit!(code ; jmp r11);

        code.land(bottom);
        self.stop_at = code.here();
        emit!(code ; push 0);
        self.stop = code.here();
        store_guest(code);
        emit!(code
            ; pop rax
            ; mov rdx, r11
            ; mov [BYTE r15 + SHADOW_TOP], rsp
            ; mov rsp, [BYTE r15 + SHADOW_BASE]
            ; add rsp, 24
            ; pop r15 ; pop r14 ; pop r13 ; pop r12 ; pop rbp ; pop rbx
            ; ret
        );
    }

    fn assemble_lookup_misses(&mut self, code: &mut Section, arena: usize) {
        const SECOND: i8 = size_of::<Slot>() as i8;
        let stopping_slot = code.here();
        code.ops.extend([0, arena + self.stop_at].map(usize::to_le_bytes).as_flattened());

        self.target_miss = code.here();
        emit!(code ; cmp r11, [BYTE rax + SECOND]);
        let absent = code.jump(Condition::NE);
        emit!(code
            ; movups xmm0, [rax]
            ; movups xmm1, [BYTE rax + SECOND]
            ; movups [rax], xmm1
            ; movups [BYTE rax + SECOND], xmm0
            ; ret
        );
        code.land(absent);
        emit!(code ; lea rax, [rip + 0]);
        code.aim(code.site(), stopping_slot);
        emit!(code ; ret);

        self.lost_return = code.here();
        let refund = (MAX_UNCHECKED / SHADOW_FRAME as u64).ilog2() + SLICE_SHIFT;
        emit!(code
            ; mov rax, [BYTE r15 + SHADOW_BASE]
            ; xchg rax, rsp
            ; neg rax
            ; add rax, rsp
            ; shl rax, refund as i8
            ; movq xmm0, rax
            ; paddq xmm15, xmm0
        );
        targets::look_up(code);
        let found = code.jump(Condition::E);
        code.call_to(self.target_miss);
        code.land(found);
        emit!(code ; jmp QWORD [rax + targets::CODE]);
    }

    fn assemble_reach(&mut self, code: &mut Section) {
        let found = code.here();
        emit!(code ; lea r11, [rax + 1] ; or rax, -1 ; cmp eax, eax ; ret);
        let slowly = code.here();
        call_keeping_all(code, reach as *const ());
        emit!(code ; test rax, rax);
        code.jump_to(Condition::NE, found);
        emit!(code ; inc eax ; ret);

        let needs = [Need::Load, Need::Store, Need::StoreOfBounce];
        for (user, need) in needs.into_iter().flat_map(|need| [(false, need), (true, need)]) {
            let tlb = TlbPlace::data(user);
            self.reach[usize::from(user)][need as usize] = code.here();
            emit!(code
                ; mov [BYTE r15 + MISS_SIZE], r11b
                ; mov [BYTE r15 + MISS_ADDRESS], rax
                ; push rcx
                ; and r11d, (WIDE_MISS - 1).into()
                ; mov ecx, PAGE_SIZE as i32
                ; sub ecx, r11d
            );
            tlb.look_up(code, need != Need::Load);
            emit!(code ; cmp rax, rcx ; pop rcx);
            let missed = code.jump(Condition::A);
            emit!(code ; add rax, [r15 + r11 * 8 + tlb.hosts()]);
            code.jump_to(Condition::ALWAYS, found);
            code.land(missed);
            emit!(code ; mov eax, need as i32);
            code.jump_to(Condition::ALWAYS, slowly);
        }
    }

    fn assemble_interpret(&mut self, code: &mut Section) {
        self.interpret = code.here();
        store_guest(code);
        emit!(code
            ; push rax
            ; lea rdi, [r15 - BIAS]
            ; mov rsi, r11
            ; mov rax, QWORD interpret as *const () as i64
            ; call rax
            ; pop rcx
            ; mov r11d, eax
        );
        load_guest(code);
        emit!(code ; cmp r11b, 1 ; ret);
    }

    fn assemble_ready_x87(&mut self, code: &mut Section) {
        self.ready_x87 = code.here();
        call_keeping_all(code, x87::make_image as *const ());
        emit!(code ; cmp eax, 1);
        let unusable = code.jump(Condition::NE);
        emit!(code
            ; frstor [r15 + X87_IMAGE]
            ; mov BYTE [BYTE r15 + X87_PLACE], x87::Place::Host as i8
        );
        code.land(unusable);
        emit!(code ; ret);
    }
}

/// The routine needs these bits of MXCSR set.
fn assemble_ready_vectors(code: &mut Section, masks: i32) -> usize {
    let start = code.here();
    emit!(code
        ; mov eax, [r15 + MXCSR]
        ; xor eax, masks
        ; and eax, masks | !x86::mxcsr::WRITABLE as i32
        ; mov r11d, [r15 + CR0]
        ; and r11d, (Cr0::EM | Cr0::TS).0 as i32
        ; or eax, r11d
        ; mov r11d, [r15 + CR4]
        ; not r11d
        ; and r11d, Cr4::OSFXSR.0 as i32
        ; or eax, r11d
        ; or al, [BYTE r15 + VECTOR_READY]
        ; test eax, eax
    );
    let unusable = code.jump(Condition::NE);
    emit!(code
        ; ldmxcsr [r15 + MXCSR]
        ; mov eax, [r15 + XCR0]
        ; not eax
        ; and eax, (Xcr0::SSE | Xcr0::AVX).0 as i32
        ; mov r11d, [r15 + CR4]
        ; not r11d
        ; and r11d, Cr4::OSXSAVE.0 as i32
        ; or eax, r11d
        ; mov eax, ready::SSE.into()
        ; mov r11d, (ready::SSE | ready::AVX).into()
        ; cmovz eax, r11d
        ; mov [BYTE r15 + VECTOR_READY], al
        ; xor eax, eax
    );
    code.land(unusable);
    emit!(code ; ret);
    start
}

/// Calls a function with the core and EAX, and keeps all that a region holds in registers. The
/// function must not compute in floating point, since MXCSR and the x87 stay the guest's.
fn call_keeping_all(code: &mut Section, function: *const ()) {
    /// The guest's registers among those that a call may change.
    const SAVED: [u8; 7] = [1, 2, 6, 7, 8, 9, 10];
    const VECTOR_ROOM: i32 = 32 * COPIES as i32;
    let copies = || (0..COPIES).map(|number| (number, 32 * i32::from(number)));
    let by_width = |code: &mut Section, body: &dyn Fn(&mut Section, bool)| {
        emit!(code ; cmp BYTE [BYTE r15 + VECTOR_READY], 0);
        let unused = code.jump(Condition::E);
        emit!(code ; test BYTE [BYTE r15 + MISS_SIZE], WIDE_MISS as i8);
        let is_narrow = code.jump(Condition::E);
        body(code, true);
        let done = code.jump(Condition::ALWAYS);
        code.land(is_narrow);
        body(code, false);
        code.land(done);
        code.land(unused);
    };
    SAVED.into_iter().for_each(|number| emit!(code ; push Rq(number)));
    emit!(code ; sub rsp, VECTOR_ROOM);
    by_width(code, &|code, wide| {
        if wide {
            copies().for_each(|(number, at)| emit!(code ; vmovdqu [rsp + at], Ry(number)));
            emit!(code ; vzeroupper);
        } else {
            copies().for_each(|(number, at)| emit!(code ; movdqa [rsp + at], Rx(number)));
        }
    });
    emit!(code
        ; movdqu [r15 + TALLY], xmm15
        ; lea rdi, [r15 - BIAS]
        ; mov esi, eax
        ; mov rax, QWORD function as i64
        ; call rax
        ; movdqu xmm15, [r15 + TALLY]
    );
    by_width(code, &|code, wide| match wide {
        true => copies().for_each(|(number, at)| emit!(code ; vmovdqu Ry(number), [rsp + at])),
        false => copies().for_each(|(number, at)| emit!(code ; movdqa Rx(number), [rsp + at])),
    });
    emit!(code ; add rsp, VECTOR_ROOM);
    SAVED.into_iter().rev().for_each(|number| emit!(code ; pop Rq(number)));
}

/// Each guest register's place in the core, and its host register.
fn guest_registers() -> impl Iterator<Item = (u8, i32, Option<u8>)> {
    (0..)
        .zip(HOST_REGISTERS)
        .map(|(guest, host)| (guest, layout::arch_register(guest.into()), host))
}

/// Keeps R11.
fn load_guest(code: &mut Section) {
    for (guest, place, host) in guest_registers() {
        emit!(code ; mov Rq(host.unwrap_or(RAX)), [r15 + place]);
        if host.is_none() {
            emit!(code ; mov [BYTE r15 + layout::spilled(guest)], rax);
        }
    }
    emit!(code
        ; movzx eax, WORD [r15 + ARCH_STATUS]
        ; mov [BYTE r15 + STATUS], eax
        ; movdqu xmm15, [r15 + TALLY]
    );
}

/// Leaves the host as Rust code expects it. Keeps R11.
fn store_guest(code: &mut Section) {
    for (guest, place, host) in guest_registers() {
        if host.is_none() {
            emit!(code ; mov rax, [BYTE r15 + layout::spilled(guest)]);
        }
        emit!(code ; mov [r15 + place], Rq(host.unwrap_or(RAX)));
    }
    emit!(code
        ; mov eax, [BYTE r15 + STATUS]
        ; and eax, Status::ALL.into()
        ; mov [r15 + ARCH_STATUS], ax
        ; movdqu [r15 + TALLY], xmm15
        ; cmp BYTE [BYTE r15 + VECTOR_READY], 0
    );
    let unused = code.jump(Condition::E);
    emit!(code
        ; stmxcsr [r15 + MXCSR]
        ; mov DWORD [BYTE r15 + SCRATCH], DEFAULT_MXCSR
        ; ldmxcsr [BYTE r15 + SCRATCH]
        ; mov BYTE [BYTE r15 + VECTOR_READY], 0
    );
    code.land(unused);
    emit!(code ; cmp BYTE [BYTE r15 + X87_PLACE], x87::Place::Host as i8);
    let unused = code.jump(Condition::NE);
    emit!(code ; fnsave [r15 + X87_IMAGE] ; mov BYTE [BYTE r15 + X87_PLACE], x87::Place::Image as i8);
    code.land(unused);
}

/// Whether the instruction finished.
extern "sysv64" fn interpret(core: &mut Core, op: &Op) -> bool {
    core.take_back_x87();
    if !core.run.limits.marks {
        return run_handler(core, op);
    }
    // A REP string counts its own loads and stores, which the marks must see in the tally.
    let privilege = core.arch.privilege();
    let before = std::mem::take(&mut core.records.retired.rings[privilege]);
    let finished = run_handler(core, op);
    let counted = std::mem::replace(&mut core.records.retired.rings[privilege], before);
    core.frame.tally = Tally(core.frame.tally).plus(Tally::of(counted)).0;
    finished
}

#[inline(always)]
fn run_handler(core: &mut Core, op: &Op) -> bool {
    if !core.run.limits.trace_accesses {
        return (op.handler)(core, op).is_ok();
    }
    // SAFETY: a region that calls this has moved the pointers past whole records only.
    unsafe { core.close_trace() };
    core.begin_accesses();
    let first = core.records.trace.accesses.len();
    let finished = (op.handler)(core, op).is_ok();
    if !finished {
        core.discard_accesses();
    } else if core.run.has_observer {
        core.end_accesses(op, first);
    }
    core.reopen_accesses();
    finished
}
