/* The program's own copy of a timeout is never changed, except where the kernel would write to it too. An int is
 * changed in its register, and a pointer is turned to a copy at the far end of the stack's red zone, which signal
 * handlers leave alone. Nothing can put such a register back afterwards. So this is done only to calls that the C
 * library makes: its wrappers need neither those registers nor the red zone again.
 *
 * A thread takes a moment to enter its call again, and thousands of stops would add those moments up. So the call
 * carries its deadline from one stop to the next: beside the copy, or in the upper half of an int's register,
 * which the kernel ignores. The program's next call loads the register anew, and so drops it. */
#include "timeouts.h"

#include <limits.h>
#include <sys/time.h>

#include "clock.h"
#include "facts.h"
#include "memory.h"
#include "waits.h"

#define RED_ZONE_BYTES 128
/* A marked register has this top byte, which no pointer or small number has, then 24 bits of the deadline in
 * milliseconds. Those wrap around, so only a deadline within two hours is marked. */
#define MARK 0x4cull
#define MARK_SHIFT 56
#define MARK_BITS 24
#define MARKED_WITHIN (2 * 3600 * SECOND)

struct copy {
    uint64_t seconds, fraction, deadline;
};

static long in_milliseconds(long time) { return (time + MILLISECOND - 1) / MILLISECOND; }

static uint64_t copy_address(const struct system_call *call) { return call->stack_pointer - RED_ZONE_BYTES; }

static bool is_in_place(struct timeout timeout) { return timeout.form == TIMESPEC_LEFT || timeout.form == TIMEVAL_LEFT; }

static int marked_argument(struct timeout timeout)
{
    return is_in_place(timeout) ? timeout.counter_argument : timeout.argument;
}

/* Negative if it waits for ever, or as good as. */
static long stated_duration(const struct system_call *call, struct timeout timeout)
{
    uint64_t argument = call->arguments[timeout.argument], time[2];
    if (timeout.form == MILLISECONDS)
        return (int)argument * MILLISECOND;
    if (timeout.form == NO_TIMEOUT || !argument || !read_memory(argument, time, sizeof time) || time[0] > INT_MAX)
        return -1;
    return time[0] * SECOND + (timeout.form == TIMEVAL_LEFT ? time[1] : (time[1] + 999) / 1000);
}

static long carried_deadline(const struct system_call *call, struct timeout timeout)
{
    if (!is_in_c_library(call->return_address))
        return NO_DEADLINE;
    uint64_t argument = call->arguments[marked_argument(timeout)];
    if (timeout.form == TIMESPEC) {
        struct copy copy;
        return argument == copy_address(call) && read_memory(argument, &copy, sizeof copy) ? copy.deadline : NO_DEADLINE;
    }
    if (argument >> MARK_SHIFT != MARK)
        return NO_DEADLINE;
    /* Of the times that end in the marked bits, the deadline is the one nearest to the present. */
    long present = now() / MILLISECOND, half_range = 1L << (MARK_BITS - 1);
    long ahead = (((argument >> 32) - present + half_range) & ((1L << MARK_BITS) - 1)) - half_range;
    return (present + ahead) * MILLISECOND;
}

long deadline_of(const struct system_call *call, long began)
{
    struct timeout timeout = timeout_of(call);
    long duration = stated_duration(call, timeout), carried = carried_deadline(call, timeout);
    if (duration < 0)
        return NO_DEADLINE;
    return carried != NO_DEADLINE ? carried : (is_in_place(timeout) ? now() : began) + duration;
}

bool carries_deadline(const struct system_call *call) { return carried_deadline(call, timeout_of(call)) != NO_DEADLINE; }

bool can_shorten(const struct system_call *call)
{
    return is_in_place(timeout_of(call)) || is_in_c_library(call->return_address);
}

void shorten(struct system_call *call, long deadline)
{
    struct timeout timeout = timeout_of(call);
    long present = now(), left = deadline > present ? deadline - present : 0;
    struct copy copy = {left / SECOND, left % SECOND * (timeout.form == TIMEVAL_LEFT ? 1 : 1000), deadline};
    uint64_t *argument = &call->arguments[timeout.argument], *marked = &call->arguments[marked_argument(timeout)];
    if (timeout.form == TIMESPEC) {
        if (write_memory(0, copy_address(call), &copy.seconds, 3))
            *argument = copy_address(call);
        return;
    }
    if (timeout.form == MILLISECONDS)
        *argument = in_milliseconds(left);
    else
        write_memory(0, *argument, &copy.seconds, 2);
    if (left < MARKED_WITHIN && is_in_c_library(call->return_address))
        *marked = MARK << MARK_SHIFT | (in_milliseconds(deadline) & ((1ull << MARK_BITS) - 1)) << 32 | (uint32_t)*marked;
}
