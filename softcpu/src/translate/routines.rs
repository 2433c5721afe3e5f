//! The host code that all regions share: the ways in and out, and the calls into Rust.

use x86::{Cr0, Cr4, Linear, PAGE_OFFSET, PAGE_SIZE, Xcr0};

use super::arena::Arena;
use super::copies::COPIES;
use super::layout::{self, *};
use super::section::{Condition, Section};
use super::targets::{MULTIPLIER, SLOT_BITS, Slot};
use crate::blocks::{Key, Variant};
use crate::core::Core;
use crate::op::Op;

/// Why translated code returned, and what [`Stopped::value`] then holds.
pub(super) mod stop {
    /// The linear address of the next instruction.
    pub const AT: u64 = 0;
    /// The next instruction's offset, and below it a byte for each count that is not in the tally.
    pub const BAILED: u64 = 1;
    /// The next instruction's offset, and below it the end of the jump that could lead there.
    pub const UNLINKED: u64 = 2;
    /// The same, for a jump from another page.
    pub const UNLINKED_ACROSS: u64 = 3;
    pub const OFFSET_SHIFT: u32 = 48;
}

#[repr(C)]
pub(super) struct Stopped {
    pub value: u64,
    pub kind: u64,
}

/// The MXCSR that Rust code runs under: every exception masked.
const DEFAULT_MXCSR: i32 = x86::mxcsr::MASKS as i32;

/// Each ring, reading and writing.
const ACCESS_KINDS: [(bool, bool); 4] =
    [(false, false), (false, true), (true, false), (true, true)];

/// The bytes of the host's stack that the shadow stack may take.
const SHADOW_STACK: i32 = 16 << 10;

/// Offsets in the arena. Those that are called report success in ZF and keep the guest registers.
#[derive(Clone, Copy, Default)]
pub(super) struct Routines {
    enter: usize,
    /// Jumped to with the linear address in R11.
    pub stop_at: usize,
    /// Jumped to with the value in RAX.
    pub bail: usize,
    pub unlinked: usize,
    /// Likewise, and with the new page in R11.
    pub unlinked_across: usize,
    /// By ring. Jumped to when the check of the code TLB fails.
    code_miss: [usize; 2],
    /// Called with a key in R11, and in RAX its slot, which holds another. It may not return.
    target_miss: usize,
    dispatch: [usize; Variant::IN_64_BIT_MODE],
    /// By ring and whether it is a write. Called when the check of the data TLB fails; turns R11
    /// back into the linear address.
    pub data_miss: [[usize; 2]; 2],
    /// Likewise, when the check of the frame's stack page fails. R11 becomes an offset in the new.
    pub stack_miss: [[usize; 2]; 2],
    /// Called with the address of an [`Op`] in R11.
    pub interpret: usize,
    /// Called to set `Frame::vector_ready`. It fails if that is set already.
    pub ready_vectors: usize,
}

impl Routines {
    /// The routines, for the start of the arena.
    pub fn assemble() -> (Self, Vec<u8>) {
        let code = &mut Section::new();
        let mut routines = Self::default();
        routines.assemble_entry_and_exits(code);
        routines.assemble_lookup_misses(code);
        routines.assemble_data_miss(code);
        for (user, write) in ACCESS_KINDS {
            routines.assemble_stack_miss(code, user, write);
        }
        routines.assemble_interpret(code);
        routines.assemble_ready_vectors(code);
        (routines, std::mem::take(&mut code.ops))
    }

    /// # Safety
    ///
    /// `arena` must start with these routines, and `code` must be a region in it that suits `core`.
    pub unsafe fn enter(&self, arena: &Arena, core: &mut Core, code: usize, slice: u32) -> Stopped {
        type Enter = unsafe extern "sysv64" fn(*mut Core, usize, u32) -> Stopped;
        let address = std::ptr::with_exposed_provenance::<()>(arena.address(self.enter));
        // SAFETY: the routine has this signature and keeps to its calling convention.
        unsafe { std::mem::transmute::<*const (), Enter>(address)(core, code, slice) }
    }

