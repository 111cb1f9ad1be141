/* Has the target give its free memory back, by one call of glibc's malloc_trim.
 *
 * That function takes the lock of each arena, so it would deadlock a thread that was interrupted at a random place.
 * A thread that enters the gate is about to call the allocator, and so holds none of those locks. leaktop leaves an
 * order in the gate's state, and the first such thread takes it. */
#pragma once

#include <stdbool.h>

#include "state.h"

enum { REAL_TIME = 0, MONOTONIC_TIME = 1 };

static u64 nanoseconds_on(const struct gate_config *settings, int clock)
{
    struct {
        u64 seconds, nanoseconds;
    } time = {0};
    ((int (*)(int, void *))settings->clock_gettime)(clock, &time);
    return time.seconds * 1000000000 + time.nanoseconds;
}

/* The C library itself may allocate while it holds an arena's lock, as in malloc_stats. */
INLINE bool is_trim_ordered(const struct gate_config *settings, u64 caller)
{
    return unlikely(ONCE(state->trim.ordered)) && settings->malloc_trim &&
           caller - settings->c_library.start >= settings->c_library.size;
}

static void take_trim_order(const struct gate_config *settings)
{
    if (!__atomic_exchange_n(&state->trim.ordered, 0, __ATOMIC_SEQ_CST))
        return;
    int *error = ((int *(*)(void))settings->errno_location)(), kept_error = *error;
    /* An order that a dead leaktop has left behind must not pause the target days later. */
    if (nanoseconds_on(settings, REAL_TIME) < ONCE(state->trim.expires)) {
        ONCE(state->trim.progress) = TRIM_BEGUN;
        u64 began = nanoseconds_on(settings, MONOTONIC_TIME);
        ((int (*)(u64))settings->malloc_trim)(0);
        ONCE(state->trim.nanoseconds) = nanoseconds_on(settings, MONOTONIC_TIME) - began;
        ONCE(state->trim.progress) = TRIM_DONE;
    }
    *error = kept_error;
}
