#include "edits.h"

#include <errno.h>
#include <stdint.h>
#include <unistd.h>

#include "failure.h"
#include "memory.h"
#include "threads.h"

#define MOST_EDITS 65536

/* As tracer/target/ptrace.py packs it. */
struct edit {
    uint64_t kind, address, old, new;
};
enum {
    REQUIRE_LOW_HALF, /* nothing is written unless the 32 bits at the address are `old` */
    SWAP,             /* written only if the word is `old` */
    SET,
};

static void require_conditions(const struct edit *edits, size_t count)
{
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        uint32_t half;
        if (edit->kind == REQUIRE_LOW_HALF && (!read_memory(edit->address, &half, sizeof half) || half != edit->old))
            fail("busy", EAGAIN);
    }
}

static bool holds(uint64_t address, uint64_t expected)
{
    uint64_t word;
    return read_memory(address, &word, sizeof word) && word == expected;
}

void write_words(int request, long patience, FILE *output)
{
    static struct edit edits[MOST_EDITS];
    ssize_t bytes = pread(request, edits, sizeof edits, 0);
    if (bytes < 0 || bytes == sizeof edits)
        fail("input", bytes < 0 ? errno : E2BIG);
    size_t count = bytes / sizeof *edits;
    require_conditions(edits, count); /* spares the target a vain pause */
    stop_threads(patience);
    require_same_address_space();
    require_conditions(edits, count);
    for (const struct edit *edit = edits; edit < edits + count; edit++) {
        if (edit->kind == REQUIRE_LOW_HALF)
            continue;
        if (edit->kind == SWAP && !holds(edit->address, edit->old))
            fprintf(output, "changed %lu\n", edit->address);
        else if (!write_memory(threads[0].tid, edit->address, &edit->new, 1) || !holds(edit->address, edit->new))
            fail("write", errno ? errno : EIO);
    }
}
