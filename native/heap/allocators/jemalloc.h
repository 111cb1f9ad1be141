// What the files that read jemalloc 5 share. It is checked against the sources of 5.2.1, 5.3.0 and 5.3.1.
//
// jemalloc keeps no headers among its blocks. Its memory is cut into extents, which are runs of pages: a slab of
// small blocks of one size, one large block, or idle space. Each extent has a record, and a radix tree leads from
// its first and last page to that record. Records and tree lie apart from the blocks, in "base blocks".
//
//   jemalloc_tree.c    finds the tree, and reads extents
//   jemalloc_caches.c  finds the free blocks that threads keep, which the extents count as in use
//   jemalloc.c         lays out the areas, and lists their pieces
#pragma once

#include "../allocator.h"

enum {
    MOST_SLOTS = 512, // in a slab: a page of 8-byte blocks
    RECORD_ALIGNMENT = 64,
    MOST_WAYS_IN = 32,
};

// A row of jemalloc's `bin_infos`. Builds differ in these: Valkey's has blocks of 24, 40 and 56 bytes.
struct size_class {
    uint64_t size, slab_size, slots;
};

// The arrays must outlive the scan.
struct jemalloc_setup {
    const struct size_class *classes; // the small ones
    uint64_t class_count;
    const struct range *bases; // sorted; of every copy of jemalloc in the process
    uint64_t base_count;
    const uint64_t *variables; // addresses of the module's globals that may be jemalloc's, the likeliest first
    uint64_t variable_count;
    struct range globals; // all that the module has
    uint64_t patience;    // microseconds to wait, at first, for a thread in the middle of malloc
};

struct tree {
    struct memory *memory; // apart from the scan's, whose reading ahead would push the records out
    const struct jemalloc_setup *setup;
    uint64_t root;
    unsigned levels, bits, leaf_words; // `bits` of a page's number are used at each level
    bool is_before_5_3;
    uint64_t class_limit; // of all size classes; an extent that holds no block has this for its class
    uint64_t padding;     // a large block may have a page to spare, so that it can start at a random offset
    uint64_t recent;      // the start of the last large extent
};

enum extent_use {
    EXTENT_SLAB,
    EXTENT_LARGE,
    EXTENT_IDLE,     // free, and perhaps resident still
    EXTENT_RETAINED, // only its addresses are kept
    EXTENT_NONE,     // not jemalloc's any more
};

struct extent {
    uint64_t start, end;
    enum extent_use use;
    uint64_t block, size, count; // the first block, the size of each, and how many there is room for
    uint64_t free[MOST_SLOTS / 64];
    bool shows_padding;
};

// False if none of the variables leads to a tree that makes sense.
bool tree_find(struct tree *tree);
// The first page in [page, end) for which the tree has a record, or `end`.
uint64_t tree_next(struct tree *tree, uint64_t page, uint64_t end);
// What lies at a page within `bounds`. It waits for a thread that is changing it. False if it makes no sense.
bool tree_extent_at(struct tree *tree, uint64_t page, struct range bounds, struct extent *extent);
// The start of the block around an address, or 0.
uint64_t tree_block_at(struct tree *tree, uint64_t address);
const struct range *base_around(const struct jemalloc_setup *setup, uint64_t address);

struct thread_caches {
    struct tree *tree;
    // The variables that lead into the ring of the threads' data. One is its head. Others are locks, which note
    // their last owner and go on doing so after it has exited.
    uint64_t ways_in[MOST_WAYS_IN], way_count;
    uint64_t link_offset, bins_offset; // within a thread's data
    uint64_t explicit_table;           // of the caches that the program has made itself; 0 if there are none
};

void thread_caches_find(struct thread_caches *caches, struct tree *tree);
// Passes on each cached block as they are now, with the address of its bin, and each block that holds a cache's own
// lists, with NONE.
typedef void cache_visitor(void *context, uint64_t start, uint64_t bin);
void thread_caches_visit(struct thread_caches *caches, cache_visitor *found, void *context);
bool thread_caches_bin_holds(struct thread_caches *caches, uint64_t bin, uint64_t block);