    fn assemble_entry_and_exits(&mut self, code: &mut Section) {
        self.enter = code.here();
        emit!(code
            ; push rbx ; push rbp ; push r12 ; push r13 ; push r14 ; push r15
            ; lea r15, [rdi + BIAS]
            ; movd xmm15, edx
            ; mov r11, rsi
            // Regions run with the stack aligned for a call. The bottom frame of the shadow stack
            // expects a return to address 0, and stops there.
            ; push rax ; push 0
            ; lea rax, [rip + 0]
        );
        let bottom = code.site();
        emit!(code
            ; push rax
            ; mov [r15 + SHADOW_BASE], rsp
            ; lea rax, [rsp - SHADOW_STACK]
            ; mov [BYTE r15 + SHADOW_LIMIT], rax
        );
        forget_stack_page(code);
        load_guest(code);
        emit!(code ; jmp r11);

        let leave = code.here();
        store_guest(code);
        emit!(code
            ; mov rdx, r11
            ; mov rsp, [r15 + SHADOW_BASE]
            ; add rsp, 24
            ; pop r15 ; pop r14 ; pop r13 ; pop r12 ; pop rbp ; pop rbx
            ; ret
        );
        let stop_with = |code: &mut Section, kind: u64| {
            let start = code.here();
            emit!(code ; mov r11d, kind as i32);
            code.jump_to(Condition::ALWAYS, leave);
            start
        };
        code.land(bottom);
        self.stop_at = code.here();
        emit!(code ; mov rax, r11);
        stop_with(code, stop::AT);
        self.bail = stop_with(code, stop::BAILED);
        self.unlinked = stop_with(code, stop::UNLINKED);
        self.unlinked_across = code.here();
        emit!(code ; mov [BYTE r15 + PAGE], r11);
        stop_with(code, stop::UNLINKED_ACROSS);
    }

    fn assemble_lookup_misses(&mut self, code: &mut Section) {
        for user in [false, true] {
            self.code_miss[usize::from(user)] = code.here();
            emit!(code ; add r11, [r15 + rax + TlbPlace::code(user).tag(false)]);
            code.jump_to(Condition::ALWAYS, self.stop_at);
        }
        self.target_miss = code.here();
        emit!(code ; xor rax, BYTE size_of::<Slot>() as i8 ; cmp r11, [rax]);
        let absent = code.jump(Condition::NE);
        emit!(code ; ret);
        code.land(absent);
        emit!(code
            ; shr r11, Key::PHYSICAL_SHIFT as i8
            ; and r11d, PAGE_OFFSET as i32
            ; add r11, [BYTE r15 + PAGE]
        );
        code.jump_to(Condition::ALWAYS, self.stop_at);

        for variant in Variant::all_in_64_bit_mode() {
            self.dispatch[variant.number()] = code.here();
            self.find_target(code, variant);
            emit!(code ; jmp QWORD [rax + 8]);
        }
    }

    /// Jumped to with a linear address in R11, to go on there.
    pub fn dispatch(&self, variant: Variant) -> usize {
        self.dispatch[variant.number()]
    }

    /// Emits code that points RAX at the slot of the region at the linear address in R11, and
    /// makes its page the frame's. It stops at that address if there is none.
    pub fn find_target(&self, code: &mut Section, variant: Variant) {
        let tlb = TlbPlace::code(variant.is_user());
        tlb.look_up(code, false);
        emit!(code ; cmp r11, PAGE_OFFSET as i32);
        code.jump_to(Condition::A, self.code_miss[usize::from(variant.is_user())]);
        const { assert!(Key::PHYSICAL_SHIFT == 3) };
        emit!(code
            ; add r11, [r15 + rax + tlb.physical()]
            ; mov rax, [r15 + rax + tlb.tag(false)]
            ; mov [BYTE r15 + PAGE], rax
            ; lea r11, [r11 * 8 + i32::from(variant.low_bits())]
        );
        if variant.counts_arithmetic() {
            const { assert!(Variant::COUNTS_ARITHMETIC == 1 << 55) };
            emit!(code ; bts r11, BYTE 55);
        }
        emit!(code
            ; imul eax, r11d, MULTIPLIER as i32
            ; shr eax, (32 - SLOT_BITS) as i8
            ; shl eax, size_of::<Slot>().ilog2() as i8
            ; add rax, [BYTE r15 + TARGETS]
            ; cmp r11, [rax]
        );
        let found = code.jump(Condition::E);
        code.call_to(self.target_miss);
        code.land(found);
    }

