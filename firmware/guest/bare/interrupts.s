# Entering and leaving interrupt handlers and snippets. Both work on a `Frame` at the top of the stack.

.pushsection .text
.balign {stub_size}
.globl interrupt_stubs
interrupt_stubs:
.set vector, 0
.rept 256
    .balign {stub_size}
    # The processor aligns the stack to 16 bytes, then pushes five words, or six with an error code.
    test spl, 8
    jz 2f
    push 0
2:  .byte 0x68                          # PUSH of a 32-bit constant.
    .long vector
    jmp interrupt_entry
    .set vector, vector + 1
.endr

interrupt_entry:
    .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax
    push \register
    .endr
    cld
    clts
    mov rbx, rsp
    mov rax, [rbx + {frame_vector}]
    cmp qword ptr [{handlers} + 8 * rax], 0
    jne call_handler
    call waiting_rsp_address
    mov rax, [rax]
    test rax, rax
    jz call_handler

    # With no handler, the event ends the snippet: hand its frame to the waiting code.
    mov rdi, [rax]
    mov rsi, rbx
    mov ecx, {frame_size}
    rep movsb
    push {kernel_data}
    push rax
    push {rflags_fixed}
    push {kernel_code}
    lea rax, [rip + snippet_ended]
    push rax
    iretq

call_handler:
    sub rsp, 512
    fxsave64 [rsp]
    mov rdi, rbx
    call {dispatch}
    fxrstor64 [rsp]
    mov rsp, rbx
resume_frame:
    .irp register, rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    pop \register
    .endr
    add rsp, 16
    iretq

.globl run_frame
run_frame:
    .irp register, rbx, rbp, r12, r13, r14, r15
    push \register
    .endr
    call waiting_rsp_address
    push [rax]
    push rdi
    mov [rax], rsp
    mov rsp, rdi
    jmp resume_frame
snippet_ended:
    pop rdi
    call waiting_rsp_address
    pop [rax]
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop \register
    .endr
    ret

waiting_rsp_address:
    sub rsp, 16
    sgdt [rsp]
    mov rax, [rsp + 2]
    add rax, {waiting_rsp}
    add rsp, 16
    ret
.popsection
