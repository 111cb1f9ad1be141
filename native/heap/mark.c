// Conservative marking: any aligned word that leads into a block, or just past its end, holds it.
#include "internal.h"

#include <stdlib.h>

#define ADDRESS_BITS ((1ull << 47) - 1) // programs keep tags and counters above these

// glibc's FILE: a magic number in its flags, and two links that chain every open one together.
#define FILE_MAGIC 0xfbad
enum { FILE_CHAIN = 104, FILE_PREVIOUS_CHAIN = 184, FILE_BYTES = 224 };

bool is_file(struct chunk chunk, uint64_t word)
{
    return block_size(chunk) >= FILE_BYTES && (uint32_t)word >> 16 == FILE_MAGIC;
}

// The parts of a block that are the program's own.
int block_spans(struct heap *heap, struct chunk chunk, struct span spans[3])
{
    uint64_t block = chunk.address + HEADER, end = block + block_size(chunk);
    bool touched = chunk.size <= PAGE; // it shares each of its pages with a header
    if (!is_file(chunk, first_word(heap, chunk))) {
        spans[0] = (struct span){.address = block, .end = end, .touched = touched};
        return 1;
    }
    spans[0] = (struct span){.address = block, .end = block + FILE_CHAIN, .touched = touched};
    spans[1] = (struct span){.address = spans[0].end + 8, .end = block + FILE_PREVIOUS_CHAIN, .touched = touched};
    spans[2] = (struct span){.address = spans[1].end + 8, .end = end, .touched = touched};
    return 3;
}

static void hold(struct heap *heap, uint64_t start, uint64_t holder)
{
    bits_fill(heap->suspect, start, end_granule(chunk_at(heap, start)), false);
    heap->suspects--;
    heap->rescued += !is_reopened(heap, start);
    queue_push(&heap->pending, start);
    if (heap->holders && !heap->confirming)
        heap->holders[rank_of(heap, start)] = holder;
}

// A pointer into the middle of a block may be there by accident, so it is the last choice for a holder.
static void defer(struct heap *heap, uint64_t start, uint64_t holder)
{
    uint64_t *known = &heap->holders[rank_of(heap, start)];
    if (!*known)
        *known = holder;
    queue_push(&heap->deferred, start);
}

// Clears every suspect that overlaps these addresses.
void rescue(struct heap *heap, struct region *region, uint64_t from, uint64_t to)
{
    if (from >= (to = MIN(to, region->end)))
        return;
    uint64_t granule = granule_of(region, from), end = granule_of(region, to - 1) + 1;
    while ((granule = bits_next(heap->suspect, granule, end)) != NONE)
        hold(heap, start_of(heap, region, granule), 0);
}

// Memory is judged dead a moment before or after it is read, so the judgement can be out of date. A
// pointer that has always lain there is stale. One that turns up was copied, so its block is in use.
static bool is_stale(struct heap *heap, uint64_t location, uint64_t pointer)
{
    uint64_t sighting = mix(mix(location) + pointer) & heap->stale_mask;
    if (!heap->stale_known)
        bit_set(heap->stale, sighting);
    return bit(heap->stale, sighting);
}

static void reach(struct heap *heap, struct region *region, uint64_t pointer, uint64_t location, enum source source)
{
    uint64_t start = start_of(heap, region, granule_of(region, pointer - HEADER));
    if (source == LIVE) {
        if (heap->holders && !heap->confirming && pointer != chunk_at(heap, start).address + HEADER)
            defer(heap, start, location);
        else if (!is_doubted(heap, start) || !is_residue(heap, start, pointer, location))
            hold(heap, start, location);
    } else if (source == DEAD) {
        // The links between free chunks lead to their headers, which overlap the block before.
        bool link = pointer % GRANULE == 0 && !is_mapped(region) && bit(heap->starts, granule_of(region, pointer));
        if (!link && !is_stale(heap, location, pointer))
            hold(heap, start, location);
    } else if (start == heap->leader) {
        heap->met_cycle = true;
    } else {
        bit_set(heap->indirect, start);
        if (!bit(heap->seen, start)) {
            bit_set(heap->seen, start);
            queue_push(&heap->pending, start);
        }
    }
}

__attribute__((always_inline)) static inline void scan_word(struct heap *heap, uint64_t word, uint64_t location,
                                                            enum source source)
{
    uint64_t pointer = word & ADDRESS_BITS;
    struct region *region = region_pointed_to(heap, pointer);
    if (region && bit(heap->suspect, granule_of(region, pointer - HEADER)))
        reach(heap, region, pointer, location, source);
}

