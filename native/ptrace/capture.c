#include "capture.h"

#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include "clock.h"
#include "deadline.h"
#include "failure.h"
#include "memory.h"
#include "tasks.h"
#include "threads.h"

#define PATIENCE_ALONE (500 * MILLISECOND) /* more, as a thread that is slow to stop holds up no other */

static void print_words(FILE *output, const void *data, size_t bytes)
{
    for (const uint64_t *word = data; bytes >= 8; bytes -= 8, word++)
        if (*word && *word < 1ull << 57) /* what could be a pointer */
            fprintf(output, " %lu", *word);
}

static void print_registers(FILE *output, const struct thread *thread)
{
    uint64_t vectors[336]; /* up to the last AVX-512 register */
    struct iovec area = {vectors, sizeof vectors};
    if (ptrace(PTRACE_GETREGSET, thread->tid, NT_X86_XSTATE, &area) != 0 &&
        ptrace(PTRACE_GETREGSET, thread->tid, NT_PRFPREG, &area) != 0)
        fail(errno == ESRCH ? "gone" : "registers", errno);
    fprintf(output, "thread %d %llu %llu", thread->tid, thread->registers.rsp, thread->registers.fs_base);
    print_words(output, &thread->registers, sizeof thread->registers);
    print_words(output, vectors, area.iov_len);
    fputc('\n', output);
}

void capture_registers(long patience, FILE *output)
{
    struct listing listing = list_threads();
    for (int tries = 0; !listing.whole && tries < 100; tries++) {
        free(listing.tids);
        listing = list_threads();
    }
    for (size_t i = 0; i < listing.count; i++) {
        renew_deadline();
        if (stop_one_thread(listing.tids[i], patience + PATIENCE_ALONE))
            print_registers(output, threads);
        release_threads();
    }
    require_same_address_space();
}
