/* The addresses of the recorded blocks and of the scouts: a lock-free set, behind a filter of one bit each. */
#pragma once

#include "state.h"

/* Multiplying by an odd number permutes 47-bit addresses, so a place identifies one exactly. */
struct place {
    u32 low; /* the low part of its bit's number; the high part leads the tag */
    u32 tag;
};

/* The top bits number a block's bit in the filter, and rise by 1.15 for glibc's smallest chunk, of 32 bytes.
 * So neighbours share a cache line, and the filter is as warm as the heap; yet blocks that lie a power of two apart
 * are scattered. */
#define STRETCH ((1ull << (42 - FILTER_BITS)) + (GOLDEN >> (24 + FILTER_BITS)))
INLINE u64 hash_of(u64 address) { return address * ((STRETCH | 1) << 17); }
INLINE u32 bit_of(u64 hash) { return hash >> (64 - FILTER_BITS); }

#define BELOW_BIT (32 - FILTER_BITS + SET_LINE_BITS)
INLINE u32 bit_at(struct place place) { return (place.tag >> BELOW_BIT) * SET_LINES + place.low; }

/* Addresses that share a bit share a line. Each high part permutes the lines in its own way, or blocks of some sizes
 * would crowd a few. It must be a permutation, as only the tag is stored. */
INLINE u32 line_of(struct place place)
{
    u32 key = ((place.tag >> BELOW_BIT) + 1) * GOLDEN >> 32;
    return (place.low ^ place.low >> 7) * (key | 1) % SET_LINES ^ key >> (32 - SET_LINE_BITS);
}

INLINE struct place place_of(u64 address)
{
    u64 hash = hash_of(address);
    u32 bit = bit_of(hash), rest = hash >> 17 & ((1u << BELOW_BIT) - 4);
    return (struct place){bit % SET_LINES, bit / SET_LINES << BELOW_BIT | rest | 1};
}

/* Blocks are aligned, which leaves a tag's low bits free. */
#define SCOUT_MARK 2
INLINE struct place as_scout(struct place place) { return (struct place){place.low, place.tag | SCOUT_MARK}; }
INLINE bool is_scout(struct place place) { return place.tag & SCOUT_MARK; }

INLINE bool is_set(u32 bit) { return ONCE(tables->filter[bit / 32]) >> bit % 32 & 1; }
INLINE void set_bit(u32 bit) { __atomic_fetch_or(&tables->filter[bit / 32], 1u << bit % 32, __ATOMIC_SEQ_CST); }
INLINE void clear_bit(u32 bit) { __atomic_fetch_and(&tables->filter[bit / 32], ~(1u << bit % 32), __ATOMIC_SEQ_CST); }

/* Every free comes here. */
INLINE bool may_be_recorded(u64 address) { return is_set(bit_of(hash_of(address))); }

INLINE bool replace_tag(struct place place, u32 old, u32 new)
{
    u32 *line = tables->set[line_of(place)];
    for (u32 *way = line; way < line + SET_WAYS; way++)
        if (ONCE(*way) == old && __sync_bool_compare_and_swap(way, old, new))
            return true;
    return false;
}

INLINE bool bit_is_needed(struct place place)
{
    for (int way = 0; way < SET_WAYS; way++) {
        u32 tag = ONCE(tables->set[line_of(place)][way]);
        if (tag && tag >> BELOW_BIT == place.tag >> BELOW_BIT)
            return true;
    }
    return false;
}

/* The filter is more likely to be cached than the line, so it is asked first. */
INLINE bool contains(struct place place) { return is_set(bit_at(place)) && replace_tag(place, place.tag, place.tag); }

static bool insert(struct place place)
{
    if (!contains(place) && !replace_tag(place, 0, place.tag))
        return false;
    set_bit(bit_at(place));
    return true;
}

static bool erase(struct place place)
{
    if (!replace_tag(place, place.tag, 0))
        return false;
    if (!bit_is_needed(place)) {
        clear_bit(bit_at(place));
        if (bit_is_needed(place)) /* another thread came in between */
            set_bit(bit_at(place));
    }
    return true;
}

static bool remember(u64 address)
{
    if (insert(place_of(address)))
        return true;
    __atomic_fetch_add(&state->set_overflows, 1, __ATOMIC_RELAXED);
    return false;
}

/* True if the block had been recorded; a scout is just dropped. */
static bool forget(u64 address)
{
    if (!may_be_recorded(address))
        return false;
    erase(as_scout(place_of(address)));
    return erase(place_of(address));
}
