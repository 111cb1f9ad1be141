/* Stops the threads of the target, and lets them go as if nothing had happened. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/user.h>

struct thread {
    pid_t tid;
    int seccomp_mode;
    enum { RUNNING, INTERRUPTED, STOPPED, GONE } phase;
    struct user_regs_struct registers;
};

extern struct thread *threads;
extern size_t thread_count;
extern long longest_pause;

/* `patience` is how long the first threads may be held while the last one stops. */
void stop_threads(long patience);
/* Makes it threads[0]. False if it has exited. */
bool stop_one_thread(pid_t tid, long patience);
void release_threads(void);
/* Waits for a resumed thread. Gives the signal, with the ptrace event in the next byte. */
int next_stop(pid_t tid);
