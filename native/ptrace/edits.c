#include "edits.h"

#include <errno.h>
#include <stdint.h>

#include "clock.h"
#include "failure.h"
#include "input.h"
#include "memory.h"
#include "threads.h"

#define QUICK_CHECK 100 /* microseconds, in which a few threads can be looked at */

/* As tracer/target/ptrace.py packs it. */
struct edit {
    uint64_t kind, address, old, new;
};
enum {
    REQUIRE_LOW_HALF, /* nothing is written unless the 32 bits at the address are `old`; these come first */
    SWAP,             /* written only if the word is `old` */
    SET,
};

static void require_conditions(const struct edit *edits, size_t count)
{
    for (const struct edit *edit = edits; edit < edits + count && edit->kind == REQUIRE_LOW_HALF; edit++) {
        uint32_t half;
        if (!read_memory(edit->address, &half, sizeof half) || half != edit->old)
            fail("busy", EAGAIN);
    }
}

static bool holds(uint64_t address, uint64_t expected)
{
    uint64_t word;
    return read_memory(address, &word, sizeof word) && word == expected;
}

/* A thread that was left asleep may wake at any time. So right before each word is written, such threads are looked
 * at again and the conditions checked. Where they are many, that is done less often, to take half the time at most. */
static void keep_target_still(const struct edit *edits, size_t count, long patience)
{
    static long not_before;
    long began = now();
    if (began >= not_before) {
        catch_wakers(patience);
        long took = now() - began;
        not_before = took < QUICK_CHECK ? 0 : now() + took;
    }
    require_conditions(edits, count);
}

static bool write_word(uint64_t address, uint64_t word)
{
    const struct thread *stopped = first_stopped();
    return write_memory(stopped ? stopped->tid : 0, address, &word, 1) && holds(address, word);
}

void write_words(int request, long patience, FILE *output)
{
    size_t bytes;
    const struct edit *edits = read_input(request, &bytes);
    size_t count = bytes / sizeof *edits;
    require_conditions(edits, count); /* spares the target a vain pause */
    stop_threads(patience);
    require_same_address_space();
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        if (edit->kind == REQUIRE_LOW_HALF || holds(edit->address, edit->new)) /* an earlier try got this far */
            continue;
        keep_target_still(edits, count, patience);
        if (edit->kind == SWAP && !holds(edit->address, edit->old))
            fprintf(output, "changed %lu\n", edit->address);
        else if (!write_word(edit->address, edit->new))
            fail("write", errno ? errno : EIO);
    }
}
