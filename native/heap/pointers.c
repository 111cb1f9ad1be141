#include "pointers.h"

#include <string.h>

enum { NOTES_AT_ONCE = 512 };

void pointers_init(struct pointers *pointers, struct memory *memory, struct blocks *blocks, uint64_t allowance)
{
    *pointers = (struct pointers){.memory = memory, .blocks = blocks, .pass = 1};
    pointers->kept_room = MIN(allowance / sizeof(uint64_t), UINT32_MAX);
    pointers->kept = work_allocate(memory->work, pointers->kept_room, sizeof(uint64_t));
}

void pointers_begin_pass(struct pointers *pointers)
{
    pointers->pass += pointers->pass < UINT8_MAX;
    pointers->changed_pages = pointers->fresh_page = pointers->previous_page = 0;
    memory_forget(pointers->memory);
}

// NULL if nothing near the address was ever read.
static struct page_note *note_at(struct pointers *pointers, uint64_t address)
{
    uint64_t key = 1 + address / PAGE / NOTES_AT_ONCE;
    if (key != pointers->recent_key) {
        pointers->recent_key = key;
        pointers->recent_notes = (struct page_note *)table_get(&pointers->notes, key);
    }
    return pointers->recent_notes ? &pointers->recent_notes[address / PAGE % NOTES_AT_ONCE] : NULL;
}

static struct page_note *make_note_at(struct pointers *pointers, uint64_t address)
{
    struct work *work = pointers->memory->work;
    if (!note_at(pointers, address)) {
        pointers->recent_notes = work_allocate(work, NOTES_AT_ONCE, sizeof(struct page_note));
        *table_put(&pointers->notes, work, pointers->recent_key) = (uint64_t)pointers->recent_notes;
    }
    return note_at(pointers, address);
}

// A bit for each of 64 words that lies in [low, low + extent). Programs keep tags and counters in the upper bits of
// pointers, so those are left out of the comparison.
static uint64_t candidates_in(const uint64_t *words, uint64_t low, uint64_t extent)
{
    uint64_t found = 0;
    for (uint64_t i = 0; i < 64; i++) // the compiler makes vector instructions of this
        found |= (uint64_t)(pointer_in(words[i]) - low < extent) << i;
    return found;
}

static void collect(struct pointers *pointers, uint64_t page, const uint64_t *words)
{
    struct blocks *blocks = pointers->blocks;
    uint64_t count = 0;
    for (uint64_t first = 0; first < PAGE_WORDS; first += 64) {
        for (uint64_t left = candidates_in(words + first, blocks->low, blocks->high - blocks->low); left;
             left &= left - 1) {
            uint64_t i = first + __builtin_ctzll(left), pointer = pointer_in(words[i]);
            if (blocks_area_at(blocks, pointer))
                pointers->fresh[count++] = i << PLACE_SHIFT | pointer;
        }
    }
    pointers->fresh_page = page;
    pointers->fresh_count = count;
}

static void keep(struct pointers *pointers, struct page_note *note)
{
    uint64_t count = pointers->fresh_count;
    if (!note->is_kept || count > note->count) {
        note->is_kept = pointers->kept_count + count <= pointers->kept_room;
        note->first = pointers->kept_count;
        pointers->kept_count += note->is_kept ? count : 0;
    }
    note->count = count;
    if (note->is_kept)
        memcpy(&pointers->kept[note->first], pointers->fresh, count * sizeof(uint64_t));
}

