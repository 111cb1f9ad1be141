// Reads the memory outside the heap that can hold blocks, and offers its pointers to the search for owners.
#pragma once

#include "owners.h"

enum root_flags {
    ROOT_PRIVATE_FILE = 1, // only the pages that the target has written can hold its pointers
    ROOT_STACK = 2,        // it is looked at in every pass, changed or not
    ROOT_DEAD = 4,         // unused stack. Only a pointer that newly turns up there counts.
    ROOT_AS_ONE = 8,       // its pointers have no names of their own
    ROOT_CODE = 16,        // generated code, in which pointers are not aligned
    ROOT_UNPLACED = 32,    // what it points to is alive, but is not its to own
};

struct root {
    uint64_t start, end, flags;
};

// A pointer outside memory: in a register, or left with the kernel. `root` is a small number that names it.
struct word {
    uint64_t pointer, root;
};

struct roots {
    const struct root *ranges;
    uint64_t range_count;
    const struct word *words;
    uint64_t word_count;
};

static inline enum pages pages_of(const struct root *root)
{
    return root->flags & ROOT_PRIVATE_FILE ? WRITTEN_PAGES : ALL_PAGES;
}

// Adds their pages to the picture.
void roots_read(struct picture *picture, const struct roots *roots);
// Gives them the nodes of the lists and trees whose headers they have. That is proof, so it can come first.
void roots_claim_anchored(struct owners *owners, const struct roots *roots);
// Gives them all that they reach by usual pointers, and that has no owner yet.
void roots_search(struct owners *owners, const struct roots *roots);
// Visits every word of generated code, at any alignment, that leads into an area.
void roots_visit_code(struct picture *picture, const struct root *root, void (*visit)(void *context, uint64_t pointer),
                      void *context);
