// The heap as one sweep saw it: its blocks, their types, and their pointers. All later phases work on this.
//
// The target runs meanwhile, so the parts of the picture are from slightly different moments.
#pragma once

#include "pointers.h"
#include "types.h"

struct picture {
    struct memory *memory;
    struct blocks blocks;
    struct types types;
    struct pointers pointers;
    uint16_t *type_of;   // by piece
    uint64_t *leaves;    // by piece: it has no pointers
    uint8_t *beginnings; // by piece: a digest of its first word
};

struct picture_setup {
    const struct area *areas;
    uint64_t area_count;
    const struct range *modules;
    uint64_t module_count;
    uint64_t pointer_allowance; // bytes; 0 for the blocks alone, with no types and no pointers
    const struct python_setup *python; // NULL if the process has none
};

// Returns 0, or the address at which an allocator's layout made no sense.
uint64_t picture_take(struct picture *picture, struct memory *memory, const struct picture_setup *setup);
// Asks every allocator for its cached pieces, and passes on their numbers.
void picture_find_cached(struct picture *picture, void (*found)(void *context, uint64_t number), void *context);

// What a block begins with, for telling whether blocks are alike. All pointers into the heap count as one word.
enum { BEGINS_WITH_NULL, BEGINS_WITH_POINTER, FIRST_OTHER_BEGINNING };
static inline uint64_t picture_beginning(struct picture *picture, uint64_t address)
{
    uint64_t word = memory_word(picture->memory, address);
    return blocks_area_at(&picture->blocks, pointer_in(word)) ? BEGINS_WITH_POINTER
           : word                                             ? MAX(mix(word), FIRST_OTHER_BEGINNING)
                                                              : BEGINS_WITH_NULL;
}

// A pointer, and the address at which it lies.
struct edge {
    uint64_t location, pointer;
};

// Goes through the pointers of a block or of a root, a page at a time.
struct edges {
    uint64_t start, position, end, ignored_words;
    uint64_t count;
    struct edge all[PAGE_WORDS];
};

static inline void edges_of_range(struct edges *edges, uint64_t start, uint64_t end)
{
    edges->start = edges->position = start;
    edges->end = end;
    edges->ignored_words = 0;
}

static inline void edges_of_block(struct edges *edges, const struct picture *picture, struct block block, uint32_t type)
{
    edges_of_range(edges, block.address, block.address + block.size);
    edges->ignored_words = picture->types.all[type].ignored_words;
}

static inline bool edges_ignore(const struct edges *edges, uint64_t location)
{
    uint64_t word = (location - edges->start) / 8;
    return word < 64 && edges->ignored_words >> word & 1;
}

// Fills `all` with those of the next page that has any. False at the end.
bool edges_next(struct edges *edges, struct picture *picture);
// Likewise, but from the target as it is now.
bool edges_next_fresh(struct edges *edges, struct picture *picture);
// Whether the block has a pointer into [start, start + size), near the place that `pointer` leads to.
bool picture_points_back(struct picture *picture, struct block block, uint64_t pointer, uint64_t start, uint64_t size);
// The pointer that lies at this address, or 0.
uint64_t picture_pointer_at(struct picture *picture, uint64_t location);
