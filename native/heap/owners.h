// Gives each block that the roots reach exactly one owner: a node of the tree of paths.
//
// The search goes outward from the roots in rounds, so a block belongs to the shortest path that leads to it.
// A whole list or tree counts as one step. If it did not, a long list would lose its far end to whatever else
// happens to point there. Pointers come in grades, and a worse grade is followed only when the better ones
// have reached all that they can. So a stale pointer owns a block only if nothing else does.
#pragma once

#include "search.h"

// How the pointers in a stretch of a root are to be named.
struct naming {
    uint64_t as_one; // if not 0, the address that stands for all of them
    bool is_stack;
    bool anchors_only;    // only the headers of lists and trees, to which their nodes point back
    uint64_t array_start; // these two start at 0, and are kept up from one page to the next
    uint64_t nodes_made;
};

// These offer pointers to the search. What the blocks hold in turn is left to `owners_spread`.
void owners_offer_root(struct owners *owners, const struct edges *edges, struct naming *naming);
void owners_offer_word(struct owners *owners, uint64_t pointer, uint64_t root);
// For an owned block whose pointers in [from, to) have changed.
void owners_offer_again(struct owners *owners, struct block holder, uint64_t from, uint64_t to);

// Takes up the pointers that were deferred, as far as this grade allows, and sets it for what is offered next.
void owners_allow(struct owners *owners, enum grade worst);
void owners_spread(struct owners *owners);
// Follows only links. All else that their blocks hold is deferred.
void owners_spread_links(struct owners *owners);
