#pragma once

#include <stdbool.h>

#include "shared.h"

#define EXPORTED __attribute__((visibility("protected")))
#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
/* leaktop and other threads write the state at any time. */
#define ONCE(place) (*(volatile __typeof__(place) *)&(place))
#define GOLDEN 0x9e3779b97f4a7c15ull

extern char gate_start[] __attribute__((visibility("protected"), aligned(4096)));
#define state ((struct gate_state *)(gate_start + GATE_STATE_OFFSET))
#define tables ((struct gate_tables *)(gate_start + GATE_TABLES_OFFSET))
_Static_assert(GATE_STATE_OFFSET + sizeof(struct gate_state) <= GATE_TABLES_OFFSET, "the state must fit");
_Static_assert(GATE_TABLES_OFFSET + sizeof(struct gate_tables) <= GATE_BYTES, "the tables must fit");

/* Must hold before the tables are touched. */
INLINE bool is_on(void) { return ONCE(state->control.mode) != GATE_OFF; }
