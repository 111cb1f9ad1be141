/* For a process that is about to parse what a target's owner controls. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* From here on it is nobody, unless it keeps its user, and dies with `parent` or at a limit. */
void confine(pid_t parent, double seconds, size_t memory_bytes, bool keeps_user);
/* A further limit, on the CPU time from now. 0 is none. */
void limit_cpu(double seconds);
