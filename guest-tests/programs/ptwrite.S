# Writes N, N - 1 and so on down to 1 into the trace.
        .intel_syntax noprefix
        .globl  _start

        .text
_start: mov     ecx, N
1:      ptwrite rcx
        loop    1b
        mov     eax, 60
        xor     edi, edi
        syscall

        .section .note.GNU-stack, "", @progbits
