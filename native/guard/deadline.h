/* A guard that is frozen or stopped cannot take its probes away. The kernel then kills it, which does. */
#pragma once

#include <stdbool.h>

/* Far more than the milliseconds between two of the guard's looks, even on an overloaded host. */
#define DEADLINE_SECONDS 3

/* From now, or never for 0. */
bool set_deadline(int seconds);
