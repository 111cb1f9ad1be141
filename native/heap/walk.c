// Follows the chain of chunk headers through a region that may be changing.
#include "internal.h"

#include <string.h>
#include <unistd.h>

enum { MOST_ATTEMPTS = 10 };

static uint64_t current_end(struct heap *heap, const struct region *region)
{
    return region->base + reader_fresh_word(&heap->reader, region->size_field);
}

static bool plausible(const struct region *region, uint64_t header)
{
    return !(header & (8 | IS_MMAPPED | (NON_MAIN_ARENA ^ region->arena_flag))) && header < 1ull << 47;
}

static void accept(struct heap *heap, struct chunk chunk, bool in_use, visitor *visit)
{
    uint64_t last = granule_of(chunk.region, MIN(chunk.address + chunk.size, chunk.region->end));
    for (uint64_t page = first_granule(chunk) / PAGE_GRANULES + 1; page <= last / PAGE_GRANULES; page++)
        heap->anchors[page] = chunk.address;
    if (in_use)
        notice_tcache(heap, chunk);
    visit(heap, chunk, in_use);
}

// A chunk is accepted only once the header after it agrees.
static struct walked follow(struct heap *heap, struct region *region, uint64_t address, uint64_t until, visitor *visit)
{
    struct reader *reader = &heap->reader;
    uint64_t end = current_end(heap, region);
    if (end <= region->start) // the whole heap was given back
        return (struct walked){region->start, ENDED};
    uint64_t header = reader_word(reader, address + 8);
    while (address < until && !reader->failure) {
        struct chunk chunk = {region, address, header & ~SIZE_FLAGS};
        uint64_t next = address + chunk.size;
        if (!plausible(region, header) || chunk.size < GRANULE)
            return (struct walked){address, BROKEN};
        if (next > end && next > (end = current_end(heap, region)))
            return (struct walked){address, BROKEN};
        if (next == end) { // the top chunk
            accept(heap, chunk, false, visit);
            return (struct walked){next, ENDED};
        }

        const uint64_t *words = reader_words(reader, next, 0);
        if (!words || !plausible(region, words[1]))
            return (struct walked){address, BROKEN};
        uint64_t next_header = words[1], next_size = next_header & ~SIZE_FLAGS;
        bool in_use = next_header & PREV_INUSE;
        // Fenceposts close a run that malloc could not extend.
        if (region->arena_flag ? !next_size && next + HEADER == end : chunk.size == GRANULE && next_size == GRANULE) {
            chunk.size += HEADER;
            accept(heap, chunk, false, visit);
            return (struct walked){next + HEADER, ENDED};
        }
        if (chunk.size < SMALLEST_CHUNK || !next_size || (!in_use && words[0] != chunk.size))
            return (struct walked){address, BROKEN};
        accept(heap, chunk, in_use, visit);
        address = next;
        header = next_header;
    }
    return (struct walked){address, PAUSED};
}

// A boundary can vanish between two reads. Then the walk steps back, further each time, and reads again,
// so a chunk may be visited twice. It never searches forwards for something that looks like a header.
struct walked walk(struct heap *heap, struct region *region, uint64_t from, uint64_t until, visitor *visit)
{
    uint64_t furthest = 0, first_page = region->first / PAGE_GRANULES;
    heap->anchors[first_page] = region->start;
    for (int attempt = 0;; attempt++) {
        struct walked walked = follow(heap, region, from, until, visit);
        if (walked.outcome != BROKEN || heap->reader.failure)
            return walked;
        if (walked.address > furthest)
            furthest = walked.address, attempt = 0;
        if (attempt == MOST_ATTEMPTS)
            return walked;
        if (attempt > 1)
            usleep(heap->setup.patience << (attempt - 2));
        uint64_t page = granule_of(region, walked.address) / PAGE_GRANULES;
        from = heap->anchors[page - MIN(page - first_page, (1ull << attempt) - 1)];
        reader_forget(&heap->reader);
    }
}

// The length of the mapping that an mmapped chunk at this page takes up, or 0.
uint64_t mapped_size(struct reader *reader, uint64_t address)
{
    const uint64_t *words = reader_words(reader, address, 0);
    if (!words || words[0] > 1 || (words[1] & SIZE_FLAGS) != IS_MMAPPED) // 1 marks huge pages
        return 0;
    uint64_t size = words[1] - IS_MMAPPED;
    if (size % PAGE == 0)
        return size;
    return (size + HEADER) % PAGE == 0 ? size + HEADER : 0; // glibc 2.43 leaves out the header
}

uint64_t heap_find_mapped(struct heap *heap, const struct roots *where, struct range *found, uint64_t room)
{
    struct reader *reader = &heap->reader;
    uint64_t count = 0;
    reader_forget(reader);
    for (const struct range *range = where->ranges; range < where->ranges + where->range_count; range++) {
        uint64_t address = range->start;
        while (count < room && (address = reader_skip(reader, address, range->end)) < range->end) {
            uint64_t size = mapped_size(reader, address);
            if (size && size <= range->end - address)
                found[count++] = (struct range){address, address + size, 0};
            else
                size = PAGE;
            address += size;
        }
    }
    return count;
}

static void record(struct heap *heap, struct chunk chunk, bool in_use)
{
    uint64_t first = first_granule(chunk), end = end_granule(chunk);
    bits_fill(heap->starts, first, end, false);
    bits_fill(heap->used, first, end, false);
    bit_set(heap->starts, first);
    if (in_use && chunk.address + chunk.size <= chunk.region->end)
        bit_set(heap->used, first);
}

uint64_t heap_walk(struct heap *heap)
{
    for (uint64_t i = 0; i < heap->setup.region_count && !heap->reader.failure; i++) {
        struct region *region = &heap->setup.regions[i];
        if (is_mapped(region)) {
            record(heap, chunk_at(heap, region->first), true);
            continue;
        }
        heap->reader.ahead = region->end;
        struct walked walked = walk(heap, region, region->start, region->end, record);
        if (walked.outcome == BROKEN)
            return walked.address;
        if (walked.address < region->end) { // an abandoned attempt may have gone further
            uint64_t from = granule_of(region, walked.address), to = granule_of(region, region->end);
            bits_fill(heap->starts, from, to, false);
            bits_fill(heap->used, from, to, false);
            region->end = walked.address;
        }
    }
    memcpy(heap->covering, heap->anchors, heap->granules / PAGE_GRANULES * sizeof(uint64_t));

    cache_for_random_reads(heap);
    follow_caches(heap, NONE);
    for (uint64_t i = 0; i < heap->granules / 64; i++) {
        if (i % (PAGE_GRANULES / 64) == 0)
            heap->ranks[i / (PAGE_GRANULES / 64)] = heap->blocks;
        if (heap->cached[i])
            heap->used[i] &= ~heap->cached[i];
        heap->blocks += __builtin_popcountll(heap->used[i]);
    }
    return 0;
}
