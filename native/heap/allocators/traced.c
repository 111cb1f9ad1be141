// Stands in for an allocator whose layout is not known. Each area is one block that the trace has recorded.
#include "../allocator.h"

// Only the trace knows whether the block has been freed since, so its caller asks there afterwards.
static uint64_t list(struct allocator *allocator, const struct area *area, uint64_t from, uint64_t until,
                     piece_visitor *visit, void *context)
{
    (void)allocator, (void)from, (void)until;
    visit(context, area->start, area->end, PIECE_BLOCK);
    return 0;
}

EXPORTED enum failure traced_open(struct memory *memory, struct allocator **opened)
{
    WORK_BEGIN(memory->work);
    *opened = work_allocate(memory->work, 1, sizeof **opened);
    (*opened)->list = list;
    return FINE;
}
