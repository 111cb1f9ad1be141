#include "fields.h"

#include "likeness.h"

enum {
    USUAL_SHARE = 20, // one in this many. On a real schedd, fields this common reached 90% of the heap.
    // A daemon does the same things over and over, so even stale pointers repeat. Most lead into a block's middle,
    // so such a field must be used by half of its holders.
    MAJORITY_SHARE = 2,
    // The blocks that are like lost ones are few, so a few stale pointers would make a twentieth of them.
    TWIN_SHARE = 4,
    FEWEST_FOR_HABIT = 3, // two pointers agree by chance too often
    // Where odd pointers are leftovers, at least one in this many gives itself away. On a real schedd, most do.
    SURE_LEFTOVER_SHARE = 64,
    // Two pointers in a row between blocks of one size make a chain. Where sizes differ it takes four, since a
    // structure that begins with a pointer to another such structure is nothing special.
    HOPS_SAME_SIZE = 2,
    HOPS_ANY_SIZE = 4,
    MOST_FIELDS_OF_A_KIND = 1 << 16, // stale pointers each make their own
    BLOCKS_COMPARED = 64,            // each costs a system call
};

enum flags {
    USUAL = 1,
    REPEATED = 2, // not usual, but it leads to several blocks
    LINK = 4,     // to blocks of the same size
    LINK_ANY_SIZE = 8,
};

static bool is_twin(const struct fields *fields, const struct object *object)
{
    return object->block.number != NONE && bit(fields->kinds->twins, object->block.number);
}

// A field to blocks' starts has a further entry for each kind of target, and for its twin. In the key, this
// stands for the target offset. It is odd for a twin.
static uint64_t toward(const struct fields *fields, const struct object *target)
{
    return HIGHEST_ADDRESS + 2 * (target->kind - fields->kinds->all) + is_twin(fields, target);
}

static uint64_t field_key(uint32_t type, uint64_t size, uint64_t offset, uint64_t target_offset)
{
    return key_of((uint64_t)type << 32 | size << 16 | offset, target_offset);
}

// ---- Learning ----

struct field {
    uint64_t offset, target_offset;
    uint64_t last_target;
    const struct kind *target_kind; // that most of its pointers lead to, by Boyer and Moore's majority vote
    uint32_t votes;
    uint32_t holders;
    uint32_t targets; // different ones of `target_kind`, roughly
    uint32_t same_size_chains, any_size_chains;
    uint32_t one_way_to_objects; // from a plain block to one of a class, which does not point back
};

// The fields of one kind, while its sample is studied.
struct study {
    struct fields *fields;
    struct kind *kind;
    struct table numbers; // 1 + the index
    struct field *all;
    uint64_t count;
    uint32_t *strays; // by word: the pointers there that lead to no block's start
};

static bool object_at(struct fields *fields, uint64_t pointer, struct object *object)
{
    struct picture *picture = fields->picture;
    uint64_t number = blocks_number_at(&picture->blocks, pointer);
    if (number == NONE || !bit(picture->blocks.used, number))
        return false;
    object->block = blocks_around(&picture->blocks, number, pointer);
    object->type = picture->type_of[number];
    object->kind = kinds_find(fields->kinds, object->type, object->block.size);
    return true;
}

// Follows the field on from its target, to see whether it forms a chain.
static void count_chain(struct fields *fields, struct field *field, const struct object *holder, struct object next)
{
    // A size that differs by the slack alone proves neither. Nor does the holder's, which may be a table of chains.
    bool same_size = true, other_size = false;
    uint64_t first_size = next.block.size;
    for (int hops = 1; next.type == holder->type && field->offset < next.block.size; hops++) {
        same_size &= next.block.size == holder->block.size;
        other_size |= !sizes_agree(next.block.size, first_size);
        if (hops == (same_size ? HOPS_SAME_SIZE : HOPS_ANY_SIZE)) {
            field->same_size_chains += same_size;
            field->any_size_chains += other_size;
            return;
        }
        uint64_t last = next.block.number,
                 pointer = picture_pointer_at(fields->picture, next.block.address + field->offset);
        if (!object_at(fields, pointer, &next) || next.block.number == last ||
            offset_in(fields, &next, pointer) != field->target_offset)
            return;
    }
}

