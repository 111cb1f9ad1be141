#include "links.h"

enum {
    // A node that was just taken off a list still points to the rest. It takes more than that to own the list.
    SHORTEST_UPSTREAM = 8,
    FARTHEST_ANCHOR = 32,     // from the pointer into a container to the header that its nodes point back to
    WORDS_OF_LINKS = 4,       // from where the pointers into a node lead: a tree's colour, parent and two children
    LINKS_FOR_HABIT = 32,     // by then a structure has shown each of its links
    LINKS_OF_A_LIST = 2,      // next and previous
    HOPS_OF_A_RARE_CHAIN = 3, // an object, its part and that one's part may be of one size, but hardly four
    FIRST_WORD_ONE_WAY = 1,   // the habits of a hash table's chain
    TAKEN_SHARE = 4,          // one bucket in so many. A wrong link takes the chain from a random place to its end.
    SMALLEST_POOL = 1024,     // bytes; the nodes of a container are seldom so large
    SMALLEST_TABLE = 512,     // bytes of buckets. Chains in a smaller one are too short to be worth the system call.
    CHAIN_AFTER_BUCKETS = 16, // in libstdc++'s hash table: the buckets, their number, the first node, the nodes' number
};

// ---- Looking at links ----

static uint64_t current_pointer_at(struct owners *owners, uint64_t location)
{
    uint64_t pointer = pointer_in(memory_word(owners->picture->memory, location));
    return blocks_area_at(&owners->picture->blocks, pointer) ? pointer : 0;
}

static bool is_still_there(struct owners *owners, struct edge edge)
{
    if (owners->picture->memory->source.is_still)
        return true;
    memory_forget(owners->picture->memory);
    return current_pointer_at(owners, edge.location) == edge.pointer;
}

static uint64_t link_words_of(const struct object *object) { return object->kind ? object->kind->link_words : 0; }

static bool is_mutual(struct owners *owners, const struct holder *holder, struct edge edge, const struct object *target)
{
    struct block block = holder->object.block;
    if (!holder->is_fresh)
        return picture_points_back(owners->picture, target->block, edge.pointer, block.address, block.size);
    // The picture is out of date here. A node's links lie together, so the one back is near this one's place.
    uint64_t offset = edge.location - block.address, reach = 8 * (WORDS_OF_LINKS - 1);
    for (uint64_t at = offset - MIN(offset, reach); at <= offset + reach && at < target->block.size; at += 8)
        if (memory_word(owners->picture->memory, target->block.address + at) - block.address < block.size)
            return true;
    return false;
}

bool links_is_anchor(struct owners *owners, struct edge edge, const struct object *target)
{
    struct blocks *blocks = &owners->picture->blocks;
    uint64_t start = edge.location - FARTHEST_ANCHOR, size = FARTHEST_ANCHOR + 8;
    if (!has_links(target))
        return false;
    if (blocks_area_at(blocks, edge.location) && target->block.number != NONE) {
        uint64_t holder = blocks_number_at(blocks, edge.location);
        if (holder != NONE && bit(blocks->used, holder)) // a pointer to the block before it says nothing
            start = MAX(start, blocks_around(blocks, holder, edge.location).address);
        return picture_points_back(owners->picture, target->block, edge.pointer, start, edge.location + 8 - start);
    }
    // A header in a global or on a stack is in no area, so the picture lacks the pointers to it.
    uint64_t end = MIN(target->block.address + target->block.size, edge.pointer + 8 * WORDS_OF_LINKS);
    for (uint64_t at = edge.pointer / 8 * 8; at < end; at += 8)
        if (memory_word(owners->picture->memory, at) - start < size)
            return true;
    return false;
}

