#pragma once

#include <stdbool.h>

#include "shared.h"

#define EXPORTED __attribute__((visibility("protected")))
#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
/* leaktop and other threads write the state at any time. */
#define ONCE(place) (*(volatile __typeof__(place) *)&(place))
#define GOLDEN 0x9e3779b97f4a7c15ull

extern char __ehdr_start[] __attribute__((visibility("hidden"), aligned(4096)));
#define state ((struct gate_state *)(__ehdr_start + GATE_STATE_OFFSET))
_Static_assert(GATE_STATE_OFFSET + sizeof(struct gate_state) <= GATE_BYTES, "the state must fit");
