// Tells the arrays within a block or a root from its other fields.
#pragma once

#include "kinds.h"

// What a pointer leads to.
struct likeness {
    uint64_t number; // NONE if it leads to no block
    uint64_t size, offset;
    uint32_t type;
    bool is_leaf;
};

enum in_array {
    NOT_IN_ARRAY,
    IN_ARRAY,
    HABITUAL_IN_ARRAY, // it leads to the same offset as a like neighbour does, so it is no leftover
};

// The part of a block that is in use, if `location` begins the header of a vector or a deque whose storage it is.
// The rest is full of pointers to what were elements once. Otherwise the whole block.
struct range arrays_part_in_use(struct picture *picture, uint64_t location, struct block block);

// Writes an `enum in_array` for each pointer. An array has at least `shortest` different targets.
void arrays_find(const struct likeness *all, uint64_t count, uint64_t shortest, uint8_t *in_array);
