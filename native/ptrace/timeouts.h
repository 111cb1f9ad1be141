/* Reads and shortens the timeout of a system call that is about to be made again. */
#pragma once

#include <stdbool.h>

#include "system_call.h"

#define NO_DEADLINE 0

/* When the call must end, if its timeout counts from `began`. */
long deadline_of(const struct system_call *call, long began);
/* Whether an earlier stop has left its deadline in the call, so that `began` does not matter. */
bool carries_deadline(const struct system_call *call);
bool can_shorten(const struct system_call *call);
/* Changes the arguments, or what they point to, so that the call ends at `deadline` if it is made now. */
void shorten(struct system_call *call, long deadline);
