#include "owners.h"

#include "grades.h"
#include "headers.h"
#include "links.h"
#include "python_fields.h"

enum {
    SMALLEST_OWNER = 8192,  // a leaf below this is never an owner of its own, so it needs no path of its own
    MOST_ROOT_NODES = 2048, // in one stretch of a root. If it has more pointers, it is an array.
    ARRAY_IN_A_BLOCK = 16,  // like pointers in a row. Few structures have so many like members.
    ARRAY_IN_A_ROOT = 64,   // more here, since unrelated variables lie side by side
};

static void follow_links(struct owners *owners, uint64_t number)
{
    struct picture *picture = owners->picture;
    struct holder holder = {.object = owners_numbered(owners, number), .node = owners_label(owners, number)};
    struct edges edges;
    if (headers_is_no_node(owners, &holder)) {
        queue_push(&owners->next, number);
        return;
    }
    bool has_more = false;
    for (edges_of_block(&edges, picture, holder.object.block, holder.object.type); edges_next(&edges, picture);)
        for (uint64_t i = 0; i < edges.count; i++)
            has_more |= !links_follow(owners, &holder, edges.all[i]);
    if (has_more)
        queue_push(&owners->next, number);
}

// A variable that leads into the middle of the picture's block may lead to the start of a list's new head.
static bool leads_to_successor(struct owners *owners, uint64_t pointer, uint64_t number)
{
    struct object target;
    return owners->worst_allowed == GRADE_OWNING &&
           blocks_around(&owners->picture->blocks, number, pointer).address != pointer &&
           search_find_successor(owners, pointer, number, &target) && has_links(&target);
}

// Gives the target of a pointer that is no known link to a child of the holder's node, if the pointer's grade is
// allowed by now. `best` is the best grade that a pointer can have where this one lies.
static void follow_field(struct owners *owners, const struct holder *holder, struct edge edge, enum in_array in_array,
                         enum grade best)
{
    const struct object *object = &holder->object;
    uint64_t number, offset = edge.location - object->block.address;
    const struct node *above = &owners->paths.nodes[holder->node];
    bool is_member = !in_array && best == GRADE_OWNING && is_single_object(above);
    bool is_exact = type_of(owners, object->type)->flags & HAS_EXACT_FIELDS;
    if (is_member && !holder->is_fresh && links_bring_up_to_date(owners, &edge))
        queue_push(&owners->deferred, object->block.number);
    struct object target;
    enum sight sight = search_look(owners, edge.pointer, &number);
    if (sight != NOTHING && is_member && leads_to_successor(owners, edge.pointer, number))
        sight = NOTHING;
    if (sight == OWNED) {
        if (is_member && number != object->block.number && links_may_take_back(owners, edge, number, &target))
            links_take_back(owners, paths_child(&owners->paths, holder->node, offset, target.type),
                            object->block.address, edge, &target);
        return;
    }
    if (sight == UNOWNED)
        target = search_object_around(owners, number, edge.pointer);
    else if (best != GRADE_OWNING ||
             (!is_exact && !fields_is_pointer(owners->fields, object, edge.location) && above->blocks > 1))
        return; // most pointers into free space are stale, and are not worth a system call
    else if (!search_find_newborn(owners, edge.pointer, is_member, &target) ||
             (offset_in(owners->fields, &target, edge.pointer) && !has_links(&target)))
        return;

    if (!is_exact && (is_before_object(owners, &target, edge.pointer) ||
                      (sight == UNOWNED && !holder->is_no_node && links_follow_rare(owners, holder, edge, &target))))
        return;
    enum grade grade = best;
    if (sight == UNOWNED && !python_grade(owners, holder, edge, &target, &grade))
        grade = MAX(grade, grades_in_block(owners, holder, edge, &target, (struct position){in_array, is_member}));
    if (grade > owners->worst_allowed) {
        search_defer(owners, object, number, grade);
        return;
    }
    if (grade == GRADE_UNUSUAL && owners->is_stale && owners->is_stale(owners->judge, object, edge, &target))
        return;
    bool is_small_leaf = sight == UNOWNED && bit(owners->picture->leaves, number) && target.block.size < SMALLEST_OWNER;
    uint64_t step = in_array ? STEP_ELEMENT : is_small_leaf && !has_links(&target) ? STEP_LEAF : offset;
    if (type_of(owners, object->type)->flags & IS_OPAQUE)
        step = STEP_DEEPER;
    uint32_t node = paths_child(&owners->paths, holder->node, step, target.type);
    links_enter(owners, node, object->block.address, edge, &target);
}

static void find_arrays(struct owners *owners, const struct edges *edges, uint64_t shortest, uint8_t in_array[])
{
    struct likeness all[PAGE_WORDS];
    for (uint64_t i = 0; i < edges->count; i++) {
        uint64_t number;
        all[i] = (struct likeness){.number = NONE};
        if (edges->count >= shortest && search_look(owners, edges->all[i].pointer, &number) != NOTHING) {
            struct object target = search_object_around(owners, number, edges->all[i].pointer);
            uint64_t offset = edges->all[i].pointer - target.block.address;
            all[i] =
                (struct likeness){number, target.block.size, offset, target.type, bit(owners->picture->leaves, number)};
        }
    }
    arrays_find(all, edges->count, shortest, in_array);
}