bool links_next(struct owners *owners, const struct object *object, uint64_t except, struct object *next)
{
    for (uint64_t words = link_words_of(object); words; words &= words - 1) {
        uint64_t location = object->block.address + 8 * __builtin_ctzll(words);
        struct edge edge = {location, picture_pointer_at(owners->picture, location)};
        if (search_object_at(owners, edge.pointer, next) && next->block.number != except &&
            fields_is_link(owners->fields, object, edge, next))
            return true;
    }
    return false;
}

bool links_lead_on(struct owners *owners, const struct object *object)
{
    struct object next;
    return links_next(owners, object, NONE, &next);
}

// ---- Reading again ----

// Whether its links are no longer those in the picture, which may then show it as a part of something else.
static bool has_changed(struct owners *owners, const struct object *object)
{
    struct block block = object->block;
    if (block.number == NONE || !search_may_read_again(owners))
        return false;
    for (uint64_t words = link_words_of(object); words; words &= words - 1) {
        uint64_t location = block.address + 8 * __builtin_ctzll(words);
        if (location < block.address + block.size &&
            current_pointer_at(owners, location) != picture_pointer_at(owners->picture, location))
            return true;
    }
    return false;
}

static void claim_as_it_is_now(struct owners *owners, const struct object *target, uint32_t node)
{
    if (has_changed(owners, target))
        search_claim_changed(owners, target, node);
    else
        search_claim(owners, target, node);
}

// Only for the best grade. For the others the picture's pointer stands, so what it held is no suspect.
bool links_bring_up_to_date(struct owners *owners, struct edge *edge)
{
    uint64_t number, old = edge->pointer;
    if (owners->worst_allowed != GRADE_OWNING || search_look(owners, old, &number) == NOTHING)
        return false;
    struct object target = search_object_around(owners, number, old);
    if (!has_links(&target) || !search_may_read_again(owners))
        return false;
    memory_forget(owners->picture->memory);
    edge->pointer = current_pointer_at(owners, edge->location);
    return edge->pointer != old;
}

// ---- Entering ----

enum { LARGE_BUFFER = 64 << 10 }; // as in tracer/heap/naming/owners.py: it can be an owner by itself

static void note_entry(struct owners *owners, uint32_t index, uint64_t holder, struct edge edge,
                       const struct object *target)
{
    struct node *node = &owners->paths.nodes[index];
    bool is_first = !node->entries++;
    // Where each element of a container has a buffer, the one that dwarfs the others speaks for them all.
    if (!is_first && (target->block.size < LARGE_BUFFER || target->block.size <= node->size || !node->depth_in_container))
        return;
    node->location = edge.location;
    node->holder = holder;
    node->address = target->block.address;
    node->size = target->block.size;
    if (!is_first)
        return;
    node->round = owners->round;
    node->is_anchored = !node->depth_in_container && links_is_anchor(owners, edge, target);
}

// It goes by the shape alone, since the nodes of one table may be too few among their size to show a habit.
static void claim_chain(struct owners *owners, uint32_t node, uint64_t holder, struct edge edge)
{
    for (uint64_t number, size = 0; search_look(owners, edge.pointer, &number) == UNOWNED;) {
        struct object target = search_object_around(owners, number, edge.pointer);
        if (target.block.address != edge.pointer || target.type != UNTYPED ||
            (size && !sizes_agree(size, target.block.size)))
            return;
        uint32_t elements = paths_child(&owners->paths, node, STEP_ELEMENT, target.type);
        note_entry(owners, elements, holder, edge, &target);
        owners->paths.nodes[elements].is_chain = true;
        search_claim(owners, &target, elements);
        size = target.block.size;
        edge = (struct edge){edge.pointer, picture_pointer_at(owners->picture, edge.pointer)};
        work_spend_on_block(owners->picture->memory->work, number);
    }
}

