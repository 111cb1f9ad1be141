/* leaktop-guard TALLIES_FD ALLOWANCE THREAD THREAD_FD CLEANUP CLEANUP_FD STATE_OFFSET TOKEN TABLES
 *               (PROGRAM_FD entry|return|tracepoint PATH OFFSET ADDRESS)...
 *
 * Owns a set of probes. A probe slows the target for as long as its descriptor is open, and a suspended
 * leaktop would keep it open; so they live here, in another session.
 * They go when standard input closes. With an ALLOWANCE (an index into struct tallies; -1 for none), they also
 * go when it is used up or leaktop is suspended. THREAD is one of the target's, or -1 for any process.
 * THREAD_FD is its open directory of /proc, which shows that the number is not a stranger's by now.
 * leaktop may have died when standard input closes, so the guard then sees to its CLEANUP:
 *   gate   switches off the gate whose state is at STATE_OFFSET of the memory file CLEANUP_FD, if it still holds TOKEN,
 *          and frees the memory of its tables, which are the file at the path TABLES
 *   hold   frees the command THREAD, which the BPF map CLEANUP_FD holds, unless leaktop sent a byte before it closed.
 *          It is also freed when leaktop is suspended during a hold, and when the guard is killed.
 *   none
 * Prints "ready" or "failed ERRNO", and "spent" or "suspended" when it gives up. */
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/deadline.h"
#include "breakpoints.h"
#include "shared.h"
#include "wake.h"

/* The places of the words of the command line, and of those that describe one probe. */
enum { TALLIES_FD = 1, ALLOWANCE, THREAD, THREAD_FD, CLEANUP, CLEANUP_FD, STATE_OFFSET, TOKEN, TABLES, FIXED_WORDS };
enum { PROGRAM_FD, KIND, PATH, OFFSET, ADDRESS, WORDS_A_PROBE };

#define SHARED_BYTES 4096 /* the first page of a BPF map, which has all that is read here */
#define HIGHEST_NICENESS -20
#define DECIDING_MICROSECONDS 50000 /* for a probe that has just decided to stop the command to do so */
/* An allowance is looked at every millisecond at first, while the rate of hits is still unknown. The wait then grows
 * by a millisecond every few looks, up to 11. */
#define LOOKS_A_STEP 10
#define LOOKS_UNTIL_SLOWEST 100
#define HOLD_LOOK_MILLISECONDS 100 /* how long a suspended leaktop can keep a command held */

static int events[MOST_PROBES], event_count;
static pid_t thread;
static int thread_directory, uprobe_type;

/* Whatever went by the thread's number before this is true has reached the right thread. */
static bool is_thread_ours(void)
{
    if (thread < 0 || faccessat(thread_directory, "stat", F_OK, 0) == 0)
        return true;
    errno = ESRCH;
    return false;
}

static int open_tracepoint(int program, const char *name)
{
    union bpf_attr attributes;
    memset(&attributes, 0, sizeof attributes);
    attributes.raw_tracepoint.name = (uintptr_t)name;
    attributes.raw_tracepoint.prog_fd = program;
    int link = syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &attributes, sizeof attributes);
    if (link >= 0)
        events[event_count++] = link;
    return link < 0 ? -1 : 0;
}

static int open_event(const char *path, uint64_t offset, bool on_return)
{
    if (!is_thread_ours())
        return -1;
    struct perf_event_attr attributes = {
        .size = sizeof attributes,
        .type = uprobe_type,
        .config = on_return,
        .config1 = (uintptr_t)path,
        .config2 = offset,
        .sample_period = 1,
    };
    /* The program runs on every CPU, whichever the event is on. */
    return syscall(SYS_perf_event_open, &attributes, thread, thread < 0 ? 0 : -1, -1, 0);
}

static int open_idle_uprobe(const char *path, uint64_t offset) { return open_event(path, offset, false); }

static int open_probe(char **words)
{
    if (!strcmp(words[KIND], "tracepoint"))
        return open_tracepoint(atoi(words[PROGRAM_FD]), words[PATH]);
    uint64_t offset = strtoull(words[OFFSET], NULL, 10);
    note_breakpoint(thread_directory, strtoull(words[ADDRESS], NULL, 10), words[PATH], offset);
    int event = open_event(words[PATH], offset, !strcmp(words[KIND], "return"));
    if (event < 0)
        return -1;
    events[event_count++] = event;
    return is_thread_ours() ? ioctl(event, PERF_EVENT_IOC_SET_BPF, atoi(words[PROGRAM_FD])) : -1;
}

static void *close_event(void *event)
{
    close(*(int *)event);
    return NULL;
}

/* Each close waits for the kernel's grace periods. Side by side, they share some. */
static _Noreturn void finish(const char *why, int number)
{
    pthread_t closers[MOST_PROBES];
    int started = 0;
    lift_breakpoints();
    set_deadline(0);
    disarm_wake();
    dprintf(STDOUT_FILENO, "%s %d\n", why, number);
    while (event_count--)
        started += pthread_create(&closers[started], NULL, close_event, &events[event_count]) == 0;
    while (started--)
        pthread_join(closers[started], NULL);
    return_breakpoints(open_idle_uprobe);
    exit(0);
}

