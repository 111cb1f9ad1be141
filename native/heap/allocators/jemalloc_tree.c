// Finds jemalloc's base blocks and its radix tree by their shape, and reads the records of extents.
#include "jemalloc.h"

#include <string.h>
#include <unistd.h>

#define BASE_ALIGNMENT (2ull << 20)

enum {
    PAGE_BITS = 12,
    MOST_ATTEMPTS = 10,     // the waits between them double, and come to half a second
    ENTRIES_TRIED = 8,      // of a leaf that may be none; a slab has at most five pages that are not its ends
    SMALLEST_LARGE = 16384, // the first size class that has no slabs
    LONGEST_CACHE = 16 << 20,
};

// jemalloc's `edata_t`, which was `extent_t` before 5.3.
struct record {
    uint64_t bits, address, size; // the last has a serial number below the page size
    uint64_t links[5];
    uint64_t free[MOST_SLOTS / 64];
};

// In `bits`. From 5.3 on, there are two more before the class.
enum { ARENA_MASK = 0xfff, SLAB_BIT = 1 << 12, OLD_CLASS_SHIFT = 18, NEW_CLASS_SHIFT = 20 };
enum { ACTIVE, DIRTY, MUZZY, RETAINED, IN_TRANSITION, MERGING };

// ---- Base blocks ----

// It is aligned to a huge page. Its header ends with a record, in no arena, of the space that is still unused.
struct base_header {
    uint64_t size, next, bits, unused_start;
};

struct base_search {
    const struct range *ranges;
    uint64_t range_count;
    struct range *found;
    uint64_t room, count;
};

static uint64_t base_size_at(struct memory *memory, uint64_t address)
{
    const struct base_header *header = (const struct base_header *)memory_words(memory, address);
    return header && header->size % BASE_ALIGNMENT == 0 && header->next % BASE_ALIGNMENT == 0 &&
                   (header->bits & (ARENA_MASK | SLAB_BIT)) == ARENA_MASK &&
                   header->unused_start - address - 1 < header->size
               ? header->size
               : 0;
}

EXPORTED enum failure jemalloc_find_bases(struct memory *memory, struct base_search *search)
{
    WORK_BEGIN(memory->work);
    memory_forget(memory);
    memory->read_ahead = 0;
    for (const struct range *range = search->ranges; range < search->ranges + search->range_count; range++) {
        for (uint64_t at = range->start; search->count < search->room;) {
            if ((at = (at + BASE_ALIGNMENT - 1) & -BASE_ALIGNMENT) >= range->end)
                break;
            uint64_t size = base_size_at(memory, at);
            if (size && size <= range->end - at)
                at = (search->found[search->count++] = (struct range){at, at + size}).end;
            else
                at = memory_words(memory, at) ? at + PAGE : memory_skip(memory, at + PAGE, range->end, ALL_PAGES);
        }
    }
    memory->unread = (struct unread){0}; // the sweep comes by these pages again
    return FINE;
}

const struct range *base_around(const struct jemalloc_setup *setup, uint64_t address)
{
    if (!setup->base_count)
        return NULL;
    const struct range *base = &setup->bases[search_starts(setup->bases, setup->base_count, sizeof *base, address)];
    return address - base->start < base->end - base->start ? base : NULL;
}

// ---- The tree ----

// An entry of a leaf has flags below the record's address, and the size class above it.
static uint64_t record_in(uint64_t entry) { return entry & (HIGHEST_ADDRESS - 1) & -(uint64_t)RECORD_ALIGNMENT; }

static unsigned shift_at(const struct tree *tree, unsigned level)
{
    return PAGE_BITS + tree->bits * (tree->levels - 1 - level);
}

static uint64_t index_at(const struct tree *tree, unsigned level, uint64_t page)
{
    return page >> shift_at(tree, level) & ((1ull << tree->bits) - 1);
}

// The address of the page's entry. If it has none, this is 0, and `*next` is the next page that can have one.
static uint64_t entry_of(struct tree *tree, uint64_t page, uint64_t *next)
{
    uint64_t node = tree->root;
    for (unsigned level = 0; level + 1 < tree->levels; level++) {
        if (!(node = record_in(memory_word(tree->memory, node + 8 * index_at(tree, level, page))))) {
            *next = (page | ((1ull << shift_at(tree, level)) - 1)) + 1;
            return 0;
        }
    }
    return node + 8 * tree->leaf_words * index_at(tree, tree->levels - 1, page);
}

static uint64_t record_of(struct tree *tree, uint64_t page)
{
    uint64_t next, entry = entry_of(tree, page, &next);
    return entry ? record_in(memory_word(tree->memory, entry)) : 0;
}