uint64_t links_bucket_bytes(struct owners *owners, struct edge edge, struct block buckets)
{
    struct picture *picture = owners->picture;
    uint64_t chain = edge.location + CHAIN_AFTER_BUCKETS;
    if (buckets.size < SMALLEST_TABLE || buckets.number == NONE || edge.pointer != buckets.address ||
        bit(picture->leaves, buckets.number) || !picture_pointer_at(picture, chain) ||
        picture_pointer_at(picture, chain - 8) || picture_pointer_at(picture, chain + 8))
        return 0;
    // Past the holder's end lies malloc's size of the next block, which could pass for the number of buckets.
    if (blocks_number_at(&picture->blocks, edge.location) != blocks_number_at(&picture->blocks, chain + 8))
        return 0;
    uint64_t size = 8 * memory_word(picture->memory, chain - 8);
    return size <= buckets.size && buckets.size - size <= most_padding(size) ? size : 0;
}

// A wrong link may have come first, and taken the chain. If many buckets lead to what it took, the table has it back.
static void take_back_chain(struct owners *owners, uint32_t node, uint64_t buckets, const struct edges *edges)
{
    uint64_t number, alike = 0;
    struct edge middle = edges->all[edges->count / 2];
    if (search_look(owners, middle.pointer, &number) != OWNED)
        return;
    struct object target = search_object_around(owners, number, middle.pointer);
    uint32_t theirs = search_node_of(owners, number);
    const struct node *their = &owners->paths.nodes[theirs];
    for (const struct edge *edge = edges->all; edge < edges->all + edges->count; edge++)
        alike += search_look(owners, edge->pointer, &number) == OWNED && search_node_of(owners, number) == theirs;
    bool are_many = TAKEN_SHARE * alike >= edges->count && alike >= SHORTEST_UPSTREAM;
    bool is_one_chain = their->habits == FIRST_WORD_ONE_WAY && their->entries * SHORTEST_UPSTREAM <= their->blocks;
    if (!are_many || !is_one_chain || their->parent == node)
        return;
    uint32_t elements = paths_child(&owners->paths, node, STEP_ELEMENT, target.type);
    note_entry(owners, elements, buckets, middle, &target);
    paths_merge(&owners->paths, theirs, elements);
}

// libstdc++ threads one chain through a whole hash table, so a wrong link into it would take all the rest. Its
// buckets lead to every second or third node. With those claimed first, a wrong link gets no further than that.
static void claim_buckets(struct owners *owners, uint32_t node, struct edge edge, struct block buckets)
{
    struct picture *picture = owners->picture;
    uint64_t size = links_bucket_bytes(owners, edge, buckets);
    if (!size)
        return;
    struct edges edges;
    for (edges_of_range(&edges, buckets.address, buckets.address + size); edges_next(&edges, picture);) {
        take_back_chain(owners, node, buckets.address, &edges);
        for (uint64_t i = 0; i < edges.count; i++)
            claim_chain(owners, node, buckets.address, edges.all[i]);
    }
    uint64_t first = edge.location + CHAIN_AFTER_BUCKETS;
    claim_chain(owners, node, buckets.address, (struct edge){first, picture_pointer_at(picture, first)});
}

void links_enter(struct owners *owners, uint32_t index, uint64_t holder, struct edge edge, const struct object *target)
{
    const struct node *node = &owners->paths.nodes[index];
    note_entry(owners, index, holder, edge, target);
    bool is_element = node->is_array || node->step == STEP_ELEMENT;
    bool is_way_in = has_links(target) && !is_element && node->entries == 1 && !node->depth_in_container;
    (is_way_in ? claim_as_it_is_now : search_claim)(owners, target, index);
    if (!is_element)
        claim_buckets(owners, index, edge, target->block);
}

bool links_may_take_back(struct owners *owners, struct edge edge, uint64_t number, struct object *target)
{
    const struct node *their = &owners->paths.nodes[search_node_of(owners, number)];
    if (their->is_anchored || their->entries != 1 || their->blocks < SHORTEST_UPSTREAM)
        return false;
    *target = search_object_around(owners, number, edge.pointer);
    return !(their->habits & ONE_WAY_LINKS) && links_is_anchor(owners, edge, target);
}

