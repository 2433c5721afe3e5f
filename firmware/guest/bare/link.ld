/* One flat segment, so that the Multiboot header's address fields and the ELF headers agree. */
ENTRY(multiboot_entry)

PHDRS { image PT_LOAD; }

SECTIONS {
    . = 1M;
    image_start = .;
    .text : { KEEP(*(.multiboot)) *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) *(.got .got.*) }
    image_file_end = .;
    .bss : { *(.bss .bss.*) }
    image_end = .;

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}
