// What is known of the blocks that have no owner yet. A *suspect* is one that no word at all leads to.
#pragma once

#include "owners.h"

struct suspects {
    struct owners *owners;
    // By piece. They mean something only for unowned blocks.
    uint64_t *reached;  // some chain of words leads here from a root, so it is no suspect
    uint64_t *alive;    // the program was seen to use it, or to free it
    uint64_t *glimpsed; // an unusual word was seen to lead here, from a place that the picture lacks
    struct queue pending;
    uint64_t acquitted; // suspects that were found to be alive, ever
};

void suspects_init(struct suspects *suspects, struct owners *owners);
void suspects_note_alive(struct suspects *suspects, uint64_t number);
// For a pointer that was seen in a place that cannot own a block. If it `is_recent`, the program has just put it
// there. If not, it may be a leftover.
void suspects_note_pointer(struct suspects *suspects, uint64_t pointer, bool is_recent);
// Clears all that the notes, and the unusual pointers of owned blocks, lead to. Returns how many suspects are left.
uint64_t suspects_update(struct suspects *suspects);

static inline bool is_suspect(const struct suspects *suspects, uint64_t number)
{
    return bit(suspects->owners->unowned, number) && !bit(suspects->reached, number);
}