void scan_span(struct heap *heap, struct span span, enum source source)
{
    uint64_t low = heap->low + HEADER, extent = heap->high - heap->low;
    while (reader_next(&heap->reader, &span)) {
        const uint64_t *words = span.words;
        for (uint64_t i = 0, count = span.count; i < count; i++)
            if ((words[i] & ADDRESS_BITS) - low < extent)
                scan_word(heap, words[i], span.address + 8 * i, source);
    }
}

void scan_block(struct heap *heap, struct chunk chunk, enum source source)
{
    struct span spans[3];
    heap->residue.holder = chunk;
    for (int i = 0, count = block_spans(heap, chunk, spans); i < count; i++)
        scan_span(heap, spans[i], source);
    heap->residue.holder.region = NULL;
}

void scan_roots(struct heap *heap, const struct roots *roots, bool changed_only)
{
    heap->reader.ahead = 0;
    for (uint64_t i = 0; i < roots->word_count; i++)
        scan_word(heap, roots->words[i], OUTSIDE_MEMORY, LIVE);
    for (const struct range *range = roots->ranges; range < roots->ranges + roots->range_count; range++) {
        if (range->flags & ROOT_DEAD && !heap->confirming)
            continue;
        reader_filter(&heap->reader, (struct filter){.changed_only = changed_only && !(range->flags & ROOT_STACK),
                                                     .skip_file_pages = range->flags & ROOT_PRIVATE_FILE});
        struct span span = {.address = range->start / 8 * 8, .end = range->end};
        scan_span(heap, span, range->flags & ROOT_DEAD ? DEAD : LIVE);
    }
    reader_filter(&heap->reader, (struct filter){0});
}

// Takes the pending blocks in the order of their addresses, round after round, so that a page is read
// once for all its blocks.
void flood(struct heap *heap, enum source source)
{
    heap->reader.ahead = 0;
    for (uint64_t start = 0; !heap->reader.failure;) {
        if ((start = queue_take(&heap->pending, start / PAGE_GRANULES * PAGE_GRANULES)) == NONE)
            return;
        struct chunk chunk = chunk_at(heap, start);
        if (source == LIVE)
            count_block(heap, chunk, HELD);
        scan_block(heap, chunk, source);
    }
}

uint64_t heap_suspect_all(struct heap *heap, uint64_t bytes_for_holders)
{
    heap->suspect = checked(heap, bits_new(heap->granules));
    heap->seen = checked(heap, bits_new(heap->granules));
    heap->indirect = checked(heap, bits_new(heap->granules));
    heap->checksums = checked(heap, calloc(heap->blocks + 1, 1));
    for (heap->stale_mask = (1 << 20) - 1; heap->stale_mask < heap->granules / 8;)
        heap->stale_mask = 2 * heap->stale_mask + 1;
    heap->stale = checked(heap, bits_new(heap->stale_mask));
    if (heap->blocks * sizeof(uint64_t) < bytes_for_holders)
        heap->holders = calloc(heap->blocks + 1, sizeof(uint64_t));
    if (!queue_init(&heap->pending, heap->granules) || !queue_init(&heap->deferred, heap->granules))
        heap->reader.failure = OUT_OF_MEMORY;
    if (heap->reader.failure)
        return false;
    for (uint64_t start = 0; (start = bits_next(heap->used, start, heap->granules)) != NONE; start++)
        bits_fill(heap->suspect, start, end_granule(chunk_at(heap, start)), true);
    heap->suspects = heap->blocks;
    return heap->holders != NULL;
}

void heap_mark(struct heap *heap, const struct roots *classes, uint64_t count)
{
    reader_forget(&heap->reader);
    for (const struct roots *roots = classes; roots < classes + count; roots++) {
        scan_roots(heap, roots, false);
        flood(heap, LIVE);
    }
    for (uint64_t start = 0; (start = queue_take(&heap->deferred, start)) != NONE;) {
        if (bit(heap->suspect, start))
            hold(heap, start, heap->holders[rank_of(heap, start)]);
        flood(heap, LIVE);
    }
}

void heap_acquit(struct heap *heap)
{
    heap->confirming = true;
    for (uint64_t i = 0; i < heap->setup.region_count; i++)
        rescue(heap, &heap->setup.regions[i], heap->setup.regions[i].start, heap->setup.regions[i].end);
    flood(heap, LIVE);
}
