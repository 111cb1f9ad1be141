/* Decides which calls are recorded, and with what weight. Threads that share a bucket can race here;
 * that costs a little accuracy and nothing else. */
#pragma once

#include "state.h"

#define SKIP (-1)
#define LARGE_BLOCK 65536
#define DEBT_PER_HALVING 16
#define FAVOURED_HALVINGS 4

/* The caller, the depth of the stack and the size class stand in for the call stack. */
INLINE u32 bucket_of(u64 caller, u64 size)
{
    u64 stack, size_class = size | 1;
    __asm__("mov %%rsp, %0" : "=r"(stack));
    __asm__("rep bsr %0, %0" : "+r"(size_class) : : "cc"); /* lzcnt where there is one: either will do */
    return (caller + ((stack * 8 + size_class) << 24)) * GOLDEN >> (64 - BUCKET_BITS);
}

INLINE bool count_call(u32 bucket)
{
    struct counter *counter = &state->counters[bucket];
    return (s32)(++counter->calls - counter->due) >= 0;
}

INLINE u32 random_bits(u32 count)
{
    u64 mixed = state->random += GOLDEN;
    mixed = (mixed ^ mixed >> 32) * GOLDEN;
    mixed = (mixed ^ mixed >> 29) * GOLDEN;
    return (mixed >> 32) & ((1u << count) - 1);
}

/* A bucket that is hotter than leaktop expected thins itself, and never stops doing so if leaktop is gone. */
static void plan_run(u32 bucket, u32 first_call)
{
    struct plan *plan = &state->plans[bucket];
    u32 wish = ONCE(state->wishes[bucket]) & ~WISH_FAVOURED, shift = plan->shift;
    s32 credit = ONCE(state->control.credit);
    u8 epoch = ONCE(state->control.epoch);
    if (plan->epoch != epoch || shift < wish) {
        plan->epoch = epoch;
        plan->burst = 0;
        shift = wish;
    } else if (++plan->burst > credit / 8 || plan->burst == 255) {
        plan->burst = 0;
        shift++;
    }
    plan->shift = shift = shift < MAX_SHIFT ? shift : MAX_SHIFT;
    plan->run_end = first_call + (1u << shift);
    state->counters[bucket].due = plan->pick = first_call + random_bits(shift);
}

/* The gate's own cap on its total rate: further halvings, once the credit is spent. */
INLINE int halvings_for_debt(bool favoured)
{
    s32 credit = ONCE(state->control.credit);
    int halvings = credit > 0 ? 0 : 1 - credit / DEBT_PER_HALVING - (favoured ? FAVOURED_HALVINGS : 0);
    return halvings < 0 ? 0 : halvings < MAX_SHIFT ? halvings : MAX_SHIFT;
}

/* For a call already counted: log2 of its weight, or SKIP. */
static int choose(u32 bucket, u64 size)
{
    struct plan *plan = &state->plans[bucket];
    u32 call = state->counters[bucket].calls;
    if ((s32)(call - state->counters[bucket].due) < 0)
        return SKIP;
    plan->size_class = 63 - __builtin_clzll(size | 1);
    if (call != plan->pick) /* a new bucket, or leaktop has asked for a new plan */
        plan_run(bucket, call);
    if (call != plan->pick)
        return SKIP;
    int shift = plan->shift;
    plan_run(bucket, plan->run_end);

    int halvings = halvings_for_debt(size >= LARGE_BLOCK || state->wishes[bucket] & WISH_FAVOURED);
    return random_bits(halvings) ? SKIP : shift + halvings;
}

INLINE void spend_credit(u32 bucket)
{
    __atomic_fetch_sub(&state->control.credit, 1, __ATOMIC_RELAXED);
    state->plans[bucket].recorded++;
}
