// Loads SS from a word that a debugger watches, and follows that with each kind of instruction.
// Prints a line for each: the signals, and how many bytes past the load of SS each of them came.
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

// Breakpoint 0 watches reads of two bytes, and breakpoint 1 is on an instruction.
enum { WATCH = 0x70001, BREAK = 0x4, MOST_STOPS = 8 };

unsigned short selector;

// RAX is a system call that does no harm, and RBX is null.
#define SEQUENCE(name, before, after)                                                     \
    extern const char name##_shadow[];                                                    \
    void name(void);                                                                      \
    asm(#name ": mov $39, %eax; xor %ebx, %ebx\n"                                         \
        before "; mov selector(%rip), %ss\n" #name "_shadow: " after "; nop; nop; ud2")
#define TRAP_FLAG "pushf; orl $0x100, (%rsp); popf"

SEQUENCE(nop, "", "nop");
SEQUENCE(int1, "", ".byte 0xF1");
SEQUENCE(int3, "", "int3");
SEQUENCE(int_3, "", ".byte 0xCD, 3");
SEQUENCE(int_4, "", "int $4");
SEQUENCE(int_1, "", "int $1");
SEQUENCE(system_call, "", "syscall");
SEQUENCE(page_fault, "", "mov (%rbx), %eax");
SEQUENCE(hlt, "", "hlt");
SEQUENCE(stepped, TRAP_FLAG, "nop");
SEQUENCE(stepped_int1, TRAP_FLAG, ".byte 0xF1");

static long check(long result, const char *what) {
    if (result == -1) {
        perror(what);
        exit(1);
    }
    return result;
}

static void set_debug_register(pid_t child, int number, unsigned long value) {
    size_t offset = offsetof(struct user, u_debugreg) + number * sizeof(long);
    check(ptrace(PTRACE_POKEUSER, child, offset, value), "a debug register");
}

// Goes on after each SIGTRAP, with TF clear. Any other signal ends the sequence.
static void follow(const char *name, void (*sequence)(void), const char *shadow, long dr7) {
    pid_t child = check(fork(), "fork");
    if (child == 0) {
        check(ptrace(PTRACE_TRACEME, 0, 0, 0), "ptrace");
        raise(SIGSTOP);
        // cppcheck-suppress unreachableCode ; the tracer lets it go on
        sequence();
    }
    int status;
    check(waitpid(child, &status, 0), "waitpid");
    set_debug_register(child, 0, (unsigned long)&selector);
    set_debug_register(child, 1, (unsigned long)shadow);
    set_debug_register(child, 7, dr7);
    printf("%s:", name);
    for (int stops = 0; stops < MOST_STOPS; stops++) {
        struct user_regs_struct registers;
        check(ptrace(PTRACE_CONT, child, 0, 0), "PTRACE_CONT");
        check(waitpid(child, &status, 0), "waitpid");
        check(ptrace(PTRACE_GETREGS, child, 0, &registers), "PTRACE_GETREGS");
        int signal = WSTOPSIG(status);
        if (signal == SIGILL)
            break;
        const char *text = signal == SIGTRAP ? "TRAP" : signal == SIGSEGV ? "SEGV" : "other";
        printf(" %s+%lld", text, registers.rip - (unsigned long)shadow);
        if (signal != SIGTRAP)
            break;
        registers.eflags &= ~0x100;
        check(ptrace(PTRACE_SETREGS, child, 0, &registers), "PTRACE_SETREGS");
    }
    putchar('\n');
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
}

#define FOLLOW(name) follow(#name, name, name##_shadow, WATCH)

int main(void) {
    asm("mov %%ss, %0" : "=m"(selector));
    FOLLOW(nop);
    FOLLOW(int1);
    FOLLOW(int3);
    FOLLOW(int_3);
    FOLLOW(int_4);
    FOLLOW(int_1);
    FOLLOW(system_call);
    FOLLOW(page_fault);
    FOLLOW(hlt);
    FOLLOW(stepped);
    FOLLOW(stepped_int1);
    follow("breakpoint", nop, nop_shadow, WATCH | BREAK);
}
