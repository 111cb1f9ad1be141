#include "glibc_caches.h"

#include <string.h>

enum { FASTBINS = 10, SMALL_BINS = 64, MOST_BINS = 76 };
enum { READINGS = 3 }; // of a tcache that its thread keeps changing; `caches_may_hold` catches what is missed
// A tcache's chunk up to glibc 2.29, up to 2.41, and since. Padding and an unsplit rest can add to each.
enum { OLD_TCACHE = 0x250, MIDDLE_TCACHE = 0x290, LARGEST_TCACHE = 0x300, TCACHE_SLACK = 0x20 };

struct tcache {
    uint64_t bins, heads[MOST_BINS], lengths[MOST_BINS];
};

static uint64_t bin_size(uint64_t bin) { return SMALLEST_CHUNK + GRANULE * bin; }

static uint64_t link_of(struct caches *caches, uint64_t block)
{
    return memory_word(caches->memory, block) ^ (caches->safe_linking ? block >> 12 : 0);
}

// 0 unless the address could be that of a chunk. A list may pass through what the heap gained since the walk.
static uint64_t size_at(struct caches *caches, uint64_t chunk)
{
    return chunk % GRANULE || chunk >= HIGHEST_ADDRESS ? 0 : memory_word(caches->memory, chunk + 8) & ~SIZE_FLAGS;
}

static bool is_in_a_run(const struct caches *caches, uint64_t address)
{
    const struct run *run = &caches->runs[search_starts(caches->runs, caches->run_count, sizeof *run, address)];
    return address - run->start < run->end - run->start;
}

// A tcache is a block of counts followed by list heads, and is recognised by that shape. This needs no
// thread to be stopped, and also finds those that a fork has orphaned. True if it holds any chunk.
static bool read_tcache(struct caches *caches, uint64_t block, uint64_t chunk_size, struct tcache *tcache)
{
    uint64_t count_bytes = chunk_size < MIDDLE_TCACHE ? 1 : 2;
    bool counts_down = chunk_size >= LARGEST_TCACHE; // the counts are of the room left
    tcache->bins = counts_down ? MOST_BINS : SMALL_BINS;
    uint64_t words[LARGEST_TCACHE / 8], count_words = tcache->bins * count_bytes / 8;
    for (uint64_t i = 0; i < count_words + tcache->bins; i++) {
        words[i] = memory_word(caches->memory, block + 8 * i);
        if (i >= count_words && (words[i] % GRANULE || words[i] >= HIGHEST_ADDRESS))
            return false;
    }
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
        if (!tcache->lengths[bin] != !tcache->heads[bin])
            return false;
        holds_any |= tcache->heads[bin] && is_in_a_run(caches, tcache->heads[bin]);
    }
    return holds_any;
}

static bool has_size_of_tcache(uint64_t chunk_size)
{
    return chunk_size - OLD_TCACHE <= TCACHE_SLACK || chunk_size - MIDDLE_TCACHE <= TCACHE_SLACK ||
           chunk_size - LARGEST_TCACHE <= TCACHE_SLACK;
}

void caches_notice(struct caches *caches, uint64_t chunk, uint64_t size)
{
    struct tcache tcache;
    if (has_size_of_tcache(size) && read_tcache(caches, chunk + HEADER, size, &tcache))
        *table_put(&caches->tcaches, caches->memory->work, chunk + HEADER) = size;
}

bool caches_is_tcache(const struct caches *caches, uint64_t block, uint64_t chunk_size)
{
    return has_size_of_tcache(chunk_size) && table_get(&caches->tcaches, block);
}

// Whether the list has just its stated length, and only chunks of its bin's size. `found` is optional.
static bool follow_bin(struct caches *caches, const struct tcache *tcache, uint64_t bin, cached_visitor *found,
                       void *context)
{
    uint64_t block = tcache->heads[bin];
    for (uint64_t left = tcache->lengths[bin]; left; left--, block = link_of(caches, block)) {
        uint64_t size = size_at(caches, block - HEADER);
        if (bin < SMALL_BINS ? size != bin_size(bin) : size < bin_size(SMALL_BINS))
            return false;
        if (!found)
            continue;
        found(context, block);
        uint64_t key = memory_word(caches->memory, block + 8);
        if (key >= HIGHEST_ADDRESS) // random from 2.34; before, it is the tcache's address
            caches->tcache_key = key;
    }
    return !block;
}

static void follow_tcache(struct caches *caches, struct entry place, cached_visitor *found, void *context)
{
    struct tcache tcache;
    bool whole = false;
    for (int reading = 0; reading < READINGS && !whole; reading++) {
        memory_forget(caches->memory);
        if (!(whole = read_tcache(caches, place.key, place.value, &tcache)))
            continue;
        for (uint64_t bin = 0; bin < tcache.bins; bin++)
            whole &= follow_bin(caches, &tcache, bin, NULL, NULL) && follow_bin(caches, &tcache, bin, found, context);
    }
}

static void follow_fastbin(struct caches *caches, uint64_t head, uint64_t bin, cached_visitor *found, void *context)
{
    uint64_t first = memory_fresh_word(caches->memory, head), chunk = first;
    if (!first)
        return;
    memory_forget(caches->memory);
    uint64_t marker = 0; // moves up at each power of two, so a cycle comes back to it
    for (uint64_t links = 1; chunk && chunk != marker && size_at(caches, chunk) == bin_size(bin); links++) {
        found(context, chunk + HEADER);
        if (!(links & (links - 1)))
            marker = chunk;
        chunk = link_of(caches, chunk + HEADER);
    }
    if (chunk || memory_fresh_word(caches->memory, head) != first)
        caches->restless_fastbins |= 1ull << bin;
}

void caches_follow(struct caches *caches, cached_visitor *found, void *context)
{
    for (uint64_t i = 0; i < caches->tcaches.capacity; i++)
        if (caches->tcaches.entries[i].key)
            follow_tcache(caches, caches->tcaches.entries[i], found, context);
    for (uint64_t arena = 0; arena < caches->fastbin_count; arena++)
        for (uint64_t bin = 0; bin < FASTBINS; bin++)
            follow_fastbin(caches, caches->fastbins[arena] + 8 * bin, bin, found, context);
}

// A list whose head keeps changing may never be followed to its end, and the chunks there lie as still
// as lost blocks do. Their contents give them away.
bool caches_may_hold(struct caches *caches, uint64_t block, uint64_t chunk_size)
{
    uint64_t key = memory_word(caches->memory, block + 8);
    if (key && (key == caches->tcache_key || table_get(&caches->tcaches, key)))
        return true;
    uint64_t bin = (chunk_size - SMALLEST_CHUNK) / GRANULE;
    if (bin >= FASTBINS || !(caches->restless_fastbins >> bin & 1))
        return false;
    uint64_t next = link_of(caches, block);
    if (!next) // only a mangled null can be told from data; a plain one ends a list if another chunk leads here
        return caches->safe_linking || table_get(&caches->successors, block - HEADER);
    if (size_at(caches, next) != chunk_size)
        return false;
    if (!caches->safe_linking)
        *table_put(&caches->successors, caches->memory->work, next) = true;
    return true;
}
