#include "capture.h"

#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include "../common/deadline.h"
#include "clock.h"
#include "failure.h"
#include "input.h"
#include "memory.h"
#include "tasks.h"
#include "threads.h"

#define ADDRESS_LIMIT (1ull << 57) /* with five levels of page tables */
#define MOST_LISTINGS 100 /* threads that keep exiting can cut each short */
#define PATIENCE_ALONE (500 * MILLISECOND) /* more, as a thread that is slow to stop holds up no other */

static void print_words(FILE *output, const void *data, size_t bytes)
{
    for (const uint64_t *word = data; bytes >= 8; bytes -= 8, word++)
        if (*word && *word < ADDRESS_LIMIT) /* what could be a pointer */
            fprintf(output, " %lu", *word);
}

static void print_registers(FILE *output, const struct thread *thread)
{
    const struct user_regs_struct *general = &thread->registers;
    uint64_t vectors[336]; /* up to the last AVX-512 register */
    struct iovec area = {vectors, sizeof vectors};
    if (ptrace(PTRACE_GETREGSET, thread->tid, NT_X86_XSTATE, &area) != 0 &&
        ptrace(PTRACE_GETREGSET, thread->tid, NT_PRFPREG, &area) != 0)
        fail(errno == ESRCH ? "gone" : "registers", errno);
    fprintf(output, "thread %d %llu %llu %llu %llu", thread->tid, general->rsp, general->fs_base, general->rip, general->rbp);
    print_words(output, general, sizeof *general);
    print_words(output, vectors, area.iov_len);
    fputc('\n', output);
}

static int compare_ids(const void *one, const void *other) { return *(const pid_t *)one - *(const pid_t *)other; }

void capture_registers(int request, long patience, FILE *output)
{
    size_t bytes;
    const pid_t *known = read_input(request, &bytes);
    struct listing listing = list_threads();
    for (int tries = 0; !listing.whole && tries < MOST_LISTINGS; tries++) {
        free(listing.tids);
        listing = list_threads();
    }
    for (pid_t *tid = listing.tids; tid < listing.tids + listing.count; tid++) {
        if (bsearch(tid, known, bytes / sizeof *known, sizeof *known, compare_ids))
            continue;
        must(set_deadline(DEADLINE_SECONDS), "deadline");
        stop_one_thread(*tid, patience + PATIENCE_ALONE);
        if (threads->phase == LEFT_ASLEEP)
            fprintf(output, "spared %d\n", *tid);
        else if (threads->phase == STOPPED && threads->registers.rip)
            print_registers(output, threads);
        release_threads();
    }
    require_same_address_space();
}
