// Waits for the next beat of an even pace. A program that falls behind on a loaded machine catches up, so its rate is true.
#include <time.h>

static void next_beat(long microseconds) {
    static struct timespec next;
    if (!next.tv_sec) clock_gettime(CLOCK_MONOTONIC, &next);
    next.tv_nsec += 1000 * microseconds;
    next.tv_sec += next.tv_nsec / 1000000000, next.tv_nsec %= 1000000000;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
}
