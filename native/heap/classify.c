// What a lost block leads to is lost indirectly. A cycle that nothing leads to keeps one direct member.
#include "internal.h"

static void lead(struct heap *heap, uint64_t start)
{
    if (bit(heap->seen, start))
        return;
    heap->leader = start;
    bit_set(heap->seen, start);
    scan_block(heap, chunk_at(heap, start), LOST);
    flood(heap, LOST);
}

// A later leader may have entered an earlier one's cycle at another member. The reverse cannot happen.
static void lead_again_backwards(struct heap *heap)
{
    bits_fill(heap->seen, 0, heap->granules, false);
    for (uint64_t word = heap->granules / 64; word-- && !heap->reader.failure;) {
        for (uint64_t left = heap->suspect[word] & heap->used[word] & ~heap->indirect[word]; left;) {
            int last = 63 - __builtin_clzll(left);
            left ^= 1ull << last;
            lead(heap, 64 * word + last);
        }
    }
}

void heap_classify(struct heap *heap)
{
    release(heap->checksums); // to make room for the cache
    heap->checksums = NULL;
    cache_for_random_reads(heap);
    for (uint64_t at = 0; (at = next_of(heap, heap->suspect, at)) != NONE; at = end_granule(chunk_at(heap, at)))
        lead(heap, at);
    if (heap->met_cycle)
        lead_again_backwards(heap);
    for (uint64_t at = 0; (at = next_of(heap, heap->suspect, at)) != NONE; at = end_granule(chunk_at(heap, at)))
        count_block(heap, chunk_at(heap, at), bit(heap->indirect, at) ? INDIRECT : DIRECT);
    reader_resize(&heap->reader, 0);
}
