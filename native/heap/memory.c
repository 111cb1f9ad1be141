#include "memory.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

// An entry of pagemap.
#define PRESENT (1ull << 63)
#define SWAPPED (1ull << 62)
#define FILE_PAGE (1ull << 61)
#define GUARD_PAGE (1ull << 58) // from Linux 6.15
// A guard page that madvise has put in is a marker, which passes for a page in the last swap device.
#define SWAP_DEVICE(entry) ((entry) & 31)
#define MARKER_DEVICE 31

// The ioctl PAGEMAP_SCAN of Linux 6.7, and its categories for pages that are present or swapped.
struct page_search {
    uint64_t size, flags, start, end, walk_end, found, room, most_pages, inverted, all_of, any_of, reported;
};
#define SEARCH_PAGES _IOWR('f', 16, struct page_search)
#define TOUCHED_CATEGORIES (1 << 3 | 1 << 4)
#define LONGEST_LEAP (16ull << 30) // the target cannot change its mappings meanwhile

enum page_state { ABSENT, OF_A_FILE, OWN, IN_SWAP };

void memory_init(struct memory *memory, struct work *work, const struct source *source)
{
    memory->work = work;
    memory->source = *source;
    memory->cache = work_allocate(work, CACHED_PAGES, PAGE);
    memory_forget(memory);
}

void memory_forget(struct memory *memory)
{
    memory->generation++;
    memory->window_pages = 0;
}

// The first segment that ends above the address.
static const struct segment *next_segment(const struct source *source, uint64_t address)
{
    if (!source->segment_count)
        return NULL;
    uint64_t index = search_starts(source->segments, source->segment_count, sizeof(struct segment), address);
    index += source->segments[index].end <= address;
    return index < source->segment_count ? &source->segments[index] : NULL;
}

static const struct segment *segment_at(const struct source *source, uint64_t address)
{
    const struct segment *segment = next_segment(source, address);
    return segment && segment->start <= address ? segment : NULL;
}

static enum page_state state_in(uint64_t entry)
{
    if (entry & PRESENT)
        return entry & FILE_PAGE ? OF_A_FILE : OWN;
    return entry & SWAPPED && !(entry & GUARD_PAGE) && SWAP_DEVICE(entry) != MARKER_DEVICE ? IN_SWAP : ABSENT;
}

static void read_pagemap(struct memory *memory, uint64_t *entries, uint64_t page, uint64_t count)
{
    ssize_t got;
    while ((got = pread(memory->source.pagemap, entries, 8 * count, 8 * page)) < 0 && errno == EINTR)
        continue;
    if (got <= 0)
        work_fail(memory->work, got < 0 && errno == ENOMEM ? OUT_OF_MEMORY : TARGET_GONE);
    memset((char *)entries + got, 0, 8 * count - got);
    work_spend(memory->work, 1 + count / 64);
}

// The pages up to `end` are likely to be asked about next.
static enum page_state state_of(struct memory *memory, uint64_t address, uint64_t end)
{
    uint64_t page = address / PAGE;
    if (segment_at(&memory->source, address))
        return OWN;
    if (memory->source.pagemap < 0 || address >= HIGHEST_ADDRESS - PAGE)
        return ABSENT;
    if (page - memory->window_start >= memory->window_pages) {
        uint64_t count = end > address ? MIN((end - 1) / PAGE - page + 1, WINDOW_PAGES) : 1;
        read_pagemap(memory, memory->window, page, count);
        memory->window_start = page;
        memory->window_pages = count;
    }
    return state_in(memory->window[page - memory->window_start]);
}

static enum page_state fresh_state_of(struct memory *memory, uint64_t address)
{
    uint64_t entry = 0;
    if (memory->source.pagemap >= 0 && address < HIGHEST_ADDRESS - PAGE)
        read_pagemap(memory, &entry, address / PAGE, 1);
    return state_in(entry);
}

// Passes over untouched pages, of which a reservation can have terabytes. Older kernels make no headway.
static uint64_t leap(struct memory *memory, uint64_t address, uint64_t end)
{
    const struct segment *segment = next_segment(&memory->source, address);
    end = segment ? MIN(end, MAX(address, segment->start)) : end;
    if (memory->source.pagemap < 0)
        return end;
    for (end = end / PAGE * PAGE; address < end; work_spend(memory->work, 1)) {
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
        int count = ioctl(memory->source.pagemap, SEARCH_PAGES, &search);
        if (count)
            return count > 0 ? found[0] : address;
        address = search.end;
    }
    return address;
}

uint64_t memory_skip(struct memory *memory, uint64_t address, uint64_t end, enum pages pages)
{
    for (uint64_t passed = 1; address < end; passed++) {
        enum page_state state = state_of(memory, address, MAX(end, memory->read_ahead));
        if (state == OWN || (state == OF_A_FILE && pages != WRITTEN_PAGES))
            return address;
        if (state == IN_SWAP && pages != RESIDENT_PAGES) {
            if (memory->source.may_swap_in)
                return address;
            memory->unread.swapped_pages++;
        }
        address = (address | (PAGE - 1)) + 1;
        if (passed % WINDOW_PAGES == 0 && address < end)
            address = leap(memory, address, end);
    }
    return end;
}