// NULL if there is no room for another.
static struct field *count_in(struct study *study, uint64_t offset, uint64_t target_offset, const struct object *target)
{
    struct work *work = study->fields->picture->memory->work;
    uint64_t key = key_of(offset, target_offset), number = table_get(&study->numbers, key);
    if (!number) {
        if (target_offset && study->count >= MOST_FIELDS_OF_A_KIND)
            return NULL;
        study->all = work_extend(work, study->all, study->count, sizeof *study->all);
        study->all[study->count++] = (struct field){.offset = offset, .target_offset = target_offset};
        number = *table_put(&study->numbers, work, key) = study->count;
    }
    struct field *field = &study->all[number - 1];
    field->holders++;
    if (!field->votes && field->target_kind != target->kind)
        field->target_kind = target->kind, field->targets = 0;
    field->votes += field->target_kind == target->kind ? 1 : -1;
    field->targets += field->target_kind == target->kind && field->last_target != target->block.number;
    field->last_target = target->block.number;
    return field;
}

// A pointer to the very start of a free piece may be a thread cache's, or one that the program no longer uses.
static bool is_amid_free_space(struct blocks *blocks, uint64_t pointer)
{
    uint64_t number = blocks_number_at(blocks, pointer);
    return number != NONE && blocks_around(blocks, number, pointer).address != pointer;
}

static void count_edge(struct study *study, const struct object *holder, struct edge edge)
{
    struct object target;
    uint64_t offset = edge.location - holder->block.address;
    if (!object_at(study->fields, edge.pointer, &target)) {
        study->strays[offset / 8]++;
        study->fields->sure_leftovers += is_amid_free_space(&study->fields->picture->blocks, edge.pointer);
        return;
    }
    if (target.block.number == holder->block.number)
        return;
    uint64_t target_offset = offset_in(study->fields, &target, edge.pointer);
    study->fields->sure_leftovers += is_allocators_link(&study->fields->picture->blocks, target.block, edge.pointer);
    if (target_offset)
        study->strays[offset / 8]++;
    struct field *to_start = target_offset ? NULL : count_in(study, offset, toward(study->fields, &target), &target);
    if (to_start && holder->type == UNTYPED && target.type != UNTYPED)
        to_start->one_way_to_objects += !picture_points_back(study->fields->picture, target.block, edge.pointer,
                                                             holder->block.address, holder->block.size);
    struct field *field = count_in(study, offset, target_offset, &target);
    if (field)
        count_chain(study->fields, field, holder, target);
}

static uint64_t estimated_targets(const struct study *study, const struct field *field)
{
    return field->targets * (study->kind->sample_mask + 1ull);
}

static bool is_common_among_targets(const struct study *study, const struct field *field)
{
    const struct kind *target = field->target_kind;
    if (field->target_offset >= HIGHEST_ADDRESS && field->target_offset % 2)
        return TWIN_SHARE * estimated_targets(study, field) >= target->twin_blocks;
    // An allocator's links between free pieces lead to a block's last word, and are the commonest leftovers.
    uint64_t share = field->target_offset + 8 == target->tally.size ? MAJORITY_SHARE : USUAL_SHARE;
    return share * estimated_targets(study, field) >= target->tally.blocks;
}

