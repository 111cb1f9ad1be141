// The free chunks that only malloc's singly linked lists tell from blocks: those in tcaches and fastbins.
#pragma once

#include "glibc.h"

struct caches {
    struct memory *memory;
    const struct run *runs; // sorted
    uint64_t run_count;
    const uint64_t *fastbins; // the address of each arena's array of them
    uint64_t fastbin_count;
    bool safe_linking; // whether the links are mangled

    struct table tcaches;       // their chunks' sizes, by the address of their blocks
    uint64_t tcache_key;        // what a chunk in a tcache has in its second word
    uint64_t restless_fastbins; // a bit for each size whose list changed while it was followed
    struct table successors;    // the chunks that suspected members of such lists lead to
};

typedef void cached_visitor(void *context, uint64_t block);

// For every chunk in use that a walk passes. Remembers it if it is a tcache.
void caches_notice(struct caches *caches, uint64_t chunk, uint64_t size);
bool caches_is_tcache(const struct caches *caches, uint64_t block, uint64_t chunk_size);
void caches_follow(struct caches *caches, cached_visitor *found, void *context);
bool caches_may_hold(struct caches *caches, uint64_t block, uint64_t chunk_size);
