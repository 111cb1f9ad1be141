// What a scan needs of an allocator. An allocator knows its own layout, and nothing of pointers or owners.
// Several may share a process, each with its own areas.
#pragma once

#include "memory.h"

// A stretch of addresses in which one allocator keeps blocks. Areas do not overlap. An area is a row of pieces
// with no space between them, and each piece is a block, free space, or the allocator's own.
struct area {
    uint64_t start, end;
    uint64_t reach;        // the allocator may extend it this far while the scan runs
    uint64_t granule_bits; // pieces start at multiples of 2^this from `start`; or ONE_PIECE
    uint64_t overhead;     // the bytes at the end of each piece that are the next one's header
    struct allocator *allocator;
    uint64_t detail; // for the allocator's own use
};

enum { ONE_PIECE = 63 };

enum use { PIECE_FREE, PIECE_BLOCK, PIECE_INTERNAL };

typedef void piece_visitor(void *context, uint64_t start, uint64_t end, enum use use);

struct allocator {
    // Visits the pieces that overlap [from, until) as they are now, in the order of their addresses. It may
    // visit some before and after too. If the target changes what it has just seen, it may step back and visit
    // again, and the later visit counts. Returns 0, or the address at which the layout made no sense.
    uint64_t (*list)(struct allocator *allocator, const struct area *area, uint64_t from, uint64_t until,
                     piece_visitor *visit, void *context);

    // Optional. Finds the free pieces that look like blocks to `list`, such as those in a thread's cache, and
    // passes each one's start to `found`. It is called after all areas have been listed, and at each full pass.
    void (*find_cached)(struct allocator *allocator, void (*found)(void *context, uint64_t start), void *context);

    // Optional. Whether a block that nothing points to may be a cached one that `find_cached` has missed.
    bool (*may_be_cached)(struct allocator *allocator, uint64_t start, uint64_t size);

    // Optional, where `list` goes by an earlier reading of the caches. Reads again for the block at this address.
    void (*catch_up)(struct allocator *allocator, uint64_t address);

    // Optional. Whether the allocator keeps a thread's cache in this block, which is otherwise like any other.
    bool (*is_thread_cache)(struct allocator *allocator, uint64_t start, uint64_t size);

    bool leaves_no_trace; // it can hand out a block without changing the block's page
    bool is_pythons;      // its blocks are Python's, even those that are no objects
};
