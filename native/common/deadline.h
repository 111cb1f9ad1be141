/* A helper that is frozen or stopped cannot let the target go. The kernel then kills it, which does. */
#pragma once

#include <stdbool.h>

/* Far more than the milliseconds that a helper needs for a step, even on an overloaded host. */
#define DEADLINE_SECONDS 3

/* From now, or never for 0. */
bool set_deadline(int seconds);
