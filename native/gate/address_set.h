/* The addresses of the recorded blocks and of the scouts: a lock-free set, behind a filter small enough to stay cached. */
#pragma once

#include "state.h"

/* Multiplying by an odd number permutes 47-bit addresses, so a line and a tag identify one exactly. */
struct place {
    u32 line;
    u32 tag;
};

INLINE u64 hash_of(u64 address) { return address * (GOLDEN << 17); }

INLINE struct place place_of(u64 address)
{
    u64 hash = hash_of(address);
    return (struct place){hash >> (64 - SET_LINE_BITS), ((u32)(hash >> 17) & ~3u) | 1};
}

/* Blocks are aligned, which leaves a tag's low bits free. */
#define SCOUT_MARK 2
INLINE struct place as_scout(struct place place) { return (struct place){place.line, place.tag | SCOUT_MARK}; }
INLINE bool is_scout(struct place place) { return place.tag & SCOUT_MARK; }

INLINE u32 filter_bit(u32 tag) { return tag >> 28; }

/* Every free comes here. Read two lines at a time, the filter is indexed by the hash's top bits as they are. */
INLINE bool may_be_recorded(u64 address)
{
    typedef u32 __attribute__((may_alias)) two_lines;
    u64 hash = hash_of(address);
    return ((two_lines *)state->filter)[hash >> (65 - SET_LINE_BITS)] >> (hash >> (60 - SET_LINE_BITS) & 31) & 1;
}

INLINE bool replace_tag(u32 line, u32 old, u32 new)
{
    for (u32 *way = state->set[line]; way < state->set[line] + SET_WAYS; way++)
        if (ONCE(*way) == old && __sync_bool_compare_and_swap(way, old, new))
            return true;
    return false;
}

INLINE bool bit_is_needed(struct place place)
{
    for (int way = 0; way < SET_WAYS; way++) {
        u32 tag = ONCE(state->set[place.line][way]);
        if (tag && filter_bit(tag) == filter_bit(place.tag))
            return true;
    }
    return false;
}

/* The filter is more likely to be cached than the line, so it is asked first. */
INLINE bool contains(struct place place)
{
    return ONCE(state->filter[place.line]) >> filter_bit(place.tag) & 1 && replace_tag(place.line, place.tag, place.tag);
}

static bool insert(struct place place)
{
    if (!contains(place) && !replace_tag(place.line, 0, place.tag))
        return false;
    __atomic_fetch_or(&state->filter[place.line], 1 << filter_bit(place.tag), __ATOMIC_SEQ_CST);
    return true;
}

static bool erase(struct place place)
{
    if (!replace_tag(place.line, place.tag, 0))
        return false;
    if (!bit_is_needed(place)) {
        u16 bit = 1 << filter_bit(place.tag);
        __atomic_fetch_and(&state->filter[place.line], (u16)~bit, __ATOMIC_SEQ_CST);
        if (bit_is_needed(place)) /* another thread came in between */
            __atomic_fetch_or(&state->filter[place.line], bit, __ATOMIC_SEQ_CST);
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
