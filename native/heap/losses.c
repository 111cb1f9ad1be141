#include "losses.h"

#include "likeness.h"

enum {
    HELD_PER_HANGING = 4, // fewer, since lost blocks are full of stale pointers too
    MOST_COMPARED = 4096, // suspects of one kind whose first words are read
    MOST_ROUNDS = 4,      // each goes one pointer further from the certain losses
};

// Finds the weakly held blocks that are like lost ones. Those are *doubted*: a stale pointer does not hold them.
struct doubt {
    struct suspects *suspects;
    struct owners *owners;
    struct picture *picture;
    struct kinds *kinds;
    struct evidence {
        uint64_t suspects, hanging; // the latter from lost blocks
    } *evidence;                    // by kind
    uint64_t *counted;              // by piece: it is among those
    uint64_t *doubted;
    struct table first_words; // how many of a kind's suspects begin with each
};

static uint64_t start_key(const struct object *object, uint64_t slack, uint64_t beginning)
{
    return key_of(key_of(object->type, object->block.size - slack), beginning);
}

static enum resemblance resemblance_of(struct doubt *doubt, const struct object *object)
{
    uint64_t beginning = picture_beginning(doubt->picture, object->block.address);
    for (uint64_t slack = 0; slack <= SLACK; slack += SLACK)
        if (table_get(&doubt->first_words, start_key(object, slack, beginning)) >= FEWEST_LOST)
            return beginning >= FIRST_OTHER_BEGINNING ? SAME_START : SAME_OUTLINE;
    return SAME_KIND;
}

static bool is_stale(void *judge, const struct object *holder, struct edge edge, const struct object *target)
{
    struct doubt *doubt = judge;
    return bit(doubt->doubted, target->block.number) &&
           fields_is_stale(doubt->owners->fields, holder, edge, target, resemblance_of(doubt, target));
}

static void count_as_evidence(struct doubt *doubt, const struct object *object)
{
    if (bit(doubt->counted, object->block.number))
        return;
    bit_set(doubt->counted, object->block.number);
    struct evidence *evidence = &doubt->evidence[object->kind - doubt->kinds->all];
    if (!is_suspect(doubt->suspects, object->block.number))
        evidence->hanging++;
    else if (evidence->suspects++ < MOST_COMPARED)
        ++*table_put(&doubt->first_words, doubt->picture->memory->work,
                     start_key(object, 0, picture_beginning(doubt->picture, object->block.address)));
}

// Stale pointers may lead to every single block of a large size. That their real holders are lost gives them away.
static void count_what_hangs_from(struct doubt *doubt, const struct object *holder)
{
    struct blocks *blocks = &doubt->picture->blocks;
    struct fields *fields = doubt->owners->fields;
    struct edges edges;
    for (edges_of_block(&edges, doubt->picture, holder->block, holder->type); edges_next(&edges, doubt->picture);) {
        for (struct edge *edge = edges.all; edge < edges.all + edges.count; edge++) {
            uint64_t number = blocks_number_at(blocks, edge->pointer);
            if (number == NONE || !bit(doubt->owners->unowned, number) || bit(doubt->suspects->alive, number))
                continue;
            struct object target = owners_object(doubt->owners, blocks_around(blocks, number, edge->pointer));
            if (fields_is_usual(fields, holder, *edge, &target))
                count_as_evidence(doubt, &target);
        }
    }
}

static bool leaks(const struct doubt *doubt, const struct kind *kind)
{
    if (!kind)
        return false;
    struct evidence evidence = doubt->evidence[kind - doubt->kinds->all];
    uint64_t both = evidence.suspects + evidence.hanging;
    return (evidence.suspects >= FEWEST_LOST && kind->tally.blocks <= HELD_PER_LOST * evidence.suspects) ||
           (both >= FEWEST_LOST && kind->tally.blocks <= HELD_PER_HANGING * both);
}

// Says whether it has doubted any more blocks.
static bool doubt_alike(struct doubt *doubt)
{
    bool any = false;
    FOR_EACH_BIT (number, doubt->owners->unowned, doubt->picture->blocks.count) {
        if (!bit(doubt->suspects->reached, number) || bit(doubt->suspects->alive, number) ||
            bit(doubt->doubted, number))
            continue;
        struct object object = owners_numbered(doubt->owners, number);
        if (leaks(doubt, object.kind) ||
            leaks(doubt, kinds_find(doubt->kinds, object.type, object.block.size - SLACK)) ||
            (bit(doubt->kinds->twins, number) && resemblance_of(doubt, &object) != SAME_KIND)) {
            bit_set(doubt->doubted, number);
            count_what_hangs_from(doubt, &object);
            any = true;
        }
        work_spend_on_block(doubt->picture->memory->work, number);
    }
    return any;
}

