// The census: counts the blocks of each type and size, and keeps an even sample of them.
#pragma once

#include "picture.h"

// malloc hands out this much more than it needs to, if the rest of a free chunk would be too small to use.
// So blocks that the program made alike come in two sizes.
#define SLACK 16

// The part of a kind that Python reads.
struct tally {
    uint64_t type, size;
    uint64_t blocks;
    uint64_t direct, indirect; // of those, the lost ones
    uint64_t probable;         // of the lost ones
    uint64_t lost_example;     // an address
};

struct kind {
    struct tally tally;
    uint32_t *samples; // the numbers of the blocks that `sample_mask` picks
    uint32_t sample_count;
    uint32_t sample_mask; // one block in `sample_mask + 1` is picked

    // What fields.c has learnt.
    uint64_t link_words;   // a bit for each word, modulo 64, that may link blocks of this kind to each other
    uint64_t entry_offset; // where the program's pointers lead into them, if that is not their start
    uint64_t entry_count;  // how many such pointers were seen
    uint64_t twin_blocks;  // see likeness.h
    bool is_indexed;       // the nodes of a container point to most of them, one by one
};

enum { QUICK_SIZES = 1024 }; // untyped blocks below this many words are looked up without hashing

struct kinds {
    struct kind *all;
    uint64_t count;
    struct table by_key;         // 1 + the index
    uint32_t quick[QUICK_SIZES]; // likewise
    uint64_t *twins;             // by piece
    uint64_t *shared;            // by piece: more than one block points to it
};

void kinds_count(struct kinds *kinds, struct picture *picture);

// NULL if the picture has no such block.
static inline struct kind *kinds_find(const struct kinds *kinds, uint32_t type, uint64_t size)
{
    bool is_quick = type == UNTYPED && size / 8 < QUICK_SIZES && size % 8 == 0;
    uint64_t known = is_quick ? kinds->quick[size / 8] : table_get(&kinds->by_key, key_of(type, size));
    return known ? &kinds->all[known - 1] : NULL;
}

// The most that an allocator adds to a request, in a block of this size. jemalloc has four sizes in each doubling.
static inline uint64_t most_padding(uint64_t size) { return size / 4 + SLACK; }

static inline bool sizes_agree(uint64_t first, uint64_t second) { return first + SLACK - second <= 2 * SLACK; }