uint64_t tree_next(struct tree *tree, uint64_t page, uint64_t end)
{
    for (uint64_t next; page < end; page = next) {
        uint64_t entry = entry_of(tree, page, &next);
        if (!entry)
            continue;
        uint64_t in_leaf = (1ull << tree->bits) - index_at(tree, tree->levels - 1, page);
        uint64_t count = MIN(in_leaf, (PAGE - entry % PAGE) / 8 / tree->leaf_words);
        const uint64_t *words = memory_words(tree->memory, entry);
        if (!words)
            memory_skip(tree->memory, entry, entry + 8, ALL_PAGES); // notes it if it is in swap
        for (uint64_t i = 0; words && i < count; i++)
            if (record_in(words[i * tree->leaf_words]))
                return MIN(page + i * PAGE, end);
        next = page + count * PAGE;
    }
    return end;
}

// Before 5.3, a record can straddle two pages.
static bool read_record(struct tree *tree, uint64_t address, struct record *record)
{
    for (uint64_t done = 0; done < sizeof *record; done += RECORD_ALIGNMENT) {
        const uint64_t *words = memory_words(tree->memory, address + done);
        if (!words)
            return false;
        memcpy((char *)record + done, words, RECORD_ALIGNMENT);
    }
    return true;
}

// The index of the first entry from `index` on that is not empty, or the size of the node.
static uint64_t first_entry(struct tree *tree, uint64_t node, unsigned words_each, uint64_t index)
{
    while (index < 1ull << tree->bits) {
        uint64_t at = node + 8 * words_each * index;
        const uint64_t *words = memory_words(tree->memory, at);
        if (words && record_in(*words))
            break;
        index += words ? 1 : (PAGE - at % PAGE) / 8 / words_each;
    }
    return MIN(index, 1ull << tree->bits);
}

static bool has_room_for_node(const struct tree *tree, uint64_t node, unsigned words_each)
{
    const struct range *base = base_around(tree->setup, node);
    return base && node % RECORD_ALIGNMENT == 0 && base->end - node >= (8ull * words_each) << tree->bits;
}

// Takes the variable for an entry of the root, and goes down to a record. That tells the address of its extent,
// and so the place that the entry has in the root. It is the root if the way back down leads to the same record.
static bool try_root_entry(struct tree *tree, uint64_t variable)
{
    uint64_t node = memory_word(tree->memory, variable), size = 1ull << tree->bits;
    for (unsigned level = 1; level + 1 < tree->levels && has_room_for_node(tree, node, 1); level++)
        node = memory_word(tree->memory, node + 8 * first_entry(tree, node, 1, 0));
    if (!has_room_for_node(tree, node, tree->leaf_words))
        return false;
    uint64_t index = 0;
    for (int tried = 0; tried < ENTRIES_TRIED && (index = first_entry(tree, node, tree->leaf_words, index)) < size;
         tried++, index++) {
        uint64_t entry = node + 8 * tree->leaf_words * index, address = record_in(memory_word(tree->memory, entry));
        struct record record;
        if (!base_around(tree->setup, address) || !read_record(tree, address, &record) || record.size < PAGE)
            continue;
        uint64_t first = record.address & -PAGE, ends[] = {first, first + (record.size & -PAGE) - PAGE}, next;
        for (int i = 0; i < 2; i++) {
            tree->root = variable - 8 * index_at(tree, 0, ends[i]);
            if (ends[i] && tree->root >= tree->setup->globals.start &&
                tree->root + 8 * size <= tree->setup->globals.end && entry_of(tree, ends[i], &next) == entry)
                return true;
        }
    }
    return false;
}

// The record in a base block's header has the limit of the size classes, which is always above 128, for its class.
// So the place of its highest bit tells the version.
static bool learn_version(struct tree *tree, uint64_t base)
{
    uint64_t bits = memory_word(tree->memory, base + offsetof(struct base_header, bits));
    tree->is_before_5_3 = !(bits >> NEW_CLASS_SHIFT & 128);
    tree->class_limit = bits >> (tree->is_before_5_3 ? OLD_CLASS_SHIFT : NEW_CLASS_SHIFT) & 255;
    return tree->class_limit >= 128;
}

bool tree_find(struct tree *tree)
{
    // For addresses of 48 bits, and of 57. jemalloc's build takes the latter if its machine could use them.
    static const struct {
        unsigned levels, bits, leaf_words;
    } shapes[] = {{2, 18, 1}, {3, 15, 2}};
    const struct jemalloc_setup *setup = tree->setup;
    for (const uint64_t *variable = setup->variables; variable < setup->variables + setup->variable_count; variable++) {
        const struct range *base = base_around(setup, memory_word(tree->memory, *variable));
        for (size_t i = 0; base && i < sizeof shapes / sizeof *shapes; i++) {
            tree->levels = shapes[i].levels, tree->bits = shapes[i].bits, tree->leaf_words = shapes[i].leaf_words;
            if (try_root_entry(tree, *variable))
                return learn_version(tree, base->start);
        }
    }
    return false;
}

