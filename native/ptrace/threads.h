/* Stops the threads of the target, and lets them go as if nothing had happened.
 *
 * A thread is stopped only if its system call can go on faithfully afterwards. One that sleeps in any other call is
 * left asleep: there it runs none of the program's code either. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/user.h>

#include "sighting.h"

/* The status of a stop has the ptrace event, if there is one, above the signal. */
#define STOP_EVENT(status) ((status) >> 8)
#define STOP_SIGNAL(status) ((status) & 0xff)

struct thread {
    pid_t tid;
    int seccomp_mode;
    int call_file; /* opened before the pause, for is_as_harmless */
    enum { UNTOUCHED, LEFT_ASLEEP, INTERRUPTED, STOPPED, GONE } phase;
    struct sighting sighting;          /* the last one before the stop */
    struct user_regs_struct registers; /* of one that is left asleep, only what the sighting tells */
    long deadline;                     /* of its wait, if the helper must keep that; see timeouts.h */
    bool lent;                         /* it runs the helper's code, which has its registers */
};

extern struct thread *threads;
extern size_t thread_count;
extern long longest_pause;

/* Afterwards each thread is STOPPED, LEFT_ASLEEP or GONE. `patience` is how long the first threads may be held
 * while the last one stops. */
void stop_threads(long patience);
/* Stops any that were left asleep and have woken. */
void catch_wakers(long patience);
/* If all were left asleep, waits a while for one to begin a wait whose timeout can start anew unnoticed, and stops
 * that. Fails if none is stopped in the end. */
void stop_at_least_one(long patience);
/* Makes it threads[0]. Unlike the others, this leaves alone a running thread that a stop might harm. */
void stop_one_thread(pid_t tid, long patience);
/* Any stopped thread, or NULL. */
struct thread *first_stopped(void);
void release_threads(void);
/* Waits for a resumed thread. Gives the signal, with the ptrace event in the next byte. */
int next_stop(pid_t tid);
