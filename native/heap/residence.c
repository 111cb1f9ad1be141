// Measures how much of some ranges is the target's private memory: written by it, and resident or in swap.
#include "memory.h"

// A debugger's core has zeros for the pages that were never touched, and cannot tell them from written ones.
static bool is_blank_in_core(struct memory *memory, uint64_t page)
{
    if (memory->source.pagemap >= 0)
        return false;
    const uint64_t *words = memory_words(memory, page);
    for (uint64_t i = 0; words && i < PAGE_WORDS; i++)
        if (words[i])
            return false;
    return true;
}

// The ranges are of whole pages.
EXPORTED enum failure residence_measure(struct memory *memory, const struct range *ranges, uint64_t count,
                                        uint64_t *bytes)
{
    WORK_BEGIN(memory->work);
    struct unread before = memory->unread;
    memory_forget(memory);
    for (const struct range *range = ranges; range < ranges + count; range++) {
        memory->read_ahead = range->end;
        for (uint64_t at = range->start; (at = memory_skip(memory, at, range->end, WRITTEN_PAGES)) < range->end; at += PAGE)
            *bytes += is_blank_in_core(memory, at) ? 0 : PAGE;
    }
    *bytes += PAGE * (memory->unread.swapped_pages - before.swapped_pages);
    memory->unread = before;
    memory->read_ahead = 0;
    return FINE;
}
