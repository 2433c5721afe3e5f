//! SSE and AVX with an exception unmasked.
//!
//! The host runs them under the guest's MXCSR as ever, and so traps where the guest would, with
//! nothing changed but flags that the guest would get too. Each such instruction follows a *marker*,
//! a NOP whose displacement leads to its bail-out, and the handler of SIGFPE goes on there.

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use x86::mxcsr::{MASKS, MASKS_SHIFT, ZE};

use super::builder::Builder;
use super::exits::Cold;

/// `nop dword [r15 + disp32]`, less the displacement.
const MARKER: [u8; 4] = [0x41, 0x0F, 0x1F, 0x87];

thread_local! {
    static EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// Runs code that may have markers.
#[inline(always)]
pub(super) fn expecting<T>(run: impl FnOnce() -> T) -> T {
    EXPECTED.set(true);
    let result = run();
    EXPECTED.set(false);
    result
}

/// Whether markers work, which they do not on some emulators. The first call installs the handler.
pub(crate) fn host_traps_simd() -> bool {
    static WORKS: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: zeroes are a valid `sigaction`, and the handler is async-signal-safe.
        let installed = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = follow_marker as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGFPE, &action, std::ptr::null_mut()) == 0
        };
        installed && expecting(division_by_zero_traps)
    });
    *WORKS
}

fn division_by_zero_traps() -> bool {
    let controls = [MASKS & !(ZE << MASKS_SHIFT), MASKS];
    let mut trapped = 1_u32;
    // SAFETY: the block reads `controls`, and ends with the MXCSR that Rust code runs under. The
    // handler does nothing but jump to its label.
    unsafe {
        asm!(
            "ldmxcsr [{controls}]",
            ".byte 0x41, 0x0F, 0x1F, 0x87",
            ".long 3f - 2f",
            "2: divss {one}, {zero}",
            "xor {trapped:e}, {trapped:e}",
            "3: ldmxcsr [{controls} + 4]",
            controls = in(reg) &controls,
            one = inout(xmm_reg) 1_f32 => _,
            zero = in(xmm_reg) 0_f32,
            trapped = inout(reg) trapped,
        );
    }
    trapped == 1
}

extern "C" fn follow_marker(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes these structures. A fault lies in code that can be read, after at
    // least a marker's length of other code. The last two calls are async-signal-safe.
    unsafe {
        let context = &mut *context.cast::<libc::ucontext_t>();
        let rip = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
        let is_fault = (*info).si_code > 0;
        if is_fault && EXPECTED.get() {
            let before = std::ptr::with_exposed_provenance::<[[u8; 4]; 2]>(*rip as usize - 8);
            if let [MARKER, distance] = before.read() {
                return *rip += i64::from(i32::from_le_bytes(distance));
            }
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

impl Builder {
    /// The next host instruction bails out if it traps.
    pub fn mark(&mut self) {
        self.code.ops.extend(MARKER.into_iter().chain([0; 4]));
        self.defer([self.code.site(); 2], Cold::Bail(self.start));
    }
}
