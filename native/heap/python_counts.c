// Among the blocks that have no owner, this tells garbage from leaks as Python's collector does. If an object's
// count is higher than the number of pointers to it from such blocks, someone has taken a reference and
// forgotten it. That object is lost, with all that hangs from it. In a cycle that merely waits, every count is
// explained, and the collector will find that too.
//
// The collector cannot look into an extension's object that has not been written for it. So a cycle that leads
// through such an object is never freed, and is lost too.
//
// Every interpreter and many an extension forget some objects as they start. So a type's forgotten objects
// count as lost only if they are many or large. Until then they have an owner of their own, whose growth shows.
#include "python_counts.h"

enum {
    // Of one type, in blocks that nothing points to and in the bytes that hang from those. Importing numpy,
    // pandas and Django leaves less than half of either.
    FEWEST_LEAKED = 200,
    SMALLEST_LEAK = 256 << 10,
    // Each round frees one more of the extensions' objects in a chain. A longer chain is taken for garbage.
    MOST_HIDDEN_LEVELS = 8,
};

struct reckoning {
    struct suspects *suspects;
    struct owners *owners;
    struct picture *picture;
    struct queue pending;
    // By piece.
    uint32_t *pointers;  // to the object, from blocks without an owner
    uint64_t *forgotten; // the blocks at which a loss begins
};

static const struct type *type_of(const struct reckoning *reckoning, const struct object *object)
{
    return &reckoning->picture->types.all[object->type];
}

static uint64_t start_of(const struct reckoning *reckoning, const struct object *object)
{
    return object->block.address + type_of(reckoning, object)->object_offset;
}

// Adds the block to the set, with all unowned ones that it leads to. Returns the bytes that it has added.
static uint64_t flood(struct reckoning *reckoning, uint64_t *set, uint64_t first)
{
    if (bit(set, first))
        return 0;
    bit_set(set, first);
    queue_push(&reckoning->pending, first);
    return owners_add_reachable(reckoning->owners, set, &reckoning->pending);
}

typedef void target_visitor(struct reckoning *reckoning, const struct object *target, uint64_t *set);

// For each pointer of the holder's that leads to the start of an unowned object or block.
static void visit_targets(struct reckoning *reckoning, uint64_t holder_number, target_visitor *visit, uint64_t *set)
{
    enum { REFERENCE_TAG = 1 }; // from 3.14, in a frame
    struct picture *picture = reckoning->picture;
    struct object holder = owners_numbered(reckoning->owners, holder_number);
    struct edges edges;
    for (edges_of_block(&edges, picture, holder.block, holder.type); edges_next(&edges, picture);) {
        for (uint64_t i = 0; i < edges.count; i++) {
            uint64_t number = blocks_number_at(&picture->blocks, edges.all[i].pointer);
            if (number == NONE || !bit(reckoning->owners->unowned, number))
                continue;
            struct object target = owners_numbered(reckoning->owners, number);
            if ((edges.all[i].pointer & ~REFERENCE_TAG) == start_of(reckoning, &target))
                visit(reckoning, &target, set);
        }
    }
}

static void count_pointer(struct reckoning *reckoning, const struct object *target, uint64_t *set)
{
    (void)set;
    reckoning->pointers[target->block.number]++;
}

static void discount_pointer(struct reckoning *reckoning, const struct object *target, uint64_t *set)
{
    (void)set;
    reckoning->pointers[target->block.number]--;
}

static bool is_forgotten(struct reckoning *reckoning, const struct object *object)
{
    struct memory *memory = reckoning->picture->memory;
    uint64_t start = start_of(reckoning, object);
    return python_count_in(memory_word(memory, start)) > reckoning->pointers[object->block.number] &&
           memory_word(memory, start + 8) == type_of(reckoning, object)->tag;
}

