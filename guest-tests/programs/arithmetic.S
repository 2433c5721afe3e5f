# Floating-point arithmetic whose counts follow from the text.
#
#   cc -nostdlib -static -DN=1000000 [-DSSE | -DAVX] [-DGAP=5000] -o arithmetic arithmetic.S
#
# Each line says what it adds to FP_ARITH_INST_RETIRED under which unit mask, and then the same
# for AMD's retired SSE and AVX operations.
        .intel_syntax noprefix
        .globl  _start, first, second, last

        .text
_start: mov     ecx, N
first:
#if defined SSE
        subss   xmm0, xmm1              # 02: 1     01: 1
        maxsd   xmm0, xmm1              # 01: 1
        mulpd   xmm2, [rip + zeroes]    # 04: 1     02: 2
        haddps  xmm2, xmm3              # 08: 1     01: 4
        sqrtps  xmm4, xmm5              # 08: 1     04: 4
        dppd    xmm6, xmm7, 0x31        # 04: 2     01: 2, 02: 2
        xorps   xmm8, xmm9
        cvtsi2sd xmm10, ecx
        ucomisd xmm10, xmm1
#elif defined AVX
        vfmadd231sd xmm0, xmm1, xmm2    # 01: 2     08: 2
        vfnmsub132ps xmm3, xmm4, xmm5   # 08: 2     08: 8
        vfmadd213pd ymm6, ymm7, [rip + zeroes]  # 10: 2     08: 8
        vaddps  ymm8, ymm9, ymm10       # 20: 1     01: 8
        vsqrtpd ymm11, ymm12            # 10: 1     04: 4
        vmulss  xmm13, xmm14, xmm15     # 02: 1     02: 1
        vpaddd  ymm1, ymm1, ymm1
#else
        addsd   xmm0, xmm1              # 01: 1     01: 1
second: mulsd   xmm0, xmm1              # 01: 1     02: 1
#endif
last:
#ifdef GAP
        mov     edx, GAP
1:      dec     edx
        jnz     1b
#endif
        dec     ecx
        jnz     first
        mov     eax, 60
        xor     edi, edi
        syscall

        .bss
        .balign 32
zeroes: .zero   32

        .section .note.GNU-stack, "", @progbits
