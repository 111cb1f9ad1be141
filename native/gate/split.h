/* Splits buckets for a moment, so that a leak behind a wrapper gets a bucket of its own.
 *
 * A bucket knows only the allocator's caller. If that is a wrapper such as xmalloc, a rare leak shares its bucket with
 * all the wrapper's churn, and no sample catches it. So leaktop may order that for some calls of some sizes, the bucket
 * also depends on the next return addresses. The gate cannot unwind: it takes the next words on the stack that point
 * into code. A stale one only splits the bucket further. Each new part records its first calls, as any new bucket does. */
#pragma once

#include "sampler.h"

#define SPLIT_CALLERS 2
#define SPLIT_WORDS 32 /* a wrapper's frame is small */
#define PAGE_BYTES 4096

INLINE bool points_into_code(u64 word)
{
    bool found = false;
    for (int i = 0; i < SPLIT_RANGES; i++)
        found |= word - state->split.code[i].start < state->split.code[i].size;
    return found;
}

/* Takes a call that was counted in `bucket`, and gives the bucket in which it now is counted. */
static u32 split(u32 bucket, u64 size, const u64 *frame)
{
    if (ONCE(state->split.calls_left) <= 0 || !(state->split.size_classes >> (63 - __builtin_clzll(size | 1)) & 1))
        return bucket;
    state->split.calls_left--;
    /* The bucket's own run waits meanwhile, so its weights stay true. Its next call comes here too. */
    struct counter *counter = &tables->counters[bucket];
    counter->due = counter->calls--;

    u64 hash = (bucket + 1) * GOLDEN;
    /* The words past the allocator's own return address, as far as its page goes: the stack may end there. */
    u64 page_end = ((u64)&frame[1] | (PAGE_BYTES - 1)) + 1;
    const u64 *word = &frame[2], *end = word + SPLIT_WORDS;
    for (int callers = 0; word < end && (u64)(word + 1) <= page_end && callers < SPLIT_CALLERS; word++) {
        if (points_into_code(*word)) {
            hash = (hash ^ *word) * GOLDEN;
            callers++;
        }
    }
    u32 part = hash >> (64 - BUCKET_BITS);
    count_call(part);
    return part;
}