// pymalloc links its free blocks by their first words, and those that are only partly filled keep the links.
static unsigned link_flags(const struct study *study, const struct field *field)
{
    struct blocks *blocks = &study->fields->picture->blocks;
    if (blocks_area_at(blocks, blocks_get(blocks, study->kind->samples[0]).address)->allocator->is_pythons)
        return 0;
    if (USUAL_SHARE * field->any_size_chains >= field->holders)
        return LINK | LINK_ANY_SIZE;
    return USUAL_SHARE * field->same_size_chains >= field->holders ? LINK : 0;
}

static unsigned judge(const struct study *study, const struct field *field)
{
    uint64_t samples = study->kind->sample_count;
    bool is_habit = field->targets >= FEWEST_FOR_HABIT,
         among_targets = is_habit && is_common_among_targets(study, field);
    if (!field->target_offset)
        return among_targets || USUAL_SHARE * field->holders >= samples ? USUAL | link_flags(study, field) : 0;
    if (field->target_offset < HIGHEST_ADDRESS)
        return among_targets || (is_habit && MAJORITY_SHARE * field->holders >= samples)
                   ? USUAL | link_flags(study, field)
                   : 0;
    // A stale pointer often hits the start of some small block. But then others at its offset lead astray.
    if (among_targets || (is_habit && field->holders > 2 * study->strays[field->offset / 8]))
        return USUAL;
    return is_habit ? REPEATED : 0;
}

static void remember(struct study *study, const struct field *field, unsigned flags)
{
    struct fields *fields = study->fields;
    struct tally *tally = &study->kind->tally;
    *table_put(&fields->flags, fields->picture->memory->work,
               field_key(tally->type, tally->size, field->offset, field->target_offset)) = flags;
    if (flags & LINK) {
        struct kind *with_slack = kinds_find(fields->kinds, tally->type, tally->size + SLACK);
        study->kind->link_words |= 1ull << field->offset / 8 % 64;
        if (with_slack)
            with_slack->link_words |= 1ull << field->offset / 8 % 64;
    }
    struct kind *target = (struct kind *)field->target_kind;
    uint64_t indexed = MIN(field->targets, field->one_way_to_objects) * (study->kind->sample_mask + 1ull);
    target->is_indexed |= indexed >= RAREST_WITH_HABITS && MAJORITY_SHARE * indexed > target->tally.blocks;
    if (field->target_offset && field->target_offset < HIGHEST_ADDRESS &&
        estimated_targets(study, field) > target->entry_count) {
        target->entry_offset = field->target_offset;
        target->entry_count = estimated_targets(study, field);
    }
}

static void study_kind(struct fields *fields, struct kind *kind)
{
    struct picture *picture = fields->picture;
    struct work *work = picture->memory->work;
    struct study study = {
        .fields = fields, .kind = kind, .strays = work_allocate(work, kind->tally.size / 8 + 1, sizeof(uint32_t))};
    struct edges edges;
    for (uint32_t i = 0; i < kind->sample_count; i++) {
        if (bit(picture->leaves, kind->samples[i]))
            continue;
        struct object holder = {blocks_get(&picture->blocks, kind->samples[i]), kind->tally.type, kind};
        for (edges_of_block(&edges, picture, holder.block, holder.type); edges_next(&edges, picture);) {
            for (uint64_t j = 0; j < edges.count; j++)
                count_edge(&study, &holder, edges.all[j]);
            work_spend(work, 1 + edges.count / 8);
        }
    }
    for (uint64_t i = 0; i < study.count; i++) {
        unsigned flags = judge(&study, &study.all[i]);
        if (flags)
            remember(&study, &study.all[i], flags);
        else if (study.all[i].target_offset && study.all[i].target_offset < HIGHEST_ADDRESS)
            fields->unusual_interior += study.all[i].holders;
    }
    work_release(work, study.all);
    work_release(work, study.numbers.entries);
    work_release(work, study.strays);
}

// A program that clears its blocks has none, however odd its pointers are.
static bool has_leftovers(const struct fields *fields)
{
    return fields->sure_leftovers >= FEWEST_FOR_HABIT &&
           SURE_LEFTOVER_SHARE * fields->sure_leftovers >= fields->unusual_interior;
}

