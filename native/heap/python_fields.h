// Tells the search for owners which pointers of Python's objects are real. Their types say so, where those of
// other blocks have to be learnt from habits.
#pragma once

#include "search.h"

static inline const struct type *type_of(const struct owners *owners, uint32_t type)
{
    return &owners->picture->types.all[type];
}

// An object keeps its elements or attributes in a plain block, its storage, which goes by the object's type.
static inline uint64_t flags_of_holder(const struct owners *owners, const struct holder *holder)
{
    uint32_t parent = owners->paths.nodes[holder->node].parent;
    bool may_be_storage = holder->object.type == UNTYPED && parent != NO_NODE;
    return type_of(owners, may_be_storage ? owners->paths.nodes[parent].type : holder->object.type)->flags;
}

// The collector's lists lead to the links before an object, and hold nothing.
static inline bool is_before_object(const struct owners *owners, const struct object *target, uint64_t pointer)
{
    return pointer - target->block.address < type_of(owners, target->type)->object_offset;
}

// The attributes of a single object have names, however alike their values are.
static inline bool has_named_fields(const struct owners *owners, const struct holder *holder)
{
    const struct node *node = &owners->paths.nodes[holder->node];
    return (flags_of_holder(owners, holder) & (HAS_EXACT_FIELDS | HAS_ELEMENTS)) == HAS_EXACT_FIELDS &&
           is_single_object(node) && holder->object.block.size <= LARGEST_WITH_FIELDS;
}

// The collector does not know code objects, and they have too many sizes to show habits. Their fields are real,
// unlike the cached pointers among the instructions that follow.
static inline bool is_field_of_code(const struct owners *owners, const struct object *holder, struct edge edge,
                                    const struct object *target)
{
    const struct type *code = type_of(owners, holder->type), *type = type_of(owners, target->type);
    return code->flags & IS_OPAQUE && edge.location - holder->block.address < code->basic_size &&
           type->flags & IS_PYTHON && edge.pointer == target->block.address + type->object_offset;
}

// Says whether it knows the pointer's grade. If not, it may still have set the best that the grade can be.
static inline bool python_grade(const struct owners *owners, const struct holder *holder, struct edge edge,
                                const struct object *target, enum grade *grade)
{
    uint64_t flags = flags_of_holder(owners, holder);
    if (!(flags & HAS_EXACT_FIELDS))
        return is_field_of_code(owners, &holder->object, edge, target);
    struct block block = holder->object.block;
    const struct type *type = type_of(owners, target->type);
    uint64_t words_to_end = (block.address + block.size - edge.location) / 8;
    bool is_storage = holder->object.type == UNTYPED;
    if ((is_storage || flags & HAS_STACK) && block.number != NONE &&
        words_to_end <= owners->picture->types.python->spare_words[block.number]) {
        *grade = GRADE_UNUSUAL;
        return true;
    }
    // Python's own storage holds only objects. This is an extension's structure, or a link of the allocator's.
    if (is_storage && !(type->flags & IS_PYTHON)) {
        *grade = GRADE_REFERRING;
        return false;
    }
    bool may_be_stale = flags & HAS_STACK || (is_storage && !(flags & HAS_CLEAN_STORAGE)) ||
                        (words_to_end == 1 && (is_storage || flags & MAY_END_IN_PADDING));
    bool is_into_object = type->flags & IS_PYTHON && edge.pointer != target->block.address + type->object_offset;
    *grade = may_be_stale || is_into_object ? GRADE_REFERRING : GRADE_OWNING;
    return true;
}
