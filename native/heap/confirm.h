// Tries to disprove the losses, since the picture misses pointers that moved while it was taken.
//
// A pass asks a simpler question than the search did, which does not depend on seeing a whole path at once: has
// a pointer to an unowned block turned up anywhere, or has such a block changed or been freed? Only a page that
// has changed can hold news. A full pass reads all pages to find those; a short one only the pages that were
// seen to change before.
#pragma once

#include "roots.h"
#include "suspects.h"

struct confirmation {
    struct suspects *suspects;
    uint8_t *checksums; // by piece, of unowned blocks; 0 until it is taken
    uint64_t suspects_left;
};

struct pass {
    uint64_t acquitted, suspects; // that this pass found to be alive, and that are left
    uint64_t changed_pages, bytes_read;
    uint64_t broken_at; // 0 if every allocator's layout made sense
};

// For the roots that could not take part in the search. It finds the first suspects.
void confirm_begin(struct confirmation *confirmation, struct suspects *suspects, const struct roots *roots);
void confirm_pass(struct confirmation *confirmation, const struct roots *roots, bool is_full, struct pass *pass);
