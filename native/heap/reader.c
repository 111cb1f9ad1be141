#include "reader.h"

#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

// The bits of a pagemap entry.
#define PRESENT (1ull << 63)
#define SWAPPED (1ull << 62)
#define FILE_PAGE (1ull << 61)

// The ioctl PAGEMAP_SCAN of Linux 6.7, and its categories for pages that are present or swapped.
struct page_search {
    uint64_t size, flags, start, end, walk_end, found, room, most_pages, inverted, all_of, any_of, reported;
};
#define SEARCH_PAGES _IOWR('f', 16, struct page_search)
#define TOUCHED_CATEGORIES (1 << 3 | 1 << 4)
#define LONGEST_LEAP (16ull << 30) // the target cannot change its mappings meanwhile

#define CHANGED 1ull
enum { READ_AHEAD_PAGES = 32, FEWEST_SLOTS = 256, EFFORT_PER_REPORT = 4096 };

void reader_resize(struct reader *reader, uint64_t bytes)
{
    uint64_t count = FEWEST_SLOTS;
    while (2 * count * PAGE <= bytes)
        count *= 2;
    uint64_t *cache = malloc(count * PAGE);
    struct slot *slots = calloc(count, sizeof *slots);
    if (!cache || !slots) {
        free(cache);
        free(slots);
        reader->failure = OUT_OF_MEMORY;
        return;
    }
    release(reader->cache);
    release(reader->slots);
    reader->cache = cache;
    reader->slots = slots;
    reader->slot_mask = count - 1;
    reader_forget(reader);
}

void reader_free(struct reader *reader)
{
    release(reader->cache);
    release(reader->slots);
    release(reader->checksums.entries);
}

void reader_forget(struct reader *reader)
{
    reader->generation++;
    reader->window_pages = 0;
}

void reader_filter(struct reader *reader, struct filter filter)
{
    reader->filter = filter;
    reader->window_pages = 0;
}

bool reader_spend(struct reader *reader, uint64_t effort)
{
    if ((reader->effort += effort) >= EFFORT_PER_REPORT && !reader->failure) {
        reader->effort = 0;
        if (!reader->progress(reader->bytes_read))
            reader->failure = CANCELLED;
    }
    return !reader->failure;
}

static bool passes_filter(const struct reader *reader, uint64_t page, uint64_t entry)
{
    const struct filter *filter = &reader->filter;
    if (!(entry & (filter->skip_swapped ? PRESENT : PRESENT | SWAPPED)))
        return false;
    if (filter->skip_file_pages && entry & FILE_PAGE)
        return false;
    uint64_t checksum = filter->changed_only ? table_get(&reader->checksums, page) : 0;
    return !checksum || checksum & CHANGED;
}

static bool wanted(struct reader *reader, uint64_t page, uint64_t end)
{
    if (page - reader->window_start >= reader->window_pages) {
        uint64_t count = MIN((end - 1) / PAGE - page + 1, WINDOW_PAGES);
        ssize_t got = pread(reader->pagemap, reader->window, 8 * count, 8 * page);
        if (got <= 0)
            reader->failure = TARGET_GONE;
        for (uint64_t i = 0; i < count; i++)
            reader->window[i] = (ssize_t)(8 * i) < got && passes_filter(reader, page + i, reader->window[i]);
        reader->window_start = page;
        reader->window_pages = count;
        reader_spend(reader, 1 + count / 256);
    }
    return reader->window[page - reader->window_start];
}

// Passes over untouched pages, of which a reservation can have terabytes. Older kernels make no headway.
static uint64_t leap(struct reader *reader, uint64_t address, uint64_t end)
{
    for (end = end / PAGE * PAGE; address < end && reader_spend(reader, 1);) {
        uint64_t found[3];
        struct page_search search = {
            .size = sizeof search,
            .start = address,
            .end = MIN(end, address + LONGEST_LEAP),
            .found = (uint64_t)found,
            .room = 1,
            .most_pages = 1,
            .any_of = TOUCHED_CATEGORIES,
            .reported = TOUCHED_CATEGORIES,
        };
        int count = ioctl(reader->pagemap, SEARCH_PAGES, &search);
        if (count)
            return count > 0 ? found[0] : address;
        address = search.end;
    }
    return address;
}

uint64_t reader_skip(struct reader *reader, uint64_t address, uint64_t end)
{
    for (uint64_t passed = 1; address < end && !reader->failure; passed++) {
        if (wanted(reader, address / PAGE, MAX(end, reader->ahead)))
            return address;
        address = (address | (PAGE - 1)) + 1;
        if (passed % WINDOW_PAGES == 0)
            address = leap(reader, address, end);
    }
    return end;
}

static void note_checksum(struct reader *reader, uint64_t page, const uint64_t *words)
{
    uint64_t lanes[4] = {1, 2, 3, 4};
    for (uint64_t i = 0; i < PAGE_WORDS; i += 4)
        for (int lane = 0; lane < 4; lane++)
            lanes[lane] = (lanes[lane] + words[i + lane]) * 0x9e3779b97f4a7c15;
    uint64_t checksum = (mix(mix(mix(mix(lanes[0]) + lanes[1]) + lanes[2]) + lanes[3]) | 2) & ~CHANGED;
    uint64_t *known = table_put(&reader->checksums, page);
    if (!known) {
        reader->failure = OUT_OF_MEMORY;
    } else if ((*known & ~CHANGED) != checksum) {
        bool changed = *known || reader->expect_known;
        reader->changes += changed;
        *known = checksum | changed;
    }
}

const uint64_t *reader_load(struct reader *reader, uint64_t address, uint64_t ahead)
{
    uint64_t page = address / PAGE, slot = page & reader->slot_mask, count = 1;
    if (!page || reader->failure)
        return NULL;
    uint64_t most = MIN(READ_AHEAD_PAGES, reader->slot_mask + 1 - slot);
    while (count < most && (page + count) * PAGE < ahead && wanted(reader, page + count, ahead))
        count++;
    uint64_t *words = &reader->cache[slot * PAGE_WORDS];
    ssize_t got = pread(reader->memory, words, count * PAGE, page * PAGE);
    if (got == 0)
        reader->failure = TARGET_GONE;
    count = got > 0 ? got / PAGE : 0;
    for (uint64_t i = 0; i < count; i++) {
        reader->slots[slot + i] = (struct slot){page + i, reader->generation};
        note_checksum(reader, page + i, words + i * PAGE_WORDS);
    }
    reader->bytes_read += count * PAGE;
    reader_spend(reader, 1 + count);
    return count ? words + address % PAGE / 8 : NULL;
}

uint64_t reader_fresh_word(struct reader *reader, uint64_t address)
{
    uint64_t word;
    return pread(reader->memory, &word, sizeof word, address) == sizeof word ? word : 0;
}
