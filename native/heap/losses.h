// Settles the fate of the blocks that usual pointers do not reach.
//
// The suspects that are left are certainly lost. A block that only unusual words lead to is still held, since a
// real field can be rare. There is one exception: if it is just like blocks that are lost, and those words look
// stale, it is *probably* lost, with all that only it holds. So where nothing leaks, nothing is doubted.
#pragma once

#include "suspects.h"

// The root of the blocks that are alive but whose holder was not seen.
#define UNPLACED_ROOT 1

struct losses {
    struct suspects *suspects;
    uint64_t *indirect; // by piece: only lost blocks point to it
};

// Afterwards, the unowned blocks are the lost ones, and the kinds' tallies are complete.
void losses_settle(struct losses *losses, struct suspects *suspects);
