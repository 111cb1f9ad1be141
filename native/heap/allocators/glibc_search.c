// Finds the runs of which malloc keeps no list, only totals, by their shape in anonymous memory.
#include "glibc.h"

struct search {
    const struct range *ranges;
    uint64_t range_count;
    struct range *found;
    uint64_t room, count;
};

// Says where a run that starts at this address ends, or gives 0.
typedef uint64_t recogniser(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top);

static void search_runs(struct memory *memory, struct search *search, recogniser *recognise, uint64_t alignment,
                        uint64_t top)
{
    memory_forget(memory);
    search->count = 0;
    for (const struct range *range = search->ranges; range < search->ranges + search->range_count; range++) {
        uint64_t address = range->start;
        memory->read_ahead = 0;
        while (search->count < search->room &&
               (address = memory_skip(memory, address, range->end, ALL_PAGES)) < range->end) {
            uint64_t end = recognise(memory, address, range->end, top);
            if (end)
                search->found[search->count++] = (struct range){address, end};
            // After a miss, more are likely. After a hit, the next page that matters is far away.
            memory->read_ahead = end ? 0 : range->end;
            address = end ?: address / alignment * alignment + alignment;
        }
    }
    memory->read_ahead = 0;
    memory->unread = (struct unread){0}; // the sweep comes by these pages again
}

static uint64_t end_of_mapped_chunk(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top)
{
    (void)top;
    uint64_t size = mapped_size(memory, start);
    return size && size <= limit - start ? start + size : 0;
}

// A stretch of the main heap is an unbroken chain of chunks, which ends in the top chunk or in two fenceposts.
static uint64_t end_of_stretch(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top)
{
    if (memory_word(memory, start) || !(memory_word(memory, start + 8) & PREV_INUSE))
        return 0;
    for (uint64_t chunk = start; chunk + HEADER <= limit;) {
        uint64_t header = memory_word(memory, chunk + 8), size = header & ~SIZE_FLAGS;
        if (!is_plausible_header(header, 0) || size < GRANULE || size > limit - chunk)
            return 0;
        // The top may have moved since it was looked up, but it always ends with a page.
        if (start <= top && top < chunk + size && (chunk + size) % PAGE == 0)
            return chunk + size;
        if (size == GRANULE)
            return (memory_word(memory, chunk + GRANULE + 8) & ~SIZE_FLAGS) == GRANULE ? chunk + 2 * GRANULE : 0;
        chunk += size;
    }
    return 0;
}

EXPORTED enum failure glibc_find_mapped(struct memory *memory, struct search *search)
{
    WORK_BEGIN(memory->work);
    search_runs(memory, search, end_of_mapped_chunk, PAGE, 0);
    return FINE;
}

// The main heap comes in several stretches if brk has failed, if the program has moved the break itself, or if
// it is on huge pages.
EXPORTED enum failure glibc_find_stretches(struct memory *memory, struct search *search, uint64_t top)
{
    WORK_BEGIN(memory->work);
    search_runs(memory, search, end_of_stretch, GRANULE, top);
    return FINE;
}
