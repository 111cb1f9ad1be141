#include "suspects.h"

void suspects_init(struct suspects *suspects, struct owners *owners)
{
    struct work *work = owners->picture->memory->work;
    uint64_t count = owners->picture->blocks.count;
    *suspects =
        (struct suspects){owners, bits_new(work, count), bits_new(work, count), bits_new(work, count), {{0}, 0, 0}, 0};
    queue_init(&suspects->pending, work, count);
}

static void reach(struct suspects *suspects, uint64_t number)
{
    if (number == NONE || !is_suspect(suspects, number))
        return;
    bit_set(suspects->reached, number);
    if (!bit(suspects->owners->picture->leaves, number))
        queue_push(&suspects->pending, number);
}

void suspects_note_alive(struct suspects *suspects, uint64_t number)
{
    if (!bit(suspects->owners->unowned, number))
        return;
    suspects->acquitted += is_suspect(suspects, number);
    bit_set(suspects->alive, number);
    reach(suspects, number);
}

void suspects_note_pointer(struct suspects *suspects, uint64_t pointer, bool is_recent)
{
    struct owners *owners = suspects->owners;
    struct blocks *blocks = &owners->picture->blocks;
    uint64_t number = blocks_number_at(blocks, pointer);
    if (number == NONE || !bit(owners->unowned, number))
        return;
    struct object target = owners_object(owners, blocks_around(blocks, number, pointer));
    uint64_t offset = offset_in(owners->fields, &target, pointer);
    if (is_recent && (!offset || offset == target.kind->entry_offset)) {
        suspects_note_alive(suspects, number);
    } else {
        bit_set(suspects->glimpsed, number);
        reach(suspects, number);
    }
}

uint64_t suspects_update(struct suspects *suspects)
{
    struct owners *owners = suspects->owners;
    struct picture *picture = owners->picture;
    struct edges edges;
    uint64_t number, left = 0;
    picture->memory->read_ahead = 0;
    while ((number = queue_take(&owners->weakly_reached)) != NONE)
        reach(suspects, number);
    while ((number = queue_take(&suspects->pending)) != NONE) {
        struct object holder = owners_numbered(owners, number);
        for (edges_of_block(&edges, picture, holder.block, holder.type); edges_next(&edges, picture);)
            for (uint64_t i = 0; i < edges.count; i++)
                reach(suspects, blocks_number_at(&picture->blocks, edges.all[i].pointer));
        work_spend_on_block(picture->memory->work, number);
    }
    for (uint64_t i = 0; 64 * i < picture->blocks.count; i++)
        left += __builtin_popcountll(owners->unowned[i] & ~suspects->reached[i]);
    return left;
}