// A block that is no object has no count. It is forgotten unless it hangs from an object.
static void find_forgotten(struct reckoning *reckoning)
{
    struct picture *picture = reckoning->picture;
    uint64_t *unowned = reckoning->owners->unowned, count = picture->blocks.count;
    uint64_t *below_objects = bits_new(picture->memory->work, count);
    FOR_EACH_BIT (number, unowned, count) {
        struct object object = owners_numbered(reckoning->owners, number);
        if (!bit(picture->leaves, number))
            visit_targets(reckoning, number, count_pointer, NULL);
        if (type_of(reckoning, &object)->flags & IS_PYTHON)
            flood(reckoning, below_objects, number);
    }
    memory_forget(picture->memory);
    FOR_EACH_BIT (number, unowned, count) {
        struct object object = owners_numbered(reckoning->owners, number);
        bool is_object = type_of(reckoning, &object)->flags & IS_PYTHON;
        bit_put(reckoning->forgotten, number,
                is_object ? is_forgotten(reckoning, &object) : !bit(below_objects, number));
    }
    work_release(picture->memory->work, below_objects);
}

static void add_if_native(struct reckoning *reckoning, const struct object *target, uint64_t *hidden)
{
    uint64_t number = target->block.number;
    if (type_of(reckoning, target)->flags & IS_PYTHON || bit(hidden, number) || bit(reckoning->picture->leaves, number))
        return;
    bit_set(hidden, number);
    queue_push(&reckoning->pending, number);
}

// The unowned blocks whose pointers the collector does not see: extensions' objects, and the memory behind them.
static uint64_t *find_hidden(struct reckoning *reckoning)
{
    struct picture *picture = reckoning->picture;
    uint64_t *hidden = bits_new(picture->memory->work, picture->blocks.count);
    FOR_EACH_BIT (number, reckoning->owners->unowned, picture->blocks.count) {
        struct object object = owners_numbered(reckoning->owners, number);
        uint64_t flags = type_of(reckoning, &object)->flags;
        if ((flags & (IS_OF_ONE_SIZE | IS_BUILT_IN | HAS_EXACT_FIELDS)) == IS_OF_ONE_SIZE &&
            !bit(picture->leaves, number)) {
            bit_set(hidden, number);
            queue_push(&reckoning->pending, number);
        }
    }
    for (uint64_t number; (number = queue_take(&reckoning->pending)) != NONE;)
        visit_targets(reckoning, number, add_if_native, hidden);
    return hidden;
}

static bool seems_held(struct reckoning *reckoning, const struct object *object)
{
    return type_of(reckoning, object)->flags & IS_PYTHON && is_forgotten(reckoning, object);
}

static void keep_if_it_seems_held(struct reckoning *reckoning, const struct object *target, uint64_t *kept)
{
    if (seems_held(reckoning, target))
        flood(reckoning, kept, target->block.number);
}

static void forget_if_it_seems_held(struct reckoning *reckoning, const struct object *target, uint64_t *forgotten)
{
    if (seems_held(reckoning, target))
        bit_set(forgotten, target->block.number);
}

// To the collector, the target of a hidden pointer seems to be held from outside. It keeps all that such objects
// lead to, and frees the rest, which may take hidden pointers away. What is left when that ends stays for ever.
static void find_uncollectable(struct reckoning *reckoning)
{
    struct work *work = reckoning->picture->memory->work;
    uint64_t count = reckoning->picture->blocks.count, *hidden = find_hidden(reckoning);
    FOR_EACH_BIT (number, hidden, count)
        visit_targets(reckoning, number, discount_pointer, NULL);
    bool has_ended = false;
    for (int round = 0; round < MOST_HIDDEN_LEVELS && !has_ended; round++) {
        uint64_t *kept = bits_new(work, count);
        FOR_EACH_BIT (number, hidden, count)
            visit_targets(reckoning, number, keep_if_it_seems_held, kept);
        has_ended = true;
        FOR_EACH_BIT (number, hidden, count)
            if (!bit(kept, number))
                bit_clear(hidden, number), has_ended = false;
        work_release(work, kept);
    }
    if (has_ended)
        FOR_EACH_BIT (number, hidden, count)
            visit_targets(reckoning, number, forget_if_it_seems_held, reckoning->forgotten);
    work_release(work, hidden);
}

// Objects go together by their type, and pymalloc's other blocks by their size. 0 for a block of malloc's.
static uint64_t group_of(struct reckoning *reckoning, const struct object *object)
{
    const struct type *type = type_of(reckoning, object);
    if (type->flags & IS_PYTHON)
        return type->tag;
    return blocks_area_at(&reckoning->picture->blocks, object->block.address)->allocator->is_pythons
               ? object->block.size
               : 0;
}

