// malloc does not clear what it hands out, so the unused parts of live blocks are full of old pointers. In
// a C++ daemon these can keep most of a leak "reachable". This file takes a second look, but only at blocks
// that are just like many that are certainly lost, and at what those hold: where nothing leaks, it changes nothing.
#include "internal.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    FEWEST_LOST = 3, // for a kind to count as leaking
    HELD_PER_LOST = 256,
    CHANCE_SHARE = 4, // see `by_chance`
    GHOST_WINDOW = 1024,
    LARGEST_GHOST = 1 << 20,
    MOST_FIELDS = 1 << 18,
};
enum field { UNTRIED, CUSTOMARY, ACCIDENTAL };

// Blocks of one size that begin with the same word, or with any pointer into the heap.
struct kind {
    uint64_t size, lost, held;
    uint64_t most_at_one_offset; // of the different pointers to them that were disbelieved
    bool on_trial, doubted;
};

static uint64_t key_of(uint64_t first, uint64_t second) { return mix(mix(first) + second) | 1; }

static uint64_t kind_key(struct heap *heap, uint64_t size, uint64_t word)
{
    return key_of(size, region_of(heap, word) ? 1 : word);
}

// malloc hands out one granule more than was asked for, if it cannot use the rest.
static struct kind *kind_of(struct heap *heap, struct chunk chunk, uint64_t word)
{
    struct residue *residue = &heap->residue;
    uint64_t number = table_get(&residue->kind_numbers, kind_key(heap, chunk.size - GRANULE, word));
    if (!number)
        number = table_get(&residue->kind_numbers, kind_key(heap, chunk.size, word));
    return number ? &residue->kinds[number] : NULL;
}

static bool leaks(const struct kind *kind)
{
    return kind && kind->lost >= FEWEST_LOST && kind->held <= HELD_PER_LOST * kind->lost;
}

static void add_kind(struct heap *heap, uint64_t key, uint64_t size)
{
    struct residue *residue = &heap->residue;
    uint64_t count = residue->kind_numbers.count + 1, *number;
    struct kind *kinds = checked(heap, realloc(residue->kinds, (count + 1) * sizeof *kinds));
    if (!kinds)
        return;
    residue->kinds = kinds;
    kinds[count] = (struct kind){.size = size};
    if ((number = checked(heap, table_put(&residue->kind_numbers, key))))
        *number = count;
}

// Numbers the kinds that have enough suspects.
static void find_kinds(struct heap *heap)
{
    struct table counts = {0};
    for (uint64_t at = 0; (at = next_of(heap, heap->suspect, at)) != NONE; at = end_granule(chunk_at(heap, at))) {
        struct chunk chunk = chunk_at(heap, at);
        uint64_t key = kind_key(heap, chunk.size, first_word(heap, chunk)), *count;
        if (is_doubted(heap, at) || (counts.count >= MOST_FIELDS && !table_get(&counts, key)))
            continue;
        if ((count = checked(heap, table_put(&counts, key))) && ++*count == FEWEST_LOST &&
            !table_get(&heap->residue.kind_numbers, key))
            add_kind(heap, key, chunk.size);
    }
    release(counts.entries);
}

static void count_lost(struct heap *heap)
{
    for (uint64_t number = 1; number <= heap->residue.kind_numbers.count; number++)
        heap->residue.kinds[number].lost = 0;
    for (uint64_t at = 0; (at = next_of(heap, heap->suspect, at)) != NONE; at = end_granule(chunk_at(heap, at))) {
        struct chunk chunk = chunk_at(heap, at);
        struct kind *kind = is_doubted(heap, at) ? NULL : kind_of(heap, chunk, first_word(heap, chunk));
        if (kind)
            kind->lost++;
    }
}

// Picks the held blocks of each kind that has newly turned out to leak.
static void pick_alike(struct heap *heap)
{
    struct residue *residue = &heap->residue;
    struct table sizes = {0};
    for (uint64_t number = 1, *size; number <= residue->kind_numbers.count; number++) {
        struct kind *kind = &residue->kinds[number];
        if (!(kind->on_trial = !kind->doubted && leaks(kind)))
            continue;
        kind->held = 0;
        if ((size = checked(heap, table_put(&sizes, kind->size))))
            *size = true;
    }
    for (uint64_t at = 0; sizes.count && (at = next_of(heap, heap->used, at)) != NONE; at++) {
        struct chunk chunk = chunk_at(heap, at);
        if (bit(heap->suspect, at) || !(table_get(&sizes, chunk.size) || table_get(&sizes, chunk.size - GRANULE)))
            continue;
        struct kind *kind = kind_of(heap, chunk, first_word(heap, chunk));
        if (kind && kind->on_trial && (kind->held++, leaks(kind)))
            bit_set(residue->picked, at);
    }
    free(sizes.entries);
    for (uint64_t at = 0; (at = next_of(heap, residue->picked, at)) != NONE; at++) {
        struct chunk chunk = chunk_at(heap, at);
        struct kind *kind = kind_of(heap, chunk, first_word(heap, chunk));
        if (leaks(kind)) {
            kind->doubted = true;
            bit_set(residue->doubted, at);
        } else {
            bit_clear(residue->picked, at);
        }
    }
}

