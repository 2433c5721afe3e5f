/* What Linux and glibc make of the extensions. The argument names one experiment. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <elf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

/* Offsets in an XSAVE area. */
enum { XMM = 160, YMM_HI128 = 576, AREA = 832 };

typedef unsigned char Registers[16][2][16];
static Registers before, after, seen;

#define EACH(instruction) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" instruction "\n.endr\n"

/* Sends this process a signal while the YMM registers hold `before`, and then reads them. */
static void raise_with_registers(int number)
{
    for (unsigned i = 0; i < sizeof before; i++)
        ((unsigned char *)before)[i] = 1 + i % 251;
    long call = SYS_kill;
    __asm__ volatile(EACH("vmovdqu 32*\\n(%1), %%ymm\\n") "syscall\n"
                     EACH("vmovdqu %%ymm\\n, 32*\\n(%2)") "vzeroupper"
                     : "+a"(call)
                     : "r"(before), "r"(after), "D"(getpid()), "S"(number)
                     : "rcx", "r11", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5",
                       "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                       "xmm15");
}

/* Notes the registers in an area, and inverts the last byte of YMM15 there. */
static void inspect(unsigned char *area)
{
    for (int n = 0; n < 16; n++) {
        memcpy(seen[n][0], area + XMM + 16 * n, 16);
        memcpy(seen[n][1], area + YMM_HI128 + 16 * n, 16);
    }
    area[AREA - 1] ^= 0xFF;
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
    inspect((unsigned char *)((ucontext_t *)context)->uc_mcontext.fpregs);
    __asm__ volatile("vzeroall");
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *))
{
    sigaction(number, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
}

static void print_verdict(void)
{
    after[15][1][15] ^= 0xFF;
    printf("seen %d kept %d\n", !memcmp(seen, before, sizeof seen),
           !memcmp(after, before, sizeof after));
}

static void through_a_signal(void)
{
    handle(SIGUSR1, on_signal);
    raise_with_registers(SIGUSR1);
    print_verdict();
}

static void through_ptrace(void)
{
    pid_t child = fork();
    if (child == 0) {
        ptrace(PTRACE_TRACEME, 0, NULL, NULL);
        raise_with_registers(SIGSTOP);
        print_verdict();
        return;
    }
    static unsigned char area[16384];
    struct iovec whole = {area, sizeof area};
    waitpid(child, NULL, 0);
    ptrace(PTRACE_GETREGSET, child, NT_X86_XSTATE, &whole);
    inspect(area);
    ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &whole);
    struct iovec copy = {seen, sizeof seen};
    process_vm_writev(child, &copy, 1, &copy, 1, 0);
    ptrace(PTRACE_DETACH, child, NULL, NULL);
    waitpid(child, NULL, 0);
}

static void on_fault(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
    printf("fault at %lld\n", ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]);
    exit(0);
}

static void fault_in_strlen(void)
{
    static const char *volatile nowhere = (const char *)4096;
    handle(SIGSEGV, on_fault);
    printf("%zu\n", strlen(nowhere));
}

static void fault_in_cpuid(void)
{
    handle(SIGSEGV, on_fault);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0) != 0)
        printf("%m\n");
    __asm__ volatile(".globl the_cpuid; the_cpuid: cpuid" : : : "rax", "rbx", "rcx", "rdx");
}

static void print_random_numbers(void)
{
    unsigned long first, second;
    __asm__ volatile("rdrand %0; rdseed %1" : "=r"(first), "=r"(second) : : "cc");
    printf("%lx %lx\n", first, second);
}

static void print_avx2(void)
{
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    printf("avx2 %d\n", (ebx & bit_AVX2) != 0);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } experiments[] = {
        {"signal", through_a_signal}, {"ptrace", through_ptrace},       {"strlen", fault_in_strlen},
        {"cpuid", fault_in_cpuid},    {"random", print_random_numbers}, {"avx2", print_avx2},
    };
    for (unsigned i = 0; argc == 2 && i < sizeof experiments / sizeof *experiments; i++) {
        if (strcmp(argv[1], experiments[i].name) == 0) {
            experiments[i].run();
            return 0;
        }
    }
    return 2;
}
