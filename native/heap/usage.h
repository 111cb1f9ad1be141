// Adds up what the allocators have in use and free, and how much of each is resident.
#pragma once

#include "picture.h"

struct usage {
    uint64_t blocks, used_bytes, free_bytes;
    uint64_t used_resident_bytes, free_resident_bytes;
    uint64_t small_object_bytes; // of those in use: the ones in Python's arenas
};

// Without `residence`, the resident bytes stay 0, and the target is not asked.
struct usage usage_of(struct picture *picture, bool residence);
