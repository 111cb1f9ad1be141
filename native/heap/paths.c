#include "paths.h"

// Without limits, a tangled structure would have as many paths as blocks.
enum {
    DEEPEST = 32,             // an attribute in Python takes three steps
    DEEPEST_IN_CONTAINER = 5, // enough for element, object, implementation, and a deque in that
    MOST_FIELDS = 256,        // of a single block. One that has more pointers is an array.
    MOST_FIELDS_IN_CONTAINER = 32,
    SHARE_OF_ONE_ROOT = 4, // it may take one in this many of the nodes
    SHARE_KEPT_BACK = 8,   // one in this many is kept for the nodes that cut the tree off
};

static uint32_t add_node(struct paths *paths, uint32_t parent, uint64_t step, uint32_t type)
{
    uint32_t index = paths->count++;
    paths->nodes[index] =
        (struct node){.step = step, .parent = parent, .type = type, .merged_into = index, .root = index};
    return index;
}

void paths_init(struct paths *paths, struct work *work, uint64_t type_count, uint64_t room)
{
    *paths = (struct paths){.work = work, .room = room, .type_count = type_count};
    paths->nodes = work_allocate(work, room, sizeof(struct node));
    for (uint64_t type = 0; type < type_count; type++)
        add_node(paths, NO_NODE, 0, type);
}

static uint64_t child_key(uint32_t parent, uint64_t step, uint32_t type)
{
    return key_of((uint64_t)parent << 32 | type, step);
}

static uint32_t find_or_add(struct paths *paths, uint32_t parent, uint64_t step, uint32_t type)
{
    uint64_t key = child_key(parent, step, type), known = table_get(&paths->children, key);
    if (known)
        return paths_resolve(paths, known);
    if (paths->count == paths->room)
        return type;
    uint32_t index = *table_put(&paths->children, paths->work, key) = add_node(paths, parent, step, type);
    if (parent != NO_NODE) {
        struct node *node = &paths->nodes[index], *above = &paths->nodes[parent];
        node->root = above->root;
        node->depth = above->depth + 1;
        node->depth_in_container = above->depth_in_container + (above->depth_in_container || above->blocks > 1);
        above->fields += step < STEP_DEEPER;
        paths->nodes[node->root].descendants++;
    }
    return index;
}

uint32_t paths_root(struct paths *paths, uint64_t address, uint32_t type)
{
    return find_or_add(paths, NO_NODE, address, type);
}

uint32_t paths_child(struct paths *paths, uint32_t parent, uint64_t step, uint32_t type)
{
    if (parent < paths->type_count)
        return type;
    const struct node *above = &paths->nodes[parent];
    if (above->step == STEP_DEEPER)
        return above->type == type ? parent : find_or_add(paths, above->parent, STEP_DEEPER, type);
    uint64_t known = table_get(&paths->children, child_key(parent, step, type));
    if (known)
        return paths_resolve(paths, known);

    bool in_container = above->depth_in_container || above->blocks > 1;
    if (above->depth >= DEEPEST || above->depth_in_container >= DEEPEST_IN_CONTAINER ||
        paths->nodes[above->root].descendants >= paths->room / SHARE_OF_ONE_ROOT ||
        paths->count >= paths->room - paths->room / SHARE_KEPT_BACK)
        step = STEP_DEEPER;
    else if (step < STEP_DEEPER && above->fields >= (in_container ? MOST_FIELDS_IN_CONTAINER : MOST_FIELDS))
        step = STEP_ELEMENT;
    return find_or_add(paths, parent, step, type);
}

static bool lies_below(struct paths *paths, uint32_t node, uint32_t above)
{
    while (node != above && paths->nodes[node].parent != NO_NODE)
        node = paths_resolve(paths, paths->nodes[node].parent);
    return node == above;
}

void paths_merge(struct paths *paths, uint32_t from, uint32_t into)
{
    if (MIN(from, into) < paths->type_count || lies_below(paths, into, from) || lies_below(paths, from, into))
        return;
    struct node *source = &paths->nodes[from], *target = &paths->nodes[into];
    target->blocks += source->blocks;
    target->bytes += source->bytes;
    source->blocks = source->bytes = 0;
    source->merged_into = into;
}

void paths_finish(struct paths *paths)
{
    for (uint64_t i = 0; i < paths->count; i++) {
        struct node *node = &paths->nodes[i];
        node->merged_into = paths_resolve(paths, i);
        if (node->parent != NO_NODE)
            node->parent = paths_resolve(paths, node->parent);
    }
}
