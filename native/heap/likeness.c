#include "likeness.h"

struct census {
    struct kinds *kinds;
    struct picture *picture;
    uint64_t *pointed_to;
    struct table unreferenced, all; // counts, by size, type and beginning
    struct edges edges;
};

static void note_targets(void *context, struct block piece)
{
    struct census *census = context;
    struct picture *picture = census->picture;
    if (!bit(picture->blocks.used, piece.number) || bit(picture->leaves, piece.number))
        return;
    struct edges *edges = &census->edges;
    for (edges_of_block(edges, picture, piece, picture->type_of[piece.number]); edges_next(edges, picture);) {
        for (uint64_t i = 0; i < edges->count; i++) {
            uint64_t number = blocks_number_at(&picture->blocks, edges->all[i].pointer);
            if (number != NONE && number != piece.number)
                bit_set(bit(census->pointed_to, number) ? census->kinds->shared : census->pointed_to, number);
        }
    }
}

static uint64_t key_of_piece(const struct census *census, struct block piece, uint64_t slack)
{
    const struct picture *picture = census->picture;
    return key_of(piece.size - slack, picture->type_of[piece.number] << 8 | picture->beginnings[piece.number]);
}

static void count_unreferenced(struct census *census)
{
    struct picture *picture = census->picture;
    struct blocks *blocks = &picture->blocks;
    for (uint64_t i = 0; 64 * i < blocks->count; i++)
        census->pointed_to[i] ^= blocks->used[i] | census->pointed_to[i];
    FOR_EACH_BIT (number, census->pointed_to, blocks->count)
        ++*table_put(&census->unreferenced, blocks->work, key_of_piece(census, blocks_get(blocks, number), 0));
}

// The key of the unreferenced blocks that this one is like, or 0.
static uint64_t likeness_of(const struct census *census, struct block piece)
{
    for (uint64_t slack = 0; slack <= SLACK && bit(census->picture->blocks.used, piece.number); slack += SLACK)
        if (table_get(&census->unreferenced, key_of_piece(census, piece, slack)) >= FEWEST_LOST)
            return key_of_piece(census, piece, slack);
    return 0;
}

static void count_alike(void *context, struct block piece)
{
    struct census *census = context;
    uint64_t key = likeness_of(census, piece);
    if (key)
        ++*table_put(&census->all, census->picture->blocks.work, key);
}

static void set_apart(void *context, struct block piece)
{
    struct census *census = context;
    uint64_t key = likeness_of(census, piece);
    if (!key || table_get(&census->all, key) > HELD_PER_LOST * table_get(&census->unreferenced, key))
        return;
    bit_set(census->kinds->twins, piece.number);
    kinds_find(census->kinds, census->picture->type_of[piece.number], piece.size)->twin_blocks++;
}

void likeness_find_twins(struct kinds *kinds, struct picture *picture)
{
    struct work *work = picture->blocks.work;
    struct census census = {.kinds = kinds, .picture = picture, .pointed_to = bits_new(work, picture->blocks.count)};
    blocks_visit_all(&picture->blocks, note_targets, &census);
    count_unreferenced(&census);
    blocks_visit_all(&picture->blocks, count_alike, &census);
    blocks_visit_all(&picture->blocks, set_apart, &census);
    work_release(work, census.pointed_to);
    work_release(work, census.unreferenced.entries);
    work_release(work, census.all.entries);
}
