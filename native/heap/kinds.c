#include "kinds.h"

// A field that one block in twenty uses then shows 25 to 50 times.
enum { MOST_SAMPLES = 1024 };

static struct kind *add_kind(struct kinds *kinds, struct work *work, uint32_t type, uint64_t size)
{
    kinds->all = work_extend(work, kinds->all, kinds->count, sizeof *kinds->all);
    kinds->all[kinds->count++] = (struct kind){.tally = {.type = type, .size = size}};
    *table_put(&kinds->by_key, work, key_of(type, size)) = kinds->count;
    if (type == UNTYPED && size / 8 < QUICK_SIZES && size % 8 == 0)
        kinds->quick[size / 8] = kinds->count;
    return &kinds->all[kinds->count - 1];
}

// By a hash, since blocks that are made in turns would otherwise fall in step with the sample.
static bool is_picked(const struct kind *kind, uint64_t number)
{
    return !(mix(mix(number)) >> 32 & kind->sample_mask);
}

// When the sample is full, it is halved, and so is the share of blocks that it takes from then on.
static void add_sample(struct kind *kind, struct work *work, uint64_t number)
{
    kind->samples = work_extend(work, kind->samples, kind->sample_count, sizeof *kind->samples);
    kind->samples[kind->sample_count++] = number;
    if (kind->sample_count < MOST_SAMPLES)
        return;
    kind->sample_mask = 2 * kind->sample_mask + 1;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < kind->sample_count; i++)
        if (is_picked(kind, kind->samples[i]))
            kind->samples[kept++] = kind->samples[i];
    kind->sample_count = kept;
}

struct counting {
    struct kinds *kinds;
    struct picture *picture;
};

static void count_piece(void *context, struct block piece)
{
    struct kinds *kinds = ((struct counting *)context)->kinds;
    struct picture *picture = ((struct counting *)context)->picture;
    if (!bit(picture->blocks.used, piece.number))
        return;
    uint32_t type = picture->type_of[piece.number];
    struct kind *kind = kinds_find(kinds, type, piece.size) ?: add_kind(kinds, picture->memory->work, type, piece.size);
    kind->tally.blocks++;
    if (is_picked(kind, piece.number))
        add_sample(kind, picture->memory->work, piece.number);
}

void kinds_count(struct kinds *kinds, struct picture *picture)
{
    kinds->twins = bits_new(picture->memory->work, picture->blocks.count);
    kinds->shared = bits_new(picture->memory->work, picture->blocks.count);
    blocks_visit_all(&picture->blocks, count_piece, &(struct counting){kinds, picture});
}