// ---- Extents ----

// Four classes for each doubling.
static uint64_t large_class_size(uint64_t index) { return (SMALLEST_LARGE / 4ull * (4 + index % 4)) << index / 4; }

static bool decode_slab(const struct size_class *class, const struct record *record, uint64_t free_count,
                        struct extent *extent)
{
    extent->use = EXTENT_SLAB, extent->size = class->size, extent->count = class->slots;
    for (uint64_t i = 0; 64 * i < class->slots; i++)
        free_count -= __builtin_popcountll(extent->free[i] = record->free[i]);
    return !free_count && extent->block == extent->start && extent->end - extent->start == class->slab_size;
}

// From 5.3.1 on, a large block is rounded to pages rather than to its class. So the extent gives its size. The
// profiler gives a small block that it samples an extent of its own.
static bool decode_large(const struct tree *tree, uint64_t class, struct extent *extent)
{
    uint64_t small_count = tree->setup->class_count, room = extent->end - extent->start;
    extent->use = EXTENT_LARGE, extent->count = 1;
    extent->shows_padding =
        extent->block != extent->start || (class >= small_count && room > large_class_size(class - small_count));
    uint64_t padding = extent->shows_padding ? PAGE : tree->padding;
    extent->size = class < small_count ? tree->setup->classes[class].size : room - padding;
    return extent->block % RECORD_ALIGNMENT == 0 && extent->size && extent->size <= extent->end - extent->block;
}

static bool decode(struct tree *tree, uint64_t address, struct extent *extent)
{
    struct record record;
    if (!read_record(tree, address, &record) || (record.address | record.size) >= HIGHEST_ADDRESS)
        return false;
    uint64_t start = record.address & -PAGE, end = start + (record.size & -PAGE);
    uint64_t rest = record.bits >> (tree->is_before_5_3 ? OLD_CLASS_SHIFT : NEW_CLASS_SHIFT), class = rest & 255;
    uint64_t state = tree->is_before_5_3 ? record.bits >> 16 & 3 : record.bits >> 17 & 7;
    *extent = (struct extent){start, end, state == RETAINED ? EXTENT_RETAINED : EXTENT_IDLE, .block = record.address};
    if (start == end || state > MERGING || class > tree->class_limit || record_of(tree, start) != address ||
        record_of(tree, end - PAGE) != address)
        return false;
    if (state != ACTIVE || class == tree->class_limit) // the latter while jemalloc moves or purges it
        return true;
    if (!(record.bits & SLAB_BIT))
        return decode_large(tree, class, extent);
    return class < tree->setup->class_count &&
           decode_slab(&tree->setup->classes[class], &record, rest >> 8 & (2 * MOST_SLOTS - 1), extent);
}

static bool covers(struct tree *tree, uint64_t known_page, uint64_t page, struct extent *extent)
{
    uint64_t record = record_of(tree, known_page);
    return record && decode(tree, record, extent) && extent->start <= page && page < extent->end;
}

// Only a slab has entries for the pages between its ends. For any other extent, one of the ends must be found.
static bool read_extent(struct tree *tree, uint64_t page, struct range bounds, struct extent *extent)
{
    if (record_of(tree, page))
        return covers(tree, page, page, extent);
    uint64_t first = bounds.start & -PAGE, last = (bounds.end - 1) & -PAGE;
    if (covers(tree, tree->recent, page, extent) || covers(tree, last, page, extent))
        return true;
    uint64_t before = page;
    for (; before > first && !record_of(tree, before); before -= PAGE)
        work_spend(tree->memory->work, before / PAGE % 64 == 0);
    if (covers(tree, before, page, extent)) {
        tree->recent = extent->start;
        return true;
    }
    *extent = (struct extent){.start = page, .end = tree_next(tree, page + PAGE, last + PAGE), .use = EXTENT_NONE};
    return true;
}

bool tree_extent_at(struct tree *tree, uint64_t page, struct range bounds, struct extent *extent)
{
    for (int attempt = 0; !read_extent(tree, page, bounds, extent); attempt++) {
        if (attempt == MOST_ATTEMPTS || tree->memory->source.is_still)
            return false;
        if (attempt > 1)
            usleep(tree->setup->patience << (attempt - 2));
        memory_forget(tree->memory);
    }
    return true;
}

// It is asked only about the blocks that hold caches, so it need not look far back, nor wait.
uint64_t tree_block_at(struct tree *tree, uint64_t address)
{
    struct extent extent;
    if (address - LONGEST_CACHE >= HIGHEST_ADDRESS - LONGEST_CACHE ||
        !read_extent(tree, address & -PAGE, (struct range){address - LONGEST_CACHE, address + 1}, &extent) ||
        extent.use > EXTENT_LARGE || address - extent.block >= extent.count * extent.size)
        return 0;
    return address - (address - extent.block) % extent.size;
}