void fields_learn(struct fields *fields, struct picture *picture, struct kinds *kinds)
{
    *fields = (struct fields){.picture = picture, .kinds = kinds};
    likeness_find_twins(kinds, picture);
    work_release(picture->memory->work, picture->beginnings);
    picture->beginnings = NULL;
    for (uint64_t i = 0; i < kinds->count; i++)
        if (kinds->all[i].tally.size <= LARGEST_WITH_FIELDS &&
            !(picture->types.all[kinds->all[i].tally.type].flags & HAS_EXACT_FIELDS))
            study_kind(fields, &kinds->all[i]);
    // Objects that a container holds one by one are its elements, whatever lists they also form among themselves.
    for (struct kind *kind = kinds->all; kind < kinds->all + kinds->count; kind++) {
        const struct kind *without_slack = kinds_find(kinds, kind->tally.type, kind->tally.size - SLACK);
        kind->is_indexed |= without_slack && without_slack->is_indexed;
        kind->link_words = kind->is_indexed ? 0 : kind->link_words;
    }
}

// ---- Asking ----

// For a holder that is `slack` bytes smaller than this one.
static unsigned flags_of(const struct fields *fields, const struct object *holder, uint64_t slack, uint64_t location,
                         uint64_t target_offset)
{
    if (holder->block.size > LARGEST_WITH_FIELDS)
        return target_offset ? 0 : USUAL;
    uint64_t size = holder->block.size - MIN(slack, holder->block.size);
    return table_get(&fields->flags, field_key(holder->type, size, location - holder->block.address, target_offset));
}

static bool has_habits(const struct object *holder)
{
    return holder->kind && holder->kind->tally.blocks >= RAREST_WITH_HABITS &&
           holder->block.size <= LARGEST_WITH_FIELDS;
}

// A holder that is one of few has no others to be compared with. Its other pointers have to tell.
static bool is_amid_leftovers(const struct fields *fields, const struct object *holder, uint64_t location)
{
    enum { WORDS_AROUND = 16, STRAY_SHARE = 8 }; // one in so many; a real structure has hardly any
    struct picture *picture = fields->picture;
    struct block block = holder->block;
    uint64_t from = MAX(block.address, location - 8 * WORDS_AROUND),
             to = MIN(block.address + block.size, location + 8 * WORDS_AROUND);
    uint64_t pointers = 0, strays = 0, last_start = NONE;
    for (uint64_t at = from; at + 8 <= to; at += 8) {
        uint64_t pointer = picture_pointer_at(picture, at), number = blocks_number_at(&picture->blocks, pointer);
        if (number == NONE || number == block.number)
            continue;
        pointers++;
        if (bit(picture->blocks.used, number) && blocks_around(&picture->blocks, number, pointer).address == pointer)
            last_start = number;
        else
            strays += number != last_start; // a vector's end comes right after its start
    }
    return strays >= FEWEST_FOR_HABIT && STRAY_SHARE * strays >= pointers;
}

static bool is_usual(const struct fields *fields, const struct object *holder, uint64_t slack, struct edge edge,
                     const struct object *target)
{
    uint64_t target_offset = offset_in(fields, target, edge.pointer);
    if (!(flags_of(fields, holder, slack, edge.location, target_offset) & USUAL))
        return false;
    if (target_offset || !is_twin(fields, target) || !has_leftovers(fields))
        return true;
    return has_habits(holder) ? flags_of(fields, holder, slack, edge.location, toward(fields, target)) & USUAL
                              : !is_amid_leftovers(fields, holder, edge.location);
}

bool fields_is_usual(const struct fields *fields, const struct object *holder, struct edge edge,
                     const struct object *target)
{
    return is_usual(fields, holder, 0, edge, target);
}

