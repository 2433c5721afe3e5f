//! The system calls that each of vmm's features makes once the machine is built.
//!
//! A call is listed in all the forms that C libraries give it, and not only in this host's.

use kvm_bindings::{
    KVMIO, kvm_debugregs, kvm_device_attr, kvm_interrupt, kvm_msrs, kvm_regs, kvm_sregs,
    kvm_translation, kvm_userspace_memory_region, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use libc::*;
use perf_event_open_sys::bindings as perf;
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};

use super::Needs;

const F_SETOWN_EX: c_int = 15;

/// A call's number, and all that must hold of its arguments.
type Call = (c_long, Vec<SeccompCondition>);

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise,
    // Threads. A filter cannot see the flags of clone3, and without it libraries use clone.
    SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_set_robust_list, SYS_rseq, SYS_getpid,
    SYS_gettid, SYS_exit, SYS_exit_group,
    // Signals. A sleep that Ctrl-Z has stopped goes on by restart_syscall.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    // Time, and the keys of hash tables, where the vDSO does not give them.
    SYS_clock_gettime, SYS_nanosleep, SYS_clock_nanosleep, SYS_timerfd_settime, SYS_getrandom,
    // Descriptors that are already open.
    SYS_read, SYS_write, SYS_writev, SYS_lseek, SYS_close,
    SYS_poll, SYS_ppoll, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2,
    // Whether the terminal is ours.
    SYS_getpgrp, SYS_getpgid,
];

#[rustfmt::skip]
const SHARES: &[c_long] = &[
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_readlinkat, SYS_getdents64, SYS_pread64,
    SYS_fsync, SYS_getxattr, SYS_listxattr,
];

#[rustfmt::skip]
const OUT: &[c_long] = &[
    SYS_openat, SYS_mkdirat, SYS_readlinkat, SYS_symlinkat, SYS_renameat, SYS_renameat2,
    SYS_unlinkat, SYS_ftruncate, SYS_linkat, SYS_utimensat, SYS_fchmod, SYS_fstat, SYS_newfstatat,
];

/// These come on top of both lists above.
#[rustfmt::skip]
const WRITABLE_SHARES: &[c_long] = &[
    SYS_open, SYS_pwrite64, SYS_fallocate, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_utimensat,
    SYS_linkat, SYS_pwritev2, SYS_setxattr, SYS_removexattr,
];

#[rustfmt::skip]
const COUNTING: &[c_long] = &[
    SYS_open, SYS_openat, SYS_stat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getcwd, SYS_flock,
    SYS_fchmod, SYS_fsync, SYS_rename, SYS_renameat, SYS_renameat2, SYS_unlink, SYS_unlinkat,
];

const DISKS: &[c_long] = &[SYS_pread64, SYS_pwrite64, SYS_fdatasync];

/// The entry's file and its folder are already open.
const BOOT_CACHE: &[c_long] = &[SYS_renameat, SYS_unlinkat, SYS_getdents64, SYS_newfstatat];

#[rustfmt::skip]
const NARROWING: &[c_long] = &[
    SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64,
];

#[rustfmt::skip]
const GDB: &[c_long] = &[
    SYS_accept4, SYS_recvfrom, SYS_sendto, SYS_shutdown,
    SYS_lstat, SYS_newfstatat, SYS_statx, SYS_unlink,
];

const KVM_REQUESTS: [Ioctl; 18] = [
    _IOW::<kvm_userspace_memory_region>(KVMIO, 0x46), // KVM_SET_USER_MEMORY_REGION
    _IO(KVMIO, 0x80),                                 // KVM_RUN
    _IOW::<kvm_regs>(KVMIO, 0x82),                    // KVM_SET_REGS
    _IOW::<kvm_sregs>(KVMIO, 0x84),                   // KVM_SET_SREGS
    _IOWR::<kvm_translation>(KVMIO, 0x85),            // KVM_TRANSLATE
    _IOW::<kvm_interrupt>(KVMIO, 0x86),               // KVM_INTERRUPT
    _IOWR::<kvm_msrs>(KVMIO, 0x88),                   // KVM_GET_MSRS
    _IOW::<kvm_msrs>(KVMIO, 0x89),                    // KVM_SET_MSRS
    _IO(KVMIO, 0x9A),                                 // KVM_NMI
    _IOR::<kvm_vcpu_events>(KVMIO, 0x9F),             // KVM_GET_VCPU_EVENTS
    _IOW::<kvm_vcpu_events>(KVMIO, 0xA0),             // KVM_SET_VCPU_EVENTS
    _IOR::<kvm_debugregs>(KVMIO, 0xA1),               // KVM_GET_DEBUGREGS
    _IOW::<kvm_debugregs>(KVMIO, 0xA2),               // KVM_SET_DEBUGREGS
    _IOR::<kvm_xsave>(KVMIO, 0xA4),                   // KVM_GET_XSAVE
    _IOW::<kvm_xsave>(KVMIO, 0xA5),                   // KVM_SET_XSAVE
    _IOR::<kvm_xcrs>(KVMIO, 0xA6),                    // KVM_GET_XCRS
    _IOW::<kvm_xcrs>(KVMIO, 0xA7),                    // KVM_SET_XCRS
    _IOW::<kvm_device_attr>(KVMIO, 0xE1),             // KVM_SET_DEVICE_ATTR
];

