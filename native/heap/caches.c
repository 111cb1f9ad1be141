// The free chunks that only malloc's singly linked lists tell from blocks: tcaches and fastbins.
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum { FASTBINS = 10, SMALL_BINS = 64, MOST_BINS = 76, READINGS = 3 };
// A tcache's chunk up to glibc 2.29, up to 2.41, and since. Padding and an unsplit rest can add to each.
enum { OLD_TCACHE = 0x250, MIDDLE_TCACHE = 0x290, LARGEST_TCACHE = 0x300, TCACHE_SLACK = 0x20 };

struct tcache {
    uint64_t bins, heads[MOST_BINS], lengths[MOST_BINS];
};

static uint64_t bin_size(uint64_t bin) { return SMALLEST_CHUNK + GRANULE * bin; }

static uint64_t link_of(struct heap *heap, uint64_t block)
{
    return reader_word(&heap->reader, block) ^ (heap->setup.safe_linking ? block >> 12 : 0);
}

// 0 unless the address could be that of a chunk. A list may pass through what the heap gained since the walk.
static uint64_t size_at(struct heap *heap, uint64_t chunk)
{
    return chunk % GRANULE || chunk >> 47 ? 0 : reader_word(&heap->reader, chunk + 8) & ~SIZE_FLAGS;
}

static void mark_cached(struct heap *heap, uint64_t chunk)
{
    struct region *region = region_of(heap, chunk);
    if (region && !is_mapped(region))
        bit_set(heap->cached, granule_of(region, chunk));
}

// A tcache is a block of counts followed by list heads, and is recognised by that shape. This needs no
// thread to be stopped, and also finds those that a fork has orphaned. True if it holds any chunk.
static bool read_tcache(struct heap *heap, uint64_t block, uint64_t chunk_size, struct tcache *tcache)
{
    uint64_t count_bytes = chunk_size < MIDDLE_TCACHE ? 1 : 2;
    bool counts_down = chunk_size >= LARGEST_TCACHE; // the counts are of the room left
    tcache->bins = counts_down ? MOST_BINS : SMALL_BINS;
    uint64_t words[LARGEST_TCACHE / 8], count_words = tcache->bins * count_bytes / 8;
    for (uint64_t i = 0; i < count_words + tcache->bins; i++)
        words[i] = reader_word(&heap->reader, block + 8 * i);
    memcpy(tcache->heads, words + count_words, 8 * tcache->bins);

    uint64_t counts[MOST_BINS] = {0}, when_empty = 0;
    for (uint64_t bin = 0; bin < tcache->bins; bin++) {
        memcpy(&counts[bin], (char *)words + bin * count_bytes, count_bytes);
        if (counts_down)
            when_empty = MAX(when_empty, counts[bin]);
    }
    bool holds_any = false;
    for (uint64_t bin = 0; bin < tcache->bins; bin++) {
        tcache->lengths[bin] = counts_down ? when_empty - counts[bin] : counts[bin];
        if (!tcache->lengths[bin] != !tcache->heads[bin] || tcache->heads[bin] % GRANULE)
            return false;
        holds_any |= region_of(heap, tcache->heads[bin]) != NULL;
    }
    return holds_any;
}

void notice_tcache(struct heap *heap, struct chunk chunk)
{
    struct tcache tcache;
    uint64_t block = chunk.address + HEADER, *size;
    if (chunk.size - OLD_TCACHE > TCACHE_SLACK && chunk.size - MIDDLE_TCACHE > TCACHE_SLACK &&
        chunk.size - LARGEST_TCACHE > TCACHE_SLACK)
        return;
    if (read_tcache(heap, block, chunk.size, &tcache) && (size = checked(heap, table_put(&heap->tcaches, block))))
        *size = chunk.size;
}

// Whether the list has just that length and only chunks of its bin's size.
static bool follow_bin(struct heap *heap, const struct tcache *tcache, uint64_t bin, bool mark)
{
    uint64_t block = tcache->heads[bin];
    for (uint64_t left = tcache->lengths[bin]; left; left--, block = link_of(heap, block)) {
        uint64_t size = size_at(heap, block - HEADER);
        if (bin < SMALL_BINS ? size != bin_size(bin) : size < bin_size(SMALL_BINS))
            return false;
        if (!mark)
            continue;
        mark_cached(heap, block - HEADER);
        uint64_t key = reader_word(&heap->reader, block + 8);
        if (key >> 48) // random from 2.34; before, it is the tcache's address
            heap->tcache_key = key;
    }
    return !block;
}

static void follow_tcache(struct heap *heap, uint64_t block, uint64_t chunk_size)
{
    struct tcache tcache;
    bool whole = false;
    for (int reading = 0; reading < READINGS && !whole; reading++) {
        reader_forget(&heap->reader);
        if (!(whole = read_tcache(heap, block, chunk_size, &tcache)))
            continue;
        for (uint64_t bin = 0; bin < tcache.bins; bin++)
            whole &= follow_bin(heap, &tcache, bin, false) && follow_bin(heap, &tcache, bin, true);
    }
}

static void follow_fastbin(struct heap *heap, uint64_t head, uint64_t bin, uint64_t most_links)
{
    uint64_t first = reader_fresh_word(&heap->reader, head), chunk = first;
    reader_forget(&heap->reader);
    uint64_t marker = 0; // moves up at each power of two, so a cycle comes back to it
    for (uint64_t links = 1; chunk && chunk != marker && size_at(heap, chunk) == bin_size(bin); links++) {
        mark_cached(heap, chunk);
        if (!(links & (links - 1)))
            marker = chunk;
        chunk = links < most_links ? link_of(heap, chunk + HEADER) : 0;
    }
    if (chunk || reader_fresh_word(&heap->reader, head) != first)
        heap->restless_fastbins |= 1ull << bin;
}

void follow_caches(struct heap *heap, uint64_t most_links)
{
    heap->reader.ahead = 0;
    for (uint64_t i = 0; i < heap->tcaches.capacity; i++)
        if (heap->tcaches.entries[i].key)
            follow_tcache(heap, heap->tcaches.entries[i].key, heap->tcaches.entries[i].value);
    for (uint64_t arena = 0; arena < heap->setup.fastbin_count; arena++)
        for (uint64_t bin = 0; bin < FASTBINS; bin++)
            follow_fastbin(heap, heap->setup.fastbins[arena] + 8 * bin, bin, most_links);
}

// A list whose head keeps changing may never be followed to its end, and the chunks there lie as still
// as lost blocks do. Their contents give them away.
bool looks_cached(struct heap *heap, struct chunk chunk)
{
    uint64_t block = chunk.address + HEADER, key = reader_word(&heap->reader, block + 8);
    if (key && (key == heap->tcache_key || table_get(&heap->tcaches, key)))
        return true;
    uint64_t bin = (chunk.size - SMALLEST_CHUNK) / GRANULE;
    if (bin >= FASTBINS || !(heap->restless_fastbins >> bin & 1))
        return false;
    uint64_t next = link_of(heap, block);
    if (!next) // only a mangled null can be told from data
        return heap->setup.safe_linking;
    if (size_at(heap, next) != chunk.size)
        return false;
    struct region *region = region_of(heap, next);
    if (region)
        rescue(heap, region, next, next + 1); // the last chunk of the list may have no link to show
    return true;
}
