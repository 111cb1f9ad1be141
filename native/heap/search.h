// What the search for owners knows so far: which node each block has, and which blocks are yet to be looked into.
#pragma once

#include "fields.h"
#include "paths.h"

// See grades.h.
enum grade {
    GRADE_OWNING,    // to a block's start, and with no rival or from a field that is known to own
    GRADE_SHARING,   // from a member or a habitual field to a block's start, but other blocks point there too
    GRADE_REFERRING, // probably real, but it may be a mere reference: to a member, or into the middle of a list
    GRADE_UNUSUAL,   // any other word that leads into a block
};

struct owners {
    struct picture *picture;
    struct fields *fields;
    struct paths paths;
    uint32_t round;
    enum grade worst_allowed;

    // By piece. A label is a block's node once it has one. Until then it is its type, which is a node too.
    // Labels are narrow where memory is short, and the tree must then be smaller.
    uint16_t *narrow_labels;
    uint32_t *wide_labels;
    uint64_t *unowned;
    uint64_t unowned_count;

    // Optional. An unusual pointer of which this is true holds nothing.
    bool (*is_stale)(void *judge, const struct object *holder, struct edge edge, const struct object *target);
    void *judge;

    struct queue linked;         // owned blocks whose links have yet to be followed
    struct queue current, next;  // those whose other pointers have, in this round and in the next
    struct queue deferred;       // those that have a pointer of too poor a grade to a block that was unowned
    struct queue weakly_reached; // the targets of unusual pointers, for whoever wants them

    // Blocks that were made or relinked after the sweep. A path may lead through them as they are now.
    struct table newborn_seen;
    struct newborn *newborn;
    uint64_t newborn_count;
    uint64_t readings_again, broken_readings;
};

// An owned block, or a newborn one, whose pointers are being followed.
struct holder {
    struct object object;
    uint32_t node;
    bool is_fresh;   // its pointers are read from the target, since the picture is out of date there
    bool is_no_node; // whatever its links suggest
};

struct newborn {
    struct object object;
    uint32_t node;
};

// It takes over the picture's `type_of`.
void owners_init(struct owners *owners, struct picture *picture, struct fields *fields, bool wide_labels);

static inline uint32_t owners_label(const struct owners *owners, uint64_t number)
{
    return owners->wide_labels ? owners->wide_labels[number] : owners->narrow_labels[number];
}

static inline uint32_t owners_type(const struct owners *owners, uint64_t number)
{
    uint32_t label = owners_label(owners, number);
    return label < owners->paths.type_count ? label : owners->paths.nodes[label].type;
}

static inline struct object owners_object(const struct owners *owners, struct block block)
{
    uint32_t type = owners_type(owners, block.number);
    return (struct object){block, type, kinds_find(owners->fields->kinds, type, block.size)};
}

static inline struct object owners_numbered(const struct owners *owners, uint64_t number)
{
    return owners_object(owners, blocks_get(&owners->picture->blocks, number));
}

// Adds to the set all unowned blocks that the pending ones lead to, by any word. The pending ones are in it already.
// Returns their bytes, with those of the added ones.
uint64_t owners_add_reachable(struct owners *owners, uint64_t *set, struct queue *pending);

// Gives the root this one unowned block, and nothing that it holds.
void owners_give(struct owners *owners, uint64_t number, uint64_t root);

static inline bool has_links(const struct object *object) { return object->kind && object->kind->link_words; }

static inline bool is_shared(const struct owners *owners, const struct object *object)
{
    return bit(owners->fields->kinds->shared, object->block.number);
}

static inline uint32_t search_node_of(struct owners *owners, uint64_t number)
{
    return paths_resolve(&owners->paths, owners_label(owners, number));
}

enum sight { NOTHING, UNOWNED, OWNED };

// What the picture has where the pointer leads.
static inline enum sight search_look(struct owners *owners, uint64_t pointer, uint64_t *number)
{
    *number = blocks_number_at(&owners->picture->blocks, pointer);
    if (*number != NONE && bit(owners->unowned, *number))
        return UNOWNED;
    return *number != NONE && bit(owners->picture->blocks.used, *number) ? OWNED : NOTHING;
}

static inline struct object search_object_around(struct owners *owners, uint64_t number, uint64_t pointer)
{
    return owners_object(owners, blocks_around(&owners->picture->blocks, number, pointer));
}

// False if the picture has no block in use there.
static inline bool search_object_at(struct owners *owners, uint64_t pointer, struct object *object)
{
    uint64_t number;
    if (search_look(owners, pointer, &number) == NOTHING)
        return false;
    *object = search_object_around(owners, number, pointer);
    return true;
}

// These give a block to a node. Its own pointers are followed later, from the picture unless it has changed.
void search_claim(struct owners *owners, const struct object *object, uint32_t node);
void search_claim_link(struct owners *owners, const struct object *object, uint32_t node);
void search_claim_changed(struct owners *owners, const struct object *object, uint32_t node);

// Leaves a pointer to this block for later, since its grade is not yet allowed.
void search_defer(struct owners *owners, const struct object *holder, uint64_t target, enum grade grade);

// Whether the target runs, and has not been read again too often. Each true answer counts as once.
bool search_may_read_again(struct owners *owners);
// The block that the target has there now, unless the search has been through it. Most pointers into free space are
// stale. A variable or a proven link `is_likely_real`, and is worth a closer look.
bool search_find_newborn(struct owners *owners, uint64_t pointer, bool is_likely_real, struct object *object);
// For a pointer that does not fit the picture's block: a newborn that has taken its place, and begins just there.
bool search_find_successor(struct owners *owners, uint64_t pointer, uint64_t number, struct object *object);
