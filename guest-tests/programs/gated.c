/* A benchmark for `vmm stat`. It sets up, and then works for LAPS laps. Each argument asks for more. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef LAPS
#define LAPS 1000000
#endif
#define FUNCTION __attribute__((noipa))

/* Retires 3 * laps + 1 instructions, and a lap takes 3 cycles. */
void multiply(uint64_t laps);
__asm__(".type multiply, @function\n"
        "multiply: imul %rax, %rax\n dec %rdi\n jnz multiply\n ret\n"
        ".size multiply, . - multiply");

/* These retire 2 instructions each, and end in a tail call. */
void work(void), odd(void);
#define TEXT(number) #number
#define CALLER(name, laps) \
    __asm__(".type " name ", @function\n" name ": mov $" TEXT(laps) ", %edi\n jmp multiply\n" \
            ".size " name ", . - " name)
CALLER("work", LAPS);
CALLER("\"odd | <b>&;*x* 7\"", 1);
__asm__("odd = \"odd | <b>&;*x* 7\"\n.type odd, @notype");

__asm__(".globl alias_of_work\nalias_of_work = work");

__attribute__((target_clones("sse4.2", "default"))) static int cloned(void)
{
    work();
    return 0;
}

static uint32_t table[1 << 19];

FUNCTION static void set_up(void)
{
    uint32_t at = 0;
    for (int i = 0; i < 1000000; i++)
        at = at * 1664525 + 1013904223 + table[at >> 13]++;
    multiply(10);
}

FUNCTION static void *in_a_thread(void *nothing)
{
    work();
    return nothing;
}

FUNCTION static void show_surroundings(void)
{
    uint64_t random;
    char folder[4096];
    if (getrandom(&random, sizeof random, 0) != sizeof random || !getcwd(folder, sizeof folder))
        abort();
    printf("%s %s %d %ld %p %lx %lx\n", folder, getenv("PATH"), getpid(), time(NULL), &random, random,
           *(uint64_t *)getauxval(AT_RANDOM));
}

int main(int count, char **words)
{
    set_up();
    work();
    for (int i = 1; i < count; i++) {
        pthread_t thread;
        if (!strcmp(words[i], "crash"))
            __builtin_trap();
        if (!strcmp(words[i], "fail"))
            return 3;
        if (!strcmp(words[i], "odd"))
            for (int lap = 0; lap < 1000000; lap++)
                odd();
        if (!strcmp(words[i], "cloned"))
            cloned();
        if (!strcmp(words[i], "long"))
            multiply(100 * LAPS), work();
        if (!strcmp(words[i], "surroundings"))
            show_surroundings();
        if (!strcmp(words[i], "thread") && !pthread_create(&thread, NULL, in_a_thread, NULL))
            pthread_join(thread, NULL);
        if (!strcmp(words[i], "child") && !(fork() && wait(NULL)))
            execl(words[0], words[0], NULL);
        if (!strcmp(words[i], "sleep"))
            sleep(1000);
    }
    return 0;
}
