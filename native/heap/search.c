#include "search.h"

enum {
    MOST_WIDE_LABELS = 1 << 19,    // a node takes 104 bytes; a large Python service needs about 200,000
    MOST_READINGS_AGAIN = 1 << 18, // each costs a few system calls
    MOST_BROKEN_READINGS = 4,      // each waits half a second for the allocator's layout to mend itself
};

void owners_init(struct owners *owners, struct picture *picture, struct fields *fields, bool wide_labels)
{
    struct work *work = picture->memory->work;
    uint64_t count = picture->blocks.count;
    *owners = (struct owners){.picture = picture, .fields = fields, .narrow_labels = picture->type_of, .round = 1};
    paths_init(&owners->paths, work, picture->types.count, wide_labels ? MOST_WIDE_LABELS : UINT16_MAX);
    if (wide_labels) {
        owners->wide_labels = work_allocate(work, count, sizeof *owners->wide_labels);
        for (uint64_t i = 0; i < count; i++)
            owners->wide_labels[i] = picture->type_of[i];
        work_release(work, picture->type_of);
        owners->narrow_labels = NULL;
    }
    picture->type_of = NULL;
    owners->unowned = bits_new(work, count);
    for (uint64_t i = 0; 64 * i < count; i++)
        owners->unowned_count += __builtin_popcountll(owners->unowned[i] = picture->blocks.used[i]);
    struct queue *queues[] = {&owners->linked, &owners->current, &owners->next, &owners->deferred,
                              &owners->weakly_reached};
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        queue_init(queues[i], work, count);
}

static void label(struct owners *owners, struct block block, uint32_t node)
{
    bit_clear(owners->unowned, block.number);
    owners->unowned_count--;
    if (owners->wide_labels)
        owners->wide_labels[block.number] = node;
    else
        owners->narrow_labels[block.number] = node;
    owners->paths.nodes[node].blocks++;
    owners->paths.nodes[node].bytes += block.size;
}

void owners_give(struct owners *owners, uint64_t number, uint64_t root)
{
    uint32_t node = paths_root(&owners->paths, root, owners_type(owners, number));
    label(owners, blocks_get(&owners->picture->blocks, number), node);
}

uint64_t owners_add_reachable(struct owners *owners, uint64_t *set, struct queue *pending)
{
    struct picture *picture = owners->picture;
    struct edges edges;
    uint64_t bytes = 0;
    for (uint64_t number; (number = queue_take(pending)) != NONE;) {
        struct object holder = owners_numbered(owners, number);
        bytes += holder.block.size;
        work_spend_on_block(picture->memory->work, number);
        if (bit(picture->leaves, number))
            continue;
        for (edges_of_block(&edges, picture, holder.block, holder.type); edges_next(&edges, picture);) {
            for (uint64_t i = 0; i < edges.count; i++) {
                uint64_t target = blocks_number_at(&picture->blocks, edges.all[i].pointer);
                if (target != NONE && bit(owners->unowned, target) && !bit(set, target)) {
                    bit_set(set, target);
                    queue_push(pending, target);
                }
            }
        }
    }
    return bytes;
}

void search_claim_changed(struct owners *owners, const struct object *object, uint32_t node)
{
    struct work *work = owners->picture->memory->work;
    *table_put(&owners->newborn_seen, work, object->block.address) = true;
    owners->newborn = work_extend(work, owners->newborn, owners->newborn_count, sizeof *owners->newborn);
    owners->newborn[owners->newborn_count++] = (struct newborn){*object, node};
    if (object->block.number != NONE) {
        label(owners, object->block, node);
        queue_push(&owners->deferred, object->block.number); // what it held before is no suspect either
    }
}

static void claim(struct owners *owners, const struct object *object, uint32_t node, struct queue *queue)
{
    if (object->block.number == NONE) {
        search_claim_changed(owners, object, node);
        return;
    }
    label(owners, object->block, node);
    if (!bit(owners->picture->leaves, object->block.number))
        queue_push(queue, object->block.number);
}

