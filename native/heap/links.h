// Follows lists, trees and hash chains, so that each goes as a whole to one node of the tree of paths.
//
// One wrong link would give a structure all of another. And wrong links are common: the picture's pages are from
// different moments, and an allocator hands a block that one structure has just freed to the next that asks. So a
// link is doubted if it is unlike the structure's others, and the places that change most are read again.
#pragma once

#include "search.h"

// Finds a block that this one is linked to, other than the one with the number `except`.
bool links_next(struct owners *owners, const struct object *object, uint64_t except, struct object *next);
// Whether the block is linked to another of its structure. Many a single object merely has the size of a node.
bool links_lead_on(struct owners *owners, const struct object *object);
// Whether the target points back to where the pointer lies, as a list's or a tree's nodes do to its header.
bool links_is_anchor(struct owners *owners, struct edge edge, const struct object *target);
// If the pointer begins the header of one of libstdc++'s hash tables, the size of the buckets in use. Otherwise 0.
uint64_t links_bucket_bytes(struct owners *owners, struct edge edge, struct block buckets);

// If the pointer may be the way into a linked structure, reads it again. Says whether it has changed.
bool links_bring_up_to_date(struct owners *owners, struct edge *edge);
// Gives the target to the node, as a step that is not a link. `holder` is the block's address, or 0 in a root.
void links_enter(struct owners *owners, uint32_t node, uint64_t holder, struct edge edge, const struct object *target);

// Says whether the pointer was a link, by what has been learnt of the holder's kind and its structure.
bool links_follow(struct owners *owners, const struct holder *holder, struct edge edge);
// Likewise by shape alone, for structures that are too rare among the blocks of their size for that. The target has
// no owner.
bool links_follow_rare(struct owners *owners, const struct holder *holder, struct edge edge,
                       const struct object *target);

// A cursor may have led into a list or a tree before its own header did. The header takes it back.
bool links_may_take_back(struct owners *owners, struct edge edge, uint64_t number, struct object *target);
void links_take_back(struct owners *owners, uint32_t node, uint64_t holder, struct edge edge,
                     const struct object *target);
