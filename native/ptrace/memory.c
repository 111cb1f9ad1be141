#include "memory.h"

#include <errno.h>
#include <sys/ptrace.h>
#include <unistd.h>

#include "failure.h"

static int memory;

void use_memory(int file) { memory = file; }

void require_same_address_space(void)
{
    char byte;
    if (pread(memory, &byte, 1, 0) == 0) /* a living address space gives an error for address 0 */
        fail("gone", ESRCH);
}

size_t read_some_memory(uint64_t address, void *data, size_t bytes)
{
    ssize_t length = pread(memory, data, bytes, address);
    return length < 0 ? 0 : length;
}

bool read_memory(uint64_t address, void *data, size_t bytes) { return read_some_memory(address, data, bytes) == bytes; }

bool write_memory(pid_t stopped, uint64_t address, const uint64_t *words, size_t count)
{
    ssize_t bytes = count * sizeof *words;
    if (pwrite(memory, words, bytes, address) == bytes)
        return true;
    /* A kernel that was booted with proc_mem.force_override=never lets only ptrace write to read-only pages. */
    for (size_t i = 0; i < count; i++)
        if (!stopped || ptrace(PTRACE_POKEDATA, stopped, address + i * sizeof *words, words[i]) != 0)
            return false;
    return true;
}
