# Loads from an array of SIZE bytes, a power of two, one 64-byte line after another, round and
# round. That is the program's only load, and it runs LOADS times.
        .intel_syntax noprefix
        .globl  _start, array, load_site, store_site

        .text
        # Until it is written, every page is the kernel's one page of zeros.
_start: xor     eax, eax
store_site:
        mov     [array + rax], al
        add     eax, 4096
        cmp     eax, SIZE
        jb      store_site

        xor     eax, eax
        mov     ecx, LOADS
load_site:
        mov     rdx, [array + rax]
        add     eax, 64
        and     eax, SIZE - 1
        dec     ecx
        jnz     load_site

        mov     eax, 60
        xor     edi, edi
        syscall

        .bss
        .balign 4096
array:  .skip   SIZE

        .section .note.GNU-stack, "", @progbits
