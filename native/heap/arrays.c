// An array is a long run of pointers in which each leads to a block like that of one of the few pointers before
// it. Looking back more than one allows for arrays of structures.
#include "arrays.h"

#include <string.h>

enum { LONGEST_PERIOD = 4 }; // pointers in one element

// Strings differ in size, and are still alike.
static bool are_alike(const struct likeness *first, const struct likeness *second)
{
    return first->number != NONE && first->number != second->number && first->type == second->type &&
           (sizes_agree(first->size, second->size) || (first->is_leaf && second->is_leaf));
}

// A vector points to its storage three times.
static uint64_t distinct(const struct likeness *all, uint64_t first, uint64_t last)
{
    uint64_t count = 1;
    for (uint64_t i = first + 1; i <= last; i++)
        count += all[i].number == NONE || all[i].number != all[i - 1].number;
    return count;
}

void arrays_find(const struct likeness *all, uint64_t count, uint64_t shortest, uint8_t *in_array)
{
    memset(in_array, NOT_IN_ARRAY, count);
    uint64_t first = 0, last = 0, members = 0; // of the run in hand
    for (uint64_t i = 0; i <= count; i++) {
        // A quarter of the pointers need not fit: an element may differ, or lead to a freed block. Among the
        // leftovers of a former array, more have gone astray.
        if (members && (i == count || i - last > LONGEST_PERIOD)) {
            bool is_array = members + 1 >= shortest && 4 * (members + LONGEST_PERIOD) >= 3 * distinct(all, first, last);
            for (uint64_t j = first; j <= last; j++)
                in_array[j] = is_array ? MAX(in_array[j], IN_ARRAY) : NOT_IN_ARRAY;
            members = 0;
        }
        for (uint64_t back = 1; i < count && all[i].number != NONE && back <= MIN(i, LONGEST_PERIOD); back++) {
            if (!are_alike(&all[i - back], &all[i]))
                continue;
            first = members++ ? MIN(first, i - back) : i - back;
            last = i;
            if (all[i - back].offset == all[i].offset && all[i - back].is_leaf == all[i].is_leaf)
                in_array[i - back] = in_array[i] = HABITUAL_IN_ARRAY;
            break;
        }
    }
}

struct range arrays_part_in_use(struct picture *picture, uint64_t location, struct block block)
{
    enum { VECTOR_END = 8, VECTOR_LIMIT = 16, DEQUE_FIRST_CHUNK = 40, DEQUE_LAST_CHUNK = 72 }; // in libstdc++
    uint64_t start = block.address, end = start + block.size;
    if (picture_pointer_at(picture, location) != start)
        return (struct range){start, end};
    uint64_t used = picture_pointer_at(picture, location + VECTOR_END),
             limit = picture_pointer_at(picture, location + VECTOR_LIMIT);
    if (start <= used && used <= limit && limit <= end && end - limit <= most_padding(block.size))
        return (struct range){start, used};
    uint64_t first = picture_pointer_at(picture, location + DEQUE_FIRST_CHUNK),
             last = picture_pointer_at(picture, location + DEQUE_LAST_CHUNK);
    if (!used && start <= first && first <= last && last < end)
        return (struct range){first, last + 8};
    return (struct range){start, end};
}
