#include "owners.h"

#include "arrays.h"
#include "python_fields.h"

enum {
    MOST_WIDE_LABELS = 1 << 19, // a node takes 96 bytes; a large Python service needs about 200,000
    SMALLEST_OWNER = 8192,      // a leaf below this is never an owner of its own, so it needs no path of its own
    MOST_ROOT_NODES = 2048,     // in one stretch of a root. If it has more pointers, it is an array.
    ARRAY_IN_A_BLOCK = 16,      // like pointers in a row. Few structures have so many like members.
    ARRAY_IN_A_ROOT = 64,       // more here, since unrelated variables lie side by side
    // A node that was just taken off a list still points to the rest. It takes more than that to own the list.
    SHORTEST_UPSTREAM = 8,
    MANY_OF_A_TYPE = 256,   // objects. A program has fewer of the classes that it builds itself from.
    FARTHEST_ANCHOR = 32,   // from the pointer into a container to the header that its nodes point back to
    MOST_NEWBORN = 1 << 18, // each costs a few system calls
};

struct newborn {
    struct object object;
    uint32_t node;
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

static bool has_links(const struct object *object) { return object->kind && object->kind->link_words; }

static uint32_t node_of(struct owners *owners, uint64_t number)
{
    return paths_resolve(&owners->paths, owners_label(owners, number));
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

static void claim(struct owners *owners, const struct object *object, uint32_t node)
{
    uint64_t number = object->block.number;
    if (number == NONE) {
        struct work *work = owners->picture->memory->work;
        *table_put(&owners->newborn_seen, work, object->block.address) = true;
        owners->newborn = work_extend(work, owners->newborn, owners->newborn_count, sizeof *owners->newborn);
        owners->newborn[owners->newborn_count++] = (struct newborn){*object, node};
        return;
    }
    label(owners, object->block, node);
    if (!bit(owners->picture->leaves, number))
        queue_push(has_links(object) ? &owners->linked : &owners->next, number);
}

// Whether the block has a pointer into [start, start + size).
static bool points_into(struct owners *owners, struct block block, uint64_t start, uint64_t size)
{
    // The header of a container in a global or on a stack is in no area, so the picture lacks such pointers.
    enum { WORDS_OF_A_NODE = 4 }; // a node's links come first
    for (uint64_t offset = 0; offset < MIN(block.size, 8 * WORDS_OF_A_NODE); offset += 8)
        if (memory_word(owners->picture->memory, block.address + offset) - start < size)
            return true;
    return false;
}

static bool is_anchor(struct owners *owners, struct edge edge, const struct object *target)
{
    return has_links(target) &&
           points_into(owners, target->block, edge.location - FARTHEST_ANCHOR, FARTHEST_ANCHOR + 8);
}

// Notes a step that is not a link.
static void enter(struct owners *owners, uint32_t index, uint64_t holder, struct edge edge, const struct object *target)
{
    struct node *node = &owners->paths.nodes[index];
    if (node->entries++)
        return;
    node->location = edge.location;
    node->holder = holder;
    node->address = target->block.address;
    node->size = target->block.size;
    node->round = owners->round;
    node->is_anchored = !node->depth_in_container && is_anchor(owners, edge, target);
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

// A list that grows at its head has a new head by the time that the search comes, and so has a vector that has
// just moved. The picture shows free space there, and all behind it would be cut off. So ask the allocator.
static bool find_newborn(struct owners *owners, uint64_t pointer, struct object *object)
{
    struct picture *picture = owners->picture;
    const struct area *area = blocks_area_at(&picture->blocks, pointer);
    if (picture->memory->source.is_still || !area || owners->newborn_seen.count >= MOST_NEWBORN ||
        !pointers_probe(&picture->pointers, pointer))
        return false;
    struct probe probe = {pointer, area->overhead, {0}};
    struct allocator *allocator = area->allocator;
    if (allocator->list(allocator, area, pointer, pointer + 1, keep_if_pointed_to, &probe) || !probe.found.size ||
        table_get(&owners->newborn_seen, probe.found.address) ||
        (allocator->may_be_cached && allocator->may_be_cached(allocator, probe.found.address, probe.found.size)))
        return false;
    uint32_t type = types_recognise(&picture->types, probe.found.address, probe.found.size);
    *object = (struct object){probe.found, type, kinds_find(owners->fields->kinds, type, probe.found.size)};
    return true;
}

enum sight { NOTHING, UNOWNED, OWNED };

static enum sight look(struct owners *owners, uint64_t pointer, uint64_t *number)
{
    *number = blocks_number_at(&owners->picture->blocks, pointer);
    if (*number != NONE && bit(owners->unowned, *number))
        return UNOWNED;
    return *number != NONE && bit(owners->picture->blocks.used, *number) ? OWNED : NOTHING;
}

static struct object object_around(struct owners *owners, uint64_t number, uint64_t pointer)
{
    return owners_object(owners, blocks_around(&owners->picture->blocks, number, pointer));
}

// Two searches have met within one linked structure, as those from a list's head and its tail do. They become
// one, under the name of the entry that is most likely the structure's own and not a cursor into it.
static void join(struct owners *owners, const struct holder *holder, const struct object *target)
{
    uint32_t ours = paths_resolve(&owners->paths, holder->node), theirs = node_of(owners, target->block.number);
    const struct node *our = &owners->paths.nodes[ours], *their = &owners->paths.nodes[theirs];
    bool we_lead_there = their->address == target->block.address && their->entries == 1 && !their->is_anchored &&
                         our->blocks >= SHORTEST_UPSTREAM &&
                         !points_into(owners, target->block, holder->object.block.address, holder->object.block.size);
    if (we_lead_there) {
        paths_merge(&owners->paths, theirs, ours);
    } else if (our->round == their->round && our->round == owners->round) {
        bool ours_wins = our->is_anchored != their->is_anchored ? our->is_anchored
                         : our->entries != their->entries       ? our->entries > their->entries
                                                                : ours < theirs;
        paths_merge(&owners->paths, ours_wins ? theirs : ours, ours_wins ? ours : theirs);
    }
}

// Says whether the pointer was a link.
static bool follow_link(struct owners *owners, const struct holder *holder, struct edge edge)
{
    if (!(holder->object.kind->link_words >> (edge.location - holder->object.block.address) / 8 % 64 & 1))
        return false;
    uint64_t number;
    struct object target;
    enum sight sight = look(owners, edge.pointer, &number);
    if (sight == NOTHING && !find_newborn(owners, edge.pointer, &target))
        return true;
    if (sight == OWNED && node_of(owners, number) == paths_resolve(&owners->paths, holder->node))
        return true;
    if (sight != NOTHING)
        target = object_around(owners, number, edge.pointer);
    // A node's string may be of nearly the node's size. A node that has slack still has links of its own.
    bool is_other_leaf = sight != NOTHING && bit(owners->picture->leaves, number) &&
                         target.block.size != holder->object.block.size &&
                         sizes_agree(target.block.size, holder->object.block.size);
    if (is_other_leaf || !fields_is_link(owners->fields, &holder->object, edge, &target))
        return false;
    if (sight == OWNED)
        join(owners, holder, &target);
    else
        claim(owners, &target, paths_resolve(&owners->paths, holder->node));
    return true;
}

static void follow_links(struct owners *owners, uint64_t number)
{
    struct picture *picture = owners->picture;
    struct holder holder = {owners_object(owners, blocks_get(&picture->blocks, number)), owners_label(owners, number)};
    struct edges edges;
    bool has_more = false;
    for (edges_of_block(&edges, picture, holder.object.block, holder.object.type); edges_next(&edges, picture);)
        for (uint64_t i = 0; i < edges.count; i++)
            has_more |= !follow_link(owners, &holder, edges.all[i]);
    if (has_more)
        queue_push(&owners->next, number);
}

// A cursor may have led into a list or a tree before its own header did. The header takes it back.
static bool may_take_back(struct owners *owners, struct edge edge, uint64_t number, struct object *target)
{
    const struct node *their = &owners->paths.nodes[node_of(owners, number)];
    if (their->is_anchored || their->entries != 1 || their->blocks < SHORTEST_UPSTREAM)
        return false;
    *target = object_around(owners, number, edge.pointer);
    return is_anchor(owners, edge, target);
}

static void take_back(struct owners *owners, uint32_t node, uint64_t holder, struct edge edge,
                      const struct object *target)
{
    enter(owners, node, holder, edge, target);
    paths_merge(&owners->paths, node_of(owners, target->block.number), node);
}

// Whether the block is linked to another of its structure. Many a single object merely has the size of a node.
static bool is_linked(struct owners *owners, const struct object *object)
{
    for (uint64_t words = has_links(object) ? object->kind->link_words : 0; words; words &= words - 1) {
        struct edge edge = {object->block.address + 8 * __builtin_ctzll(words), 0};
        uint64_t number;
        if (look(owners, edge.pointer = picture_pointer_at(owners->picture, edge.location), &number) == NOTHING)
            continue;
        struct object next = object_around(owners, number, edge.pointer);
        if (fields_is_link(owners->fields, object, edge, &next))
            return true;
    }
    return false;
}

static enum grade grade_of(struct owners *owners, const struct object *holder, struct edge edge,
                           const struct object *target, enum in_array in_array)
{
    bool is_interior = offset_in(owners->fields, target, edge.pointer);
    if (in_array == HABITUAL_IN_ARRAY)
        return is_interior ? GRADE_REFERRING : GRADE_OWNING;
    if (!fields_is_usual(owners->fields, holder, edge, target)) {
        // The rare structure among the common ones of its size may well be the one that has the large table.
        bool is_to_rare_start =
            !is_interior && !target->kind->twin_blocks && target->kind->tally.blocks < RAREST_WITH_HABITS;
        return is_to_rare_start ? GRADE_REFERRING : GRADE_UNUSUAL;
    }
    // One stale pointer into a list would take all the rest of it, and one to an element of any container may
    // lead on from there to the whole. So where the target is one of many, the field must have shown its habit.
    bool is_one_of_many = target->type != UNTYPED && target->kind->tally.blocks >= MANY_OF_A_TYPE;
    if ((is_one_of_many || has_links(target)) && !fields_is_habit(owners->fields, holder, edge, target) &&
        (is_one_of_many || is_linked(owners, target)))
        return is_anchor(owners, edge, target) ? GRADE_OWNING : GRADE_REFERRING;
    return is_interior ? GRADE_REFERRING : GRADE_OWNING;
}

static void follow_field(struct owners *owners, const struct holder *holder, struct edge edge, enum in_array in_array)
{
    const struct object *object = &holder->object;
    uint64_t number, offset = edge.location - object->block.address;
    struct object target;
    enum sight sight = look(owners, edge.pointer, &number);
    if (sight == OWNED) {
        if (!in_array && owners->paths.nodes[holder->node].blocks == 1 &&
            !owners->paths.nodes[holder->node].depth_in_container && number != object->block.number &&
            may_take_back(owners, edge, number, &target))
            take_back(owners, paths_child(&owners->paths, holder->node, offset, target.type), object->block.address,
                      edge, &target);
        return;
    }
    if (sight == UNOWNED)
        target = object_around(owners, number, edge.pointer);
    else if (!(type_of(owners, object->type)->flags & HAS_EXACT_FIELDS) &&
             !fields_is_pointer(owners->fields, object, edge.location) && owners->paths.nodes[holder->node].blocks > 1)
        return; // most pointers into free space are stale, and are not worth a system call
    else if (!find_newborn(owners, edge.pointer, &target) ||
             (offset_in(owners->fields, &target, edge.pointer) && !has_links(&target)))
        return;

    if (is_before_object(owners, &target, edge.pointer) && !(type_of(owners, object->type)->flags & HAS_EXACT_FIELDS))
        return;
    enum grade grade = GRADE_OWNING;
    if (sight == UNOWNED && !python_grade(owners, holder, edge, &target, &grade))
        grade = MAX(grade, grade_of(owners, object, edge, &target, in_array));
    if (grade > owners->worst_allowed) {
        if (object->block.number != NONE)
            queue_push(&owners->deferred, object->block.number);
        if (grade == GRADE_UNUSUAL || object->block.number == NONE)
            queue_push(&owners->weakly_reached, number);
        return;
    }
    if (grade == GRADE_UNUSUAL && owners->is_stale && owners->is_stale(owners->judge, object, edge, &target))
        return;
    bool is_small_leaf = sight == UNOWNED && bit(owners->picture->leaves, number) && target.block.size < SMALLEST_OWNER;
    uint64_t step = in_array ? STEP_ELEMENT : is_small_leaf && !has_links(&target) ? STEP_LEAF : offset;
    if (type_of(owners, object->type)->flags & IS_OPAQUE)
        step = STEP_DEEPER;
    uint32_t node = paths_child(&owners->paths, holder->node, step, target.type);
    enter(owners, node, object->block.address, edge, &target);
    claim(owners, &target, node);
}

static void find_arrays(struct owners *owners, const struct edges *edges, uint64_t shortest, uint8_t in_array[])
{
    struct likeness all[PAGE_WORDS];
    for (uint64_t i = 0; i < edges->count; i++) {
        uint64_t number;
        all[i] = (struct likeness){.number = NONE};
        if (edges->count >= shortest && look(owners, edges->all[i].pointer, &number) != NOTHING) {
            struct object target = object_around(owners, number, edges->all[i].pointer);
            uint64_t offset = edges->all[i].pointer - target.block.address;
            all[i] =
                (struct likeness){number, target.block.size, offset, target.type, bit(owners->picture->leaves, number)};
        }
    }
    arrays_find(all, edges->count, shortest, in_array);
}

static void follow_fields(struct owners *owners, const struct holder *holder, const struct edges *edges, bool and_links)
{
    uint8_t in_array[PAGE_WORDS];
    bool may_be_array = edges->count >= ARRAY_IN_A_BLOCK && !has_named_fields(owners, holder);
    if (may_be_array)
        find_arrays(owners, edges, ARRAY_IN_A_BLOCK, in_array);
    for (uint64_t i = 0; i < edges->count; i++)
        if (!and_links || !has_links(&holder->object) || !follow_link(owners, holder, edges->all[i]))
            follow_field(owners, holder, edges->all[i], may_be_array ? in_array[i] : NOT_IN_ARRAY);
}

static void expand(struct owners *owners, struct block block, uint64_t from, uint64_t to, bool and_links)
{
    struct holder holder = {owners_object(owners, block), node_of(owners, block.number)};
    struct edges edges;
    edges_of_block(&edges, owners->picture, block, holder.object.type);
    for (edges.position = from, edges.end = to; edges_next(&edges, owners->picture);)
        follow_fields(owners, &holder, &edges, and_links);
}

void owners_offer_again(struct owners *owners, struct block holder, uint64_t from, uint64_t to)
{
    expand(owners, holder, MAX(from, holder.address), MIN(to, holder.address + holder.size), true);
}

static void expand_newborn(struct owners *owners, struct newborn newborn)
{
    struct holder holder = {newborn.object, paths_resolve(&owners->paths, newborn.node)};
    struct edges edges;
    for (edges_of_block(&edges, owners->picture, holder.object.block, holder.object.type);
         edges_next_fresh(&edges, owners->picture);)
        follow_fields(owners, &holder, &edges, true);
}

// A root has no fields to learn from. A pointer in it is as good as the place to which it leads.
static enum grade grade_in_root(struct owners *owners, struct edge edge, const struct object *target, bool is_stack)
{
    uint64_t offset = offset_in(owners->fields, target, edge.pointer);
    if (has_links(target) && is_stack) // a stack has many passing pointers into lists and trees
        return is_anchor(owners, edge, target) ? GRADE_OWNING : GRADE_REFERRING;
    return !offset || (has_links(target) && offset == target->kind->entry_offset) ? GRADE_OWNING : GRADE_REFERRING;
}

static void offer_root_edge(struct owners *owners, struct edge edge, struct naming *naming, bool in_array)
{
    uint64_t number;
    struct object target;
    enum sight sight = look(owners, edge.pointer, &number);
    if (sight == OWNED) {
        if (!naming->as_one && !in_array && may_take_back(owners, edge, number, &target))
            take_back(owners, paths_root(&owners->paths, edge.location, target.type), 0, edge, &target);
        return;
    }
    if (sight == UNOWNED)
        target = object_around(owners, number, edge.pointer);
    else if (naming->as_one || !find_newborn(owners, edge.pointer, &target))
        return;
    if (is_before_object(owners, &target, edge.pointer) ||
        grade_in_root(owners, edge, &target, naming->is_stack) > owners->worst_allowed ||
        (naming->anchors_only && !is_anchor(owners, edge, &target)))
        return;
    in_array |= naming->nodes_made >= MOST_ROOT_NODES;
    if (in_array && !naming->array_start)
        naming->array_start = edge.location;
    naming->nodes_made += !in_array;
    uint64_t root = naming->as_one ?: in_array ? naming->array_start : edge.location;
    uint32_t node = paths_root(&owners->paths, root, target.type);
    owners->paths.nodes[node].is_array |= in_array || naming->as_one;
    enter(owners, node, 0, edge, &target);
    claim(owners, &target, node);
}

void owners_offer_root(struct owners *owners, const struct edges *edges, struct naming *naming)
{
    uint8_t in_array[PAGE_WORDS];
    find_arrays(owners, edges,
                naming->as_one        ? NONE
                : naming->array_start ? ARRAY_IN_A_BLOCK
                                      : ARRAY_IN_A_ROOT,
                in_array);
    // An array is named by its first pointer, whether or not that one's block is still to be had.
    for (uint64_t i = 0; i < edges->count; i++) {
        if (in_array[i] && (!naming->array_start || (i && !in_array[i - 1])))
            naming->array_start = edges->all[i].location;
    }
    // On a stack, the outer frames last longest, so they get the first choice.
    for (uint64_t i = 0; i < edges->count; i++) {
        uint64_t index = naming->is_stack ? edges->count - 1 - i : i;
        offer_root_edge(owners, edges->all[index], naming, in_array[index]);
    }
}

void owners_offer_word(struct owners *owners, uint64_t pointer, uint64_t root)
{
    offer_root_edge(owners, (struct edge){root, pointer_in(pointer)}, &(struct naming){.as_one = root}, false);
}

void owners_allow(struct owners *owners, enum grade worst)
{
    owners->worst_allowed = worst;
    for (uint64_t number; worst > GRADE_OWNING && (number = queue_take(&owners->deferred)) != NONE;)
        queue_push(&owners->next, number);
}

static bool is_empty(const struct queue *queue)
{
    return bits_next(queue->levels[QUEUE_LEVELS - 1], 0, (queue->size >> 6 * (QUEUE_LEVELS - 1)) + 1) == NONE;
}

enum { BLOCKS_A_MICROSECOND = 8 };

static void follow_all_links(struct owners *owners)
{
    uint64_t number, done = 0;
    do {
        while (owners->newborn_count)
            expand_newborn(owners, owners->newborn[--owners->newborn_count]);
        while ((number = queue_take(&owners->linked)) != NONE) {
            follow_links(owners, number);
            work_spend(owners->picture->memory->work, ++done % BLOCKS_A_MICROSECOND == 0);
        }
    } while (owners->newborn_count);
}

void owners_spread_links(struct owners *owners)
{
    follow_all_links(owners);
    for (uint64_t number; (number = queue_take(&owners->next)) != NONE;)
        queue_push(&owners->deferred, number);
}

void owners_spread(struct owners *owners)
{
    struct picture *picture = owners->picture;
    picture->memory->read_ahead = 0;
    for (uint64_t number, done = 0; owners->newborn_count || !is_empty(&owners->linked) || !is_empty(&owners->next);) {
        follow_all_links(owners);
        owners->round++;
        struct queue emptied = owners->current;
        owners->current = owners->next;
        owners->next = emptied;
        while ((number = queue_take(&owners->current)) != NONE) {
            struct block block = blocks_get(&picture->blocks, number);
            expand(owners, block, block.address, block.address + block.size, false);
            work_spend(picture->memory->work, ++done % BLOCKS_A_MICROSECOND == 0);
        }
    }
}