void links_take_back(struct owners *owners, uint32_t node, uint64_t holder, struct edge edge,
                     const struct object *target)
{
    note_entry(owners, node, holder, edge, target);
    paths_merge(&owners->paths, search_node_of(owners, target->block.number), node);
}

// ---- Following ----

// The link's bit among a node's habits.
static uint64_t habit_of(const struct holder *holder, struct edge edge, bool mutual)
{
    return (uint64_t)field_bit(edge.location - holder->object.block.address) << 32 * mutual;
}

// Whether links of this habit have yet to show that they are real. Among the many blocks that one step leads to, such
// as the strings of a map, some were nodes once and keep their old links.
static bool is_unproven(const struct node *node, uint64_t habit)
{
    return habit & ONE_WAY_LINKS && !(node->habits & habit) && (node->habits || node->entries > 1);
}

// Where the nodes point back to their header, they point back to each other too. In a hash table's chain they do
// not: there a mutual link comes from a block that a torn picture shows as part of a tree or a list.
static bool is_unlike(const struct node *node, uint64_t habit)
{
    bool is_ruled_out = habit & ONE_WAY_LINKS ? node->is_anchored : node->is_chain;
    return !(node->habits & habit) && (node->links >= LINKS_FOR_HABIT || is_ruled_out);
}

// Pools form trees, and the program has a variable for each that matters. Those are no cursors into one structure.
static bool is_named_pool(struct owners *owners, const struct node *node)
{
    const struct kind *kind = kinds_find(owners->fields->kinds, node->type, node->size);
    return node->parent == NO_NODE && node->entries == 1 && node->size >= SMALLEST_POOL && kind &&
           __builtin_popcountll(kind->link_words) > LINKS_OF_A_LIST;
}

// Two searches have met within one linked structure, as those from a list's head and its tail do. They become
// one, under the name of the entry that is most likely the structure's own and not a cursor into it. That takes one of
// three things: our long list leads to their way in; both came from one member of an object, as a header's two ends
// do; or both are spreading in this very round.
static void join(struct owners *owners, const struct holder *holder, struct edge edge, const struct object *target)
{
    uint32_t ours = paths_resolve(&owners->paths, holder->node), theirs = search_node_of(owners, target->block.number);
    const struct node *our = &owners->paths.nodes[ours], *their = &owners->paths.nodes[theirs];
    bool mutual = is_mutual(owners, holder, edge, target);
    bool is_their_entry = their->address == target->block.address && their->entries == 1;
    bool we_lead_there = !mutual && is_their_entry && !their->is_anchored && our->blocks >= SHORTEST_UPSTREAM;
    bool are_of_one_round = our->round == their->round, are_peers = are_of_one_round && our->round == owners->round;
    bool are_one_member = our->parent != NO_NODE && our->parent == their->parent && our->step < STEP_DEEPER &&
                          our->step + FARTHEST_ANCHOR - their->step <= 2 * FARTHEST_ANCHOR;
    bool are_two_ends = are_of_one_round && are_one_member && mutual;
    if (!we_lead_there && !are_two_ends && !(are_peers && (mutual || is_their_entry || are_one_member)))
        return;
    if (is_named_pool(owners, our) && is_named_pool(owners, their))
        return;
    uint64_t habit = habit_of(holder, edge, mutual);
    if (is_unproven(our, habit) || is_unlike(our, habit) || is_unlike(their, mutual ? ~ONE_WAY_LINKS : ONE_WAY_LINKS) ||
        !is_still_there(owners, edge))
        return;
    bool ours_wins = we_lead_there                            ? true
                     : our->is_anchored != their->is_anchored ? our->is_anchored
                     : our->entries != their->entries         ? our->entries > their->entries
                                                              : ours < theirs;
    paths_merge(&owners->paths, ours_wins ? theirs : ours, ours_wins ? ours : theirs);
}