// A block that has not been cleared since it was reopened may have been the only holder of others.
static void pick_dependents(struct heap *heap)
{
    struct residue *residue = &heap->residue;
    struct span spans[3];
    for (uint64_t at = 0; (at = next_of(heap, residue->reopened, at)) != NONE; at++) {
        int count = bit(heap->suspect, at) ? block_spans(heap, chunk_at(heap, at), spans) : 0;
        for (struct span *span = spans; span < spans + count; span++)
            while (reader_next(&heap->reader, span))
                for (uint64_t i = 0; i < span->count; i++) {
                    uint64_t start = block_of(heap, span->words[i]);
                    if (start != NONE && !bit(heap->suspect, start) && !bit(residue->reopened, start))
                        bit_set(residue->picked, start);
                }
    }
}

uint64_t heap_doubt(struct heap *heap)
{
    struct residue *residue = &heap->residue;
    uint64_t suspects = heap->suspects;
    find_kinds(heap);
    if (!residue->kind_numbers.count)
        return false;
    if (!residue->picked) {
        residue->picked = checked(heap, bits_new(heap->granules));
        residue->reopened = checked(heap, bits_new(heap->granules));
        residue->doubted = checked(heap, bits_new(heap->granules));
    }
    if (heap->reader.failure)
        return false;
    bits_fill(residue->picked, 0, heap->granules, false);
    count_lost(heap);
    pick_alike(heap);
    pick_dependents(heap);
    for (uint64_t at = 0; (at = next_of(heap, residue->picked, at)) != NONE; at++) {
        struct chunk chunk = chunk_at(heap, at);
        if (uncount_held(heap, chunk)) {
            bit_set(residue->reopened, at);
            bits_fill(heap->suspect, at, end_granule(chunk), true);
            heap->suspects++;
        }
    }
    if (heap->suspects == suspects)
        return false;
    heap->stale_known = false;
    return true;
}

static bool is_header(uint64_t word)
{
    return !(word & (8 | IS_MMAPPED)) && word >= SMALLEST_CHUNK && word < LARGEST_GHOST;
}

// Whether two headers of former chunks, one leading to the other, survive near this place in the holder.
static bool near_ghosts(struct heap *heap, struct chunk holder, uint64_t location)
{
    uint64_t words[2 * GHOST_WINDOW / 8], end = holder.address + holder.size + HEADER;
    uint64_t from = MAX(holder.address + HEADER, location / GRANULE * GRANULE - GHOST_WINDOW);
    ssize_t got = pread(heap->reader.memory, words, MIN(sizeof words, end - from), from);
    for (ssize_t i = 1; i < got / 8; i += 2) {
        ssize_t next = i + (words[i] & ~SIZE_FLAGS) / 8;
        bool after_free = words[i - 1] && words[i - 1] % GRANULE == 0 && words[i - 1] != words[i];
        if (is_header(words[i]) && (words[i] & PREV_INUSE || after_free) && next < got / 8 && is_header(words[next]))
            return true;
    }
    return false;
}

// Looks at the same place in other blocks of the holder's type and size. A real field holds pointers like
// this one there, or null. Text, numbers and pointers that lead nowhere in particular speak against it.
static enum field judge_field(struct heap *heap, const uint64_t *others, uint64_t count, uint64_t place,
                              uint64_t pointer, struct chunk target)
{
    uint64_t offset = pointer - target.address - HEADER, alike = 1, unlike = 0, words[2 * SAMPLES];
    for (uint64_t i = 0; i < count; i++) {
        uint64_t word = words[i] = reader_fresh_word(&heap->reader, others[i] + place), first = 0;
        uint64_t start = block_of(heap, word);
        while (words[first] != word)
            first++;
        if (!word || word == pointer)
            continue;
        if (start == NONE) {
            unlike++;
            continue;
        }
        struct chunk chunk = chunk_at(heap, start);
        uint64_t block = chunk.address + HEADER;
        if (word - block == offset && chunk.size + GRANULE - target.size <= 2 * GRANULE)
            alike += first == i;
        else
            unlike += offset || (word != block && block != others[i]);
    }
    reader_spend(&heap->reader, count);
    return unlike > 2 * alike ? ACCIDENTAL : CUSTOMARY;
}

