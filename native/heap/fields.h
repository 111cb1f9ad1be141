// Tells real pointers from stale ones.
//
// An allocator does not clear what it hands out, so the unused parts of live blocks are full of old pointers. In
// a C++ daemon these keep most of a leak reachable, and lead from anywhere to anywhere. But they lie and point at
// random, while a program has habits. So a sample of each kind of block is studied first. A *field* is a kind of
// holder, an offset in it, and the offset in the target to which it points. It is *usual* if it is common among
// its holders or among its targets. It is a *link* if it leads to more of the same, as in a list or a tree.
#pragma once

#include "kinds.h"

// Larger blocks are arrays or buffers, whose offsets mean nothing.
#define LARGEST_WITH_FIELDS 16384
// A kind with fewer blocks cannot show what is usual for it.
#define RAREST_WITH_HABITS 20

struct fields {
    struct picture *picture;
    struct kinds *kinds;
    struct table flags;    // of the fields that are worth remembering
    struct table contents; // by kind and offset: what `fields_is_stale` found there
    // Among the pointers that were studied:
    uint64_t sure_leftovers;   // those that lead into free space, or are an allocator's links
    uint64_t unusual_interior; // those that lead into a block's middle from no usual field
};

// A block with what it is.
struct object {
    struct block block;
    uint32_t type;
    const struct kind *kind; // NULL if it was made after the sweep, and is the first of its kind
};

static inline bool is_indexed(const struct object *object) { return object->kind && object->kind->is_indexed; }

void fields_learn(struct fields *fields, struct picture *picture, struct kinds *kinds);

// How far into the target a pointer leads. It is 0 for the place where the program's pointers to that type lead.
static inline uint64_t offset_in(const struct fields *fields, const struct object *target, uint64_t pointer)
{
    uint64_t offset = pointer - target->block.address;
    return offset == fields->picture->types.all[target->type].object_offset ? 0 : offset;
}

bool fields_is_usual(const struct fields *fields, const struct object *holder, struct edge edge,
                     const struct object *target);
// Whether blocks of the holder's kind often point to some block's start from there.
bool fields_is_pointer(const struct fields *fields, const struct object *holder, uint64_t location);
// Whether many blocks of the holder's kind have been seen to point just so to blocks of the target's kind.
bool fields_is_habit(const struct fields *fields, const struct object *holder, struct edge edge,
                     const struct object *target);
// Whether this pointer joins two members of one list, tree or chain.
bool fields_is_link(const struct fields *fields, const struct object *holder, struct edge edge,
                    const struct object *target);

// How much a block is like lost ones.
enum resemblance {
    SAME_KIND,
    SAME_OUTLINE, // and its first word is a pointer as theirs is, or null as theirs is
    SAME_START,   // or it is the very same number, text or vtable
};

// For a pointer that is not usual: whether there is positive reason to take it for a leftover.
bool fields_is_stale(struct fields *fields, const struct object *holder, struct edge edge, const struct object *target,
                     enum resemblance resemblance);
