#include "work.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    EFFORT_PER_REPORT = 4096, // some milliseconds: an interrupt feels prompt, and the calls cost nothing
    FIRST_ELEMENTS = 4,
};

struct allocation {
    struct allocation *next, *previous;
    uint64_t bytes;
    _Alignas(16) char contents[];
};

void work_fail(struct work *work, enum failure failure)
{
    work->failure = failure;
    longjmp(work->escape, 1);
}

void work_spend(struct work *work, uint64_t effort)
{
    if ((work->effort += effort) < EFFORT_PER_REPORT)
        return;
    work->effort = 0;
    if (!work->progress(work->bytes_read))
        work_fail(work, CANCELLED);
}

void *work_allocate(struct work *work, uint64_t count, uint64_t size)
{
    uint64_t bytes;
    struct allocation *allocation = NULL;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2)
        allocation = calloc(1, sizeof *allocation + bytes);
    if (!allocation)
        work_fail(work, OUT_OF_MEMORY);
    allocation->bytes = bytes;
    if ((allocation->next = work->allocations))
        allocation->next->previous = allocation;
    work->allocations = allocation;
    return allocation->contents;
}

static struct allocation *allocation_of(void *block)
{
    return (struct allocation *)((char *)block - offsetof(struct allocation, contents));
}

void *work_extend(struct work *work, void *array, uint64_t count, uint64_t size)
{
    if (array && (count + 1) * size <= allocation_of(array)->bytes)
        return array;
    void *larger = work_allocate(work, MAX(FIRST_ELEMENTS, 2 * count), size);
    if (array)
        memcpy(larger, array, count * size);
    work_release(work, array);
    return larger;
}

void work_release(struct work *work, void *block)
{
    if (!block)
        return;
    struct allocation *allocation = allocation_of(block);
    *(allocation->previous ? &allocation->previous->next : &work->allocations) = allocation->next;
    if (allocation->next)
        allocation->next->previous = allocation->previous;
    // malloc would keep tens of megabytes after a scan, so the pages go back to the kernel first.
    uintptr_t page = getpagesize(), start = ((uintptr_t)block + page - 1) / page * page;
    uintptr_t end = ((uintptr_t)block + allocation->bytes) / page * page;
    if (start < end)
        madvise((void *)start, end - start, MADV_DONTNEED);
    free(allocation);
}

void work_release_all(struct work *work)
{
    while (work->allocations)
        work_release(work, work->allocations->contents);
}
