# A Linux program that moves itself to the next of CPUS processors HOPS times, and runs N laps
# after each move.
#
# In user mode: HOPS * (2N + 13) + 4 instructions, the closing SYSCALL included.
        .intel_syntax noprefix
        .globl  _start

        .text
_start: mov     ebx, HOPS
hop:    mov     ecx, ebx
        and     ecx, CPUS - 1
        mov     eax, 1
        shl     eax, cl
        mov     [rip + mask], rax
        mov     eax, 203                # sched_setaffinity(0, 8, &mask)
        xor     edi, edi
        mov     esi, 8
        lea     rdx, [rip + mask]
        syscall
        mov     ecx, N
lap:    dec     ecx
        jnz     lap
        dec     ebx
        jnz     hop
        mov     eax, 60
        xor     edi, edi
        syscall

        .bss
mask:   .quad   0

        .section .note.GNU-stack, "", @progbits
