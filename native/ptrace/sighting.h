/* Looks at a thread without disturbing it, and tells what a stop would do to it just now. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "sleeping.h"
#include "system_call.h"
#include "waits.h"

struct sighting {
    enum {
        NO_THREAD, /* it has exited, or is one of the kernel's workers, which never run the program's code */
        AWAKE,     /* or stopped by a signal or a debugger */
        ASLEEP,
    } state;
    enum effect effect;
    struct system_call call; /* if asleep */
    struct sleep sleep;      /* if asleep, and the helper will have to keep its deadline */
};

/* Looking `closely` at a running thread takes up to milliseconds, and is worth it only right before the stop. */
struct sighting look_at(pid_t tid, int seccomp_mode, bool closely);
/* A quicker look: whether a thread that could be stopped at no cost sleeps in just such a call now. `call_file` is
 * its open /proc/PID/task/TID/syscall. */
bool is_as_harmless(const struct sighting *before, int call_file);
