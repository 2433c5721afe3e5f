/* What KVM itself costs, in TSC ticks: an RDMSR that exits to a loop which does nothing for it, and
 * reading and writing all of a vCPU's state. Each is the least of many batches. */
#include <fcntl.h>
#include <linux/kvm.h>
#include <string.h>
#include <x86intrin.h>

#include "perf_api.h"

enum { BATCHES = 300, BATCH = 100, PML4 = 1 * PAGE, PDPT = 2 * PAGE, DIRECTORY = 3 * PAGE, RAM = 4 * PAGE };
enum { PRESENT_WRITABLE = 3, LARGE = 0x80, IA32_PMC0 = 0xC1, MOST_LEAVES = 256 };

#define CALL(fd, request, argument) checked(ioctl(fd, request, argument), #request)

static int checked(int result, const char *what)
{
    require(result >= 0, what);
    return result;
}

static void exit_once(int vcpu)
{
    CALL(vcpu, KVM_RUN, 0);
}

static void copy_state(int vcpu)
{
    static const uint32_t numbers[] = {0x174,      0x175,      0x176,      0x277,      0xC0000081,
                                       0xC0000082, 0xC0000083, 0xC0000084, 0xC0000102, 0xC0000103};
    static const unsigned long pairs[][2] = {
        {KVM_GET_SREGS, KVM_SET_SREGS},         {KVM_GET_REGS, KVM_SET_REGS},
        {KVM_GET_XSAVE, KVM_SET_XSAVE},         {KVM_GET_DEBUGREGS, KVM_SET_DEBUGREGS},
        {KVM_GET_VCPU_EVENTS, KVM_SET_VCPU_EVENTS},
    };
    static uint64_t buffer[PAGE / sizeof(uint64_t)];
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        CALL(vcpu, pairs[i][0], buffer);
        CALL(vcpu, pairs[i][1], buffer);
    }
    struct kvm_msrs *msrs = (struct kvm_msrs *)buffer;
    msrs->nmsrs = sizeof numbers / sizeof *numbers;
    for (size_t i = 0; i < msrs->nmsrs; i++)
        msrs->entries[i] = (struct kvm_msr_entry){.index = numbers[i]};
    CALL(vcpu, KVM_GET_MSRS, msrs);
    CALL(vcpu, KVM_SET_MSRS, msrs);
}

static unsigned long least(void (*work)(int), int vcpu)
{
    unsigned long best = -1;
    for (int batch = 0; batch < BATCHES; batch++) {
        unsigned long start = __rdtsc();
        for (int i = 0; i < BATCH; i++)
            work(vcpu);
        unsigned long ticks = __rdtsc() - start;
        best = ticks < best ? ticks : best;
    }
    return best / BATCH;
}

/* A batch of RDMSRs and a jump back, in long mode like vmm's guest. */
static int start_guest(int kvm, int vm)
{
    uint8_t *ram = mmap(NULL, RAM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(ram != MAP_FAILED, "mmap");
    for (int i = 0; i < BATCH; i++)
        memcpy(ram + 2 * i, "\x0F\x32", 2);
    memcpy(ram + 2 * BATCH, "\xFF\xE3", 2); /* jmp rbx */
    memcpy(ram + PML4, &(uint64_t){PDPT | PRESENT_WRITABLE}, 8);
    memcpy(ram + PDPT, &(uint64_t){DIRECTORY | PRESENT_WRITABLE}, 8);
    memcpy(ram + DIRECTORY, &(uint64_t){LARGE | PRESENT_WRITABLE}, 8);
    struct kvm_userspace_memory_region region = {.memory_size = RAM, .userspace_addr = (uintptr_t)ram};
    CALL(vm, KVM_SET_USER_MEMORY_REGION, &region);

    int vcpu = CALL(vm, KVM_CREATE_VCPU, 0);
    struct kvm_cpuid2 *leaves = calloc(1, sizeof *leaves + MOST_LEAVES * sizeof *leaves->entries);
    require(leaves != NULL, "calloc");
    leaves->nent = MOST_LEAVES;
    CALL(kvm, KVM_GET_SUPPORTED_CPUID, leaves);
    CALL(vcpu, KVM_SET_CPUID2, leaves);
    free(leaves);
    struct kvm_sregs sregs;
    CALL(vcpu, KVM_GET_SREGS, &sregs);
    sregs.cs = (struct kvm_segment){.limit = -1, .selector = 8, .type = 11, .present = 1, .s = 1, .l = 1, .g = 1};
    sregs.cr0 = 0x80000011; /* PG, ET, PE */
    sregs.cr3 = PML4;
    sregs.cr4 = 0x20;   /* PAE */
    sregs.efer = 0x500; /* LMA, LME */
    CALL(vcpu, KVM_SET_SREGS, &sregs);
    struct kvm_regs regs = {.rflags = 2, .rcx = IA32_PMC0};
    CALL(vcpu, KVM_SET_REGS, &regs);
    return vcpu;
}

int main(void)
{
    int kvm = checked(open("/dev/kvm", O_RDWR), "/dev/kvm");
    int vm = CALL(kvm, KVM_CREATE_VM, 0);
    struct kvm_enable_cap cap = {.cap = KVM_CAP_X86_USER_SPACE_MSR, .args = {KVM_MSR_EXIT_REASON_FILTER}};
    CALL(vm, KVM_ENABLE_CAP, &cap);
    uint8_t denied[8] = {0};
    struct kvm_msr_filter filter = {.ranges = {{KVM_MSR_FILTER_READ, 1, IA32_PMC0, denied}}};
    CALL(vm, KVM_X86_SET_MSR_FILTER, &filter);

    int vcpu = start_guest(kvm, vm);
    const struct kvm_run *run = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, vcpu, 0);
    require(run != MAP_FAILED, "mmap");
    printf("exit %lu\n", least(exit_once, vcpu));
    require(run->exit_reason == KVM_EXIT_X86_RDMSR, "the guest left its loop");
    printf("copy %lu\nkhz %d\n", least(copy_state, vcpu), CALL(vcpu, KVM_GET_TSC_KHZ, 0));
    return 0;
}
