// Lays out the areas of one copy of jemalloc, and lists their pieces.
#include "jemalloc.h"

#include <time.h>

enum {
    // Numbering pieces takes 2% of an area's size, touched or not. So a block of this size is an area of one piece.
    HUGE_BLOCK = 1 << 20,
    // So is idle space, but for this much at its start, where jemalloc puts new blocks while the scan runs.
    ROOM_TO_GROW = 8 << 20,
    FRESH_BYTES = 32 * PAGE, // the records are read anew after so much of the heap, as the heap itself is
    REST_PER_READING = 4,    // of the caches, which so takes at most a fifth of the time
};

struct jemalloc {
    struct allocator allocator;
    struct memory *heap, records;
    struct jemalloc_setup setup;
    struct tree tree;
    struct thread_caches caches;
    uint64_t generation, fresh_from; // of the heap's memory and of its addresses, when the records were last read

    // Each cached block's bin, or 0 once it has left. Empty until the sweep is over, as it would soon be out of date.
    struct table cached;
    uint64_t cached_until; // the time at which it must be read again; 0 during the sweep
    uint64_t retained_bytes;
    struct stretch *stretches;
    uint64_t stretch_count;
};

static uint64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void note_cached(void *context, uint64_t start, uint64_t bin)
{
    struct jemalloc *jemalloc = context;
    *table_put(&jemalloc->cached, jemalloc->heap->work, start) = bin;
}

static void read_caches(struct jemalloc *jemalloc)
{
    uint64_t began = nanoseconds();
    work_release(jemalloc->heap->work, jemalloc->cached.entries);
    jemalloc->cached = (struct table){0};
    memory_forget(&jemalloc->records);
    thread_caches_visit(&jemalloc->caches, note_cached, jemalloc);
    uint64_t ended = nanoseconds();
    jemalloc->cached_until = jemalloc->records.source.is_still ? NONE : ended + REST_PER_READING * (ended - began);
}

static void find_cached(struct allocator *allocator, void (*found)(void *context, uint64_t start), void *context)
{
    struct jemalloc *jemalloc = (struct jemalloc *)allocator;
    read_caches(jemalloc);
    for (uint64_t i = 0; i < jemalloc->cached.capacity; i++)
        if (jemalloc->cached.entries[i].key)
            found(context, jemalloc->cached.entries[i].key);
}

static void catch_up(struct allocator *allocator, uint64_t address)
{
    struct jemalloc *jemalloc = (struct jemalloc *)allocator;
    uint64_t block = tree_block_at(&jemalloc->tree, address), bin = block ? table_get(&jemalloc->cached, block) : 0;
    if (!bin || bin == NONE)
        return;
    memory_forget(&jemalloc->records); // the slab must be read after the bin, which may have given the block back
    if (!thread_caches_bin_holds(&jemalloc->caches, bin, block))
        *table_put(&jemalloc->cached, jemalloc->heap->work, block) = 0;
}

static void refresh_records(struct jemalloc *jemalloc, uint64_t page)
{
    if (jemalloc->generation == jemalloc->heap->generation && page - jemalloc->fresh_from < FRESH_BYTES)
        return;
    jemalloc->generation = jemalloc->heap->generation;
    jemalloc->fresh_from = page;
    memory_forget(&jemalloc->records);
}

static void list_blocks(const struct jemalloc *jemalloc, const struct extent *extent, piece_visitor *visit,
                        void *context)
{
    uint64_t block = extent->block;
    if (block > extent->start)
        visit(context, extent->start, block, PIECE_INTERNAL);
    for (uint64_t i = 0; i < extent->count; i++, block += extent->size) {
        bool is_free = bit(extent->free, i) || table_get(&jemalloc->cached, block);
        visit(context, block, block + extent->size, is_free ? PIECE_FREE : PIECE_BLOCK);
    }
    if (block < extent->end)
        visit(context, block, extent->end, PIECE_INTERNAL);
}

static bool is_all_of(const struct extent *extent, const struct area *area)
{
    if (extent->use <= EXTENT_LARGE)
        return extent->block == area->start && extent->block + extent->size == area->end;
    return extent->start <= area->start && extent->end >= area->end;
}

static uint64_t list(struct allocator *allocator, const struct area *area, uint64_t from, uint64_t until,
                     piece_visitor *visit, void *context)
{
    struct jemalloc *jemalloc = (struct jemalloc *)allocator;
    if (jemalloc->cached_until && nanoseconds() > jemalloc->cached_until)
        read_caches(jemalloc);
    struct extent extent = {0};
    for (uint64_t page = from & -PAGE; page < until; page = extent.end) {
        refresh_records(jemalloc, page);
        if (!tree_extent_at(&jemalloc->tree, page, (struct range){area->start, area->end}, &extent))
            return page;
        if (extent.use <= EXTENT_LARGE)
            list_blocks(jemalloc, &extent, visit, context);
        else
            visit(context, MAX(extent.start, area->start), extent.end,
                  extent.use == EXTENT_IDLE ? PIECE_FREE : PIECE_INTERNAL);
        if (extent.use >= EXTENT_RETAINED)
            jemalloc->retained_bytes += MIN(extent.end, area->end) - MAX(page, area->start);
    }
    // An area of one piece cannot show what jemalloc has made of it since it was laid out.
    if (area->granule_bits == ONE_PIECE && from == area->start && until == area->end && !is_all_of(&extent, area))
        visit(context, area->start, area->end, PIECE_INTERNAL);
    return 0;
}

