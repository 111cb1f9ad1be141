/* leaktop-ptrace PROCESS_FD MEMORY_FD PATIENCE_MICROSECONDS OPERATION REQUEST_FD FACTS_FD
 *
 * Does everything that needs the target stopped. The operations are `inject` (inject.h), `write` (edits.h),
 * `registers` (capture.h) and `permits` (permits.h).
 * The last line printed is "paused MICROSECONDS" or "failed WHAT ERRNO".
 *
 * The helper may be killed between any two of its system calls: the kernel then lets the threads go, and they
 * must be fit to run. Nothing here waits for leaktop, so stopping or killing that cannot strand the target.
 *
 * Each file includes only those below it:
 *     main
 *     capture, edits, inject, permits            the operations
 *     vacancy
 *     threads                                    stopping and releasing
 *     resume                                     hiding a stop
 *     sighting                                   whether to stop a thread now
 *     timeouts
 *     waits                                      the list of blocking calls
 *     files, sleeping
 *     cpus, facts, memory, sandbox, tasks
 *     input
 *     clock, failure, system_call */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "../common/deadline.h"
#include "capture.h"
#include "edits.h"
#include "facts.h"
#include "failure.h"
#include "inject.h"
#include "memory.h"
#include "permits.h"
#include "tasks.h"
#include "threads.h"

#define HIGHEST_NICENESS -20

static void shield(void)
{
    /* A shutdown of leaktop's unit signals us too. Finishing is quicker and cleaner. */
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGALRM);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    signal(SIGCHLD, SIG_DFL);
    must(set_deadline(DEADLINE_SECONDS), "deadline");
    /* Any time that we wait for a CPU is added to the pause. */
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        setpriority(PRIO_PROCESS, 0, HIGHEST_NICENESS);
}

int main(int argc, char **argv)
{
    if (argc != 7)
        fail("usage", EINVAL);
    use_process(atoi(argv[1]));
    use_memory(atoi(argv[2]));
    long patience = atol(argv[3]);
    const char *operation = argv[4];
    int request = atoi(argv[5]);

    /* Output is kept until the target runs again: a full pipe must not prolong the pause. */
    char *text;
    size_t length;
    FILE *output = open_memstream(&text, &length);
    must(output, "memory");
    before_failing(release_threads);
    shield();
    read_facts(atoi(argv[6]));

    if (!strcmp(operation, "inject"))
        inject_calls(request, patience, output);
    else if (!strcmp(operation, "write"))
        write_words(request, patience, output);
    else if (!strcmp(operation, "registers"))
        capture_registers(request, patience, output);
    else if (!strcmp(operation, "permits"))
        require_permits(request, patience);
    else
        fail("usage", EINVAL);

    release_threads();
    fclose(output);
    printf("%spaused %ld\n", text, longest_pause);
    return 0;
}
