#include "picture.h"

// The allocator reads the pages as it lists its pieces, and the sweep follows right behind it and collects
// their pointers, while they are still in the cache. So the heap is read only once.
struct sweep {
    struct picture *picture;
    const struct area *area;
    uint64_t listed;   // the end of the last piece
    uint64_t page_end; // of the page whose sightings are in hand
    struct sightings in_hand;
};

// Moves on to `end`, and says whether it has passed any pointer.
static bool sweep_to(struct sweep *sweep, uint64_t end)
{
    struct picture *picture = sweep->picture;
    bool passed_any = false;
    for (;;) {
        struct sightings *in_hand = &sweep->in_hand;
        for (uint64_t page = sweep->page_end - PAGE; in_hand->count && page + place_in(*in_hand->all) < end;) {
            in_hand->all++;
            in_hand->count--;
            passed_any = true;
        }
        if (sweep->page_end >= end)
            return passed_any;
        uint64_t next = memory_skip(picture->memory, sweep->page_end, end, ALL_PAGES);
        if (next == end) {
            sweep->page_end = end / PAGE * PAGE;
            return passed_any;
        }
        pointers_read(&picture->pointers, next);
        sweep->page_end = next + PAGE;
        *in_hand = pointers_within(&picture->pointers, next, next + PAGE);
    }
}

static void add_piece(void *context, uint64_t start, uint64_t end, enum use use)
{
    struct sweep *sweep = context;
    struct picture *picture = sweep->picture;
    const struct area *area = sweep->area;
    if (start < area->start || start >= area->end)
        return;
    if (end > area->end) // the area has grown since it was measured, and what lies beyond is not in the picture
        use = use == PIECE_BLOCK ? PIECE_INTERNAL : use, end = area->end;
    bool is_typed = picture->type_of && use == PIECE_BLOCK;
    uint32_t type = is_typed ? types_recognise(&picture->types, start, end - start) : UNTYPED;
    uint64_t number = blocks_add(&picture->blocks, area, start, type == TYPE_DEAD ? PIECE_FREE : use);
    bool is_repeated = start < sweep->listed;
    sweep->listed = MAX(sweep->listed, end);
    if (!picture->type_of)
        return;
    if (use == PIECE_BLOCK) {
        uint64_t beginning = picture_beginning(picture, start);
        picture->beginnings[number] =
            beginning < FIRST_OTHER_BEGINNING ? beginning : MAX(beginning >> 56, FIRST_OTHER_BEGINNING);
        picture->type_of[number] = type;
    }
    bit_put(picture->leaves, number, !sweep_to(sweep, end) && !is_repeated);
}

struct cached_finder {
    struct blocks *blocks;
    void (*found)(void *context, uint64_t number);
    void *context;
};

static void pass_on_cached(void *context, uint64_t start)
{
    struct cached_finder *finder = context;
    uint64_t number = blocks_number_at(finder->blocks, start);
    if (number != NONE && bit(finder->blocks->used, number) &&
        blocks_around(finder->blocks, number, start).address == start)
        finder->found(finder->context, number);
}

void picture_find_cached(struct picture *picture, void (*found)(void *context, uint64_t number), void *context)
{
    struct blocks *blocks = &picture->blocks;
    struct cached_finder finder = {blocks, found, context};
    struct table asked = {0};
    picture->memory->read_ahead = 0;
    for (uint64_t i = 0; i < blocks->area_count; i++) {
        struct allocator *allocator = blocks->areas[i].allocator;
        if (allocator->find_cached && !(*table_put(&asked, blocks->work, (uint64_t)allocator))++)
            allocator->find_cached(allocator, pass_on_cached, &finder);
    }
    work_release(blocks->work, asked.entries);
}

static void make_free(void *context, uint64_t number)
{
    struct blocks *blocks = context;
    bit_clear(blocks->used, number);
    bit_set(blocks->free, number);
}

uint64_t picture_take(struct picture *picture, struct memory *memory, const struct picture_setup *setup)
{
    picture->memory = memory;
    uint64_t most_pieces = blocks_init(&picture->blocks, memory->work, setup->areas, setup->area_count);
    types_init(&picture->types, memory, &picture->blocks, setup->modules, setup->module_count, setup->python);
    if (setup->pointer_allowance) {
        pointers_init(&picture->pointers, memory, &picture->blocks, setup->pointer_allowance);
        picture->type_of = work_allocate(memory->work, most_pieces, sizeof *picture->type_of);
        picture->beginnings = work_allocate(memory->work, most_pieces, 1);
        picture->leaves = bits_new(memory->work, most_pieces);
    }
    memory_forget(memory);
    for (const struct area *area = setup->areas; area < setup->areas + setup->area_count; area++) {
        struct sweep sweep = {.picture = picture, .area = area, .page_end = area->start / PAGE * PAGE};
        memory->read_ahead = area->end;
        blocks_add(&picture->blocks, area, area->start, PIECE_INTERNAL); // in case it has just been given back
        uint64_t broken_at = area->allocator->list(area->allocator, area, area->start, area->end, add_piece, &sweep);
        if (broken_at)
            return broken_at;
    }
    blocks_finish(&picture->blocks);
    picture->types.is_closed = true;
    if (picture->types.python)
        python_types_finish(&picture->types);
    picture_find_cached(picture, make_free, &picture->blocks);
    return 0;
}

bool edges_next(struct edges *edges, struct picture *picture)
{
    edges->count = 0;
    while (!edges->count && edges->position < edges->end) {
        uint64_t from = edges->position, page = from / PAGE * PAGE, to = MIN(edges->end, page + PAGE);
        struct sightings sightings = pointers_within(&picture->pointers, from, to);
        for (uint64_t i = 0; i < sightings.count; i++) {
            struct edge edge = {page + place_in(sightings.all[i]), pointer_in(sightings.all[i])};
            if (!edges->ignored_words || !edges_ignore(edges, edge.location))
                edges->all[edges->count++] = edge;
        }
        edges->position = to < edges->end ? pointers_skip(&picture->pointers, to, edges->end) : to;
    }
    return edges->count;
}

bool edges_next_fresh(struct edges *edges, struct picture *picture)
{
    edges->count = 0;
    while (!edges->count &&
           (edges->position = memory_skip(picture->memory, edges->position, edges->end, ALL_PAGES)) < edges->end) {
        uint64_t to = MIN(edges->end, edges->position / PAGE * PAGE + PAGE);
        const uint64_t *words = memory_words(picture->memory, edges->position);
        for (uint64_t location = edges->position; words && location + 8 <= to; location += 8, words++)
            if (blocks_area_at(&picture->blocks, pointer_in(*words)) && !edges_ignore(edges, location))
                edges->all[edges->count++] = (struct edge){location, pointer_in(*words)};
        edges->position = to;
    }
    return edges->count;
}

bool picture_points_back(struct picture *picture, struct block block, uint64_t pointer, uint64_t start, uint64_t size)
{
    enum { REACH = 256 }; // bytes to either side; a large node may have its links anywhere
    struct edges edges;
    edges_of_range(&edges, MAX(block.address, pointer - REACH), MIN(block.address + block.size, pointer + REACH));
    while (edges_next(&edges, picture))
        for (uint64_t i = 0; i < edges.count; i++)
            if (edges.all[i].pointer - start < size)
                return true;
    return false;
}

uint64_t picture_pointer_at(struct picture *picture, uint64_t location)
{
    struct sightings sightings = pointers_within(&picture->pointers, location, location + 8);
    return sightings.count ? pointer_in(sightings.all[0]) : 0;
}
