/* All times in this helper are microseconds. */
#pragma once

#include <time.h>

#define MILLISECOND 1000L
#define SECOND 1000000L

static inline long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec / 1000;
}