void search_claim(struct owners *owners, const struct object *object, uint32_t node)
{
    claim(owners, object, node, has_links(object) ? &owners->linked : &owners->next);
}

void search_claim_link(struct owners *owners, const struct object *object, uint32_t node)
{
    claim(owners, object, node, &owners->linked);
}

void search_defer(struct owners *owners, const struct object *holder, uint64_t target, enum grade grade)
{
    bool is_newborn = holder->block.number == NONE; // it is not in the picture, so the search cannot come back to it
    if (!is_newborn)
        queue_push(&owners->deferred, holder->block.number);
    if (grade == GRADE_UNUSUAL || is_newborn)
        queue_push(&owners->weakly_reached, target);
}

bool search_may_read_again(struct owners *owners)
{
    return !owners->picture->memory->source.is_still && owners->readings_again++ < MOST_READINGS_AGAIN;
}

struct probe {
    uint64_t pointer, overhead;
    struct block found;
};

static void keep_if_pointed_to(void *context, uint64_t start, uint64_t end, enum use use)
{
    struct probe *probe = context;
    if (probe->pointer - start < end - start)
        probe->found = (struct block){NONE, start, use == PIECE_BLOCK ? end - start - probe->overhead : 0};
}

// The sweep learns that a piece is free before it reads the piece, which may be in use by then. Its page then shows no
// change. That of its header does, if the allocator has headers.
static bool may_be_new(struct picture *picture, const struct area *area, uint64_t pointer, bool look_closely)
{
    if ((look_closely && area->allocator->leaves_no_trace) || pointers_probe(&picture->pointers, pointer, look_closely))
        return true;
    uint64_t number = blocks_number_at(&picture->blocks, pointer);
    if (number == NONE) // the area has grown, and the page may have been read as a root
        return true;
    if (!area->overhead)
        return false;
    uint64_t header = blocks_around(&picture->blocks, number, pointer).address - area->overhead;
    return pointers_probe(&picture->pointers, header, look_closely);
}

// A list that grows at its head has a new head by the time that the search comes, and so has a vector that has
// just moved. The picture shows free space there, and all behind it would be cut off. So ask the allocator.
bool search_find_newborn(struct owners *owners, uint64_t pointer, bool is_likely_real, struct object *object)
{
    struct picture *picture = owners->picture;
    const struct area *area = blocks_area_at(&picture->blocks, pointer);
    if (picture->memory->source.is_still || !area || owners->newborn_seen.count >= MOST_READINGS_AGAIN ||
        owners->broken_readings >= MOST_BROKEN_READINGS)
        return false;
    bool look_closely = is_likely_real && search_may_read_again(owners);
    if (!may_be_new(picture, area, pointer, look_closely))
        return false;
    struct probe probe = {pointer, area->overhead, {0}};
    struct allocator *allocator = area->allocator;
    if (allocator->catch_up)
        allocator->catch_up(allocator, pointer);
    // A walk along headers may set out from one that is a mere leftover by now. A page's run-up puts it back on track.
    uint64_t from = area->overhead ? MAX(area->start, pointer - PAGE) : pointer;
    bool is_broken = allocator->list(allocator, area, from, pointer + 1, keep_if_pointed_to, &probe);
    owners->broken_readings += is_broken;
    if (is_broken || !probe.found.size || table_get(&owners->newborn_seen, probe.found.address) ||
        (allocator->may_be_cached && allocator->may_be_cached(allocator, probe.found.address, probe.found.size)))
        return false;
    uint32_t type = types_recognise(&picture->types, probe.found.address, probe.found.size);
    *object = (struct object){probe.found, type, kinds_find(owners->fields->kinds, type, probe.found.size)};
    return type != TYPE_DEAD;
}

bool search_find_successor(struct owners *owners, uint64_t pointer, uint64_t number, struct object *object)
{
    struct block old = blocks_around(&owners->picture->blocks, number, pointer);
    struct object found;
    if (!search_find_newborn(owners, pointer, false, &found) || found.block.address != pointer ||
        (old.address == pointer && old.size == found.block.size))
        return false;
    *object = found;
    return true;
}
