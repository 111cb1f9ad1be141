/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The outstanding blocks by address, and the totals by stack. Whatever does not fit is counted. */
#pragma once

#include "stack_records.h"

#define UNKNOWN_STACK 0
#define CLAIMS_TRIED 16 /* a claim fails only if another CPU claims in the same instant */
#define MOST_RESIZING 4096 /* threads whose last realloc can still be undone */
#define SPARE_RECORDS 4 /* room in the ring for this stack's two records, and those of one that races with it */
#define NANOSECONDS_A_MILLISECOND 1000000

/* realloc gives up its old block before the call. It is kept here, by thread, to be put back if the call fails. */
struct resizing {
    u64 address;
    struct block block;
};

MAP(tallies, MAP_ARRAY, u32, struct tallies, 1, MAPPABLE);
/* Preallocated: before Linux 6.1, allocating in a probe draws a kernel warning. */
MAP(blocks, MAP_HASH, u64, struct block, 1, 0);
/* A stack's key is the index of its totals. Keys are dense, so that Python reads only the part in use. */
MAP(keys, MAP_HASH, u64, u64, 1, 0); /* by digest */
MAP(last_key, MAP_ARRAY, u32, u64, 1, 0);
MAP(stacks, MAP_ARRAY, u32, struct stack_totals, 1, MAPPABLE);
MAP(resizing, MAP_LRU_HASH, u32, struct resizing, MOST_RESIZING, 0);

/* Several processes' recorders may share `blocks` and `keys`. The lowest bits of a token are its recorder's number
 * among them, and become the top bits of its keys, which no address has. */
#define TENANT_BITS 3
INLINE u64 own_key(u64 word)
{
    struct settings *now = element(&settings, 0);
    return word << TENANT_BITS >> TENANT_BITS | (u64)(now ? now->token : 0) << (64 - TENANT_BITS);
}

/* Older kernels have no fetch-and-add, but a count that has risen by just one was raised by no one else. */
SEPARATE u64 try_next_key(void)
{
    volatile u64 *last = element(&last_key, 0);
    u64 key = last ? *last + 1 : 0;
    if (!last || !element(&stacks, key))
        return UNKNOWN_STACK;
    ADD(*last, 1);
    return *last == key ? key : UNKNOWN_STACK;
}

/* A key that no other stack has, if there is room for its totals and its records. */
SEPARATE u64 claim_key(void)
{
    u64 key = UNKNOWN_STACK;
    if (ring_query(&new_stacks, UNREAD_BYTES) > NEW_STACKS_BYTES - SPARE_RECORDS * sizeof(struct stack_record))
        return key;
#pragma nounroll
    for (int i = 0; i < CLAIMS_TRIED && key == UNKNOWN_STACK; i++)
        key = try_next_key();
    return key;
}

/* The key of the caller's stack. Its frames go to Python the first time that it is seen. */
SEPARATE u64 identify_stack(u64 return_address, u64 sp, u64 bp, u32 shape)
{
    struct settings *now = element(&settings, 0);
    if (!now)
        return UNKNOWN_STACK;
    u32 slot = borrow_walk();
    struct walk *walk = unwind(slot, 0, return_address, sp, bp, shape);
    if (!walk)
        return UNKNOWN_STACK;
    u64 python_frame = digest_python_frames(walk, slot, now);
    walk->digest = own_key(walk->digest);
    u64 *key = map_lookup(&keys, &walk->digest);
    if (!key && (walk->record.key = claim_key()) && send_stack(walk, slot, python_frame)) {
        map_update(&keys, &walk->digest, &walk->record.key, INSERT_ONLY);
        key = map_lookup(&keys, &walk->digest); /* another thread's, if that was quicker */
    }
    give_back(walk);
    return key ? *key : UNKNOWN_STACK;
}

/* A sample of weight w adds w(w-1)size^2 to the variance, which is `bytes * others`. Where that would overflow, it is
 * scaled down and added to a sum of its own. */
INLINE void add_to_flow(struct flow *flow, const struct block *block)
{
    u64 bytes = block->size << block->shift, others = bytes - block->size;
    ADD(flow->blocks, 1ull << block->shift);
    ADD(flow->bytes, bytes);
    if (!others) /* the compiler would turn an addition of nothing into an atomic that old kernels lack */
        return;
    if (bytes >> (VARIANCE_SHIFT - 2))
        ADD(flow->variance_large, (bytes >> VARIANCE_SHIFT / 2) * (others >> VARIANCE_SHIFT / 2));
    else
        ADD(flow->variance_small, bytes * others);
}

