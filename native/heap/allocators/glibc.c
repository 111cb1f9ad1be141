// Follows the chain of chunk headers through a run that may be changing.
#include "glibc_caches.h"

#include <unistd.h>

enum {
    MOST_ATTEMPTS = 10,   // the waits between them double, and come to half a second
    FIRST_LONG_STEP = 64, // pages, which take less time to walk than the first wait. Such steps double too.
};

// The arrays must outlive the scan. An area's `detail` is the index of its run.
struct glibc_setup {
    const struct run *runs; // sorted
    uint64_t run_count;
    const uint64_t *fastbins;
    uint64_t fastbin_count;
    uint64_t safe_linking;
    uint64_t patience; // microseconds to wait, at first, for a thread in the middle of malloc
};

struct glibc {
    struct allocator allocator;
    struct caches caches;
    uint64_t patience;
    bool met_gap; // the main heap was taken for one stretch, and ended before its top chunk
    struct run_state {
        uint64_t *anchors;        // by page: a chunk that started at or before it, when a walk last came by
        uint64_t end, generation; // where the run ended, as of this generation of the memory's cache
        // A huge chunk is listed once for each of its pages, and must not write all their anchors each time.
        uint64_t last_anchor, last_size;
    } *states;
};

struct walk {
    struct glibc *glibc;
    struct memory *memory;
    const struct run *run;
    struct run_state *state;
    uint64_t reach;
    piece_visitor *visit;
    void *context;
};

struct walked {
    uint64_t address;
    enum { PAUSED, ENDED, BROKEN } outcome;
};

static uint64_t page_in_run(const struct walk *walk, uint64_t address)
{
    return MIN(address, walk->reach) / PAGE - walk->run->start / PAGE;
}

static uint64_t measure_end(struct walk *walk)
{
    const struct run *run = walk->run;
    walk->state->generation = walk->memory->generation;
    return walk->state->end = run->size_field ? run->base + memory_fresh_word(walk->memory, run->size_field) : run->end;
}

static void accept(struct walk *walk, uint64_t chunk, uint64_t size, bool in_use)
{
    struct run_state *state = walk->state;
    uint64_t first = page_in_run(walk, chunk) + 1, last = page_in_run(walk, chunk + size);
    if (first <= last && (chunk != state->last_anchor || size != state->last_size)) {
        state->last_anchor = chunk, state->last_size = size;
        for (uint64_t page = first; page <= last; page++)
            state->anchors[page] = chunk;
    }
    if (in_use)
        caches_notice(&walk->glibc->caches, chunk, size);
    walk->visit(walk->context, chunk + HEADER, chunk + size + HEADER, in_use ? PIECE_BLOCK : PIECE_FREE);
}

// A run whose size malloc does not note ends with its top chunk, wherever that reaches by now.
static bool is_top(struct walk *walk, uint64_t chunk)
{
    return !walk->run->size_field && memory_fresh_word(walk->memory, walk->run->top_field) == chunk;
}

// A chunk is accepted only once the header after it agrees.
static struct walked follow(struct walk *walk, uint64_t chunk, uint64_t until)
{
    const struct run *run = walk->run;
    struct memory *memory = walk->memory;
    uint64_t end = walk->state->generation == memory->generation ? walk->state->end : measure_end(walk);
    if (end <= run->start) // the whole heap was given back
        return (struct walked){run->start, ENDED};
    uint64_t header = memory_word(memory, chunk + 8);
    while (chunk < until) {
        uint64_t size = header & ~SIZE_FLAGS, next = chunk + size;
        if (!is_plausible_header(header, run->arena_flag) || size < GRANULE)
            return (struct walked){chunk, BROKEN};
        if (next > end && run->size_field && next > (end = measure_end(walk)))
            return (struct walked){chunk, BROKEN};

        const uint64_t *words = next == end && run->size_field ? NULL : memory_words(memory, next);
        if (next >= end && (run->size_field || is_top(walk, chunk))) {
            accept(walk, chunk, size, false);
            return (struct walked){next, ENDED};
        }
        if (!words || !is_plausible_header(words[1], run->arena_flag))
            return (struct walked){chunk, is_top(walk, chunk) ? ENDED : BROKEN};
        uint64_t next_header = words[1], next_size = next_header & ~SIZE_FLAGS;
        bool in_use = next_header & PREV_INUSE;
        // Fenceposts close a run that malloc could not extend.
        if (run->arena_flag ? !next_size && next + HEADER == end : size == GRANULE && next_size == GRANULE) {
            accept(walk, chunk, size + HEADER, false);
            walk->glibc->met_gap |= run->size_field && !run->arena_flag;
            return (struct walked){next + HEADER, ENDED};
        }
        if (size < SMALLEST_CHUNK || !next_size || (!in_use && words[0] != size))
            return (struct walked){chunk, BROKEN};
        accept(walk, chunk, size, in_use);
        chunk = next;
        // Crossing a long chunk, the sweep reads this page again. Only a change from that reading will be noticed.
        header = size > PAGE ? memory_word(memory, next + 8) : next_header;
    }
    return (struct walked){chunk, PAUSED};
}