pub fn allowed(
    Needs { kvm, shares, writable_shares, out, disks, gdb, boot_cache, counting, narrowing }: Needs,
) -> Vec<Call> {
    let mut calls = always();
    if kvm {
        calls.extend(for_kvm());
    }
    if narrowing {
        calls.extend(any(NARROWING));
        calls.push((SYS_prctl, vec![is(0, PR_SET_NO_NEW_PRIVS)]));
        calls.push((SYS_open, vec![masked(1, O_PATH, O_PATH)]));
        calls.push((SYS_openat, vec![masked(2, O_PATH, O_PATH)]));
    }
    if boot_cache {
        calls.extend(any(BOOT_CACHE));
    }
    if counting {
        calls.extend(any(COUNTING));
    }
    if disks {
        calls.extend(any(DISKS));
    }
    if gdb {
        calls.extend(any(GDB));
    }
    if shares {
        let writing = O_ACCMODE | O_CREAT | O_TRUNC;
        calls.extend(any(SHARES));
        calls.push((SYS_open, vec![masked(1, writing, O_RDONLY)]));
        calls.push((SYS_openat, vec![masked(2, writing, O_RDONLY)]));
    }
    if out || writable_shares {
        calls.extend(any(OUT));
    }
    if writable_shares {
        let node = |kind| (SYS_mknodat, vec![masked(2, S_IFMT as c_int, kind as c_int)]);
        calls.extend(any(WRITABLE_SHARES));
        calls.extend([S_IFREG, S_IFIFO, S_IFSOCK].map(node));
    }
    calls
}

fn always() -> Vec<Call> {
    let mut calls = Vec::from_iter(any(ALWAYS));
    calls.extend([
        (SYS_clone, vec![masked(0, CLONE_THREAD, CLONE_THREAD)]),
        (SYS_prctl, vec![is(0, PR_SET_NAME)]),
        (SYS_tgkill, vec![is(0, std::process::id() as c_int)]),
        // With debug assertions, Rust checks a descriptor before it closes it.
        (SYS_fcntl, vec![is(1, F_GETFD)]),
    ]);
    // glibc 2.42 moved to the second form of the terminal's settings.
    calls.extend([TCGETS, TCGETS2, TCSETS, TCSETS2, TIOCGWINSZ, TIOCGPGRP].map(ioctl));
    calls
}

fn for_kvm() -> Vec<Call> {
    let mut calls = Vec::from(KVM_REQUESTS.map(ioctl));
    calls.extend(any(&[SYS_timer_settime, SYS_timer_delete, SYS_rt_sigtimedwait]));
    // A counter of the calling thread, and its overflow signal.
    calls.extend([
        (SYS_perf_event_open, vec![is(1, 0), is(2, -1)]),
        (SYS_fcntl, vec![is(1, F_SETOWN_EX)]),
        (SYS_fcntl, vec![is(1, F_SETFL)]),
    ]);
    calls.extend([perf::ENABLE, perf::DISABLE, perf::PERIOD].map(|request| ioctl(request.into())));
    calls
}

fn any(calls: &[c_long]) -> impl Iterator<Item = Call> {
    calls.iter().map(|&call| (call, Vec::new()))
}

fn ioctl(request: Ioctl) -> Call {
    (SYS_ioctl, vec![is(1, request as c_int)])
}

fn is(argument: u8, value: c_int) -> SeccompCondition {
    compare(argument, SeccompCmpOp::Eq, value)
}

fn masked(argument: u8, mask: c_int, value: c_int) -> SeccompCondition {
    compare(argument, SeccompCmpOp::MaskedEq((mask as u32).into()), value)
}

/// Linux ignores the upper half of each argument that is compared here.
fn compare(argument: u8, operator: SeccompCmpOp, value: c_int) -> SeccompCondition {
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, (value as u32).into())
        .expect("a call has six arguments")
}