static struct doubt find_doubted(struct suspects *suspects)
{
    struct owners *owners = suspects->owners;
    struct picture *picture = owners->picture;
    struct work *work = picture->memory->work;
    struct kinds *kinds = owners->fields->kinds;
    struct doubt doubt = {suspects,
                          owners,
                          picture,
                          kinds,
                          work_allocate(work, kinds->count + 1, sizeof(struct evidence)),
                          bits_new(work, picture->blocks.count),
                          bits_new(work, picture->blocks.count),
                          {0}};
    FOR_EACH_BIT (number, owners->unowned, picture->blocks.count) {
        if (bit(suspects->reached, number))
            continue;
        struct object object = owners_numbered(owners, number);
        count_as_evidence(&doubt, &object);
        if (!bit(picture->leaves, number))
            count_what_hangs_from(&doubt, &object);
        work_spend_on_block(work, number);
    }
    for (int round = 0; round < MOST_ROUNDS && doubt_alike(&doubt); round++)
        continue;
    work_release(work, doubt.counted);
    return doubt;
}

// Adds to the set all unowned blocks that its unowned members lead to.
static void add_what_they_hold(struct owners *owners, uint64_t *set)
{
    struct picture *picture = owners->picture;
    struct queue pending;
    queue_init(&pending, picture->memory->work, picture->blocks.count);
    FOR_EACH_BIT (number, set, picture->blocks.count)
        if (bit(owners->unowned, number))
            queue_push(&pending, number);
    owners_add_reachable(owners, set, &pending);
}

static void claim_as_unplaced(struct owners *owners, uint64_t number)
{
    struct object object = owners_numbered(owners, number);
    uint64_t offset = owners->picture->types.all[object.type].object_offset;
    owners_offer_word(owners, object.block.address + offset, UNPLACED_ROOT);
}

// Gives an owner to all that is held after all: by the unusual pointers if possible, since those name a path.
static void claim_the_held(struct suspects *suspects)
{
    struct owners *owners = suspects->owners;
    struct doubt doubt = find_doubted(suspects);
    uint64_t count = owners->picture->blocks.count, *doubted = doubt.doubted;
    owners->is_stale = is_stale;
    owners->judge = &doubt;
    owners_allow(owners, GRADE_UNUSUAL);
    owners_spread(owners);
    FOR_EACH_BIT (number, owners->unowned, count)
        if (bit(suspects->alive, number) || (bit(suspects->glimpsed, number) && !bit(doubted, number)))
            claim_as_unplaced(owners, number);
    owners_spread(owners);

    // The pointer that once led to a block may have gone from the picture since. That is no reason to doubt it.
    add_what_they_hold(owners, doubted);
    FOR_EACH_BIT (number, owners->unowned, count)
        if (bit(suspects->reached, number) && !bit(doubted, number))
            claim_as_unplaced(owners, number);
    owners_spread(owners);
    owners->is_stale = NULL;
}

// What a lost block leads to is lost indirectly. A cycle that nothing leads to keeps one direct member.
struct descent {
    struct owners *owners;
    uint64_t *seen, *indirect;
    struct queue pending;
    bool met_cycle;
};

static void descend_from(struct descent *descent, uint64_t leader)
{
    struct picture *picture = descent->owners->picture;
    struct edges edges;
    if (bit(descent->seen, leader) || bit(picture->leaves, leader))
        return;
    bit_set(descent->seen, leader);
    for (uint64_t number = leader; number != NONE; number = queue_take(&descent->pending)) {
        struct object holder = owners_numbered(descent->owners, number);
        for (edges_of_block(&edges, picture, holder.block, holder.type); edges_next(&edges, picture);) {
            for (uint64_t i = 0; i < edges.count; i++) {
                uint64_t target = blocks_number_at(&picture->blocks, edges.all[i].pointer);
                descent->met_cycle |= target == leader && number != leader;
                if (target == NONE || target == leader || !bit(descent->owners->unowned, target))
                    continue;
                bit_set(descent->indirect, target);
                if (!bit(descent->seen, target) && !bit(picture->leaves, target))
                    queue_push(&descent->pending, target);
                bit_set(descent->seen, target);
            }
        }
        work_spend_on_block(picture->memory->work, number);
    }
}

static uint64_t *find_indirect(struct owners *owners)
{
    struct work *work = owners->picture->memory->work;
    uint64_t count = owners->picture->blocks.count;
    struct descent descent = {owners, bits_new(work, count), bits_new(work, count), {{0}, 0, 0}, false};
    queue_init(&descent.pending, work, count);
    FOR_EACH_BIT (number, owners->unowned, count)
        descend_from(&descent, number);
    if (!descent.met_cycle)
        return descent.indirect;
    // A later leader may have entered an earlier one's cycle at another member. The reverse cannot happen.
    work_release(work, descent.seen);
    descent.seen = bits_new(work, count);
    for (uint64_t number = count; number--;)
        if (bit(owners->unowned, number) && !bit(descent.indirect, number))
            descend_from(&descent, number);
    return descent.indirect;
}

void losses_settle(struct losses *losses, struct suspects *suspects)
{
    struct owners *owners = suspects->owners;
    claim_the_held(suspects);
    *losses = (struct losses){suspects, find_indirect(owners)};
    FOR_EACH_BIT (number, owners->unowned, owners->picture->blocks.count) {
        struct object object = owners_numbered(owners, number);
        struct tally *tally = &((struct kind *)object.kind)->tally;
        ++*(bit(losses->indirect, number) ? &tally->indirect : &tally->direct);
        tally->probable += bit(suspects->reached, number);
        tally->lost_example = object.block.address;
    }
}