static ssize_t read_text(int file, char *text, size_t size)
{
    ssize_t length = pread(file, text, size - 1, 0);
    text[length < 0 ? 0 : length] = 0;
    return length;
}

static bool is_suspended(int stat_file)
{
    char stat[128];
    read_text(stat_file, stat, sizeof stat);
    const char *name_end = strrchr(stat, ')');
    return name_end && !strncmp(name_end, ") T", 3);
}

static bool is_spent(const volatile struct allowance *allowance)
{
    return allowance && allowance->hits > allowance->limit;
}

static void switch_gate_off(int memory, off_t state, u32 token)
{
    struct gate_control control;
    if (pread(memory, &control, sizeof control, state) != sizeof control || control.token != token)
        return;
    control.mode = GATE_OFF;
    if (pwrite(memory, &control.mode, sizeof control.mode, state) < 0)
        finish("failed", errno);
}

static void free_command(volatile struct hold *hold)
{
    hold->wanted = 0;
    usleep(DECIDING_MICROSECONDS);
    hold->reason = HOLD_NONE;
    wake_command();
}

static void *map_shared(const char *descriptor, int protection)
{
    void *memory = mmap(NULL, SHARED_BYTES, protection, MAP_SHARED, atoi(descriptor), 0);
    if (memory == MAP_FAILED)
        finish("failed", errno);
    return memory;
}

int main(int argc, char **argv)
{
    /* When leaktop's unit is shut down, leaktop ends us in order. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    int probe_words = argc - FIXED_WORDS;
    if (probe_words < 0 || probe_words % WORDS_A_PROBE || probe_words > WORDS_A_PROBE * MOST_PROBES)
        finish("failed", EINVAL);
    int index = atoi(argv[ALLOWANCE]);
    thread = atoi(argv[THREAD]);
    thread_directory = atoi(argv[THREAD_FD]);
    const volatile struct allowance *allowance =
        index < 0 ? NULL : (struct allowance *)map_shared(argv[TALLIES_FD], PROT_READ) + index;
    volatile struct hold *hold =
        strcmp(argv[CLEANUP], "hold") ? NULL : map_shared(argv[CLEANUP_FD], PROT_READ | PROT_WRITE);
    char text[64];
    snprintf(text, sizeof text, "/proc/%d/stat", getppid());
    int parent = open(text, O_RDONLY), type = open("/sys/bus/event_source/devices/uprobe/type", O_RDONLY);
    if (parent < 0 || type < 0 || read_text(type, text, sizeof text) < 0)
        finish("failed", errno);
    uprobe_type = atoi(text);
    int tables = *argv[TABLES] ? open(argv[TABLES], O_WRONLY) : -1;

    if (hold && !(arm_wake(thread) && is_thread_ours()))
        finish("failed", errno);
    for (char **words = argv + FIXED_WORDS; *words; words += WORDS_A_PROBE) {
        if (open_probe(words) != 0)
            finish("failed", errno);
        confirm_breakpoints();
        if (is_spent(allowance))
            finish("spent", 0);
    }
    if (hold && !(arm_wake(thread) && is_thread_ours()))
        finish("failed", errno);
    /* The target pays for any time that we wait for a CPU. */
    if (sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &(struct sched_param){.sched_priority = 1}) != 0)
        setpriority(PRIO_PROCESS, 0, HIGHEST_NICENESS);
    if (allowance && !set_deadline(DEADLINE_SECONDS))
        finish("failed", errno);
    dprintf(STDOUT_FILENO, "ready\n");

    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    for (int looks = 0;; looks += looks < LOOKS_UNTIL_SLOWEST) {
        if (poll(&input, 1, allowance ? 1 + looks / LOOKS_A_STEP : hold ? HOLD_LOOK_MILLISECONDS : -1) > 0)
            break;
        if (allowance && !set_deadline(DEADLINE_SECONDS))
            finish("failed", errno);
        if (is_spent(allowance))
            finish("spent", 0);
        if ((allowance || (hold && hold->reason)) && is_suspended(parent)) {
            if (hold)
                free_command(hold);
            finish("suspended", 0);
        }
    }
    if (hold && read(STDIN_FILENO, text, 1) != 1)
        free_command(hold);
    if (!strcmp(argv[CLEANUP], "gate"))
        switch_gate_off(atoi(argv[CLEANUP_FD]), strtoull(argv[STATE_OFFSET], NULL, 10), strtoul(argv[TOKEN], NULL, 10));
    if (tables >= 0) /* the journal behind them stays, for `leaktop detach` */
        fallocate(tables, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, sizeof(struct gate_tables));
    finish("closed", 0);
}