    fn assemble_stack_miss(&mut self, code: &mut Section, user: bool, write: bool) {
        const USABLE: i32 = (PAGE_SIZE as usize - MAX_STACK_ACCESS + 1) as i32;
        let tlb = TlbPlace::data(user);
        self.stack_miss[usize::from(user)][usize::from(write)] = code.here();
        emit!(code ; add r11, [BYTE r15 + STACK_PAGE] ; push rcx);
        let retry = code.here();
        tlb.look_up(code, write);
        emit!(code
            ; movzx ecx, BYTE [BYTE r15 + MISS_SIZE]
            ; neg rcx
            ; add rcx, PAGE_SIZE as i32
            ; cmp r11, rcx
        );
        let hit = code.jump(Condition::BE);
        code.call_to(self.data_miss[usize::from(user)][usize::from(write)]);
        code.jump_to(Condition::E, retry);
        emit!(code ; pop rcx ; ret);
        code.land(hit);
        emit!(code
            ; mov rcx, [r15 + rax + tlb.host()]
            ; mov [BYTE r15 + STACK_HOST], rcx
            ; mov rcx, [r15 + rax + tlb.physical()]
            ; mov [BYTE r15 + STACK_PHYSICAL], rcx
            ; mov rcx, [r15 + rax + tlb.tag(false)]
            ; mov [BYTE r15 + STACK_PAGE], rcx
            ; mov QWORD [BYTE r15 + STACK_READABLE], USABLE
            ; cmp rcx, [r15 + rax + tlb.tag(true)]
            ; mov ecx, 0
            ; cmove rcx, [BYTE r15 + STACK_READABLE]
            ; mov [BYTE r15 + STACK_WRITABLE], rcx
            ; pop rcx
            ; xor eax, eax
            ; ret
        );
    }

    fn assemble_data_miss(&mut self, code: &mut Section) {
        /// The guest's registers among those that a call may change, and the address.
        const SAVED: [u8; 8] = [1, 2, 6, 7, 8, 9, 10, R11];
        /// The copies of vector registers, then the guest's MXCSR and the default one.
        const GUEST_MXCSR: i32 = 32 * COPIES as i32;
        const VECTOR_ROOM: i32 = GUEST_MXCSR + 8;
        let copies = || (0..COPIES).map(|number| (number, 32 * i32::from(number)));
        let if_vectors_are_ready = |code: &mut Section, body: &dyn Fn(&mut Section)| {
            emit!(code ; cmp BYTE [BYTE r15 + VECTOR_READY], 0);
            let unused = code.jump(Condition::E);
            body(code);
            code.land(unused);
        };
        let wide_or_not =
            |code: &mut Section, wide: &dyn Fn(&mut Section), narrow: &dyn Fn(&mut Section)| {
                emit!(code ; cmp BYTE [BYTE r15 + MISS_IS_WIDE], 0);
                let is_narrow = code.jump(Condition::E);
                wide(code);
                let done = code.jump(Condition::ALWAYS);
                code.land(is_narrow);
                narrow(code);
                code.land(done);
            };
        let common = code.here();
        SAVED.into_iter().for_each(|number| emit!(code ; push Rq(number)));
        emit!(code ; sub rsp, VECTOR_ROOM);
        if_vectors_are_ready(code, &|code| {
            wide_or_not(
                code,
                &|code| {
                    copies().for_each(|(number, at)| emit!(code ; vmovdqu [rsp + at], Ry(number)));
                    emit!(code ; vzeroupper);
                },
                &|code| {
                    copies().for_each(|(number, at)| emit!(code ; movdqa [rsp + at], Rx(number)))
                },
            );
            emit!(code
                ; stmxcsr [rsp + GUEST_MXCSR]
                ; mov DWORD [rsp + GUEST_MXCSR + 4], DEFAULT_MXCSR
                ; ldmxcsr [rsp + GUEST_MXCSR + 4]
            );
        });
        emit!(code
            ; movdqu [r15 + TALLY], xmm15
            ; lea rdi, [r15 - BIAS]
            ; mov rsi, r11
            ; mov edx, eax
            ; mov rax, QWORD fill_tlb as *const () as i64
            ; call rax
            ; movdqu xmm15, [r15 + TALLY]
        );
        if_vectors_are_ready(code, &|code| {
            emit!(code ; ldmxcsr [rsp + GUEST_MXCSR]);
            wide_or_not(
                code,
                &|code| {
                    copies().for_each(|(number, at)| emit!(code ; vmovdqu Ry(number), [rsp + at]))
                },
                &|code| {
                    copies().for_each(|(number, at)| emit!(code ; movdqa Rx(number), [rsp + at]))
                },
            );
        });
        forget_stack_page(code);
        emit!(code ; add rsp, VECTOR_ROOM);
        SAVED.into_iter().rev().for_each(|number| emit!(code ; pop Rq(number)));
        emit!(code ; cmp al, 1 ; ret);

        for (user, write) in ACCESS_KINDS {
            self.data_miss[usize::from(user)][usize::from(write)] = code.here();
            emit!(code
                ; add r11, [r15 + rax + TlbPlace::data(user).tag(write)]
                ; mov eax, i32::from(write)
            );
            code.jump_to(Condition::ALWAYS, common);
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
            ; movdqu xmm15, [r15 + TALLY]
        );
        forget_stack_page(code);
        load_guest(code);
        emit!(code ; cmp al, 1 ; ret);
    }