// An element's string or the like may be of a node's size, in a place where other structures have a link. This one
// has none there if all its links are mutual, or if it has an ordinary field there.
static bool leads_to_contents(const struct node *node, uint64_t habit)
{
    bool is_one_way_among_mutual = habit & ONE_WAY_LINKS && !(node->habits & ONE_WAY_LINKS);
    return is_unlike(node, habit) && (is_one_way_among_mutual || node->owning_words & (habit | habit >> 32));
}

// A stale link leads to a block that has a holder already. A structure that has one way in gets the benefit of the
// doubt sooner than a crowd does, since a single contested link may be the way to all the rest of it.
static enum grade grade_of_link(struct owners *owners, const struct node *node, uint64_t habit,
                                const struct object *target)
{
    bool is_contested = is_unproven(node, habit) && is_shared(owners, target), is_crowd = node->entries > 1;
    if (is_unlike(node, habit))
        return is_contested && is_crowd ? GRADE_UNUSUAL : GRADE_REFERRING;
    return !is_contested ? GRADE_OWNING : is_crowd ? GRADE_REFERRING : GRADE_SHARING;
}

// False if the structure has no link in this place, so that it is an ordinary field.
static bool take(struct owners *owners, const struct holder *holder, struct edge edge, const struct object *target)
{
    uint32_t index = paths_resolve(&owners->paths, holder->node);
    struct node *node = &owners->paths.nodes[index];
    uint64_t one_way = habit_of(holder, edge, false);
    bool is_settled = node->links >= LINKS_FOR_HABIT && node->habits & one_way; // so a look at the target is saved
    uint64_t habit = is_settled ? one_way : habit_of(holder, edge, is_mutual(owners, holder, edge, target));
    bool should_be_mutual = node->habits & habit_of(holder, edge, true);
    if (!should_be_mutual && leads_to_contents(node, habit))
        return false;
    enum grade grade = grade_of_link(owners, node, habit, target);
    if (grade > owners->worst_allowed) {
        // A link that should be mutual may only have been seen at a bad moment.
        if (should_be_mutual && search_may_read_again(owners) && is_still_there(owners, edge))
            claim_as_it_is_now(owners, target, index);
        else
            search_defer(owners, &holder->object, target->block.number, grade);
    } else if (holder->is_fresh) { // what has just changed leads to more that has, and teaches nothing
        claim_as_it_is_now(owners, target, index);
    } else {
        node->habits |= node->links < LINKS_FOR_HABIT ? habit : 0;
        node->links += node->links < LINKS_FOR_HABIT;
        search_claim_link(owners, target, index);
    }
    return true;
}

// An object and its part may point to each other too. In a list, the target has such a link in the same place.
static bool goes_on_alike(struct owners *owners, const struct holder *holder, struct edge edge,
                          const struct object *target)
{
    uint64_t number, offset = edge.location - holder->object.block.address;
    if (offset >= MIN(target->block.size, 8 * WORDS_OF_LINKS) || edge.pointer != target->block.address)
        return false;
    uint64_t pointer = picture_pointer_at(owners->picture, target->block.address + offset);
    if (search_look(owners, pointer, &number) == NOTHING || number == holder->object.block.number ||
        number == target->block.number)
        return false;
    struct block next = blocks_around(&owners->picture->blocks, number, pointer);
    return next.address == pointer && picture_points_back(owners->picture, next, pointer, target->block.address, 1);
}

static bool is_mutual_link(struct owners *owners, const struct holder *holder, struct edge edge,
                           const struct object *target)
{
    return holder->object.type == target->type && !holder->is_fresh && !is_indexed(target) &&
           !bit(owners->picture->leaves, target->block.number) &&
           (sizes_agree(holder->object.block.size, target->block.size) ||
            owners->paths.nodes[holder->node].habits & habit_of(holder, edge, true) ||
            goes_on_alike(owners, holder, edge, target)) &&
           is_mutual(owners, holder, edge, target);
}

