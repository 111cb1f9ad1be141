// Gives each block that the roots reach exactly one owner: a node of the tree of paths.
//
// The search goes outward from the roots in rounds, so a block belongs to the shortest path that leads to it.
// A whole list or tree counts as one step. If it did not, a long list would lose its far end to whatever else
// happens to point there. Pointers come in three grades, and a worse grade is followed only when the better ones
// have reached all that they can. So a stale pointer owns a block only if nothing else does.
#pragma once

#include "fields.h"
#include "paths.h"

enum grade {
    GRADE_OWNING,    // in a usual field, to a block's start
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

    // Blocks that were made after the sweep. They are not counted, but a path may lead through them.
    struct table newborn_seen;
    struct newborn *newborn;
    uint64_t newborn_count;
};

// An owned block, or a newborn one, whose pointers are being followed.
struct holder {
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

// How the pointers in a stretch of a root are to be named.
struct naming {
    uint64_t as_one; // if not 0, the address that stands for all of them
    bool is_stack;
    bool anchors_only;    // only the headers of lists and trees, to which their nodes point back
    uint64_t array_start; // these two start at 0, and are kept up from one page to the next
    uint64_t nodes_made;
};

// These offer pointers to the search. What the blocks hold in turn is left to `owners_spread`.
void owners_offer_root(struct owners *owners, const struct edges *edges, struct naming *naming);
void owners_offer_word(struct owners *owners, uint64_t pointer, uint64_t root);
// Gives the root this one unowned block, and nothing that it holds.
void owners_give(struct owners *owners, uint64_t number, uint64_t root);
// For an owned block whose pointers in [from, to) have changed.
void owners_offer_again(struct owners *owners, struct block holder, uint64_t from, uint64_t to);

// Takes up the pointers that were deferred, as far as this grade allows, and sets it for what is offered next.
void owners_allow(struct owners *owners, enum grade worst);
void owners_spread(struct owners *owners);
// Follows only links. All else that their blocks hold is deferred.
void owners_spread_links(struct owners *owners);
