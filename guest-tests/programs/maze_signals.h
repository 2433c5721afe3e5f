/* Part of maze.c: each errand takes SIGUSR1, SIGSEGV and SIGILL, and each handler wanders. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { HAS_RESTORER = 0x04000000, SAVED_RIP = 16, UD2_LENGTH = 2 };

static volatile char guarded[PAGE] __attribute__((aligned(PAGE)));

static long call_kernel(long number, long first, long second, long third)
{
    register long fourth __asm__("r10") = sizeof(long);
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(fourth)
                     : CLOBBERS);
    return number;
}

void restore(void);
__asm__(".pushsection .text\nrestore: mov $15, %eax\nsyscall\n.popsection");

static void handle(int number, siginfo_t *information, ucontext_t *context)
{
    (void)information;
    if (number == SIGSEGV)
        call_kernel(SYS_mprotect, (long)guarded, PAGE, PROT_READ | PROT_WRITE);
    if (number == SIGILL)
        context->uc_mcontext.gregs[SAVED_RIP] += UD2_LENGTH;
    wander(0);
}

OUT_OF_LINE static void errand(void)
{
    static const int numbers[] = {SIGUSR1, SIGSEGV, SIGILL};
    const long action[4] = {(long)handle, SA_SIGINFO | HAS_RESTORER, (long)restore, 0};
    for (unsigned i = 0; i < 3; i++)
        call_kernel(SYS_rt_sigaction, numbers[i], (long)action, 0);
    call_kernel(SYS_kill, call_kernel(GETPID, 0, 0, 0), SIGUSR1, 0);
    call_kernel(SYS_mprotect, (long)guarded, PAGE, PROT_NONE);
    guarded[0] = 1;
    __asm__ volatile("ud2");
}
