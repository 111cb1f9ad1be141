#include "blocks.h"

uint64_t blocks_init(struct blocks *blocks, struct work *work, const struct area *areas, uint64_t count)
{
    *blocks = (struct blocks){.work = work, .areas = areas, .area_count = count, .last_granule = NONE};
    blocks->first_granules = work_allocate(work, count + 1, sizeof(uint64_t));
    uint64_t most_pieces = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t granules = ((areas[i].end - 1 - areas[i].start) >> areas[i].granule_bits) + 1;
        blocks->first_granules[i + 1] = blocks->first_granules[i] + (granules + 63) / 64 * 64;
        blocks->low = areas[0].start;
        blocks->high = areas[i].reach;
        most_pieces += granules;
    }
    blocks->lines = work_allocate(work, blocks->first_granules[count] / 64 + 1, sizeof(struct line));
    blocks->used = bits_new(work, most_pieces);
    blocks->free = bits_new(work, most_pieces);
    return most_pieces;
}

static void remove_from(struct blocks *blocks, uint64_t granule)
{
    for (uint64_t index = granule / 64; index <= blocks->last_granule / 64; index++) {
        uint64_t removed =
            blocks->lines[index].starts & (index == granule / 64 ? UINT64_MAX << granule % 64 : UINT64_MAX);
        blocks->lines[index].starts ^= removed;
        for (int count = __builtin_popcountll(removed); count; count--)
            bit_clear(blocks->used, --blocks->count);
    }
}

uint64_t blocks_add(struct blocks *blocks, const struct area *area, uint64_t start, enum use use)
{
    uint64_t granule = blocks_granule_at(blocks, area, start);
    if (blocks->last_granule != NONE && granule <= blocks->last_granule)
        remove_from(blocks, granule);
    if (blocks->count == UINT32_MAX) // `before` could not count them
        work_fail(blocks->work, OUT_OF_MEMORY);
    blocks->lines[granule / 64].starts |= 1ull << granule % 64;
    blocks->last_granule = granule;
    bit_put(blocks->used, blocks->count, use == PIECE_BLOCK);
    bit_put(blocks->free, blocks->count, use == PIECE_FREE);
    return blocks->count++;
}

void blocks_finish(struct blocks *blocks)
{
    uint64_t line_count = blocks->first_granules[blocks->area_count] / 64, before = 0, noted = 0;
    blocks->line_of_pieces = work_allocate(blocks->work, blocks->count / 64 + 2, sizeof(uint32_t));
    for (uint64_t index = 0; index < line_count; index++) {
        blocks->lines[index].before = before;
        before += __builtin_popcountll(blocks->lines[index].starts);
        if (64 * noted < before)
            blocks->line_of_pieces[noted++] = index;
    }
    blocks->lines[line_count].before = before;
    blocks->line_of_pieces[noted] = line_count;
}

// The place of the set bit that has `earlier` set bits below it.
static uint64_t nth_bit(uint64_t bits, uint64_t earlier)
{
#ifdef __BMI2__
    return __builtin_ctzll(__builtin_ia32_pdep_di(1ull << earlier, bits));
#else
    for (; earlier; earlier--)
        bits &= bits - 1;
    return __builtin_ctzll(bits);
#endif
}

uint64_t blocks_granule_of(const struct blocks *blocks, uint64_t number)
{
    uint64_t index = blocks->line_of_pieces[number / 64];
    for (uint64_t count = blocks->line_of_pieces[number / 64 + 1] - index + 1; count > 1; count -= count / 2)
        if (blocks->lines[index + count / 2].before <= number)
            index += count / 2;
    return 64 * index + nth_bit(blocks->lines[index].starts, number - blocks->lines[index].before);
}

static struct block block_from(const struct blocks *blocks, uint64_t area_index, uint64_t number, uint64_t granule)
{
    const struct area *area = &blocks->areas[area_index];
    const struct line *line = &blocks->lines[granule / 64];
    uint64_t later = line->starts >> granule % 64 >> 1, next;
    if (later)
        next = granule + 1 + __builtin_ctzll(later);
    else if (line[1].starts)
        next = granule / 64 * 64 + 64 + __builtin_ctzll(line[1].starts);
    else
        next = number + 1 < blocks->count ? blocks_granule_of(blocks, number + 1) : NONE;
    uint64_t first = blocks->first_granules[area_index];
    uint64_t start = area->start + ((granule - first) << area->granule_bits);
    bool is_last = next >= blocks->first_granules[area_index + 1];
    uint64_t end = is_last ? area->end : area->start + ((next - first) << area->granule_bits);
    return (struct block){number, start, end - start - MIN(area->overhead, end - start)};
}

struct block blocks_get(struct blocks *blocks, uint64_t number)
{
    uint64_t granule = blocks_granule_of(blocks, number), *firsts = blocks->first_granules;
    if (granule < firsts[blocks->recent] || granule >= firsts[blocks->recent + 1])
        blocks->recent = search_starts(firsts, blocks->area_count, sizeof *firsts, granule);
    return block_from(blocks, blocks->recent, number, granule);
}

struct block blocks_around(struct blocks *blocks, uint64_t number, uint64_t address)
{
    const struct area *area = blocks_area_at(blocks, address);
    uint64_t granule = blocks_granule_at(blocks, area, address);
    uint64_t earlier = starts_up_to(&blocks->lines[granule / 64], granule);
    granule = earlier ? granule / 64 * 64 + 63 - __builtin_clzll(earlier) : blocks_granule_of(blocks, number);
    return block_from(blocks, area - blocks->areas, number, granule);
}
