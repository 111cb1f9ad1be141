/* leaktop-ptrace PID MEMORY_FD PATIENCE_MICROSECONDS OPERATION...
 *   map SPARE_CODE IMAGE_FD   prints "gate ADDRESS"
 *   write EDITS_FD            prints "changed ADDRESS" for each word that no longer held its old value
 *   registers                 prints "thread TID SP TP WORD..." for each thread
 * The last line is "paused MICROSECONDS" or "failed WHAT ERRNO". Numbers are decimal.
 * Nothing here waits for leaktop, so stopping or killing that cannot strand the target. */
#include <elf.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "helper.h"

#define DEADLINE_SECONDS 3
#define MOST_EDITS 65536

enum { REQUIRE_LOW_HALF, SWAP, SET };
struct edit {
    uint64_t kind, address, old, new;
};

/* Output is kept until the target runs again: a full pipe must not prolong the pause. */
static FILE *output;
static char *output_text;
static size_t output_length;

_Noreturn void fail(const char *what, int error)
{
    release_threads();
    printf("failed %s %d\n", what, error);
    exit(1);
}

/* SIGKILL works even if we have been stopped, and the kernel then frees the target. */
static void set_deadline(void)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec deadline = {.it_value.tv_sec = DEADLINE_SECONDS};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &deadline, NULL) != 0)
        fail("deadline", errno);
}

static void apply(const struct edit *edits, size_t count)
{
    pid_t tid = threads[0].tid;
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        uint64_t word;
        bool readable = peek(tid, edit->address, &word);
        if (edit->kind == REQUIRE_LOW_HALF) {
            if (!readable || (uint32_t)word != edit->old)
                fail("busy", EAGAIN);
        } else if (edit->kind == SWAP && (!readable || word != edit->old)) {
            fprintf(output, "changed %lu\n", edit->address);
        } else if (!poke(tid, edit->address, edit->new)) {
            fail("write", errno);
        }
    }
}

static void print_words(const void *data, size_t bytes)
{
    for (const uint64_t *word = data; bytes >= 8; bytes -= 8, word++)
        if (*word && *word < 1ull << 57) /* what could be a pointer */
            fprintf(output, " %lu", *word);
}

static void print_registers(void)
{
    for (const struct thread *thread = threads; thread < threads + thread_count; thread++) {
        uint64_t vectors[336]; /* up to the last AVX-512 register */
        struct iovec area = {vectors, sizeof vectors};
        if (ptrace(PTRACE_GETREGSET, thread->tid, NT_X86_XSTATE, &area) != 0 &&
            ptrace(PTRACE_GETREGSET, thread->tid, NT_PRFPREG, &area) != 0)
            fail("registers", errno);
        fprintf(output, "thread %d %llu %llu", thread->tid, thread->registers.rsp, thread->registers.fs_base);
        print_words(&thread->registers, sizeof thread->registers);
        print_words(vectors, area.iov_len);
        fputc('\n', output);
    }
}

int main(int argc, char **argv)
{
    static struct edit edits[MOST_EDITS];
    bool mapping = argc == 7 && !strcmp(argv[4], "map"), writing = argc == 6 && !strcmp(argv[4], "write");
    if (!mapping && !writing && !(argc == 5 && !strcmp(argv[4], "registers")))
        fail("usage", EINVAL);
    ssize_t edit_bytes = writing ? pread(atoi(argv[5]), edits, sizeof edits, 0) : 0;
    if (edit_bytes < 0 || edit_bytes == sizeof edits || !(output = open_memstream(&output_text, &output_length)))
        fail("input", errno);

    /* A shutdown of leaktop's unit signals us too. Finishing is quicker and cleaner. */
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    set_deadline();
    setpriority(PRIO_PROCESS, 0, -20);
    stop_threads(atoi(argv[1]), atol(argv[3]));

    char byte;
    if (pread(atoi(argv[2]), &byte, 1, 0) == 0)
        fail("gone", ESRCH); /* the address space that the addresses refer to is no more */
    if (mapping)
        fprintf(output, "gate %lu\n", map_gate(strtoull(argv[5], NULL, 10), atoi(argv[6])));
    else if (writing)
        apply(edits, edit_bytes / sizeof *edits);
    else
        print_registers();

    release_threads();
    fclose(output);
    printf("%spaused %ld\n", output_text, pause_microseconds());
    return 0;
}
