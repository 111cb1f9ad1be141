// The heap's lifetime, and the translation between addresses, granules and blocks.
#include "internal.h"

#include <stdlib.h>

struct heap *heap_new(const struct setup *setup)
{
    struct heap *heap = calloc(1, sizeof *heap);
    if (!heap)
        return NULL;
    heap->setup = *setup;
    heap->reader.memory = setup->memory;
    heap->reader.pagemap = setup->pagemap;
    heap->reader.progress = setup->progress;
    reader_resize(&heap->reader, 0);
    for (uint64_t i = 0; i < setup->region_count; i++) {
        struct region *region = &setup->regions[i];
        region->first = heap->granules;
        heap->granules = (granule_of(region, region->end) / PAGE_GRANULES + 1) * PAGE_GRANULES;
        heap->bytes += is_mapped(region) ? 0 : region->end - region->start;
        heap->low = setup->regions[0].start;
        heap->high = region->end;
    }
    heap->recent = setup->regions;
    uint64_t pages = heap->granules / PAGE_GRANULES + 1;
    heap->starts = checked(heap, bits_new(heap->granules));
    heap->used = checked(heap, bits_new(heap->granules));
    heap->cached = checked(heap, bits_new(heap->granules));
    heap->covering = checked(heap, calloc(pages, sizeof(uint64_t)));
    heap->anchors = checked(heap, calloc(pages, sizeof(uint64_t)));
    heap->ranks = checked(heap, calloc(pages, sizeof(uint64_t)));
    if (!heap->reader.failure)
        return heap;
    heap_free(heap);
    return NULL;
}

void heap_free(struct heap *heap)
{
    void *owned[] = {
        heap->starts,
        heap->used,
        heap->covering,
        heap->ranks,
        heap->anchors,
        heap->cached,
        heap->suspect,
        heap->holders,
        heap->checksums,
        heap->stale,
        heap->seen,
        heap->indirect,
        heap->groups,
        heap->tcaches.entries,
        heap->tags.entries,
        heap->group_numbers.entries,
        heap->samples,
        heap->residue.reopened,
        heap->residue.picked,
        heap->residue.doubted,
        heap->residue.kinds,
        heap->residue.kind_numbers.entries,
        heap->residue.fields.entries,
        heap->residue.offsets.entries,
    };
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++)
        release(owned[i]);
    queue_free(&heap->pending);
    queue_free(&heap->deferred);
    reader_free(&heap->reader);
    free(heap);
}

enum failure heap_failure(const struct heap *heap) { return heap->reader.failure; }

void cache_for_random_reads(struct heap *heap)
{
    reader_resize(&heap->reader, MAX(heap->bytes / 64, 16 << 20));
    heap->reader.ahead = 0;
}

struct region *search_regions(struct heap *heap, uint64_t address)
{
    struct region *region = heap->setup.regions;
    for (uint64_t count = heap->setup.region_count; count > 1; count -= count / 2)
        if (region[count / 2].start <= address)
            region += count / 2;
    return address - region->start < region->end - region->start ? heap->recent = region : NULL;
}

struct chunk chunk_at(struct heap *heap, uint64_t granule)
{
    struct region *region = heap->setup.regions;
    for (uint64_t count = heap->setup.region_count; count > 1; count -= count / 2)
        if (region[count / 2].first <= granule)
            region += count / 2;
    if (is_mapped(region))
        return (struct chunk){region, region->start, region->end - region->start};
    uint64_t end = granule_of(region, region->end);
    return (struct chunk){
        region,
        region->start / PAGE * PAGE + (granule - region->first) * GRANULE,
        (MIN(bits_next(heap->starts, granule + 1, end), end) - granule) * GRANULE,
    };
}

uint64_t start_of(const struct heap *heap, const struct region *region, uint64_t granule)
{
    uint64_t index = granule / 64, word = heap->starts[index] & UINT64_MAX >> (63 - granule % 64);
    while (!word && index % (PAGE_GRANULES / 64))
        word = heap->starts[--index];
    if (word)
        return index * 64 + 63 - __builtin_clzll(word);
    return granule_of(region, heap->covering[granule / PAGE_GRANULES]);
}

uint64_t rank_of(const struct heap *heap, uint64_t granule)
{
    uint64_t index = granule / 64, rank = heap->ranks[granule / PAGE_GRANULES];
    rank += __builtin_popcountll(heap->used[index] & ((1ull << granule % 64) - 1));
    while (index % (PAGE_GRANULES / 64))
        rank += __builtin_popcountll(heap->used[--index]);
    return rank;
}

uint64_t block_of(struct heap *heap, uint64_t pointer)
{
    struct region *region = region_pointed_to(heap, pointer);
    if (!region)
        return NONE;
    uint64_t start = start_of(heap, region, granule_of(region, pointer - HEADER));
    return bit(heap->used, start) ? start : NONE;
}

void heap_look_up(struct heap *heap, struct block *blocks, uint64_t count)
{
    for (struct block *block = blocks; block < blocks + count; block++) {
        uint64_t start = block_of(heap, block->address);
        if (start == NONE) {
            *block = (struct block){.state = UNKNOWN};
            continue;
        }
        struct chunk chunk = chunk_at(heap, start);
        enum state state = !bit(heap->suspect, start) ? HELD : bit(heap->indirect, start) ? INDIRECT : DIRECT;
        *block = (struct block){chunk.address + HEADER, block_size(chunk), state};
    }
}

uint64_t heap_path(struct heap *heap, uint64_t address, uint64_t *pointers, uint64_t room, uint64_t *hops)
{
    uint64_t length = 0;
    for (uint64_t start; (start = block_of(heap, address)) != NONE; length++, --*hops) {
        if (!*hops || !heap->holders || !(address = heap->holders[rank_of(heap, start)]))
            return 0;
        for (uint64_t i = MIN(length, room - 1); i; i--)
            pointers[i] = pointers[i - 1];
        pointers[0] = address;
    }
    return length;
}