static bool is_accidental(struct heap *heap, uint64_t location, uint64_t pointer, struct chunk target)
{
    struct residue *residue = &heap->residue;
    uint64_t tag = tag_of(heap, residue->holder, reader_fresh_word(&heap->reader, residue->holder.address + HEADER));
    uint64_t others[2 * SAMPLES], count = sample_like(heap, tag, residue->holder, others);
    uint64_t place = location - residue->holder.address - HEADER, offset = pointer - target.address - HEADER;
    if (count < 3)
        return false;
    uint64_t key = key_of(key_of(key_of(tag, residue->holder.size), place), key_of(target.size, offset));
    if (residue->fields.count >= MOST_FIELDS)
        return table_get(&residue->fields, key) == ACCIDENTAL;
    uint64_t *field = checked(heap, table_put(&residue->fields, key));
    if (field && *field == UNTRIED)
        *field = judge_field(heap, others, count, place, pointer, target);
    return field && *field == ACCIDENTAL;
}

// False if the pointer must be believed after all, as there is no room to note it.
static bool note_disbelief(struct heap *heap, struct chunk target, uint64_t offset)
{
    struct residue *residue = &heap->residue;
    struct kind *kind = kind_of(heap, target, reader_fresh_word(&heap->reader, target.address + HEADER));
    if (!kind || residue->offsets.count >= MOST_FIELDS)
        return false;
    if (offset == target.size - HEADER) // a link to the next chunk, from when that was free
        return true;
    uint64_t *copies = checked(heap, table_put(&residue->offsets, target.address + HEADER + offset));
    if (!copies || ++*copies > 1)
        return true;
    // What lost blocks inherit from each other is counted apart: together the two would look like a habit.
    bool inherited = !offset && is_doubted(heap, first_granule(residue->holder));
    uint64_t key = key_of(key_of(kind - residue->kinds, offset), inherited);
    uint64_t *count = checked(heap, table_put(&residue->offsets, key));
    if (count && ++*count > kind->most_at_one_offset)
        kind->most_at_one_offset = *count;
    return true;
}

// Called in the middle of a span, so it reads past the cache.
bool is_residue(struct heap *heap, uint64_t start, uint64_t pointer, uint64_t location)
{
    struct residue *residue = &heap->residue;
    struct chunk target = chunk_at(heap, start), holder = residue->holder;
    uint64_t offset = pointer - target.address - HEADER;
    if (!holder.region)
        return false;
    bool among_ghosts = offset && near_ghosts(heap, holder, location);
    if (!among_ghosts && !is_accidental(heap, location, pointer, target))
        return false;
    if (heap->stale_known || !bit(residue->picked, start)) // only its first pass counts
        return true;
    residue->certain += among_ghosts;
    return note_disbelief(heap, target, offset);
}

// Old pointers land anywhere, but a program's own land at one offset: mostly the start. So the doubt stands
// only if such pointers are few, beside the blocks of the kind and beside the pointers that lie among ghosts.
static bool by_chance(const struct heap *heap, const struct kind *kind)
{
    return heap->residue.certain && CHANCE_SHARE * kind->most_at_one_offset <= kind->lost + kind->held &&
           kind->most_at_one_offset <= heap->residue.certain;
}

// Says whether it cleared any.
static bool clear_unfounded(struct heap *heap)
{
    uint64_t suspects = heap->suspects;
    count_lost(heap);
    for (uint64_t at = 0; (at = next_of(heap, heap->residue.doubted, at)) != NONE; at++) {
        struct chunk chunk = chunk_at(heap, at);
        struct kind *kind = bit(heap->suspect, at) ? kind_of(heap, chunk, first_word(heap, chunk)) : NULL;
        if (!leaks(kind) || !by_chance(heap, kind))
            rescue(heap, chunk.region, chunk.address, chunk.address + 1);
    }
    flood(heap, LIVE);
    return heap->suspects < suspects;
}

// What one kind's blocks hold may have been the evidence against another kind.
void heap_settle_doubts(struct heap *heap)
{
    while (heap->residue.doubted && clear_unfounded(heap))
        continue;
}
