/* leaktop-ptrace PID MEMORY_FD PATIENCE_MICROSECONDS OPERATION...
 *   map SPARE_CODE IMAGE_FD   prints "gate ADDRESS"
 *   write EDITS_FD            prints "changed ADDRESS" for each word that no longer held its old value
 *   registers                 prints "thread TID SP TP WORD..." for each thread, stopping one at a time
 * The last line is "paused MICROSECONDS" or "failed WHAT ERRNO". Numbers are decimal.
 * Nothing here waits for leaktop, so stopping or killing that cannot strand the target. */
#include <elf.h>
#include <errno.h>
#include <sched.h>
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
#define ALONE_MICROSECONDS 500000 /* more patience with a thread that holds up no other */
#define MOST_EDITS 65536

enum { REQUIRE_LOW_HALF, SWAP, SET };
struct edit {
    uint64_t kind, address, old, new;
};

/* Output is kept until the target runs again: a full pipe must not prolong the pause. */
static FILE *output;
static char *output_text;
static size_t output_length;

int target_memory;

_Noreturn void fail(const char *what, int error)
{
    release_threads();
    printf("failed %s %d\n", what, error);
    exit(1);
}

/* SIGKILL works even if we have been stopped, and the kernel then frees the target. */
static void renew_deadline(void)
{
    static timer_t timer;
    static bool created;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec deadline = {.it_value.tv_sec = DEADLINE_SECONDS};
    created = created || timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
    if (!created || timer_settime(timer, 0, &deadline, NULL) != 0)
        fail("deadline", errno);
}

static void shield(void)
{
    /* A shutdown of leaktop's unit signals us too. Finishing is quicker and cleaner. */
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGALRM);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    signal(SIGCHLD, SIG_DFL);
    renew_deadline();
    /* Any time that we wait for a CPU is added to the pause. */
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        setpriority(PRIO_PROCESS, 0, -20);
}

static void require_same_address_space(void)
{
    char byte;
    if (pread(target_memory, &byte, 1, 0) == 0)
        fail("gone", ESRCH);
}

static void require_conditions(const struct edit *edits, size_t count)
{
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        uint32_t half;
        if (edit->kind == REQUIRE_LOW_HALF &&
            (pread(target_memory, &half, sizeof half, edit->address) != sizeof half || half != edit->old))
            fail("busy", EAGAIN);
    }
}

static void write_words(pid_t pid, long patience, int file)
{
    static struct edit edits[MOST_EDITS];
    ssize_t bytes = pread(file, edits, sizeof edits, 0);
    if (bytes < 0 || bytes == sizeof edits)
        fail("input", bytes < 0 ? errno : E2BIG);
    size_t count = bytes / sizeof *edits;
    require_conditions(edits, count); /* spares the target a vain pause */
    stop_threads(pid, patience);
    require_same_address_space();
    require_conditions(edits, count);
    pid_t tid = threads[0].tid;
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        uint64_t word;
        if (edit->kind == REQUIRE_LOW_HALF)
            continue;
        if (edit->kind == SWAP && (!peek(tid, edit->address, &word) || word != edit->old))
            fprintf(output, "changed %lu\n", edit->address);
        else if (!poke(tid, edit->address, edit->new) || !peek(tid, edit->address, &word) || word != edit->new)
            fail("write", errno ? errno : EIO);
    }
}

static void print_words(const void *data, size_t bytes)
{
    for (const uint64_t *word = data; bytes >= 8; bytes -= 8, word++)
        if (*word && *word < 1ull << 57) /* what could be a pointer */
            fprintf(output, " %lu", *word);
}

static void print_registers(const struct thread *thread)
{
    uint64_t vectors[336]; /* up to the last AVX-512 register */
    struct iovec area = {vectors, sizeof vectors};
    if (ptrace(PTRACE_GETREGSET, thread->tid, NT_X86_XSTATE, &area) != 0 &&
        ptrace(PTRACE_GETREGSET, thread->tid, NT_PRFPREG, &area) != 0)
        fail(errno == ESRCH ? "gone" : "registers", errno);
    fprintf(output, "thread %d %llu %llu", thread->tid, thread->registers.rsp, thread->registers.fs_base);
    print_words(&thread->registers, sizeof thread->registers);
    print_words(vectors, area.iov_len);
    fputc('\n', output);
}

static void capture(pid_t pid, long patience)
{
    struct listing listing = list_threads(pid);
    for (int tries = 0; !listing.whole && tries < 100; tries++) {
        free(listing.tids);
        listing = list_threads(pid);
    }
    for (size_t i = 0; i < listing.count; i++) {
        renew_deadline();
        if (stop_one_thread(listing.tids[i], patience))
            print_registers(threads);
        release_threads();
    }
    require_same_address_space();
}

int main(int argc, char **argv)
{
    if (argc < 5)
        fail("usage", EINVAL);
    pid_t pid = atoi(argv[1]);
    long patience = atol(argv[3]);
    target_memory = atoi(argv[2]);
    if (!(output = open_memstream(&output_text, &output_length)))
        fail("memory", errno);
    shield();

    if (argc == 7 && !strcmp(argv[4], "map")) {
        stop_threads(pid, patience);
        require_same_address_space();
        fprintf(output, "gate %lu\n", map_gate(strtoull(argv[5], NULL, 10), atoi(argv[6])));
    } else if (argc == 6 && !strcmp(argv[4], "write")) {
        write_words(pid, patience, atoi(argv[5]));
    } else if (argc == 5 && !strcmp(argv[4], "registers")) {
        capture(pid, patience + ALONE_MICROSECONDS);
    } else {
        fail("usage", EINVAL);
    }

    release_threads();
    fclose(output);
    printf("%spaused %ld\n", output_text, longest_pause);
    return 0;
}
