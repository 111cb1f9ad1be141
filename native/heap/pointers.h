// Remembers, for each page that was read, its checksum and the words in it that point into an area.
//
// A search of the heap jumps from block to block, and a system call for each jump would be far slower than
// reading everything once. A copy of the heap would be too large, but the pointers alone are a small part of
// it. They are kept up to an allowance; the pages that come after that are read again when they are needed.
// The checksums tell later passes which pages have changed, so that all others need no second look.
#pragma once

#include "blocks.h"

// A sighting is a pointer, with its place in the page in the upper bits. So they sort by their place.
enum { PLACE_SHIFT = 48 };
static inline uint64_t pointer_in(uint64_t sighting) { return sighting & (HIGHEST_ADDRESS - 1); }
static inline uint64_t place_in(uint64_t sighting) { return 8 * (sighting >> PLACE_SHIFT); }

struct sightings {
    const uint64_t *all;
    uint64_t count;
};

struct page_note {
    uint32_t checksum;
    uint32_t first; // index into `kept`
    uint16_t count;
    uint8_t pass;         // in which it was last read, from 1 on; 0 if never
    bool is_kept : 1;     // or else it must be read again
    bool is_changed : 1;  // in that pass
    bool is_restless : 1; // in any pass but the first
    bool is_outdated : 1; // it was seen to differ between passes, so the next one must look at it
    bool is_probed : 1;
};

struct pointers {
    struct memory *memory;
    struct blocks *blocks;
    uint8_t pass;
    uint64_t changed_pages;

    struct table notes; // arrays of NOTES_AT_ONCE, by 1 + their number
    uint64_t recent_key;
    struct page_note *recent_notes;

    uint64_t *kept, kept_count, kept_room;
    uint64_t fresh_page, fresh_count, fresh[PAGE_WORDS];          // the last page that was read
    uint64_t previous_page, previous_count, previous[PAGE_WORDS]; // the last one that had changed, as it was
};

void pointers_init(struct pointers *pointers, struct memory *memory, struct blocks *blocks, uint64_t allowance);
void pointers_begin_pass(struct pointers *pointers);

// Reads the page at this address, unless this pass has done so. Says whether it is new or has changed.
bool pointers_read(struct pointers *pointers, uint64_t address);
// Whether the page that `pointers_read` has just found changed is known to have had this pointer there before.
bool pointers_had(const struct pointers *pointers, uint64_t location, uint64_t pointer);
// The first address in [from, to) whose page is unknown or has changed in some pass, or `to`.
uint64_t pointers_skip_calm(struct pointers *pointers, uint64_t from, uint64_t to);
// Whether the page differs by now from what was noted. Unless `anew`, it is read at most once between passes.
bool pointers_probe(struct pointers *pointers, uint64_t address, bool anew);

// The sightings in [from, to) of one page, as it was last read. They are good until the next call.
struct sightings pointers_within(struct pointers *pointers, uint64_t from, uint64_t to);
// The first address in [from, to) whose page has any, or `to`.
uint64_t pointers_skip(struct pointers *pointers, uint64_t from, uint64_t to);