// Gives 0 for `opened` if there is no tree. Otherwise the second word is the address of its root.
EXPORTED enum failure jemalloc_open(struct memory *memory, const struct jemalloc_setup *setup, uint64_t opened[2])
{
    WORK_BEGIN(memory->work);
    struct jemalloc *jemalloc = work_allocate(memory->work, 1, sizeof *jemalloc);
    jemalloc->allocator =
        (struct allocator){.list = list, .find_cached = find_cached, .catch_up = catch_up, .leaves_no_trace = true};
    jemalloc->heap = memory;
    jemalloc->setup = *setup;
    memory_init(&jemalloc->records, memory->work, &memory->source);
    jemalloc->tree = (struct tree){.memory = &jemalloc->records, .setup = &jemalloc->setup};
    if (!tree_find(&jemalloc->tree))
        return FINE;
    thread_caches_find(&jemalloc->caches, &jemalloc->tree);
    opened[0] = (uint64_t)jemalloc;
    opened[1] = jemalloc->tree.root;
    return FINE;
}

// Straight after the sweep: the bytes of its areas that are mere addresses.
EXPORTED enum failure jemalloc_retained(struct memory *memory, const struct jemalloc *jemalloc, uint64_t *bytes)
{
    *bytes = jemalloc->retained_bytes;
    return memory->work->failure;
}

// ---- Laying out the areas ----

// As `_Stretch` in tracer/heap/allocators/jemalloc.py.
enum stretch_kind { MANY_PIECES, SINGLE_PIECE, PADDING };

struct stretch {
    uint64_t start, end, kind;
};

struct survey {
    const struct range *ranges;
    uint64_t range_count;
    const struct stretch *found;
    uint64_t count, broken_at;
};

static void add_stretch(struct jemalloc *jemalloc, uint64_t start, uint64_t end, enum stretch_kind kind)
{
    struct stretch *last = jemalloc->stretch_count ? &jemalloc->stretches[jemalloc->stretch_count - 1] : NULL;
    if (start >= end)
        return;
    if (last && last->end == start && last->kind == MANY_PIECES && kind == MANY_PIECES) {
        last->end = end;
        return;
    }
    jemalloc->stretches =
        work_extend(jemalloc->heap->work, jemalloc->stretches, jemalloc->stretch_count, sizeof(struct stretch));
    jemalloc->stretches[jemalloc->stretch_count++] = (struct stretch){start, end, kind};
}

static void add_extent(struct jemalloc *jemalloc, const struct extent *extent, uint64_t start, uint64_t end)
{
    if (extent->shows_padding)
        jemalloc->tree.padding = PAGE;
    if (extent->use == EXTENT_LARGE && extent->size >= HUGE_BLOCK && start == extent->start && end == extent->end) {
        add_stretch(jemalloc, start, extent->block, PADDING);
        add_stretch(jemalloc, extent->block, extent->block + extent->size, SINGLE_PIECE);
        add_stretch(jemalloc, extent->block + extent->size, end, PADDING);
    } else if (extent->use != EXTENT_NONE) {
        add_stretch(jemalloc, start, MIN(end, start + ROOM_TO_GROW), MANY_PIECES);
        add_stretch(jemalloc, start + ROOM_TO_GROW, end, SINGLE_PIECE);
    }
}

// Most of a heap is slabs, whose pages all have entries. A record is read only where the next page has none.
static uint64_t survey_range(struct jemalloc *jemalloc, struct range range)
{
    struct tree *tree = &jemalloc->tree;
    struct extent extent;
    for (uint64_t page = range.start; (page = tree_next(tree, page, range.end)) < range.end;) {

        if (tree_next(tree, page + PAGE, page + 2 * PAGE) == page + PAGE) {
            add_stretch(jemalloc, page, page + PAGE, MANY_PIECES);
            page += PAGE;
            continue;
        }
        if (!tree_extent_at(tree, page, (struct range){page, page + PAGE}, &extent))
            return page;
        add_extent(jemalloc, &extent, page, MIN(extent.end, range.end));
        page = extent.end;
    }
    return jemalloc->records.unread.swapped_pages ? range.start : 0;
}

// Finds the stretches of these ranges that are jemalloc's.
EXPORTED enum failure jemalloc_survey(struct memory *memory, struct jemalloc *jemalloc, struct survey *survey)
{
    WORK_BEGIN(memory->work);
    // Whether large blocks are padded may show only after some have been passed.
    for (uint64_t padding = NONE; padding != jemalloc->tree.padding && !survey->broken_at;) {
        padding = jemalloc->tree.padding;
        jemalloc->stretch_count = 0;
        for (uint64_t i = 0; i < survey->range_count && !survey->broken_at && padding == jemalloc->tree.padding; i++)
            survey->broken_at = survey_range(jemalloc, survey->ranges[i]);
    }
    survey->found = jemalloc->stretches;
    survey->count = jemalloc->stretch_count;
    return FINE;
}