// Fills the set with all that hangs from a forgotten block, and returns the part of it that is no stray's.
static uint64_t *find_leaks(struct reckoning *reckoning, uint64_t *below_forgotten)
{
    struct work *work = reckoning->picture->memory->work;
    uint64_t count = reckoning->picture->blocks.count, *leaks = bits_new(work, count);
    struct table blocks = {0}, bytes = {0};
    // What some word still leads to is left to the phases that judge such words.
    FOR_EACH_BIT (number, reckoning->forgotten, count)
        if (!is_suspect(reckoning->suspects, number))
            flood(reckoning, below_forgotten, number), flood(reckoning, leaks, number);
    FOR_EACH_BIT (number, reckoning->forgotten, count) {
        struct object object = owners_numbered(reckoning->owners, number);
        uint64_t group = group_of(reckoning, &object), size = flood(reckoning, below_forgotten, number);
        if (group && is_suspect(reckoning->suspects, number)) {
            ++*table_put(&blocks, work, group);
            *table_put(&bytes, work, group) += size;
        }
    }
    FOR_EACH_BIT (number, reckoning->forgotten, count) {
        struct object object = owners_numbered(reckoning->owners, number);
        uint64_t group = group_of(reckoning, &object);
        if (!group || table_get(&blocks, group) >= FEWEST_LEAKED || table_get(&bytes, group) >= SMALLEST_LEAK)
            flood(reckoning, leaks, number);
    }
    work_release(work, blocks.entries);
    work_release(work, bytes.entries);
    return leaks;
}

void python_claim_unheld(struct suspects *suspects)
{
    struct owners *owners = suspects->owners;
    struct picture *picture = owners->picture;
    struct work *work = picture->memory->work;
    if (!picture->types.python)
        return;
    uint64_t count = picture->blocks.count, *below_forgotten = bits_new(work, count);
    struct reckoning reckoning = {.suspects = suspects, .owners = owners, .picture = picture};
    reckoning.pointers = work_allocate(work, count + 1, sizeof *reckoning.pointers);
    reckoning.forgotten = bits_new(work, count);
    queue_init(&reckoning.pending, work, count);
    find_forgotten(&reckoning);
    find_uncollectable(&reckoning);
    uint64_t *leaks = find_leaks(&reckoning, below_forgotten);
    FOR_EACH_BIT (number, owners->unowned, count)
        if (!bit(leaks, number))
            owners_give(owners, number, bit(below_forgotten, number) ? STRAY_ROOT : WAITING_ROOT);
    work_release(work, reckoning.pointers);
    work_release(work, reckoning.forgotten);
    work_release(work, below_forgotten);
    work_release(work, leaks);
}

// ---- References that no pointer stands for ----

struct poll {
    struct owners *owners;
    struct table by_address; // 1 + the index among the popular objects
    struct edges edges;
};

static void poll_piece(void *context, struct block piece)
{
    struct poll *poll = context;
    struct picture *picture = poll->owners->picture;
    if (!bit(picture->blocks.used, piece.number) || bit(picture->leaves, piece.number))
        return;
    struct edges *edges = &poll->edges;
    for (edges_of_block(edges, picture, piece, owners_type(poll->owners, piece.number)); edges_next(edges, picture);) {
        for (uint64_t i = 0; i < edges->count; i++) {
            uint64_t known = table_get(&poll->by_address, edges->all[i].pointer);
            if (known)
                picture->types.python->popular[known - 1].pointers++;
        }
    }
}

void python_count_pointers(struct owners *owners)
{
    struct python_types *python = owners->picture->types.python;
    struct work *work = owners->picture->memory->work;
    if (!python || !python->popular_count)
        return;
    struct poll poll = {.owners = owners};
    for (uint64_t i = 0; i < python->popular_count; i++)
        *table_put(&poll.by_address, work, python->popular[i].address) = 1 + i;
    blocks_visit_all(&owners->picture->blocks, poll_piece, &poll);
    work_release(work, poll.by_address.entries);
}
