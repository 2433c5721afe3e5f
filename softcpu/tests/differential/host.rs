//! Runs a case on the host's processor, in this thread: IRET enters it, and a signal ends it.

use std::arch::naked_asm;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use libc::{PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE, c_int};
use x86::xsave::{HEADER, YMM_HI128};
use x86::{Feature, Features, Fpu, Gpr, Rflags, Segment, Sreg, Vector, Xcr0};

use crate::case::{Case, Context, Exception, Outcome};
use crate::layout::*;
use crate::watchdog::{self, Watchdog};

/// An IRET to a 16-bit stack keeps bits 31:16 of the stack pointer, so here they are zero.
const LAUNCH_ADDRESS: u64 = 0x79_0000_0000;
const SIGNAL_STACK_SIZE: usize = 1 << 17;
const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;
const ARCH_GET_FS: u32 = 0x1003;

/// What the host's processor has, less AVX if its kernel has not enabled that.
pub static FEATURES: LazyLock<Features> = LazyLock::new(|| {
    let features = Features::from_cpuid(|leaf, subleaf| {
        let answer = std::arch::x86_64::__cpuid_count(leaf.0, subleaf);
        [answer.eax, answer.ebx, answer.ecx, answer.edx]
    });
    features.without(Features::default().with_if(!is_x86_feature_detected!("avx"), &[Feature::AVX]))
});

/// What [`enter`] loads, and [`leave`] needs.
#[repr(C, align(16))]
struct Launch {
    fxsave: [u8; 512],
    upper_halves: [u128; 16],
    has_avx: bool,
    gpr: [u64; 16],
    /// RIP, CS, RFLAGS, RSP and SS.
    frame: [u64; 5],
    /// [`leave`] puts back those that a signal's context lacks.
    selectors: [u16; 6],
    own_fs_base: u64,
    /// The signal that ended the case.
    signal: c_int,
}

/// Our stack pointer while a case runs, and otherwise zero.
static OWN_STACK: AtomicU64 = AtomicU64::new(0);

/// Runs the [`Launch`]. It returns through [`leave`], with the context of the signal.
#[unsafe(naked)]
unsafe extern "C" fn enter() -> *const libc::ucontext_t {
    naked_asm!(
        "push rbx; push rbp; push r12; push r13; push r14; push r15",
        "mov [rip + {own_stack}], rsp",
        "mov rbx, {launch}",
        "mov eax, {arch_prctl}; mov edi, {get_fs}; lea rsi, [rbx + {own_fs_base}]; syscall",
        "mov eax, {arch_prctl}; mov edi, {set_fs}; mov rsi, {fs_base}; syscall",
        "mov eax, {arch_prctl}; mov edi, {set_gs}; mov rsi, {gs_base}; syscall",
        "mov es, [rbx + {selectors}]; mov ds, [rbx + {selectors} + 6]",
        // Loading a null selector could clear the bases.
        "cmp dword ptr [rbx + {selectors} + 8], 0; je 2f",
        "mov fs, [rbx + {selectors} + 8]; mov gs, [rbx + {selectors} + 10]",
        "2: fxrstor64 [rbx]",
        "cmp byte ptr [rbx + {has_avx}], 0; je 3f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        r"vinsertf128 ymm\n, ymm\n, [rbx + {upper_halves} + 16 * \n], 1",
        ".endr",
        "3: lea rsp, [rbx + {gpr}]",
        "pop rax; pop rcx; pop rdx; pop rbx; pop rbp; pop rbp; pop rsi; pop rdi",
        "pop r8; pop r9; pop r10; pop r11; pop r12; pop r13; pop r14; pop r15",
        "iretq",
        own_stack = sym OWN_STACK,
        launch = const LAUNCH_ADDRESS,
        arch_prctl = const libc::SYS_arch_prctl,
        get_fs = const ARCH_GET_FS,
        set_fs = const ARCH_SET_FS,
        set_gs = const ARCH_SET_GS,
        fs_base = const FS_BASE,
        gs_base = const GS_BASE,
        own_fs_base = const offset_of!(Launch, own_fs_base),
        selectors = const offset_of!(Launch, selectors),
        gpr = const offset_of!(Launch, gpr),
        has_avx = const offset_of!(Launch, has_avx),
        upper_halves = const offset_of!(Launch, upper_halves),
    )
}

