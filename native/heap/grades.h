// Says how good a pointer's claim to its target is. The search follows the better grades first.
//
// Three questions decide. Is the word a real pointer at all? Does it lead to the block's start, or merely refer to
// a part of it? And does another block point there too? If none does, there is no rival to wait for. If one does,
// one of the two is a reference or is stale, so this one goes first only if its field is known to own. The shape of
// a container's header overrules all three.
#pragma once

#include "arrays.h"
#include "search.h"

// Where in its holder a pointer lies.
struct position {
    enum in_array in_array;
    bool is_member; // the holder is a single object, and the pointer no part of an array
};

// For a pointer to an unowned block. It also learns from the pointer which fields of the holder's node own.
enum grade grades_in_block(struct owners *owners, const struct holder *holder, struct edge edge,
                           const struct object *target, struct position position);
enum grade grades_in_root(struct owners *owners, struct edge edge, const struct object *target, bool is_stack);
