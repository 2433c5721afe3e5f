// Runs an AVX-512 instruction, which no model has. With an argument, it catches the SIGILL.
#include <signal.h>
#include <unistd.h>

static void caught(int number) {
    (void)number;
    _exit(0);
}

int main(int count, char **arguments) {
    (void)arguments;
    if (count > 1) {
        signal(SIGILL, caught);
    }
    __asm__ volatile("vaddps %zmm2, %zmm1, %zmm0");
    return 1;
}
