/* Decides which calls are recorded, and with what weight. Threads that share a bucket can race here;
 * that costs a little accuracy and nothing else.
 *
 * A bucket's calls are cut into runs of 2^shift, and one call of each run is picked at random. It stands for the whole
 * run. leaktop writes the shift that it wishes for each bucket. Between its visits the gate protects the target by
 * itself: a bucket that begins many runs lengthens them, and once the credit is spent, picks are dropped at random and
 * the others weigh more. */
#pragma once

#include "address_set.h"

#define SKIP (-1)
#define SCOUT (-2)
#define SCOUT_EPOCHS 2        /* a scout that outlives so many of leaktop's visits has survived */
#define BURSTS_IN_CREDIT 8    /* a bucket may begin runs for one part in so many of the credit, before it lengthens them */
#define FAVOURED_BURST 32     /* and a favoured one so many, however little credit is left */
#define LONGEST_BURST 255     /* it is counted in a byte */
#define FAVOURED_HALVINGS 8   /* that a favoured bucket is spared in a debt */
#define FAVOURED_SIZE_CLASS 7 /* each doubling from here is spared one halving */
#define LARGE_SIZE_CLASS 15   /* 32 KiB. Such calls are dear anyway, and one missed block is many bytes. */
#define LARGE_HALVINGS 16
#define UNPLANNED_SCOUT_BITS 2 /* in place of SCOUT_BITS, for a bucket that is much hotter than leaktop expected */

/* The caller, the depth of the stack and the size class stand in for the call stack. Each run hashes them
 * differently, so that two sites that collide in one are apart in the next. */
INLINE u64 bucket_of(u64 caller, u64 size, u64 multiplier)
{
    u64 place = size;
    /* rep bsr is lzcnt where there is one: either will do. The class fits in the bits that rsp leaves free. */
    __asm__("rep bsr %0, %0; add %%rsp, %0" : "+r"(place) : : "cc");
    u64 hash = (caller + (place << 24)) * multiplier;
    if (unlikely(size >= 1 << LARGE_SIZE_CLASS))
        return (1 << BUCKET_BITS) + (hash >> (64 - LARGE_BUCKET_BITS));
    return hash >> (64 - BUCKET_BITS);
}

INLINE bool has_reached(u32 call, u32 mark) { return (s32)(call - mark) >= 0; }

INLINE bool count_call(u64 bucket)
{
    struct counter *counter = &tables->counters[bucket];
    return has_reached(++counter->calls, counter->due);
}

/* For a call that leaves no block of its own. Counted, it would pass for one that the sampling has missed. */
INLINE void take_back_call(u64 bucket) { tables->counters[bucket].calls--; }

INLINE int clamp(int value, int most) { return value < 0 ? 0 : value < most ? value : most; }

INLINE u32 random_bits(u32 count)
{
    u64 mixed = state->random += GOLDEN;
    mixed = (mixed ^ mixed >> 32) * GOLDEN;
    mixed = (mixed ^ mixed >> 29) * GOLDEN;
    return (mixed >> 32) & ((1u << count) - 1);
}

/* A bucket that is hotter than leaktop expected thins itself, and never stops doing so if leaktop is gone. */
INLINE void plan_run(struct plan *plan, u32 first_call, u32 wish, u8 epoch)
{
    int shift = plan->shift, burst = ONCE(state->control.credit) / BURSTS_IN_CREDIT;
    if (wish & WISH_FAVOURED && burst < FAVOURED_BURST)
        burst = FAVOURED_BURST;
    if (plan->epoch != epoch || shift < (int)(wish & WISH_SHIFT)) {
        plan->epoch = epoch;
        plan->burst = 0;
        shift = wish & WISH_SHIFT;
    } else if (++plan->burst > burst || plan->burst == LONGEST_BURST) {
        plan->burst = 0;
        shift++;
    }
    plan->shift = shift = clamp(shift, MAX_SHIFT);
    plan->run_end = first_call + (1u << shift);
    plan->pick = first_call + random_bits(shift);
}

