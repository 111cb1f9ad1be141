/* What a stop would do to the system call that a thread is in. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "system_call.h"

/* From the mildest to the worst. */
enum effect {
    NONE,             /* the call goes on as if nothing had happened */
    RESTARTS_TIMEOUT, /* it is made again, and waits for its whole timeout anew */
    MAY_CHANGE,       /* it may fail or give another result */
    CUTS_SHORT,       /* it returns with part of its work done, even if the thread was not asleep in it */
};

/* Where a call has a timeout that counts from when it is made. */
struct timeout {
    enum {
        NO_TIMEOUT,
        MILLISECONDS,  /* in an int */
        TIMESPEC,      /* behind a pointer */
        TIMESPEC_LEFT, /* behind a pointer, and the kernel writes the time that is left there */
        TIMEVAL_LEFT,
    } form;
    int argument;
    int counter_argument; /* for the forms that end in _LEFT: an argument that is an int */
    bool kept_by_kernel;  /* the kernel resumes the call through restart_syscall, with its first deadline */
};

/* As if the call's timeout, if it has one in `timeout_of`, were taken care of. */
enum effect effect_on(pid_t tid, const struct system_call *call);
struct timeout timeout_of(const struct system_call *call);
/* Whether a call that has failed with EINTR has done nothing, so that it can be made again. */
bool can_repeat(const struct system_call *call);
