// What all phases of one scan share: its memory, its progress, and its way out.
//
// A scan can end at any moment: the user interrupts it, the target exits, or memory runs out. The code that
// notices jumps straight back to the function that Python called. That leaks nothing, because all memory is
// taken from the `work` and given back with it. So no other code checks for these failures.
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NONE UINT64_MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Marks a function that Python calls. All others are hidden, so that calls between files are direct.
#define EXPORTED __attribute__((visibility("default")))

enum failure { FINE, CANCELLED, OUT_OF_MEMORY, TARGET_GONE };

// Called now and then with the bytes read so far. Returns whether to go on.
typedef bool progress_callback(uint64_t bytes_read);

struct work {
    jmp_buf escape;
    enum failure failure;
    progress_callback *progress;
    uint64_t bytes_read;
    uint64_t effort; // since the last report; a unit is about a microsecond
    struct allocation *allocations;
};

// The first statement of every exported function that can fail. Such a function returns an `enum failure`.
#define WORK_BEGIN(work) \
    if ((work)->failure) \
        return (work)->failure; \
    if (setjmp((work)->escape)) \
    return (work)->failure

_Noreturn void work_fail(struct work *work, enum failure failure);
// Reports progress when it is due.
void work_spend(struct work *work, uint64_t effort);

// For a loop over blocks, which passes each one's number or its own count.
static inline void work_spend_on_block(struct work *work, uint64_t number)
{
    enum { BLOCKS_A_MICROSECOND = 8 };
    work_spend(work, number % BLOCKS_A_MICROSECOND == 0);
}

// Zeroed memory. The parts of a large allocation that are never touched cost nothing.
void *work_allocate(struct work *work, uint64_t count, uint64_t size);
// Makes room for one more element in an array that grows by doubling, and returns the array.
void *work_extend(struct work *work, void *array, uint64_t count, uint64_t size);
void work_release(struct work *work, void *block);
void work_release_all(struct work *work);
