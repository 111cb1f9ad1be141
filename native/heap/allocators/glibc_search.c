// Finds the runs of which malloc keeps no list, only totals, by their shape in anonymous memory.
#include "glibc.h"

struct search {
    const struct range *ranges;
    uint64_t range_count;
    struct range *found;
    uint64_t room, count;
};

enum { LONG_CHAIN = 64 }; // chunks; so many do not follow one another by chance

// What starts at an address. Of a run, this says where it ends. Otherwise it may say that none starts before `end`.
struct guess {
    bool is_run;
    uint64_t end;
};

typedef struct guess recogniser(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top);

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
            struct guess guess = recognise(memory, address, range->end, top);
            if (guess.is_run)
                search->found[search->count++] = (struct range){address, guess.end};
            // After a miss, more are likely. After a hit, the next page that matters is far away.
            memory->read_ahead = guess.is_run ? 0 : range->end;
            address = guess.end ?: address / alignment * alignment + alignment;
        }
    }
    memory->read_ahead = 0;
    memory->unread = (struct unread){0}; // the sweep comes by these pages again
}

static struct guess mapped_chunk_at(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top)
{
    (void)top;
    uint64_t size = mapped_size(memory, start);
    return size && size <= limit - start ? (struct guess){true, start + size} : (struct guess){0};
}

// A stretch of the main heap is an unbroken chain of chunks, which ends in the top chunk or in two fenceposts.
// A long chain that breaks is passed over as a whole. Following it again from each of its chunks would take hours.
static struct guess stretch_at(struct memory *memory, uint64_t start, uint64_t limit, uint64_t top)
{
    if (memory_word(memory, start) || !(memory_word(memory, start + 8) & PREV_INUSE))
        return (struct guess){0};
    uint64_t chunk = start, length = 0;
    for (bool has_met_top = false; chunk + HEADER <= limit; length++) {
        has_met_top |= chunk == top;
        // A growing heap writes its headers to pages that were untouched a moment ago.
        if ((has_met_top || length >= LONG_CHAIN) && !memory_word(memory, chunk + 8))
            memory_forget(memory);
        uint64_t header = memory_word(memory, chunk + 8), size = header & ~SIZE_FLAGS;
        if (!is_plausible_header(header, 0) || size < GRANULE)
            break;
        if (size > limit - chunk) {
            if (has_met_top) // the heap has grown since its mapping was measured
                return (struct guess){true, limit};
            break;
        }
        // The top may have moved since it was looked up, but it always ends with a page.
        if (start <= top && top < chunk + size && (chunk + size) % PAGE == 0)
            return (struct guess){true, chunk + size};
        if (size == GRANULE) {
            if ((memory_word(memory, chunk + GRANULE + 8) & ~SIZE_FLAGS) == GRANULE)
                return (struct guess){true, chunk + 2 * GRANULE};
            break;
        }
        chunk += size;
    }
    return (struct guess){false, length >= LONG_CHAIN ? chunk : 0};
}

EXPORTED enum failure glibc_find_mapped(struct memory *memory, struct search *search)
{
    WORK_BEGIN(memory->work);
    search_runs(memory, search, mapped_chunk_at, PAGE, 0);
    return FINE;
}

// The main heap comes in several stretches if brk has failed, if the program has moved the break itself, or if
// it is on huge pages.
EXPORTED enum failure glibc_find_stretches(struct memory *memory, struct search *search, uint64_t top)
{
    WORK_BEGIN(memory->work);
    search_runs(memory, search, stretch_at, GRANULE, top);
    return FINE;
}
