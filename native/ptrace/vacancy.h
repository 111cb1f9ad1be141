/* Tells whether any thread is in the middle of a stretch of code. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* With the threads stopped: true if none is in [start, end), or in a signal handler that will return there. */
bool is_vacant(uint64_t start, uint64_t end);