bool pointers_read(struct pointers *pointers, uint64_t address)
{
    uint64_t page = address / PAGE * PAGE;
    struct page_note *note = make_note_at(pointers, page);
    if (note->pass == pointers->pass)
        return note->is_changed;
    const uint64_t *words = memory_words(pointers->memory, page);
    if (!words) {
        memory_note_failure(pointers->memory, page);
        return false;
    }
    uint32_t checksum = memory_checksum(pointers->memory, page);
    note->is_changed = !note->pass || note->is_outdated || checksum != note->checksum;
    note->is_outdated = note->is_probed = false;
    note->pass = pointers->pass;
    if (!note->is_changed)
        return false;

    note->checksum = checksum;
    note->is_restless = pointers->pass > 1;
    pointers->changed_pages++;
    pointers->previous_page = page;
    pointers->previous_count = note->is_kept ? note->count : 0;
    memcpy(pointers->previous, &pointers->kept[note->first], pointers->previous_count * sizeof(uint64_t));
    collect(pointers, page, words);
    keep(pointers, note);
    return true;
}

// How many of a page's sightings lie before this word. Pointers are spread about evenly over most pages, so the
// search starts where that would put the answer, and takes a step or two within one line of the cache.
static uint64_t count_before(const uint64_t *sightings, uint64_t count, uint64_t word)
{
    uint64_t before = count * word / PAGE_WORDS, value = word << PLACE_SHIFT;
    while (before < count && sightings[before] < value)
        before++;
    while (before && sightings[before - 1] >= value)
        before--;
    return before;
}

bool pointers_had(const struct pointers *pointers, uint64_t location, uint64_t pointer)
{
    uint64_t count = pointers->previous_page == location / PAGE * PAGE ? pointers->previous_count : 0;
    uint64_t word = location % PAGE / 8, index = count_before(pointers->previous, count, word);
    return index < count && pointers->previous[index] == (word << PLACE_SHIFT | pointer);
}

uint64_t pointers_skip_calm(struct pointers *pointers, uint64_t from, uint64_t to)
{
    for (; from < to; from = from / PAGE * PAGE + PAGE) {
        struct page_note *note = note_at(pointers, from);
        if (!note || !note->pass || note->is_restless || note->is_outdated)
            return from;
    }
    return to;
}

bool pointers_probe(struct pointers *pointers, uint64_t address, bool anew)
{
    struct page_note *note = note_at(pointers, address);
    if (!note || !note->pass)
        return true;
    if ((anew || !note->is_probed) && !note->is_restless && !note->is_outdated) {
        const uint64_t *words = memory_words(pointers->memory, address / PAGE * PAGE);
        note->is_outdated = words && memory_checksum(pointers->memory, address) != note->checksum;
        note->is_probed = true;
    }
    return note->is_restless || note->is_outdated;
}

static struct sightings read_again(struct pointers *pointers, struct page_note *note, uint64_t page)
{
    if (pointers->fresh_page != page) {
        const uint64_t *words = memory_words_again(pointers->memory, page);
        if (!words)
            return (struct sightings){pointers->fresh, 0};
        // If it has changed, it may change back before the next pass, which would then take it for followed.
        note->is_outdated |= memory_checksum(pointers->memory, page) != note->checksum;
        collect(pointers, page, words);
    }
    return (struct sightings){pointers->fresh, pointers->fresh_count};
}

struct sightings pointers_within(struct pointers *pointers, uint64_t from, uint64_t to)
{
    uint64_t page = from / PAGE * PAGE;
    struct page_note *note = note_at(pointers, page);
    if (!note || !note->count)
        return (struct sightings){pointers->fresh, 0};
    struct sightings whole = note->is_kept ? (struct sightings){&pointers->kept[note->first], note->count}
                                           : read_again(pointers, note, page);
    uint64_t first = count_before(whole.all, whole.count, (from - page + 7) / 8), end = first;
    for (uint64_t limit = (to - page) / 8 << PLACE_SHIFT; end < whole.count && whole.all[end] < limit;)
        end++;
    return (struct sightings){whole.all + first, end - first};
}

uint64_t pointers_skip(struct pointers *pointers, uint64_t from, uint64_t to)
{
    while (from < to) {
        struct page_note *note = note_at(pointers, from);
        if (note && note->count)
            return from;
        from = (from | (note ? PAGE - 1 : NOTES_AT_ONCE * PAGE - 1)) + 1;
    }
    return to;
}