/* The gate's own cap on its total rate: further halvings, once the credit is spent. */
INLINE int halvings_for_debt(int size_class, u32 wish)
{
    s32 credit = ONCE(state->control.credit);
    if (credit > 0)
        return 0;
    int spared = size_class >= LARGE_SIZE_CLASS ? LARGE_HALVINGS
                 : wish & WISH_FAVOURED         ? FAVOURED_HALVINGS
                                                : clamp(size_class - FAVOURED_SIZE_CLASS, FAVOURED_HALVINGS);
    u32 steps = -(u32)credit / (ONCE(state->control.debt_step) | 1);
    return clamp(1 + steps - spared, MAX_SHIFT);
}

/* A run that began before its bucket was known for churn would cost a sample, and a daemon has thousands. */
INLINE int halvings_for_churn(const struct plan *plan, u32 wish)
{
    return wish & WISH_HOLDER ? 0 : clamp((int)(wish & WISH_SHIFT) - plan->shift, MAX_SHIFT);
}

/* A scout is a block that only the gate follows, at a small fraction of a sample's cost. It tells leaktop in which
 * buckets blocks survive. A bucket has one at a time, and keeps it until it is freed or has grown old. */
INLINE void scout(u32 bucket, u64 address)
{
    struct plan *plan = &tables->plans[bucket];
    struct place place = as_scout(place_of(address));
    plan->scout_low = place.low;
    plan->scout_tag = insert(place) ? place.tag : 0;
    plan->scout_epoch = ONCE(state->control.epoch);
    plan->scouts++;
}

INLINE bool make_room_for_scout(struct plan *plan, u8 epoch)
{
    struct place old = {plan->scout_low % SET_LINES, plan->scout_tag};
    if (is_scout(old) && contains(old)) {
        if ((u8)(epoch - plan->scout_epoch) < SCOUT_EPOCHS)
            return false;
        erase(old);
        plan->scouts_survived++;
    }
    return true;
}

/* Neither is likely to be cached. They can arrive while the allocator works. */
INLINE void prefetch_plan(u32 bucket)
{
    __builtin_prefetch(&tables->plans[bucket]);
    __builtin_prefetch(&tables->wishes[bucket]);
}

/* For a call already counted: log2 of its weight, SCOUT or SKIP. */
static int choose(u32 bucket, u64 size)
{
    struct plan *plan = &tables->plans[bucket];
    struct counter *counter = &tables->counters[bucket];
    u32 call = counter->calls;
    if (!has_reached(call, counter->due))
        return SKIP;
    u32 wish = ONCE(tables->wishes[bucket]);
    u8 epoch = ONCE(state->control.epoch);
    state->visits++;
    int size_class = 63 - __builtin_clzll(size | 1);
    if (size_class > plan->size_class) /* buckets collide */
        plan->size_class = size_class;
    if (has_reached(call, plan->run_end) || (wish & WISH_REPLAN && plan->epoch != epoch))
        plan_run(plan, call, wish, epoch);

    int shift = SKIP;
    if (has_reached(call, plan->pick)) {
        int halvings = clamp(halvings_for_debt(size_class, wish) + halvings_for_churn(plan, wish), MAX_SHIFT);
        plan->pick = plan->run_end;
        if (!random_bits(halvings))
            shift = plan->shift + halvings;
    }
    u32 due = plan->pick;
    int scout_shift = wish >> WISH_SCOUT_SHIFT_AT;
    if (scout_shift < MAX_SHIFT) {
        int least = plan->shift - (plan->shift > (wish & WISH_SHIFT) + 1 ? UNPLANNED_SCOUT_BITS : SCOUT_BITS);
        u32 next_scout = call + 1 + random_bits(1 + (scout_shift > least ? scout_shift : least));
        due = has_reached(next_scout, due) ? due : next_scout;
        if (shift == SKIP && make_room_for_scout(plan, epoch))
            shift = SCOUT;
    }
    counter->due = due;
    return shift;
}

INLINE void spend_credit(u32 bucket)
{
    __atomic_fetch_sub(&state->control.credit, 1, __ATOMIC_RELAXED);
    tables->plans[bucket].recorded++;
}
