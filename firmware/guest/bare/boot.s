# The ways into long mode: from the Multiboot loader, and from a start-up IPI.

.set MULTIBOOT_MAGIC, 0x1BADB002
.set MULTIBOOT_FLAGS, 1 << 1 | 1 << 16  # Wants the memory size; gives its own load addresses.
.set TABLE_FLAGS, 0x27                  # Present, writable, user, accessed.
.set LARGE_PAGE_FLAGS, 0xE7             # And dirty, large.
.set CR0_BITS, 0x80010033               # PG, WP, NE, ET, MP, PE.
.set CR4_BITS, 0x6A8                    # OSXMMEXCPT, OSFXSR, PGE, PAE, DE.
.set EFER_BITS, 0x901                   # NXE, LME, SCE.

.pushsection .multiboot, "ax"
multiboot_header:
    .long MULTIBOOT_MAGIC, MULTIBOOT_FLAGS, -(MULTIBOOT_MAGIC + MULTIBOOT_FLAGS)
    .long multiboot_header, image_start, image_file_end, image_end, multiboot_entry

.code32
.globl multiboot_entry
multiboot_entry:
    mov dword ptr [boot_pml4], offset boot_pdpt + TABLE_FLAGS
    mov eax, offset boot_directories + TABLE_FLAGS
    xor ecx, ecx
2:  mov [boot_pdpt + 8 * ecx], eax
    add eax, 0x1000
    inc ecx
    cmp ecx, 4
    jne 2b
    mov eax, LARGE_PAGE_FLAGS
    xor ecx, ecx
2:  mov [boot_directories + 8 * ecx], eax
    inc ecx
    add eax, 0x200000
    jnc 2b
    lgdt [boot_gdt_pointer]
    mov esp, offset boot_stack_top
    mov esi, offset {first_processor}

# In: ESP, the 64-bit function to call in ESI, and its argument in EBX.
enter_long_mode:
    mov eax, CR4_BITS
    mov cr4, eax
    mov eax, offset boot_pml4
    mov cr3, eax
    mov ecx, {efer}
    mov eax, EFER_BITS
    xor edx, edx
    wrmsr
    mov eax, CR0_BITS
    mov cr0, eax
    .byte 0xEA                          # A far JMP.
    .long 2f
    .short {kernel_code}
.code64
2:  mov eax, {kernel_data}
    mov ss, eax
    mov eax, {user_data}                # A return to ring 3 would clear a ring-0 selector.
    mov ds, eax
    mov es, eax
    mov esp, esp                        # The upper halves are undefined after the switch.
    mov esi, esi
    mov edi, ebx
    call rsi

# Copied to a page below 1 MiB.
.code16
.globl start_up_code, start_up_code_end
start_up_code:
    .byte 0x2E, 0x66, 0x0F, 0x01, 0x16  # LGDT CS:[offset], with a 32-bit base.
    .short boot_gdt_pointer - start_up_code
    mov eax, cr0
    or al, 1
    mov cr0, eax
    .byte 0x66, 0xEA
    .long 2f
    .short {kernel_code_32}
boot_gdt_pointer:
    .short {gdt_limit}
    .long {gdt}
start_up_code_end:

.code32
2:  mov eax, {kernel_data}
    mov ds, eax
    mov esp, [{start_up_stack}]
    mov esi, offset {other_processor}
    jmp enter_long_mode
.code64
.popsection

.pushsection .bss
.balign 0x1000
boot_pml4: .skip 0x1000
boot_pdpt: .skip 0x1000
boot_directories: .skip 4 * 0x1000
    .skip {stack_size}
boot_stack_top:
.popsection
