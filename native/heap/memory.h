// Reads the target's memory by pages, from a live process or from files. Nothing in it is trusted.
//
// A live process is read through /proc/PID/mem, not process_vm_readv: that pins pages, and pinning makes the
// kernel copy those that the target shares with its forked children. A read would also fault in a page that is
// not there, at the target's expense, so /proc/PID/pagemap is asked first.
#pragma once

#include "containers.h"
#include "reader.h"

#define HIGHEST_ADDRESS (1ull << 47)

struct range {
    uint64_t start, end;
};

// Addresses whose contents are in a file: all of a core, and the shared memory of a live process.
struct segment {
    uint64_t start, end, offset;
    int64_t file;
};

struct source {
    int64_t process, pagemap;       // descriptors, or -1 for a core
    const struct segment *segments; // sorted; they must outlive the scan
    uint64_t segment_count;
    uint64_t may_swap_in;
    uint64_t is_still; // nothing changes while it is read
};

// The pages that a sweep had to pass over, though they may hold pointers.
struct unread {
    uint64_t swapped_pages, failed_pages, failed_at;
};

enum {
    CACHED_PAGES = 128,  // they stay in the processor's second-level cache
    WINDOW_PAGES = 2048, // entries of pagemap that are read at once; it holds a lock of the target's meanwhile
};

struct memory {
    struct work *work;
    struct source source;
    struct unread unread;
    uint64_t read_ahead; // pages below this address may be read before they are asked for

    uint64_t *cache, generation;
    struct slot {
        uint64_t page, generation;
        const uint64_t *words;
        const uint32_t *checksum; // if the words lie in a chunk of the reader's
    } slots[CACHED_PAGES];

    struct reader *reader;      // NULL if there is no second thread
    uint64_t next_page;         // after the last long read
    uint64_t ordered_to, order_generation;

    uint64_t window_start, window_pages;
    uint64_t window[WINDOW_PAGES];
};

void memory_init(struct memory *memory, struct work *work, const struct source *source);
// Later reads see the target as it is from now on.
void memory_forget(struct memory *memory);

enum pages {
    ALL_PAGES,      // that the target has touched
    WRITTEN_PAGES,  // in a private mapping of a file, the others cannot hold its pointers
    RESIDENT_PAGES, // for accounting: what is passed over is not noted as unread
};
// The first address in [address, end) that lies in such a page, or `end`.
uint64_t memory_skip(struct memory *memory, uint64_t address, uint64_t end, enum pages pages);
// For a page that `memory_skip` gave and that then could not be read. It may just have been unmapped.
void memory_note_failure(struct memory *memory, uint64_t address);

const uint64_t *memory_load(struct memory *memory, uint64_t address);
// As `memory_words`, without asking pagemap: for a page that was read a moment ago.
const uint64_t *memory_words_again(struct memory *memory, uint64_t address);
// Of a page that `memory_words` has just given.
uint32_t memory_checksum(const struct memory *memory, uint64_t address);
// One word, past the cache. It may lie in a page of a file that is not resident. 0 if it cannot be read.
uint64_t memory_fresh_word(struct memory *memory, uint64_t address);

static inline const uint64_t *memory_cached(const struct memory *memory, uint64_t address)
{
    uint64_t page = address / PAGE, slot = page % CACHED_PAGES;
    if (memory->slots[slot].page != page || memory->slots[slot].generation != memory->generation)
        return NULL;
    return &memory->slots[slot].words[address % PAGE / 8];
}

// The words from `address` to the end of its page, good until the next read. NULL if the page is not there.
static inline const uint64_t *memory_words(struct memory *memory, uint64_t address)
{
    return memory_cached(memory, address) ?: memory_load(memory, address);
}

static inline uint64_t memory_word(struct memory *memory, uint64_t address)
{
    const uint64_t *words = memory_words(memory, address);
    return words ? *words : 0;
}

// The index of the last element that starts at or below the address, or 0. The array is sorted and not empty,
// and the first member of an element is its start.
static inline uint64_t search_starts(const void *array, uint64_t count, size_t size, uint64_t address)
{
    uint64_t found = 0;
    for (; count > 1; count -= count / 2)
        if (*(const uint64_t *)((const char *)array + (found + count / 2) * size) <= address)
            found += count / 2;
    return found;
}
