#include "vacancy.h"

#include "memory.h"
#include "threads.h"

#define HANDLER_STACK_BYTES (256 << 10) /* far more than signal handlers use; their own stacks have 8 to 64 KiB */
#define USER_CODE_SEGMENT 0x33

/* A signal's frame has the interrupted thread's rip, then its flags, then its code segment. */
static bool will_return_to(const struct user_regs_struct *registers, uint64_t start, uint64_t end)
{
    static uint64_t stack[HANDLER_STACK_BYTES / 8];
    uint64_t bottom = registers->rsp & ~7ull;
    uint64_t to_thread_block = registers->fs_base - bottom; /* which glibc puts at the top of a thread's stack */
    size_t words = read_some_memory(bottom, stack, to_thread_block < sizeof stack ? to_thread_block : sizeof stack) / 8;
    for (size_t i = 0; i + 2 < words; i++)
        if (stack[i] >= start && stack[i] < end && (uint16_t)stack[i + 2] == USER_CODE_SEGMENT)
            return true;
    return false;
}

bool is_vacant(uint64_t start, uint64_t end)
{
    for (size_t i = 0; i < thread_count && start < end; i++) {
        const struct user_regs_struct *registers = &threads[i].registers;
        if ((registers->rip >= start && registers->rip < end) || will_return_to(registers, start, end))
            return false;
    }
    return true;
}