/// The signal handler. Linux has reset the floating-point state for it, and blocked no signal, so
/// it need not return. Outside a case it aborts.
#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        "push {flags}; popfq",
        "xor eax, eax; xchg rax, [rip + {own_stack}]",
        "test rax, rax; jz {abort}",
        "mov rsp, rax",
        "mov rbx, {launch}",
        "mov [rbx + {signal}], edi",
        "mov [rbx + {selectors}], es; mov [rbx + {selectors} + 6], ds",
        "mov [rbx + {selectors} + 8], fs; mov [rbx + {selectors} + 10], gs",
        "mov eax, {arch_prctl}; mov edi, {set_fs}; mov rsi, [rbx + {own_fs_base}]; syscall",
        "mov rax, rdx",
        "pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx",
        "ret",
        flags = const Rflags::FIXED.0,
        own_stack = sym OWN_STACK,
        abort = sym abort,
        signal = const offset_of!(Launch, signal),
        launch = const LAUNCH_ADDRESS,
        arch_prctl = const libc::SYS_arch_prctl,
        set_fs = const ARCH_SET_FS,
        own_fs_base = const offset_of!(Launch, own_fs_base),
        selectors = const offset_of!(Launch, selectors),
    )
}

extern "C" fn abort() {
    std::process::abort();
}

/// There can be only one, since its addresses are fixed.
pub struct Host {
    /// A writable view of the window.
    window: &'static mut [u8],
    signal_stack: Vec<u8>,
}

/// What ends a case.
fn leaving() -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = leave as *const () as usize;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
    action
}

fn exchange_action(signal: libc::c_int, action: &libc::sigaction) -> libc::sigaction {
    let mut old = *action;
    // SAFETY: the action is `leaving`, whose handler is written for its flags, or an earlier one.
    check(unsafe { libc::sigaction(signal, action, &mut old) });
    old
}

impl Host {
    pub fn new() -> Self {
        // SAFETY: the name is a C string, and we own the new descriptor.
        let file =
            unsafe { OwnedFd::from_raw_fd(check(libc::memfd_create(c"window".as_ptr(), 0))) };
        let file = std::fs::File::from(file);
        file.set_len(WINDOW_SIZE).unwrap();
        let read_write = PROT_READ | PROT_WRITE;
        for window in [LOW_WINDOW, HIGH_WINDOW] {
            map(window - WINDOW_SIZE, WINDOW_SIZE, PROT_NONE, None);
            map(window + WINDOW_SIZE, WINDOW_SIZE, PROT_NONE, None);
            for offset in (0..WINDOW_SIZE).step_by(PAGE as usize) {
                let protection = match offset {
                    READ_ONLY => PROT_READ,
                    _ if DATA.contains(&offset) => read_write,
                    _ if CODE.contains(&offset) => PROT_READ | PROT_EXEC,
                    _ => PROT_NONE,
                };
                map(window + offset, PAGE, protection, Some((&file, offset)));
            }
        }
        map(LAUNCH_ADDRESS, PAGE, read_write, None);
        let view = map(0, WINDOW_SIZE, read_write, Some((&file, 0)));
        // SAFETY: the mapping is never removed, and cases change it only during `run`.
        let window = unsafe { std::slice::from_raw_parts_mut(view, WINDOW_SIZE as usize) };
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGTRAP, watchdog::SIGNAL] {
            exchange_action(signal, &leaving());
        }
        install_ldt();
        Self { window, signal_stack: vec![0; SIGNAL_STACK_SIZE] }
    }

    /// Fails if the case does not end.
    pub fn run(&mut self, case: &Case) -> Result<Outcome, String> {
        let data = DATA.start as usize..DATA.end as usize;
        case.write_code(&mut self.window[CODE.start as usize..CODE.end as usize]);
        self.window[data.clone()].copy_from_slice(&case.data.0);
        let Context { gpr, rip, rflags, selectors, ref fpu } = case.context;
        let [cs, ss] = [Sreg::CS, Sreg::SS].map(|segment| selectors[segment as usize].into());
        let frame = [rip, cs, rflags.0, gpr[Gpr::RSP], ss];
        let launch = std::ptr::with_exposed_provenance_mut::<Launch>(LAUNCH_ADDRESS as usize);
        let stack = libc::stack_t {
            ss_sp: self.signal_stack.as_mut_ptr().cast(),
            ss_flags: 0,
            ss_size: SIGNAL_STACK_SIZE,
        };
        let (upper_halves, has_avx) = (fpu.ymm.map(|[_, upper]| upper), FEATURES.has(Feature::AVX));
        let watchdog = Watchdog::start();
        // The translator has its own use for this one.
        let translators = exchange_action(libc::SIGFPE, &leaving());
        // SAFETY: `new` mapped the launch page. A case reaches only the windows, or addresses that
        // fault, and whatever it does next raises a signal. That leaves its context, which points
        // to an FXSAVE image, on our signal stack. With AVX, that is the start of an XSAVE area.
        let (registers, area, Launch { mut selectors, signal, .. }) = unsafe {
            check(libc::sigaltstack(&stack, null_mut()));
            launch.write(Launch {
                fxsave: fpu.to_fxsave(),
                upper_halves,
                has_avx,
                gpr,
                frame,
                selectors,
                own_fs_base: 0,
                signal: 0,
            });
            let context = &(*enter()).uc_mcontext;
            let size = if has_avx { YMM_HI128.end } else { HEADER.start };
            let area = std::slice::from_raw_parts(context.fpregs.cast::<u8>(), size);
            (context.gregs, area, launch.read())
        };
        let mut fpu = Fpu::from_fxsave(area.first_chunk().unwrap());
        for (i, [_, upper]) in fpu.ymm.iter_mut().enumerate() {
            if !has_avx {
                *upper = upper_halves[i];
            } else if Xcr0(area[HEADER.start].into()).has(Xcr0::AVX) {
                *upper = u128::from_le_bytes(area[YMM_HI128].as_chunks().0[i]);
            }
        }
        exchange_action(libc::SIGFPE, &translators);
        drop(watchdog);
        use libc::*;
        let get = |index: c_int| registers[index as usize] as u64;
        selectors[Sreg::CS as usize] = get(REG_CSGSFS) as u16;
        selectors[Sreg::SS as usize] = (get(REG_CSGSFS) >> 48) as u16;
        let gpr = [
            REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
            REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
        ];
        let vector = Vector(get(REG_TRAPNO) as u8);
        let address = if vector == Vector::PF { get(REG_CR2) } else { 0 };
        let (rip, rflags) = (get(REG_RIP), get(REG_EFL));
        if signal == watchdog::SIGNAL {
            return Err(format!("  ! the host did not end it: RIP {rip:#x}, RFLAGS {rflags:#x}\n"));
        }
        Ok(Outcome {
            exception: Exception { vector, error_code: get(REG_ERR), address },
            context: Context { gpr: gpr.map(get), rip, rflags: Rflags(rflags), selectors, fpu },
            data: Data(self.window[data].to_vec()),
        })
    }
}

