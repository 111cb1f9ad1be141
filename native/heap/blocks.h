// Finds the block at an address, whichever allocator made it.
//
// No list of blocks is kept, as it would take more memory than small blocks do. The areas are cut into granules
// and laid end to end, and a bitmap has a bit for each granule at which a piece starts. Counting those bits
// gives every piece a number, in the order of the addresses. All else that a scan knows of a piece is in
// bitmaps and arrays that go by that number.
#pragma once

#include "allocator.h"

struct block {
    uint64_t number;
    uint64_t address, size;
};

// 64 granules, with the count of the pieces that start before them.
struct __attribute__((packed, aligned(4))) line {
    uint64_t starts;
    uint32_t before;
};

struct blocks {
    struct work *work;
    const struct area *areas; // sorted; they must outlive the scan
    uint64_t area_count;
    uint64_t *first_granules; // by area, and one more; each is the first of a line
    uint64_t low, high;       // of all areas and their reach
    uint64_t recent;          // the area that was last looked up

    struct line *lines;
    uint32_t *line_of_pieces; // of every 64th piece, and one more
    uint64_t count;           // of pieces
    uint64_t *used, *free;    // by piece
    uint64_t last_granule;    // at which the last piece so far starts
};

// Returns the most pieces that the areas can have.
uint64_t blocks_init(struct blocks *blocks, struct work *work, const struct area *areas, uint64_t count);
// Areas come in order, and so do their pieces. A piece replaces those that start at or after it.
// Returns its number.
uint64_t blocks_add(struct blocks *blocks, const struct area *area, uint64_t start, enum use use);
// After the last piece. Only then can blocks be looked up.
void blocks_finish(struct blocks *blocks);

uint64_t blocks_granule_of(const struct blocks *blocks, uint64_t number);
struct block blocks_get(struct blocks *blocks, uint64_t number);

// The area that the address lies in, or could come to lie in as the area grows. NULL if there is none.
static inline const struct area *blocks_area_at(struct blocks *blocks, uint64_t address)
{
    if (address - blocks->low >= blocks->high - blocks->low)
        return NULL;
    const struct area *area = &blocks->areas[blocks->recent];
    if (address - area->start < area->reach - area->start)
        return area;
    uint64_t index = search_starts(blocks->areas, blocks->area_count, sizeof *area, address);
    return address < blocks->areas[index].reach ? &blocks->areas[blocks->recent = index] : NULL;
}

static inline uint64_t blocks_granule_at(const struct blocks *blocks, const struct area *area, uint64_t address)
{
    return blocks->first_granules[area - blocks->areas] + ((address - area->start) >> area->granule_bits);
}

static inline uint64_t starts_up_to(const struct line *line, uint64_t granule)
{
    return line->starts & UINT64_MAX >> (63 - granule % 64);
}

static inline uint64_t blocks_number_in(const struct blocks *blocks, const struct area *area, uint64_t address)
{
    uint64_t granule = blocks_granule_at(blocks, area, address);
    const struct line *line = &blocks->lines[granule / 64];
    return line->before + __builtin_popcountll(starts_up_to(line, granule)) - 1;
}

// The number of the piece that an address lies in, or NONE. A pointer just past a block's end still lies in
// its piece if the allocator has overhead there.
static inline uint64_t blocks_number_at(struct blocks *blocks, uint64_t address)
{
    const struct area *area = blocks_area_at(blocks, address);
    return area && address < area->end ? blocks_number_in(blocks, area, address) : NONE;
}

// As `blocks_get`, but quicker where an address within the piece is at hand.
struct block blocks_around(struct blocks *blocks, uint64_t number, uint64_t address);

// An allocator that has headers between its blocks links its free pieces by those. A header begins in the last
// word of the block before it, so the links look like pointers into that block.
static inline bool is_allocators_link(struct blocks *blocks, struct block target, uint64_t pointer)
{
    return pointer + 8 == target.address + target.size && blocks_area_at(blocks, pointer)->overhead;
}

// Visits every piece, in order. It is inline so that the visitor can be too.
__attribute__((always_inline)) static inline void
blocks_visit_all(struct blocks *blocks, void (*visit)(void *context, struct block piece), void *context)
{
    uint64_t number = 0;
    for (uint64_t i = 0; i < blocks->area_count; i++) {
        const struct area *area = &blocks->areas[i];
        uint64_t first = blocks->first_granules[i], start = area->start;
        for (uint64_t index = first / 64; index < blocks->first_granules[i + 1] / 64; index++) {
            // The area's first piece starts at its first granule, and each later start ends the piece before.
            for (uint64_t starts = blocks->lines[index].starts ^ (index == first / 64); starts; starts &= starts - 1) {
                uint64_t end = area->start + ((64 * index + __builtin_ctzll(starts) - first) << area->granule_bits);
                visit(context, (struct block){number++, start, end - start - area->overhead});
                start = end;
            }
            if (index % 64 == 0)
                work_spend(blocks->work, 8);
        }
        visit(context, (struct block){number++, start, area->end - start - MIN(area->overhead, area->end - start)});
    }
}