INLINE void account(struct tallies *tally, const struct block *block, s64 sign, int missed_free)
{
    struct stack_totals *totals = element(&stacks, block->stack);
    u64 bucket = block->bucket;
    if (!totals)
        return;
    add_to_flow(sign > 0 ? &totals->added : &totals->removed, block);
    ADD(totals->born, sign * (block->born << block->shift));
    ADD(totals->live_samples, sign);
    ADD(tally->live_samples, sign);
    if (sign > 0)
        totals->bucket = bucket;
    if (missed_free) {
        ADD(totals->missed_frees, 1);
        ADD(tally->missed_frees, 1);
    }
    OPAQUE(bucket);
    if (bucket < BUCKETS) {
        ADD(tally->surviving_samples[bucket], sign);
        ADD(tally->surviving_blocks[bucket], sign * (1ull << block->shift));
    }
}

SEPARATE int release_block(u64 address, u32 why)
{
    struct tallies *tally = element(&tallies, 0);
    u64 key = own_key(address);
    struct block *found = map_lookup(&blocks, &key);
    if (!tally || !found)
        return 0;
    struct resizing old = {address, *found};
    if (map_delete(&blocks, &key))
        return 0;
    account(tally, &old.block, -1, why == RELEASE_STALE);
    if (why == RELEASE_RESIZE) {
        u32 thread = process_and_thread();
        map_update(&resizing, &thread, &old, INSERT_OR_REPLACE);
    }
    return 1;
}

/* A block that is still recorded at this address must have been freed unseen. */
INLINE void keep_block(struct tallies *tally, u64 address, const struct block *block)
{
    address = own_key(address);
    int error = map_update(&blocks, &address, block, INSERT_ONLY);
    if (error == -EEXIST) {
        release_block(address, RELEASE_STALE); /* a key is its own key */
        error = map_update(&blocks, &address, block, INSERT_ONLY);
    }
    if (error)
        ADD(tally->blocks_dropped, 1);
    else
        account(tally, block, 1, 0);
}

SEPARATE int undo_resize(u64 address)
{
    u32 thread = process_and_thread();
    struct tallies *tally = element(&tallies, 0);
    struct resizing *old = map_lookup(&resizing, &thread);
    if (tally && old && old->address == address) {
        keep_block(tally, address, &old->block);
        old->address = 0;
    }
    return 0;
}

/* Past half full, the table takes ever fewer samples from the stacks that hold the most. Weights then grow
 * with a stack's total, so its relative error stays put and the table fills only logarithmically.
 * For the gate Python does the same, before the trap. */
SEPARATE int shift_for_crowding(u64 stack)
{
    struct tallies *tally = element(&tallies, 0);
    struct settings *now = element(&settings, 0);
    if (!tally || !now || 2 * tally->live_samples <= now->block_capacity)
        return 0;
    struct stack_totals *totals = element(&stacks, stack);
    if (!totals)
        return 0;
    u64 crowding = (2 * tally->live_samples - now->block_capacity) * CROWDING_STEPS / now->block_capacity;
    u64 weight = (totals->added.blocks - totals->removed.blocks) << (crowding & 63) >> CROWDING_STEPS;
    int shift = 0;
    while (shift < MAX_SHIFT && weight >> (shift + 1))
        shift++;
    return shift;
}

INLINE void record_block(struct tallies *tally, u64 address, struct block *block, u64 began)
{
    if (block->stack == UNKNOWN_STACK)
        ADD(tally->stacks_dropped, 1);
    block->born = began / NANOSECONDS_A_MILLISECOND;
    keep_block(tally, address, block);
}

/* For the tracepoints, which every process passes. */
INLINE int is_target(const struct settings *now)
{
    u32 ids[2];
    return !ids_in_namespace(now->namespace_device, now->namespace_inode, ids, sizeof ids) && ids[1] == now->pid;
}

INLINE int is_wanted(const struct settings *now, u64 size) { return size >= now->smallest && size <= now->largest; }

/* True once in 2^shift times. */
INLINE int is_picked(u32 shift) { return !shift || !(random_word() & ((1u << shift) - 1)); }

INLINE void note_trap(struct tallies *tally, u64 began, u64 ended)
{
    tally->trap_nanoseconds[tally->recording.hits % TRAP_TIMES] = ended - began;
}

/* Charges the target for a hit, and for the time that the program took. */
INLINE int charge(struct tallies *tally, u64 began)
{
    u64 ended = tally->last_return = nanoseconds();
    ADD(tally->recording.hits, 1);
    ADD(tally->probe_nanoseconds, ended - began);
    return 0;
}