bool fields_is_pointer(const struct fields *fields, const struct object *holder, uint64_t location)
{
    return flags_of(fields, holder, 0, location, 0) & USUAL;
}

bool fields_is_habit(const struct fields *fields, const struct object *holder, struct edge edge,
                     const struct object *target)
{
    uint64_t target_offset = offset_in(fields, target, edge.pointer) ?: toward(fields, target);
    return has_habits(holder) && flags_of(fields, holder, 0, edge.location, target_offset) & USUAL;
}

bool fields_is_link(const struct fields *fields, const struct object *holder, struct edge edge,
                    const struct object *target)
{
    if (holder->type != target->type || edge.location - holder->block.address >= target->block.size ||
        is_indexed(target))
        return false;
    uint64_t target_offset = offset_in(fields, target, edge.pointer);
    unsigned wanted = sizes_agree(holder->block.size, target->block.size) ? LINK : LINK_ANY_SIZE;
    return flags_of(fields, holder, 0, edge.location, target_offset) & wanted ||
           flags_of(fields, holder, SLACK, edge.location, target_offset) & wanted;
}

// A real field that is rarely used holds null in the other blocks of its kind, or pointers like this one. Text,
// numbers and pointers that lead nowhere in particular speak against it.
static bool holds_other_data(struct fields *fields, const struct kind *kind, uint64_t offset, const struct kind *target,
                             uint64_t target_offset)
{
    enum { UNTRIED, POINTERS, OTHER_DATA };
    struct picture *picture = fields->picture;
    uint64_t key =
        key_of(key_of(kind - fields->kinds->all, offset), key_of(target - fields->kinds->all, target_offset));
    uint64_t verdict = table_get(&fields->contents, key);
    if (verdict != UNTRIED)
        return verdict == OTHER_DATA;
    uint64_t compared = MIN(kind->sample_count, BLOCKS_COMPARED), alike = 0, unlike = 0;
    for (uint64_t i = 0; i < compared; i++) {
        struct block block = blocks_get(&picture->blocks, kind->samples[i * kind->sample_count / compared]);
        uint64_t word = memory_word(picture->memory, block.address + offset);
        uint64_t number = blocks_number_at(&picture->blocks, word);
        if (number == NONE || !bit(picture->blocks.used, number)) {
            unlike += word != 0;
        } else if (number != block.number) {
            struct block other = blocks_around(&picture->blocks, number, word);
            bool is_alike = word - other.address == target_offset && sizes_agree(other.size, target->tally.size);
            alike += is_alike;
            unlike += !is_alike && (target_offset || other.address != word);
        }
    }
    verdict = unlike >= FEWEST_FOR_HABIT && unlike > 2 * alike ? OTHER_DATA : POINTERS;
    *table_put(&fields->contents, picture->memory->work, key) = verdict;
    return verdict == OTHER_DATA;
}

bool fields_is_stale(struct fields *fields, const struct object *holder, struct edge edge, const struct object *target,
                     enum resemblance resemblance)
{
    if (!has_leftovers(fields) || is_usual(fields, holder, SLACK, edge, target))
        return false;
    bool is_interior = offset_in(fields, target, edge.pointer);
    if (is_interior && resemblance != SAME_KIND)
        return true;
    if (!is_interior && resemblance != SAME_KIND && !has_habits(holder) && is_twin(fields, target))
        return is_amid_leftovers(fields, holder, edge.location);
    // One size is shared by many structures, and a rare one's real fields look just like leftovers among the rest.
    // So it takes a close likeness to lost blocks to disbelieve a pointer to a block's start.
    bool is_repeated = flags_of(fields, holder, 0, edge.location, toward(fields, target));
    if (!holder->kind || (!is_interior && (resemblance == SAME_KIND || (resemblance == SAME_OUTLINE && is_repeated))))
        return false;
    return holds_other_data(fields, holder->kind, edge.location - holder->block.address, target->kind,
                            edge.pointer - target->block.address);
}