// It points to the blocks that are handed out next, which a torn picture may show as parts of anything.
static bool is_thread_cache(struct owners *owners, struct block block)
{
    struct allocator *allocator = blocks_area_at(&owners->picture->blocks, block.address)->allocator;
    return allocator->is_thread_cache && allocator->is_thread_cache(allocator, block.address, block.size);
}

static void follow_fields(struct owners *owners, const struct holder *holder, const struct edges *edges)
{
    uint8_t in_array[PAGE_WORDS];
    bool may_be_array = edges->count >= ARRAY_IN_A_BLOCK && !has_named_fields(owners, holder);
    if (may_be_array)
        find_arrays(owners, edges, ARRAY_IN_A_BLOCK, in_array);
    const struct node *node = &owners->paths.nodes[holder->node];
    struct range in_use = {0, NONE};
    if (node->address == holder->object.block.address) // only the first way into a node is known
        in_use = arrays_part_in_use(owners->picture, node->location, holder->object.block);
    bool is_cache = is_thread_cache(owners, holder->object.block);
    for (uint64_t i = 0; i < edges->count; i++) {
        struct edge edge = edges->all[i];
        bool is_spare = edge.location < in_use.start || edge.location >= in_use.end;
        enum grade best = is_cache ? GRADE_UNUSUAL : is_spare ? GRADE_REFERRING : GRADE_OWNING;
        if (best != GRADE_OWNING || holder->is_no_node || !links_follow(owners, holder, edge))
            follow_field(owners, holder, edge, may_be_array ? in_array[i] : NOT_IN_ARRAY, best);
    }
}

static void expand(struct owners *owners, struct block block, uint64_t from, uint64_t to)
{
    struct holder holder = {.object = owners_object(owners, block), .node = search_node_of(owners, block.number)};
    holder.is_no_node = headers_is_no_node(owners, &holder);
    struct edges edges;
    edges_of_block(&edges, owners->picture, block, holder.object.type);
    for (edges.position = from, edges.end = to; edges_next(&edges, owners->picture);)
        follow_fields(owners, &holder, &edges);
}

void owners_offer_again(struct owners *owners, struct block holder, uint64_t from, uint64_t to)
{
    expand(owners, holder, MAX(from, holder.address), MIN(to, holder.address + holder.size));
}

static void expand_newborn(struct owners *owners, struct newborn newborn)
{
    struct holder holder = {newborn.object, paths_resolve(&owners->paths, newborn.node), .is_fresh = true};
    struct edges edges;
    for (edges_of_block(&edges, owners->picture, holder.object.block, holder.object.type);
         edges_next_fresh(&edges, owners->picture);)
        follow_fields(owners, &holder, &edges);
}

static void offer_root_edge(struct owners *owners, struct edge edge, struct naming *naming, bool in_array)
{
    uint64_t number;
    struct object target;
    bool is_variable = !naming->as_one && !in_array;
    if (is_variable)
        links_bring_up_to_date(owners, &edge);
    enum sight sight = search_look(owners, edge.pointer, &number);
    if (sight != NOTHING && is_variable && leads_to_successor(owners, edge.pointer, number))
        sight = NOTHING;
    if (sight == OWNED) {
        if (is_variable && links_may_take_back(owners, edge, number, &target))
            links_take_back(owners, paths_root(&owners->paths, edge.location, target.type), 0, edge, &target);
        return;
    }
    if (sight == UNOWNED)
        target = search_object_around(owners, number, edge.pointer);
    else if (naming->as_one || !search_find_newborn(owners, edge.pointer, is_variable, &target))
        return;
    if (is_before_object(owners, &target, edge.pointer) ||
        grades_in_root(owners, edge, &target, naming->is_stack) > owners->worst_allowed ||
        (naming->anchors_only && !links_is_anchor(owners, edge, &target)))
        return;
    in_array |= naming->nodes_made >= MOST_ROOT_NODES;
    if (in_array && !naming->array_start)
        naming->array_start = edge.location;
    naming->nodes_made += !in_array;
    uint64_t root = naming->as_one ?: in_array ? naming->array_start : edge.location;
    uint32_t node = paths_root(&owners->paths, root, target.type);
    owners->paths.nodes[node].is_array |= in_array || naming->as_one;
    links_enter(owners, node, 0, edge, &target);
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

static void follow_all_links(struct owners *owners)
{
    uint64_t number, done = 0;
    do {
        while (owners->newborn_count)
            expand_newborn(owners, owners->newborn[--owners->newborn_count]);
        while ((number = queue_take(&owners->linked)) != NONE) {
            follow_links(owners, number);
            work_spend_on_block(owners->picture->memory->work, ++done);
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
    uint64_t number, done = 0;
    while (owners->newborn_count || !queue_is_empty(&owners->linked) || !queue_is_empty(&owners->next)) {
        follow_all_links(owners);
        owners->round++;
        struct queue emptied = owners->current;
        owners->current = owners->next;
        owners->next = emptied;
        while ((number = queue_take(&owners->current)) != NONE) {
            struct block block = blocks_get(&picture->blocks, number);
            expand(owners, block, block.address, block.address + block.size);
            work_spend_on_block(picture->memory->work, ++done);
        }
    }
}
