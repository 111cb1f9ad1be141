// What Python's reference counts say beyond the pointers.
#pragma once

#include "suspects.h"

// The roots of what no pointer holds, and yet is not lost.
#define WAITING_ROOT 4 // cycles that the collector will free
#define STRAY_ROOT 5   // objects that are too few to be told from the one-offs of start-up

// Gives those two their blocks. It can be called again when more is known.
void python_claim_unheld(struct suspects *suspects);
// Fills in the `pointers` of the popular objects.
void python_count_pointers(struct owners *owners);
