// Adds up what the allocators have in use and free, and how much of each is resident.
#pragma once

#include "picture.h"

struct usage {
    uint64_t blocks, used_bytes, free_bytes;
    uint64_t used_resident_bytes, free_resident_bytes;
};

// Without `residence`, the last two stay 0, and the target is not asked.
struct usage usage_of(struct picture *picture, bool residence);