static uint64_t anchor_before(const struct walk *walk, uint64_t page)
{
    while (!walk->state->anchors[page])
        page--;
    return walk->state->anchors[page];
}

// No chunk begins behind the top one. When a heap shrinks, the anchors of all that it has given back lead nowhere.
static uint64_t at_most_the_top(const struct walk *walk, uint64_t address)
{
    uint64_t top = memory_fresh_word(walk->memory, walk->run->top_field);
    return top >= walk->run->start && top < address ? top : address;
}

// The last step goes to the run's start, which is the only sure boundary however many chunks have merged.
static uint64_t pages_back(int attempt)
{
    return attempt < 2 ? (uint64_t)attempt : attempt < MOST_ATTEMPTS - 1 ? (uint64_t)FIRST_LONG_STEP << (attempt - 2) : NONE;
}

// A boundary can vanish between two reads. Then the walk steps back, further each time, and reads again. It
// never searches forwards for something that looks like a header.
static struct walked follow_patiently(struct walk *walk, uint64_t from, uint64_t until)
{
    uint64_t furthest = 0;
    for (int attempt = 0;; attempt++) {
        struct walked walked = follow(walk, from, until);
        if (walked.outcome != BROKEN)
            return walked;
        if (walked.address > furthest)
            furthest = walked.address, attempt = 0;
        if (attempt == MOST_ATTEMPTS || walk->memory->source.is_still)
            return walked;
        if (attempt > 1)
            usleep(walk->glibc->patience << (attempt - 2));
        uint64_t page = page_in_run(walk, at_most_the_top(walk, walked.address));
        from = anchor_before(walk, page - MIN(page, pages_back(attempt)));
        memory_forget(walk->memory);
    }
}

static uint64_t list(struct allocator *allocator, const struct area *area, uint64_t from, uint64_t until,
                     piece_visitor *visit, void *context)
{
    struct glibc *glibc = (struct glibc *)allocator;
    struct memory *memory = glibc->caches.memory;
    const struct run *run = &glibc->caches.runs[area->detail];
    if (!run->top_field) {
        bool is_mapped = mapped_size(memory, run->start) >= run->end - run->start; // realloc may have extended it
        visit(context, area->start, area->end, is_mapped ? PIECE_BLOCK : PIECE_INTERNAL);
        return 0;
    }
    struct walk walk = {glibc, memory, run, &glibc->states[area->detail], area->reach, visit, context};
    if (!walk.state->anchors) {
        walk.state->anchors = work_allocate(memory->work, page_in_run(&walk, area->reach) + 1, sizeof(uint64_t));
        walk.state->anchors[0] = run->start;
    }
    struct walked walked =
        follow_patiently(&walk, anchor_before(&walk, page_in_run(&walk, from - HEADER)), until - HEADER);
    if (walked.outcome == ENDED && walked.address + HEADER < until) // malloc has given the rest back
        visit(context, walked.address + HEADER, area->reach, PIECE_INTERNAL);
    return walked.outcome == BROKEN ? walked.address : 0;
}

static void find_cached(struct allocator *allocator, cached_visitor *found, void *context)
{
    caches_follow(&((struct glibc *)allocator)->caches, found, context);
}

static bool may_be_cached(struct allocator *allocator, uint64_t start, uint64_t size)
{
    return caches_may_hold(&((struct glibc *)allocator)->caches, start, size + HEADER - 8);
}

static bool is_thread_cache(struct allocator *allocator, uint64_t start, uint64_t size)
{
    return caches_is_tcache(&((struct glibc *)allocator)->caches, start, size + HEADER - 8);
}

EXPORTED enum failure glibc_open(struct memory *memory, const struct glibc_setup *setup, struct allocator **opened)
{
    WORK_BEGIN(memory->work);
    struct glibc *glibc = work_allocate(memory->work, 1, sizeof *glibc);
    glibc->allocator = (struct allocator){
        .list = list, .find_cached = find_cached, .may_be_cached = may_be_cached, .is_thread_cache = is_thread_cache};
    glibc->caches = (struct caches){
        .memory = memory,
        .runs = setup->runs,
        .run_count = setup->run_count,
        .fastbins = setup->fastbins,
        .fastbin_count = setup->fastbin_count,
        .safe_linking = setup->safe_linking,
    };
    glibc->patience = setup->patience;
    glibc->states = work_allocate(memory->work, setup->run_count, sizeof *glibc->states);
    *opened = &glibc->allocator;
    return FINE;
}

EXPORTED enum failure glibc_met_gap(struct memory *memory, const struct glibc *glibc, uint64_t *answer)
{
    *answer = glibc->met_gap;
    return memory->work->failure;
}
