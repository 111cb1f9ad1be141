/* The kernel removes probes one at a time, with a grace period after each: up to seconds, in which a busy
 * target goes on trapping. So the guard first puts back the byte under each of its breakpoints. The kernel
 * does no more than that itself, and does not mind finding it done.
 *
 * But another tool may have put a probe on the same instruction meanwhile, and shares the breakpoint. Only the
 * kernel knows. So the guard then places each probe once more and removes it in the usual way, which leaves the
 * breakpoint in place exactly if somebody still wants it. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#define MOST_PROBES 256

/* Before the probe is placed, in the process of this directory of /proc. An address of 0 is ignored. */
void note_breakpoint(int thread_directory, uint64_t address, const char *path, uint64_t offset);
/* After it is placed. */
void confirm_breakpoints(void);
void lift_breakpoints(void);
/* After the guard's own probes are closed. `open_uprobe` gives a descriptor, or -1. */
void return_breakpoints(int (*open_uprobe)(const char *path, uint64_t offset));
