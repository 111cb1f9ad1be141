// Marking misses pointers that move while it runs. A confirming pass asks a simpler question, which
// does not depend on finding a whole path at once: does anything but a suspect point to a suspect?
// It also clears suspects that have changed or been freed.
#include "internal.h"

enum { LINKS_IN_A_SHORT_PASS = 256 };

static bool unchanged(struct heap *heap, struct chunk chunk)
{
    uint64_t sum = 0;
    struct span spans[3];
    struct filter filter = heap->reader.filter;
    bool refilter = filter.changed_only && chunk.size > PAGE;
    if (refilter)
        reader_filter(&heap->reader, (struct filter){0});
    for (int i = 0, count = block_spans(heap, chunk, spans); i < count; i++)
        for (struct span *span = &spans[i]; reader_next(&heap->reader, span);)
            for (uint64_t word = 0; word < span->count; word++)
                sum += mix(span->words[word] * (span->address + 8 * word + 1));
    if (refilter)
        reader_filter(&heap->reader, filter);
    uint8_t checksum = 1 + sum % 255, *known = &heap->checksums[rank_of(heap, first_granule(chunk))];
    if (!*known)
        *known = checksum;
    return *known == checksum;
}

static bool still_suspect(struct heap *heap, struct chunk chunk)
{
    uint64_t start = first_granule(chunk);
    return bit(heap->suspect, start) && bit(heap->used, start) && chunk_at(heap, start).size == chunk.size &&
           !looks_cached(heap, chunk) && unchanged(heap, chunk);
}

static void examine(struct heap *heap, struct chunk chunk, bool in_use)
{
    in_use = in_use && !bit(heap->cached, first_granule(chunk));
    if (in_use && still_suspect(heap, chunk))
        return;
    rescue(heap, chunk.region, chunk.address, chunk.address + chunk.size);
    if (in_use) {
        scan_block(heap, chunk, LIVE);
        return;
    }
    uint64_t block = chunk.address + HEADER, end = chunk.address + chunk.size;
    scan_span(heap, (struct span){.address = block, .end = end, .touched = chunk.size <= PAGE}, DEAD);
}

// What was part of the heap and is no longer may have been mapped again for anything.
static void examine_remains(struct heap *heap, struct region *region, uint64_t from)
{
    rescue(heap, region, from, region->end);
    scan_span(heap, (struct span){.address = from, .end = region->end}, LIVE);
}

static void examine_mapped(struct heap *heap, struct region *region)
{
    struct chunk chunk = chunk_at(heap, region->first);
    bool still_mapped = reader_fresh_word(&heap->reader, region->start + 8) & IS_MMAPPED;
    if (still_mapped && mapped_size(&heap->reader, region->start) == chunk.size)
        examine(heap, chunk, true);
    else
        examine_remains(heap, region, region->start);
}

// Returns where its chain of chunks is broken, or 0.
static uint64_t examine_run(struct heap *heap, struct region *region)
{
    struct reader *reader = &heap->reader;
    struct walked walked = {region->start, PAUSED};
    while (walked.outcome == PAUSED && walked.address < region->end && !reader->failure) {
        uint64_t from = walked.address, until = region->end;
        if (reader->filter.changed_only) {
            uint64_t changed = reader_skip(reader, from, region->end);
            if (changed == region->end)
                return 0;
            from = MAX(from, heap->anchors[granule_of(region, changed) / PAGE_GRANULES]);
            until = MIN((changed | (PAGE - 1)) + 1, region->end);
        }
        walked = walk(heap, region, from, until, examine);
    }
    if (walked.outcome == BROKEN)
        return walked.address;
    examine_remains(heap, region, walked.address);
    return 0;
}

static void refresh_caches(struct heap *heap, bool changed_only)
{
    struct reader *reader = &heap->reader;
    reader_filter(reader, (struct filter){.changed_only = changed_only});
    for (uint64_t i = 0; i < heap->setup.region_count; i++) {
        struct region *region = &heap->setup.regions[i];
        uint64_t page = region->start / PAGE * PAGE;
        for (; !is_mapped(region) && (page = reader_skip(reader, page, region->end)) < region->end; page += PAGE)
            bits_fill(heap->cached, granule_of(region, page), granule_of(region, page) + PAGE_GRANULES, false);
    }
    follow_caches(heap, changed_only ? LINKS_IN_A_SHORT_PASS : NONE);
    reader_forget(reader);
}

void heap_confirm(struct heap *heap, const struct roots *roots, bool changed_only, struct pass *pass)
{
    struct reader *reader = &heap->reader;
    uint64_t rescued = heap->rescued, changes = reader->changes, bytes_read = reader->bytes_read;
    *pass = (struct pass){0};
    heap->confirming = true;
    reader_resize(reader, 0);
    scan_roots(heap, roots, changed_only);
    refresh_caches(heap, changed_only);
    for (uint64_t i = 0; i < heap->setup.region_count; i++) {
        struct region *region = &heap->setup.regions[i];
        reader->ahead = region->end;
        if (is_mapped(region)) {
            examine_mapped(heap, region);
        } else {
            uint64_t broken_at = examine_run(heap, region);
            pass->broken_at = MAX(pass->broken_at, broken_at);
        }
    }
    reader_filter(reader, (struct filter){0});
    flood(heap, LIVE);
    if (!pass->broken_at)
        heap->stale_known = reader->expect_known = true;
    pass->rescued = heap->rescued - rescued;
    pass->suspects = heap->suspects;
    pass->changed_pages = reader->changes - changes;
    pass->bytes_read = reader->bytes_read - bytes_read;
}
