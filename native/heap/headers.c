// The nodes of one structure are alike. So a block is none of them if it has something in a place where the blocks
// that it links to have nothing of the sort: the header of a container, or a member that holds further blocks.
#include "headers.h"

#include "links.h"

enum {
    NODES_COMPARED = 32, // if none of so many has a member, the first is unlikely to have it by chance
    FEWEST_NODES = 4,    // a queue's header, its tail and the tail's string can pass for three
};

// A block, and those that follow it by links.
struct chain {
    const struct object *first;
    struct object next[NODES_COMPARED];
    uint64_t count;
};

typedef bool pointer_test(struct owners *owners, const struct object *holder, struct edge edge,
                          const struct object *target);

static void follow_chain(struct owners *owners, struct chain *chain)
{
    uint64_t previous = NONE;
    for (const struct object *node = chain->first; chain->count < NODES_COMPARED; node = &chain->next[chain->count++]) {
        struct object *next = &chain->next[chain->count];
        if (!links_next(owners, node, previous, next) || next->block.number == chain->first->block.number)
            return;
        previous = node->block.number;
    }
}

// Nodes lead to the same place in each other. The header that they also lead to lies somewhere else in its object.
static bool is_in_a_header(struct owners *owners, const struct object *holder, struct edge edge,
                           const struct object *target)
{
    uint64_t as_a_node = holder->block.address + edge.pointer - target->block.address;
    return links_bucket_bytes(owners, edge, target->block) ||
           (links_is_anchor(owners, edge, target) &&
            !picture_points_back(owners->picture, target->block, edge.pointer, as_a_node, 1));
}

// Whether it cannot be stale: it is the only way to its target, or the target points back.
static bool is_certain(struct owners *owners, const struct object *holder, struct edge edge,
                       const struct object *target)
{
    (void)holder;
    return (!is_shared(owners, target) && !offset_in(owners->fields, target, edge.pointer)) ||
           links_is_anchor(owners, edge, target);
}

// Whether it leads to further blocks, in a way that is not the habit of the holder's kind. A chain of a few blocks is
// no evidence against a pointer into a list, even if that may be stale.
static bool is_rare_member(struct owners *owners, const struct chain *chain, struct edge edge,
                           const struct object *target)
{
    const struct object *holder = chain->first;
    if (!chain->count || bit(owners->picture->leaves, target->block.number) ||
        fields_is_link(owners->fields, holder, edge, target) || fields_is_habit(owners->fields, holder, edge, target))
        return false;
    return is_certain(owners, holder, edge, target) ||
           (1 + chain->count < FEWEST_NODES && !offset_in(owners->fields, target, edge.pointer) &&
            links_lead_on(owners, target));
}

// Whether one of the next nodes has a pointer at this offset that passes the test.
static bool next_nodes_have(struct owners *owners, const struct chain *chain, uint64_t offset, pointer_test *test)
{
    struct object target;
    for (const struct object *node = chain->next; node < chain->next + chain->count; node++) {
        uint64_t location = node->block.address + offset;
        struct edge edge = {location, offset < node->block.size ? picture_pointer_at(owners->picture, location) : 0};
        if (search_object_at(owners, edge.pointer, &target) && target.block.number != chain->first->block.number &&
            test(owners, node, edge, &target))
            return true;
    }
    return false;
}

static bool sets_it_apart(struct owners *owners, const struct chain *chain, struct edge edge,
                          const struct object *target)
{
    uint64_t offset = edge.location - chain->first->block.address;
    if (is_allocators_link(&owners->picture->blocks, target->block, edge.pointer)) // stale, and yet mutual
        return false;
    if (is_in_a_header(owners, chain->first, edge, target))
        return !next_nodes_have(owners, chain, offset, is_in_a_header);
    return is_rare_member(owners, chain, edge, target) && !next_nodes_have(owners, chain, offset, is_certain);
}

// `above` is the block by which the search came. A first node points back to that, which makes it no header.
static bool holds_a_structure(struct owners *owners, const struct object *object, uint64_t above)
{
    struct block block = object->block;
    struct chain chain = {.first = object};
    struct edges edges;
    struct object target;
    follow_chain(owners, &chain);
    for (edges_of_range(&edges, block.address, block.address + block.size); edges_next(&edges, owners->picture);)
        for (struct edge *edge = edges.all; edge < edges.all + edges.count; edge++)
            if (search_object_at(owners, edge->pointer, &target) && target.block.address != block.address &&
                target.block.address != above && sets_it_apart(owners, &chain, *edge, &target))
                return true;
    return false;
}

bool headers_is_no_node(struct owners *owners, const struct holder *holder)
{
    struct node *node = &owners->paths.nodes[holder->node];
    if (!is_single_object(node) || holder->object.block.size > LARGEST_WITH_FIELDS)
        return false;
    if (node->role == ROLE_UNKNOWN)
        node->role = holds_a_structure(owners, &holder->object, node->holder) ? ROLE_NO_NODE : ROLE_MAY_BE_NODE;
    return node->role == ROLE_NO_NODE;
}
