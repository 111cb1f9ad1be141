// The tree of the paths by which blocks were reached, with like paths folded into one.
//
// A node stands for all blocks of one type that were reached by the same steps from the same root: "the Job that
// the field at +40 of any node of this map points to". So a heap of millions of blocks has a tree of thousands of
// nodes. Python names the nodes and cuts the tree into owners.
#pragma once

#include "containers.h"

// A step is the offset of a field in the holder, or one of these. At a root, it is the root's address.
#define STEP_ELEMENT (NONE - 1) // any place in an array
#define STEP_LEAF (NONE - 2)    // any field, to a small block that holds nothing
#define STEP_DEEPER (NONE - 3)  // any way further down, where the tree is cut off
#define NO_NODE UINT32_MAX

enum role { ROLE_UNKNOWN, ROLE_MAY_BE_NODE, ROLE_NO_NODE }; // see headers.h

struct node {
    uint64_t step;
    uint64_t blocks, bytes;
    // The first pointer that led here, or that to the largest buffer: where it lies, the block that it lies in, and
    // the block that it leads to.
    uint64_t location, holder, address, size;
    uint32_t parent; // NO_NODE at a root
    uint32_t type;
    uint32_t merged_into;       // itself, unless it has turned out to be part of another node's linked structure
    uint32_t entries;           // the blocks that were reached by this step, and not by a link from another of them
    uint32_t round;             // of the search, in which it was made
    uint32_t root, descendants; // the latter is counted at roots only
    uint16_t fields;            // children that have an offset for their step
    uint8_t depth;
    uint8_t depth_in_container; // steps from the first node above that has several blocks
    uint8_t is_array;           // at a root: it stands for a run of pointers
    bool is_anchored : 1;       // its first block points back to `location`, as to the head of a list or a tree
    bool is_chain : 1;          // it has the nodes that a hash table's buckets lead to
    uint8_t links;              // how many of its first links `habits` was learnt from
    uint8_t role;               // an `enum role`, if it stands for a single object
    uint32_t owning_words;      // the `field_bit` of each field that has been the only way to some block
    uint64_t habits; // the `field_bit` of each field that has had a one-way link, and 32 bits higher for mutual ones
};

static inline uint32_t field_bit(uint64_t offset) { return 1u << offset / 8 % 32; }

#define ONE_WAY_LINKS 0xffffffffull

// The first nodes stand for the types, one each. They hold the blocks for which no other node could be made.
struct paths {
    struct work *work;
    struct node *nodes;
    uint64_t count, room, type_count;
    struct table children;
};

void paths_init(struct paths *paths, struct work *work, uint64_t type_count, uint64_t room);
uint32_t paths_root(struct paths *paths, uint64_t address, uint32_t type);
uint32_t paths_child(struct paths *paths, uint32_t parent, uint64_t step, uint32_t type);
// Makes the blocks of `from`, and all below it, part of `into`. It does nothing if one lies below the other.
void paths_merge(struct paths *paths, uint32_t from, uint32_t into);
// After the last change: makes every `parent` and `merged_into` name a node that was not merged.
void paths_finish(struct paths *paths);

// Whether it stands for one object, and not for a container's elements or what hangs from them.
static inline bool is_single_object(const struct node *node) { return node->blocks == 1 && !node->depth_in_container; }

static inline uint32_t paths_resolve(struct paths *paths, uint32_t node)
{
    while (paths->nodes[node].merged_into != node) // each call halves the way for the next
        node = paths->nodes[node].merged_into = paths->nodes[paths->nodes[node].merged_into].merged_into;
    return node;
}