void memory_note_failure(struct memory *memory, uint64_t address)
{
    if (!segment_at(&memory->source, address) && fresh_state_of(memory, address) == ABSENT)
        return;
    memory->unread.failed_pages++;
    memory->unread.failed_at = address;
}

// Returns the number of bytes that it could read.
static uint64_t read_at(struct memory *memory, void *to, uint64_t size, uint64_t address)
{
    const struct segment *segment = segment_at(&memory->source, address);
    int file = segment ? segment->file : memory->source.process;
    uint64_t offset = segment ? segment->offset + address - segment->start : address;
    size = segment ? MIN(size, segment->end - address) : size;
    ssize_t got;
    while ((got = pread(file, to, size, offset)) < 0 && errno == EINTR)
        continue;
    if (got < 0 && errno == ENOMEM)
        work_fail(memory->work, OUT_OF_MEMORY);
    if (!got && !segment)
        work_fail(memory->work, TARGET_GONE);
    return got > 0 ? got : 0;
}

static const uint64_t *fill(struct memory *memory, uint64_t address, uint64_t count)
{
    uint64_t page = address / PAGE, slot = page % CACHED_PAGES, *words = &memory->cache[slot * PAGE_WORDS];
    uint64_t got = read_at(memory, words, count * PAGE, page * PAGE);
    count = (got + PAGE - 1) / PAGE;
    memset((char *)words + got, 0, count * PAGE - got); // a file may end within a page
    for (uint64_t i = 0; i < count; i++)
        memory->slots[slot + i] = (struct slot){page + i, memory->generation, words + i * PAGE_WORDS, NULL};
    memory->work->bytes_read += got;
    work_spend(memory->work, 1 + count);
    return count ? words + address % PAGE / 8 : NULL;
}

// Orders the pages that follow, as far as they are the target's own and the last look at pagemap reaches.
static void order_ahead(struct memory *memory)
{
    uint64_t end = MIN(memory->window_start + memory->window_pages, memory->read_ahead / PAGE);
    for (const struct chunk *vacancy; (vacancy = reader_vacancy(memory->reader));) {
        uint64_t first = memory->ordered_to, page = first;
        while (page >= memory->window_start && page < MIN(end, first + CHUNK_PAGES) &&
               state_in(memory->window[page - memory->window_start]) == OWN)
            page++;
        if (page == first)
            return;
        for (uint64_t i = 0; i < vacancy->pages; i++) {
            struct slot *slot = &memory->slots[(vacancy->page + i) % CACHED_PAGES];
            slot->generation = slot->checksum == &vacancy->checksums[i] ? 0 : slot->generation;
        }
        reader_order(memory->reader, first, page - first);
        memory->ordered_to = page;
    }
}

// Says whether the page is in the cache now. A read out of turn leaves the orders as they are.
static bool take_from_reader(struct memory *memory, uint64_t page)
{
    const struct chunk *chunk = reader_next(memory->reader);
    if (!chunk || page - chunk->page >= chunk->pages || memory->order_generation != memory->generation) {
        if (page != memory->next_page)
            return false;
        reader_cancel(memory->reader);
        memory->ordered_to = page, memory->order_generation = memory->generation;
    }
    order_ahead(memory);
    if (!reader_next(memory->reader))
        return false;
    chunk = reader_take(memory->reader);
    for (uint64_t i = 0; i < chunk->pages_read; i++)
        memory->slots[(chunk->page + i) % CACHED_PAGES] =
            (struct slot){chunk->page + i, memory->generation, &chunk->words[i * PAGE_WORDS], &chunk->checksums[i]};
    memory->next_page = chunk->page + chunk->pages;
    memory->work->bytes_read += chunk->pages_read * PAGE;
    work_spend(memory->work, 1 + chunk->pages_read);
    return page - chunk->page < chunk->pages_read;
}

const uint64_t *memory_load(struct memory *memory, uint64_t address)
{
    uint64_t page = address / PAGE, ahead = memory->read_ahead, count = 1;
    enum page_state state = state_of(memory, address, ahead);
    if (state == ABSENT || (state == IN_SWAP && !memory->source.may_swap_in))
        return NULL;
    if (memory->reader && address < ahead && !segment_at(&memory->source, address) && take_from_reader(memory, page))
        return memory_cached(memory, address);
    uint64_t most = MIN(CHUNK_PAGES, CACHED_PAGES - page % CACHED_PAGES);
    while (count < most && (page + count) * PAGE < ahead && state_of(memory, (page + count) * PAGE, ahead) == state)
        count++;
    memory->next_page = count == CHUNK_PAGES ? page + count : memory->next_page;
    return fill(memory, address, count);
}

uint32_t memory_checksum(const struct memory *memory, uint64_t address)
{
    const struct slot *slot = &memory->slots[address / PAGE % CACHED_PAGES];
    return slot->checksum ? *slot->checksum : checksum_of_page(slot->words);
}

const uint64_t *memory_words_again(struct memory *memory, uint64_t address)
{
    return memory_cached(memory, address) ?: fill(memory, address, 1);
}

uint64_t memory_fresh_word(struct memory *memory, uint64_t address)
{
    uint64_t word;
    if (address >= HIGHEST_ADDRESS || (!memory->source.may_swap_in && fresh_state_of(memory, address) == IN_SWAP))
        return 0;
    work_spend(memory->work, 1);
    return read_at(memory, &word, sizeof word, address) == sizeof word ? word : 0;
}
