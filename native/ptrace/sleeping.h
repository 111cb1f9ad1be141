/* Finds out since when a thread has been asleep. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct sleep {
    long since;    /* by now(); 0 if the kernel does not tell */
    long switches; /* how often it had gone to sleep by then, this time included */
};

/* `cpu` is the one that the thread last ran on. */
struct sleep read_sleep(pid_t tid, int cpu);