// Whether the pointer leads to the start of a block that could be another node.
static bool is_like(const struct object *holder, uint64_t pointer, const struct object *target)
{
    return holder->type == target->type && sizes_agree(holder->block.size, target->block.size) &&
           pointer == target->block.address && !is_indexed(target);
}

// A chain of like blocks, each the only way to the next, is a structure however rare it is among its kind. But where
// that kind leaks, it may be a lost one.
static bool begins_a_chain(struct owners *owners, const struct holder *holder, struct edge edge,
                           const struct object *target)
{
    if (holder->is_fresh || target->kind->twin_blocks)
        return false;
    uint64_t offset = edge.location - holder->object.block.address, pointer = edge.pointer;
    struct object next = *target;
    for (int hops = 1; is_like(&holder->object, pointer, &next) && !is_shared(owners, &next); hops++) {
        if (hops == HOPS_OF_A_RARE_CHAIN)
            return true;
        pointer = offset < next.block.size ? picture_pointer_at(owners->picture, next.block.address + offset) : 0;
        if (!search_object_at(owners, pointer, &next))
            break;
    }
    return false;
}

bool links_follow_rare(struct owners *owners, const struct holder *holder, struct edge edge,
                       const struct object *target)
{
    return (is_mutual_link(owners, holder, edge, target) || begins_a_chain(owners, holder, edge, target)) &&
           take(owners, holder, edge, target);
}

bool links_follow(struct owners *owners, const struct holder *holder, struct edge edge)
{
    const struct object *object = &holder->object;
    uint32_t ours = paths_resolve(&owners->paths, holder->node);
    bool is_known = link_words_of(object) >> (edge.location - object->block.address) / 8 % 64 & 1;
    uint64_t habits = owners->paths.nodes[ours].habits;
    bool is_rare = !is_known && habits & habit_of(holder, edge, false); // see `links_follow_rare`
    if (!is_known && !is_rare && !(habits & habit_of(holder, edge, true)))
        return false;
    uint64_t number;
    struct object target;
    enum sight sight = search_look(owners, edge.pointer, &number);
    if (sight == OWNED && search_node_of(owners, number) == ours)
        return true;
    bool is_proven = !is_unproven(&owners->paths.nodes[ours], habit_of(holder, edge, false));
    if (sight != NOTHING)
        target = search_object_around(owners, number, edge.pointer);
    // What the picture has there may be gone, and the way to the rest leads through what has taken its place.
    if (holder->is_fresh && sight != NOTHING &&
        (sight == OWNED ? has_changed(owners, &target) : !fields_is_link(owners->fields, object, edge, &target))) {
        if (!search_find_newborn(owners, edge.pointer, true, &target))
            return sight == OWNED;
        sight = NOTHING;
    } else if (sight == NOTHING && !search_find_newborn(owners, edge.pointer, holder->is_fresh || is_proven, &target)) {
        return is_known;
    }
    // A node's string may be of nearly the node's size. A node that has slack still has links of its own.
    bool is_other_leaf = sight != NOTHING && bit(owners->picture->leaves, number) &&
                         target.block.size != object->block.size && sizes_agree(target.block.size, object->block.size);
    if (is_other_leaf || !(fields_is_link(owners->fields, object, edge, &target) ||
                           (is_rare && is_like(object, edge.pointer, &target)) ||
                           (sight != NOTHING && is_mutual_link(owners, holder, edge, &target)))) {
        // The sweep may have passed the target's place before it became a node, and this one's afterwards.
        if (sight == NOTHING || !is_proven || !search_find_successor(owners, edge.pointer, number, &target) ||
            !fields_is_link(owners->fields, object, edge, &target))
            return false;
        sight = NOTHING;
    }
    if (sight == UNOWNED)
        return take(owners, holder, edge, &target);
    if (sight == OWNED)
        join(owners, holder, edge, &target);
    else
        search_claim(owners, &target, ours);
    return true;
}
