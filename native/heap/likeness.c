#include "likeness.h"

enum { BEGINNINGS = 256 }; // the values of `picture.beginnings`

// The blocks of one kind that begin alike.
struct outline {
    uint32_t unreferenced, all;
};

struct census {
    struct kinds *kinds;
    struct picture *picture;
    uint64_t *unreferenced; // by piece
    struct {
        uint64_t unreferenced;
        struct outline *own, *without_slack; // by beginning; NULL unless that kind has several unreferenced blocks
    } *of_kinds;
};

// Whether the holder has pointed there just before, as the header of a vector or a deque does.
static bool repeats_target(const struct edges *edges, const uint64_t *targets, uint64_t index, struct block holder)
{
    enum { HEADER_POINTERS = 8 }; // in a deque's, after the first
    for (uint64_t i = index - MIN(index, HEADER_POINTERS); i < index; i++)
        if (targets[i] == targets[index] && edges->all[i].location >= holder.address)
            return true;
    return false;
}

// It goes by pages and not by blocks, since most blocks have a pointer or two, or none.
static void note_targets(struct census *census, const struct area *area, uint64_t *pointed_to)
{
    struct picture *picture = census->picture;
    struct blocks *blocks = &picture->blocks;
    struct edges edges, layout;
    uint64_t targets[PAGE_WORDS];
    for (edges_of_range(&edges, area->start, area->end); edges_next(&edges, picture);) {
        // The look-ups of one page do not depend on each other, so the processor waits for them side by side.
        for (uint64_t i = 0; i < edges.count; i++)
            targets[i] = blocks_number_at(blocks, edges.all[i].pointer);
        for (uint64_t i = 0; i < edges.count; i++) {
            uint64_t location = edges.all[i].location, holder = blocks_number_in(blocks, area, location);
            if (targets[i] == NONE || targets[i] == holder || !bit(blocks->used, holder))
                continue;
            if (picture->types.all[picture->type_of[holder]].ignored_words) {
                edges_of_block(&layout, picture, blocks_around(blocks, holder, location), picture->type_of[holder]);
                if (edges_ignore(&layout, location))
                    continue;
            }
            if (!bit(pointed_to, targets[i]))
                bit_set(pointed_to, targets[i]);
            else if (!bit(census->kinds->shared, targets[i]) &&
                     !repeats_target(&edges, targets, i, blocks_around(blocks, holder, location)))
                bit_set(census->kinds->shared, targets[i]);
        }
        work_spend(blocks->work, 1 + edges.count / 64);
    }
}

static uint64_t kind_number(const struct census *census, struct block piece)
{
    return kinds_find(census->kinds, census->picture->type_of[piece.number], piece.size) - census->kinds->all;
}

// Says whether any kind has several.
static bool count_unreferenced(struct census *census)
{
    struct blocks *blocks = &census->picture->blocks;
    struct kinds *kinds = census->kinds;
    bool any = false;
    FOR_EACH_BIT (number, census->unreferenced, blocks->count)
        census->of_kinds[kind_number(census, blocks_get(blocks, number))].unreferenced++;
    for (uint64_t i = 0; i < kinds->count; i++) {
        if (census->of_kinds[i].unreferenced < FEWEST_LOST)
            continue;
        any = true;
        census->of_kinds[i].own = work_allocate(blocks->work, BEGINNINGS, sizeof(struct outline));
        const struct kind *with_slack = kinds_find(kinds, kinds->all[i].tally.type, kinds->all[i].tally.size + SLACK);
        if (with_slack)
            census->of_kinds[with_slack - kinds->all].without_slack = census->of_kinds[i].own;
    }
    FOR_EACH_BIT (number, census->unreferenced, blocks->count) {
        struct outline *outlines = census->of_kinds[kind_number(census, blocks_get(blocks, number))].own;
        if (outlines)
            outlines[census->picture->beginnings[number]].unreferenced++;
    }
    return any;
}

// That of the unreferenced blocks which this one is like, or NULL.
static struct outline *outline_of(const struct census *census, struct block piece)
{
    if (!bit(census->picture->blocks.used, piece.number))
        return NULL;
    uint64_t kind = kind_number(census, piece), beginning = census->picture->beginnings[piece.number];
    struct outline *own = census->of_kinds[kind].own, *without_slack = census->of_kinds[kind].without_slack;
    if (own && own[beginning].unreferenced >= FEWEST_LOST)
        return &own[beginning];
    return without_slack && without_slack[beginning].unreferenced >= FEWEST_LOST ? &without_slack[beginning] : NULL;
}

static void count_alike(void *context, struct block piece)
{
    struct outline *outline = outline_of(context, piece);
    if (outline)
        outline->all++;
}

static bool is_of_twins(const struct outline *outline)
{
    return outline && outline->all && outline->all <= HELD_PER_LOST * (uint64_t)outline->unreferenced;
}

static void set_apart(void *context, struct block piece)
{
    struct census *census = context;
    if (!is_of_twins(outline_of(census, piece)))
        return;
    bit_set(census->kinds->twins, piece.number);
    census->kinds->all[kind_number(census, piece)].twin_blocks++;
}

void likeness_find_twins(struct kinds *kinds, struct picture *picture)
{
    struct blocks *blocks = &picture->blocks;
    struct census census = {.kinds = kinds, .picture = picture};
    census.of_kinds = work_allocate(blocks->work, kinds->count + 1, sizeof *census.of_kinds);
    uint64_t *pointed_to = census.unreferenced = bits_new(blocks->work, blocks->count);
    for (uint64_t i = 0; i < blocks->area_count; i++)
        note_targets(&census, &blocks->areas[i], pointed_to);
    for (uint64_t i = 0; 64 * i < blocks->count; i++)
        census.unreferenced[i] = blocks->used[i] & ~pointed_to[i];
    if (count_unreferenced(&census)) {
        blocks_visit_all(blocks, count_alike, &census);
        blocks_visit_all(blocks, set_apart, &census);
    }
    for (uint64_t i = 0; i < kinds->count; i++)
        work_release(blocks->work, census.of_kinds[i].own);
    work_release(blocks->work, census.of_kinds);
    work_release(blocks->work, census.unreferenced);
}
