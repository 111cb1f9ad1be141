#include "grades.h"

#include "links.h"

// Whether it leads to where the nodes of a list or a tree have their links.
static bool is_entry(struct owners *owners, struct edge edge, const struct object *target)
{
    return has_links(target) && offset_in(owners->fields, target, edge.pointer) == target->kind->entry_offset;
}

// Where blocks have no headers between them, a pointer just past one block's end leads to the start of the next.
// A vector and a deque's iterator have such a one, after two others into their own block or to its end.
static bool is_past_an_end(struct owners *owners, struct edge edge, const struct object *target)
{
    struct picture *picture = owners->picture;
    if (edge.pointer != target->block.address || blocks_area_at(&picture->blocks, edge.pointer)->overhead)
        return false;
    uint64_t before = blocks_number_at(&picture->blocks, edge.pointer - 1), inside = 0, at_end = 0;
    const int64_t neighbours[] = {-16, -8, 8};
    for (size_t i = 0; i < sizeof neighbours / sizeof *neighbours && before != NONE; i++) {
        uint64_t pointer = picture_pointer_at(picture, edge.location + neighbours[i]);
        inside += neighbours[i] < 0 && blocks_number_at(&picture->blocks, pointer) == before;
        at_end += pointer == edge.pointer;
    }
    return inside && inside + at_end >= 2;
}

// Whether it lies in the header of a list, a tree or a hash table, and leads to that container's own storage.
static bool is_proven_by_shape(struct owners *owners, struct edge edge, const struct object *target)
{
    return links_bucket_bytes(owners, edge, target->block) ||
           ((is_entry(owners, edge, target) || links_lead_on(owners, target)) && links_is_anchor(owners, edge, target));
}

// An unusual pointer to a block's start has the benefit of the doubt in two cases. A single object may share its size
// with thousands of strings, whose habits say nothing of its members. And the rare structure among the common ones of
// its size may well be the one that has the large table.
static bool is_real(struct owners *owners, const struct object *holder, struct edge edge, const struct object *target,
                    struct position position)
{
    if (position.in_array == HABITUAL_IN_ARRAY || fields_is_usual(owners->fields, holder, edge, target))
        return true;
    return !offset_in(owners->fields, target, edge.pointer) && !target->kind->twin_blocks &&
           (position.is_member || target->kind->tally.blocks < RAREST_WITH_HABITS);
}

// For a real pointer to a block's start. Many structures share one kind, so what is usual for the kind may be stale in
// this structure. But a stale pointer leads to a block that has a holder already. So a field that has been the only
// way to some block is known to own, for all holders on the same path.
static enum grade grade_among_rivals(struct owners *owners, const struct holder *holder, struct edge edge,
                                     const struct object *target, bool is_member)
{
    struct node *node = &owners->paths.nodes[holder->node];
    uint32_t field = field_bit(edge.location - holder->object.block.address);
    // A wrong pointer into a list would take all the rest of it, so it gets no credit from its like.
    bool is_in_list = links_lead_on(owners, target);
    if (!is_shared(owners, target)) {
        // In a torn picture, one of a container's many pointers may lead to what has since become a list's head.
        if (is_in_list && !is_member && !fields_is_habit(owners->fields, &holder->object, edge, target))
            return GRADE_REFERRING;
        node->owning_words |= field;
        return GRADE_OWNING;
    }
    if (!is_in_list && fields_is_habit(owners->fields, &holder->object, edge, target))
        return node->owning_words & field ? GRADE_OWNING : GRADE_SHARING;
    return is_member ? GRADE_SHARING : GRADE_REFERRING;
}

enum grade grades_in_block(struct owners *owners, const struct holder *holder, struct edge edge,
                           const struct object *target, struct position position)
{
    if (is_past_an_end(owners, edge, target))
        return GRADE_UNUSUAL;
    if (is_indexed(target) && holder->object.type == target->type) // an element that points to another
        return GRADE_REFERRING;
    enum grade grade = !is_real(owners, &holder->object, edge, target, position) ? GRADE_UNUSUAL
                       : offset_in(owners->fields, target, edge.pointer)         ? GRADE_REFERRING
                       : position.in_array == HABITUAL_IN_ARRAY
                           ? GRADE_OWNING
                           : grade_among_rivals(owners, holder, edge, target, position.is_member);
    return grade == GRADE_OWNING || is_proven_by_shape(owners, edge, target) ? GRADE_OWNING : grade;
}

// A root has no fields to learn from. A pointer in it is as good as the place to which it leads.
enum grade grades_in_root(struct owners *owners, struct edge edge, const struct object *target, bool is_stack)
{
    if (is_past_an_end(owners, edge, target))
        return GRADE_REFERRING;
    if (has_links(target) && is_stack) // a stack has many passing pointers into lists and trees
        return links_is_anchor(owners, edge, target) ? GRADE_OWNING : GRADE_REFERRING;
    return !offset_in(owners->fields, target, edge.pointer) || is_entry(owners, edge, target) ? GRADE_OWNING
                                                                                              : GRADE_REFERRING;
}
