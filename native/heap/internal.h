// No copy of the heap is kept, only bitmaps with a bit for each granule of 16 bytes.
#pragma once

#include "heap.h"

#pragma GCC visibility push(hidden)

// A chunk has two words of header: the previous chunk's size if that is free (or else the last of its
// data), and its own size with three flags. Its block, which malloc returns, comes after them.
#define GRANULE 16ull
#define HEADER 16ull
#define SMALLEST_CHUNK 32ull
#define PREV_INUSE 1ull
#define IS_MMAPPED 2ull
#define NON_MAIN_ARENA 4ull
#define SIZE_FLAGS 7ull
#define PAGE_GRANULES (PAGE / GRANULE)

#define OUTSIDE_MEMORY 8 // stands for the address of a register

enum { SAMPLES = 32 }; // held blocks that are remembered for each group

struct chunk {
    struct region *region;
    uint64_t address, size;
};

struct residue {
    // Each is set at a block's first granule, and is NULL until a kind leaks.
    uint64_t *reopened; // held once, and then suspected again
    uint64_t *picked;   // to be reopened, or just reopened
    uint64_t *doubted;  // like many lost blocks, so that residue does not hold it
    struct table kind_numbers, fields, offsets;
    struct kind *kinds;
    uint64_t certain;    // pointers into doubted blocks that lie among the headers of former chunks
    struct chunk holder; // the block that is being scanned, if any
};

struct heap {
    struct setup setup;
    struct reader reader;
    uint64_t granules, bytes, low, high;
    struct region *recent;

    // What the first walk saw.
    uint64_t *starts, *used; // set at a chunk's first granule
    uint64_t *covering;      // by page: the chunk that reaches into it
    uint64_t *ranks;         // by page: the number of blocks before it
    uint64_t blocks;

    // What the latest walk saw.
    uint64_t *anchors;    // like `covering`
    uint64_t *cached;     // free chunks in a tcache or fastbin; their headers say that they are in use
    struct table tcaches; // their chunks' sizes, by the address of their blocks
    uint64_t tcache_key;
    uint64_t restless_fastbins; // a bit for each size whose list changed while it was followed

    uint64_t *suspect; // set at every granule of the blocks to which no pointer was found yet
    uint64_t suspects, rescued;
    struct queue pending;
    struct queue deferred;       // reached only in the middle, so far
    uint64_t *holders;           // by rank: the address of the pointer that reached the block
    uint8_t *checksums;          // by rank, of suspects; 0 until it is taken
    uint64_t *stale, stale_mask; // a filter of the pointers to suspects that were seen in dead memory
    bool confirming, stale_known;

    uint64_t *seen, *indirect, leader; // while lost blocks are classified
    bool met_cycle;

    struct table tags, group_numbers;
    struct group *groups;
    uint64_t (*samples)[SAMPLES];
    uint64_t group_count, group_room;

    struct residue residue;
};

static inline void *checked(struct heap *heap, void *allocated)
{
    if (!allocated)
        heap->reader.failure = OUT_OF_MEMORY;
    return allocated;
}

static inline bool is_mapped(const struct region *region) { return !region->size_field; }

// An mmapped chunk has one granule, however large it is.
static inline uint64_t granule_of(const struct region *region, uint64_t address)
{
    return region->first + (is_mapped(region) ? 0 : (address - region->start / PAGE * PAGE) / GRANULE);
}

static inline uint64_t first_granule(struct chunk chunk) { return granule_of(chunk.region, chunk.address); }

static inline uint64_t end_granule(struct chunk chunk)
{
    return granule_of(chunk.region, MIN(chunk.address + chunk.size, chunk.region->end) - 1) + 1;
}

static inline uint64_t block_size(struct chunk chunk)
{
    return chunk.size - (is_mapped(chunk.region) ? HEADER : HEADER - 8);
}

static inline uint64_t next_of(const struct heap *heap, const uint64_t *bits, uint64_t from)
{
    return heap->reader.failure ? NONE : bits_next(bits, from, heap->granules);
}

static inline uint64_t first_word(struct heap *heap, struct chunk chunk)
{
    return reader_word(&heap->reader, chunk.address + HEADER);
}

static inline bool is_doubted(const struct heap *heap, uint64_t start)
{
    return heap->residue.doubted && bit(heap->residue.doubted, start);
}

static inline bool is_reopened(const struct heap *heap, uint64_t start)
{
    return heap->residue.reopened && bit(heap->residue.reopened, start);
}

// heap.c
uint64_t block_of(struct heap *heap, uint64_t pointer); // its first granule, or NONE
struct region *search_regions(struct heap *heap, uint64_t address);
struct chunk chunk_at(struct heap *heap, uint64_t granule); // where the first walk saw one start
uint64_t start_of(const struct heap *heap, const struct region *region, uint64_t granule);
uint64_t rank_of(const struct heap *heap, uint64_t granule);
void cache_for_random_reads(struct heap *heap);

static inline struct region *region_of(struct heap *heap, uint64_t address)
{
    if (address - heap->low >= heap->high - heap->low)
        return NULL;
    struct region *recent = heap->recent;
    return address - recent->start < recent->end - recent->start ? recent : search_regions(heap, address);
}

// A block's neighbour may begin right after an mmapped one; in an arena, a header lies between.
static inline struct region *region_pointed_to(struct heap *heap, uint64_t pointer)
{
    struct region *region = region_of(heap, pointer - HEADER);
    return region && is_mapped(region) && pointer >= region->end ? NULL : region;
}

// walk.c
typedef void visitor(struct heap *heap, struct chunk chunk, bool in_use);
struct walked {
    uint64_t address;
    enum { PAUSED, ENDED, BROKEN } outcome;
};
struct walked walk(struct heap *heap, struct region *region, uint64_t from, uint64_t until, visitor *visit);
uint64_t mapped_size(struct reader *reader, uint64_t address);

// caches.c
void notice_tcache(struct heap *heap, struct chunk chunk);
void follow_caches(struct heap *heap, uint64_t most_links);
bool looks_cached(struct heap *heap, struct chunk chunk);

// mark.c
enum source { LIVE, DEAD, LOST };
bool is_file(struct chunk chunk, uint64_t first_word);
int block_spans(struct heap *heap, struct chunk chunk, struct span spans[3]);
void scan_span(struct heap *heap, struct span span, enum source source);
void scan_block(struct heap *heap, struct chunk chunk, enum source source);
void scan_roots(struct heap *heap, const struct roots *roots, bool changed_only);
void rescue(struct heap *heap, struct region *region, uint64_t from, uint64_t to);
void flood(struct heap *heap, enum source source);

// census.c
uint64_t tag_of(struct heap *heap, struct chunk chunk, uint64_t first_word);
void count_block(struct heap *heap, struct chunk chunk, enum state state);
bool uncount_held(struct heap *heap, struct chunk chunk);
uint64_t sample_like(struct heap *heap, uint64_t tag, struct chunk chunk, uint64_t blocks[2 * SAMPLES]);

// residue.c
bool is_residue(struct heap *heap, uint64_t start, uint64_t pointer, uint64_t location);

#pragma GCC visibility pop