    fn assemble_ready_vectors(&mut self, code: &mut Section) {
        /// The exception masks and the reserved bits.
        const CHECKED: i32 = DEFAULT_MXCSR | !x86::mxcsr::WRITABLE as i32;
        self.ready_vectors = code.here();
        emit!(code
            ; mov eax, [r15 + MXCSR]
            ; xor eax, DEFAULT_MXCSR
            ; and eax, CHECKED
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
    }
}

/// The TLB may have dropped the entry that the frame has a copy of.
fn forget_stack_page(code: &mut Section) {
    emit!(code
        ; mov QWORD [BYTE r15 + STACK_READABLE], 0
        ; mov QWORD [BYTE r15 + STACK_WRITABLE], 0
    );
}

fn resident_registers() -> impl Iterator<Item = (u8, i8)> {
    (0..).zip(HOST_REGISTERS).filter_map(|(guest, host)| Some((host?, layout::register(guest))))
}

fn load_guest(code: &mut Section) {
    resident_registers().for_each(|(host, place)| emit!(code ; mov Rq(host), [BYTE r15 + place]));
}

/// Leaves the host as Rust code expects it. Keeps RAX and R11.
fn store_guest(code: &mut Section) {
    resident_registers().for_each(|(host, place)| emit!(code ; mov [BYTE r15 + place], Rq(host)));
    emit!(code ; movdqu [r15 + TALLY], xmm15 ; cmp BYTE [BYTE r15 + VECTOR_READY], 0);
    let unused = code.jump(Condition::E);
    emit!(code
        ; stmxcsr [r15 + MXCSR]
        ; mov DWORD [BYTE r15 + SCRATCH], DEFAULT_MXCSR
        ; ldmxcsr [BYTE r15 + SCRATCH]
        ; mov BYTE [BYTE r15 + VECTOR_READY], 0
    );
    code.land(unused);
}

/// Whether the access can take the fast path now.
extern "sysv64" fn fill_tlb(core: &mut Core, linear: Linear, write: bool) -> bool {
    let (size, privilege) = (core.frame.miss_size, core.arch.privilege());
    usize::from(size) <= linear.left_in_page()
        && core.data_address(linear, write, privilege).is_ok()
        && core.tlb.host_address(linear, size.into(), write, privilege).is_some()
}

/// Whether the instruction finished.
extern "sysv64" fn interpret(core: &mut Core, op: &Op) -> bool {
    if !core.run.limits.trace_accesses {
        return (op.handler)(core, op).is_ok();
    }
    // SAFETY: a region that calls this has moved the pointers past whole records only.
    unsafe { core.close_trace() };
    core.begin_accesses();
    let finished = (op.handler)(core, op).is_ok();
    if !finished {
        core.discard_accesses();
    }
    core.reopen_accesses();
    finished
}