#[track_caller]
pub fn check(result: c_int) -> c_int {
    assert!(result >= 0, "{}", io::Error::last_os_error());
    result
}

/// Maps zeroes or part of a file at `address`, or anywhere for zero.
fn map(address: u64, size: u64, protection: c_int, file: Option<(&std::fs::File, u64)>) -> *mut u8 {
    let fixed = if address == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
    let (flags, descriptor, offset) = match file {
        Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset as i64),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
    };
    let wanted = without_provenance_mut(address as usize);
    // SAFETY: the flags never replace a mapping.
    let got =
        unsafe { libc::mmap(wanted, size as usize, protection, flags | fixed, descriptor, offset) };
    assert!(got != libc::MAP_FAILED, "mapping {address:#x}: {}", io::Error::last_os_error());
    got.cast()
}

fn install_ldt() {
    const WRITE: c_int = 0x11;
    for (index, descriptor) in (0..).zip(LDT) {
        let Segment { base, limit, attributes, .. } = Segment::from_descriptor(0, descriptor);
        let bit = |number: u32| u32::from(attributes.0) >> number & 1;
        let (big, granular, present, read_write) = (bit(14), bit(15), bit(7), bit(1));
        let contents = bit(3) << 1 | bit(2);
        let flags =
            big | contents << 1 | (1 - read_write) << 3 | granular << 4 | (1 - present) << 5;
        let user_desc: [u32; 4] = [index, base as u32, limit >> (12 * granular), flags];
        // SAFETY: the kernel only reads the structure, and nothing else here uses an LDT.
        let result = unsafe {
            libc::syscall(libc::SYS_modify_ldt, WRITE, &user_desc, size_of_val(&user_desc))
        };
        let error = io::Error::last_os_error();
        assert!(result == 0, "modify_ldt, which a sandbox or the kernel may forbid: {error}");
    }
}
