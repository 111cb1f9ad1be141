/* The kernel removes probes one at a time, with a grace period after each: up to seconds, in which a busy
 * target goes on trapping. So the guard first puts back the byte under each of its breakpoints. The kernel
 * does no more than that itself, and does not mind finding it done. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#define MOST_PROBES 256

/* Before the probe is placed. An address of 0 is ignored. */
void note_breakpoint(int thread_directory, uint64_t address);
/* After it is placed. */
void confirm_breakpoints(void);
void lift_breakpoints(void);
