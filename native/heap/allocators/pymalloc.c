// CPython's allocator for requests of up to 512 bytes.
//
// It maps arenas and cuts them into aligned pools, from the first on, as it needs them. A pool has a header and
// blocks of one size. Those are handed out from the front, and the ones that have come back form a list. The
// header's fields check one another, so pools are found by their shape, with no symbols.
#include "../allocator.h"

#include <string.h>

enum {
    GRANULE = 16,
    SIZE_CLASSES = 32,
    LARGEST_POOL = 16384,
    FEWEST_POOLS = 63, // in a full arena. It has room for 64, but loses one unless it happens to be aligned.
    ATTEMPTS = 4,      // at reading a pool that the target is changing
};

struct pool_header {
    uint32_t blocks_in_use, padding;
    uint64_t first_free, next_pool, previous_pool;
    uint32_t arena, size_class;
    uint32_t first_untouched, last_possible; // offsets of blocks
};

struct pymalloc {
    struct allocator allocator;
    struct memory *memory;
    uint64_t pool_size;
};

static uint64_t block_size(const struct pool_header *header) { return GRANULE * (header->size_class + 1ull); }

static bool read_header(const struct pymalloc *pymalloc, uint64_t pool, struct pool_header *header)
{
    const uint64_t *words = memory_words(pymalloc->memory, pool);
    if (!words)
        return false;
    memcpy(header, words, sizeof *header);
    uint64_t size = block_size(header);
    return header->size_class < SIZE_CLASSES && header->last_possible == pymalloc->pool_size - size &&
           header->first_untouched > sizeof *header && header->first_untouched <= pymalloc->pool_size &&
           (header->first_untouched - sizeof *header) % size == 0;
}

// Sets a bit for the granule of each block on the pool's list. Says whether the list agrees with the header.
static bool find_free(const struct pymalloc *pymalloc, uint64_t pool, const struct pool_header *header, uint64_t *free)
{
    uint32_t size = block_size(header), touched = header->first_untouched - sizeof *header;
    uint64_t count = 0;
    for (uint64_t block = header->first_free; block; block = memory_word(pymalloc->memory, block), count++) {
        uint64_t offset = block - pool - sizeof *header;
        if (offset >= touched || (uint32_t)offset % size || bit(free, (block - pool) / GRANULE))
            return false;
        bit_set(free, (block - pool) / GRANULE);
    }
    return count + header->blocks_in_use == touched / size;
}

// If the list never agrees with the header, the blocks that it was not seen to have count as in use. That is
// the safe side: the passes that confirm a loss look at the block again.
static void list_pool(const struct pymalloc *pymalloc, uint64_t pool, piece_visitor *visit, void *context)
{
    struct pool_header header;
    uint64_t free[LARGEST_POOL / GRANULE / 64], end = pool + pymalloc->pool_size;
    bool is_pool = false;
    for (int attempt = 1; attempt <= ATTEMPTS; attempt++) {
        memset(free, 0, sizeof free);
        is_pool = read_header(pymalloc, pool, &header);
        if ((is_pool && (!header.blocks_in_use || find_free(pymalloc, pool, &header, free))) ||
            pymalloc->memory->source.is_still || !memory_words(pymalloc->memory, pool))
            break;
        memory_forget(pymalloc->memory);
    }
    if (!is_pool) { // its arena has been given back, or has not come so far
        visit(context, pool, end, PIECE_INTERNAL);
        return;
    }
    uint64_t block = pool + sizeof header, size = block_size(&header);
    visit(context, pool, block, PIECE_INTERNAL);
    for (; header.blocks_in_use && block < pool + header.first_untouched; block += size)
        visit(context, block, block + size, bit(free, (block - pool) / GRANULE) ? PIECE_FREE : PIECE_BLOCK);
    if (block < end)
        visit(context, block, end, block + size <= end ? PIECE_FREE : PIECE_INTERNAL);
}

static uint64_t list(struct allocator *allocator, const struct area *area, uint64_t from, uint64_t until,
                     piece_visitor *visit, void *context)
{
    (void)area;
    const struct pymalloc *pymalloc = (struct pymalloc *)allocator;
    for (uint64_t pool = from & -pymalloc->pool_size; pool < until; pool += pymalloc->pool_size)
        list_pool(pymalloc, pool, visit, context);
    return 0;
}

EXPORTED enum failure pymalloc_open(struct memory *memory, uint64_t pool_size, struct allocator **opened)
{
    WORK_BEGIN(memory->work);
    struct pymalloc *pymalloc = work_allocate(memory->work, 1, sizeof *pymalloc);
    *pymalloc = (struct pymalloc){{.list = list, .is_pythons = true}, memory, MIN(pool_size, LARGEST_POOL)};
    *opened = &pymalloc->allocator;
    return FINE;
}

// ---- Finding the arenas ----

struct arena_search {
    const struct range *ranges;
    uint64_t range_count;
    struct range *found; // the pools that each arena has made so far
    uint64_t room;
    uint64_t stride; // one pool in this many is tried; more than 1 can miss an arena that is nearly empty
    uint64_t count;
};

static bool is_pool_of(const struct pymalloc *pymalloc, uint64_t pool, uint32_t arena)
{
    struct pool_header header;
    return read_header(pymalloc, pool, &header) && header.arena == arena;
}

// Most arenas are full, so one look at the far end saves looking at all between.
static struct range arena_around(const struct pymalloc *pymalloc, uint64_t pool, uint32_t arena, struct range limits)
{
    uint64_t size = pymalloc->pool_size, start = pool, end = pool + size;
    while (start >= limits.start + size && is_pool_of(pymalloc, start - size, arena))
        start -= size;
    uint64_t full_end = start + FEWEST_POOLS * size;
    if (end < full_end && full_end <= limits.end && is_pool_of(pymalloc, full_end - size, arena))
        end = full_end;
    while (end + size <= limits.end && is_pool_of(pymalloc, end, arena))
        end += size;
    return (struct range){start, end};
}

EXPORTED enum failure pymalloc_find_arenas(struct memory *memory, uint64_t pool_size, struct arena_search *search)
{
    WORK_BEGIN(memory->work);
    struct pymalloc pymalloc = {.memory = memory, .pool_size = pool_size};
    struct pool_header header;
    memory_forget(memory);
    memory->read_ahead = 0;
    for (uint64_t i = 0; i < search->range_count; i++) {
        struct range rest = search->ranges[i];
        for (uint64_t pool = rest.start; search->count < search->room;) {
            pool = (memory_skip(memory, pool, rest.end, ALL_PAGES) + pool_size - 1) & -pool_size;
            if (pool + pool_size > rest.end)
                break;
            if (read_header(&pymalloc, pool, &header))
                rest.start = pool =
                    (search->found[search->count++] = arena_around(&pymalloc, pool, header.arena, rest)).end;
            else
                pool += search->stride * pool_size;
        }
    }
    memory->unread = (struct unread){0}; // the sweep comes by these pages again
    return FINE;
}
