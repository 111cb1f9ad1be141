// Reads the target's memory a page at a time, and notices which pages change between reads.
//
// It uses /proc/PID/mem, not process_vm_readv: that pins pages, and pinning makes the kernel copy
// those that the target shares with its forked children.
#pragma once

#include "containers.h"

#pragma GCC visibility push(hidden)

#define PAGE 4096ull
#define PAGE_WORDS (PAGE / 8)

enum failure { FINE, CANCELLED, OUT_OF_MEMORY, TARGET_GONE };

// Called now and then with the bytes read so far. Returns whether to go on.
typedef bool progress_callback(uint64_t bytes_read);

struct slot {
    uint64_t page, generation;
};

enum { WINDOW_PAGES = 2048 };

struct reader {
    int memory, pagemap;
    progress_callback *progress;
    enum failure failure;
    uint64_t bytes_read, effort, changes;

    uint64_t *cache;
    struct slot *slots;
    uint64_t slot_mask, generation;
    uint64_t ahead; // pages up to this address may be read before they are asked for

    struct table checksums; // by page; the low bit says that the page has changed
    bool expect_known;      // everything was read once, so a new page counts as changed
    struct filter {
        bool changed_only;
        bool skip_file_pages; // the pages of a private file mapping that were never written
        bool skip_swapped;
    } filter;

    uint64_t window_start, window_pages;
    uint64_t window[WINDOW_PAGES]; // not zero for each page that passes the filter
};

// Empties the cache and gives it room for about this many bytes.
void reader_resize(struct reader *reader, uint64_t bytes);
void reader_free(struct reader *reader);
// Later reads see the target as it is from now on.
void reader_forget(struct reader *reader);
void reader_filter(struct reader *reader, struct filter filter);
// Reports progress when it is due, and says whether to go on.
bool reader_spend(struct reader *reader, uint64_t effort);
// The first address in [address, end) whose page the target has touched and the filter passes, or `end`.
uint64_t reader_skip(struct reader *reader, uint64_t address, uint64_t end);
const uint64_t *reader_load(struct reader *reader, uint64_t address, uint64_t ahead);
// Past the cache. 0 if it is not mapped.
uint64_t reader_fresh_word(struct reader *reader, uint64_t address);

// The words from `address` to the end of its page, valid until the next read. NULL if not mapped.
static inline const uint64_t *reader_words(struct reader *reader, uint64_t address, uint64_t ahead)
{
    uint64_t page = address / PAGE, slot = page & reader->slot_mask;
    if (reader->slots[slot].page != page || reader->slots[slot].generation != reader->generation)
        return reader_load(reader, address, MAX(ahead, reader->ahead));
    return &reader->cache[slot * PAGE_WORDS + address % PAGE / 8];
}

static inline uint64_t reader_word(struct reader *reader, uint64_t address)
{
    const uint64_t *words = reader_words(reader, address, 0);
    return words ? *words : 0;
}

// A cursor over a range. Unless the range is known to be `touched`, untouched pages are left alone.
struct span {
    uint64_t address, end;
    bool touched;
    const uint64_t *words;
    uint64_t count;
};

static inline bool reader_next(struct reader *reader, struct span *span)
{
    for (;;) {
        span->address += 8 * span->count;
        if (!span->touched)
            span->address = reader_skip(reader, span->address, span->end);
        if (span->address + 8 > span->end || reader->failure)
            return false;
        span->count = MIN(span->end - span->address, PAGE - span->address % PAGE) / 8;
        if ((span->words = reader_words(reader, span->address, span->touched ? 0 : span->end)))
            return true;
    }
}

#pragma GCC visibility pop
