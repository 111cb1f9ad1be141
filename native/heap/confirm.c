#include "confirm.h"

#include <string.h>

// Up to this many suspects are looked at even in a short pass. A healthy program has a few, which were on their
// way from malloc to free, and its scan then needs no full pass at all.
enum { FEW_SUSPECTS = 1024 };

struct examination {
    struct confirmation *confirmation;
    struct suspects *suspects;
    struct owners *owners;
    struct picture *picture;
    bool is_full;

    const struct area *area;
    uint64_t page;
    bool is_changed;
    struct range all_owned; // up to the next block that has to be looked at
    uint64_t words_in_use[PAGE_WORDS / 64]; // of a changed page, by what its allocator says now
};

static bool is_open(const struct examination *examination, uint64_t number)
{
    return bit(examination->owners->unowned, number) && !bit(examination->suspects->alive, number);
}

// Of a large block, only the start is compared here. A change further on shows in the checksums of its pages.
static bool has_changed(struct examination *examination, struct block block)
{
    struct edges layout;
    edges_of_block(&layout, examination->picture, block, owners_object(examination->owners, block).type);
    uint64_t sum = 0;
    for (uint64_t at = block.address, end = at + MIN(block.size, PAGE); at + 8 <= end;) {
        const uint64_t *words = memory_words(examination->picture->memory, at);
        for (uint64_t page_end = MIN(end, at / PAGE * PAGE + PAGE); at + 8 <= page_end; at += 8)
            if (words && *words++ && !edges_ignore(&layout, at))
                sum += mix(words[-1] + at);
    }
    uint8_t checksum = 1 + sum % UINT8_MAX, *known = &examination->confirmation->checksums[block.number];
    if (!*known)
        *known = checksum;
    return *known != checksum;
}

static bool is_untouched(struct examination *examination, uint64_t number, uint64_t start, uint64_t end)
{
    struct allocator *allocator = examination->area->allocator;
    struct block block = blocks_get(&examination->picture->blocks, number);
    return block.address == start && block.size + examination->area->overhead == end - start &&
           !(allocator->may_be_cached && allocator->may_be_cached(allocator, start, block.size)) &&
           !has_changed(examination, block);
}

// Compares a piece that the allocator has now with those that the picture has in its place.
static void examine_piece(void *context, uint64_t start, uint64_t end, enum use use)
{
    struct examination *examination = context;
    struct blocks *blocks = &examination->picture->blocks;
    uint64_t page = examination->page, from = MAX(start, page), to = MIN(end, page + PAGE);
    for (uint64_t word = from; word < to && use == PIECE_BLOCK && examination->is_changed; word += 8)
        bit_set(examination->words_in_use, (word - page) / 8);

    from = MAX(start, examination->area->start), to = MIN(end, examination->area->end);
    if (from >= to || (from >= examination->all_owned.start && to <= examination->all_owned.end))
        return;
    uint64_t number = blocks_number_at(blocks, from), last = blocks_number_at(blocks, to - 1);
    for (; (number = bits_next(examination->owners->unowned, number, last + 1)) != NONE; number++)
        if (is_open(examination, number) && (use != PIECE_BLOCK || !is_untouched(examination, number, start, end)))
            suspects_note_alive(examination->suspects, number);
    uint64_t farthest = MIN(last + PAGE_WORDS, blocks->count - 1);
    uint64_t next = MIN(bits_next(examination->owners->unowned, last + 1, farthest), farthest);
    examination->all_owned = (struct range){to, blocks_get(blocks, next).address};
}

static bool is_left_by_allocator(struct examination *examination, uint64_t pointer)
{
    struct blocks *blocks = &examination->picture->blocks;
    uint64_t number = blocks_number_at(blocks, pointer);
    return number != NONE && is_allocators_link(blocks, blocks_around(blocks, number, pointer), pointer);
}

static bool leads_to_news(struct examination *examination, uint64_t pointer)
{
    struct blocks *blocks = &examination->picture->blocks;
    uint64_t number = blocks_number_at(blocks, pointer);
    return number == NONE || !bit(blocks->used, number) || bit(examination->owners->unowned, number);
}

static void examine_changed_page(struct examination *examination)
{
    struct picture *picture = examination->picture;
    struct blocks *blocks = &picture->blocks;
    uint64_t page = examination->page, from = MAX(page, examination->area->start),
             to = MIN(page + PAGE, examination->area->end);
    uint64_t covering = blocks_number_at(blocks, from);
    if (is_open(examination, covering) && to - from == PAGE && covering == blocks_number_at(blocks, to - 1))
        suspects_note_alive(examination->suspects, covering);

    struct edges edges, layout;
    bool is_recent[PAGE_WORDS];
    edges_of_range(&edges, from, to);
    edges_next(&edges, picture);
    for (uint64_t i = 0; i < edges.count; i++)
        is_recent[i] = !pointers_had(&picture->pointers, edges.all[i].location, edges.all[i].pointer);

    for (uint64_t i = 0, offered = NONE; i < edges.count; i++) {
        struct edge edge = edges.all[i];
        uint64_t number = blocks_number_at(blocks, edge.location);
        if (!bit(blocks->used, number)) { // free space in the picture, and perhaps a new block by now
            if ((is_recent[i] || bit(examination->words_in_use, (edge.location - page) / 8)) &&
                !is_left_by_allocator(examination, edge.pointer))
                suspects_note_pointer(examination->suspects, edge.pointer, is_recent[i]);
            continue;
        }
        if (!is_recent[i])
            continue;
        bit_clear(picture->leaves, number);
        struct object holder = owners_object(examination->owners, blocks_around(blocks, number, edge.location));
        edges_of_block(&layout, picture, holder.block, holder.type);
        if (edges_ignore(&layout, edge.location) || !leads_to_news(examination, edge.pointer) ||
            is_left_by_allocator(examination, edge.pointer))
            continue;
        if (!bit(examination->owners->unowned, number) && number != offered)
            owners_offer_again(examination->owners, holder.block, page, page + PAGE);
        offered = number;
        // Where the pages did not fit into the picture, all pointers seem recent. So that proves no change.
        if (is_suspect(examination->suspects, number))
            continue;
        suspects_note_pointer(examination->suspects, edge.pointer, true);
    }
}

// The page of the next block to be looked at even if nothing there has changed, or NONE. An allocator may free
// a block without touching it.
static uint64_t next_open_page(struct examination *examination, uint64_t from)
{
    struct blocks *blocks = &examination->picture->blocks;
    const struct area *area = examination->area;
    if (from >= area->end || (!examination->is_full && examination->confirmation->suspects_left > FEW_SUSPECTS))
        return NONE;
    uint64_t number = blocks_number_at(blocks, MAX(from, area->start)),
             end = blocks_number_at(blocks, area->end - 1) + 1;
    for (; (number = bits_next(examination->owners->unowned, number, end)) != NONE; number++) {
        if (!(examination->is_full ? is_open(examination, number) : is_suspect(examination->suspects, number)))
            continue;
        uint64_t address = blocks_get(blocks, number).address;
        if (address >= from)
            return address / PAGE * PAGE;
    }
    return NONE;
}

static uint64_t next_page_to_read(struct examination *examination, uint64_t from, uint64_t end, enum pages pages,
                                  bool all)
{
    struct picture *picture = examination->picture;
    while (!all && (from = pointers_skip_calm(&picture->pointers, from, end)) < end) {
        uint64_t next = memory_skip(picture->memory, from, end, pages);
        if (next == from)
            break;
        from = next;
    }
    return all ? memory_skip(picture->memory, from, end, pages) : from;
}

// A block that the picture has as free space may have been in use when its page was read, or may have been given
// just what it held in its last life. Its page then never changes, and yet its pointers count.
static void examine_if_newborn(void *context, uint64_t start, uint64_t end, enum use use)
{
    struct examination *examination = context;
    struct picture *picture = examination->picture;
    uint64_t from = MAX(start, examination->area->start), to = MIN(end, examination->area->end);
    if (use != PIECE_BLOCK || from >= to)
        return;
    uint64_t number = blocks_number_at(&picture->blocks, from);
    if (bit(picture->blocks.used, number) && number == blocks_number_at(&picture->blocks, to - 1))
        return;
    struct edges edges;
    for (edges_of_range(&edges, from, to); edges_next(&edges, picture);)
        for (uint64_t i = 0; i < edges.count; i++)
            suspects_note_pointer(examination->suspects, edges.all[i].pointer, false);
}

// Such blocks may lie in the rest of a free piece whose header is in the page that has just changed. Returns as `list`.
static uint64_t examine_behind_header(struct examination *examination)
{
    struct blocks *blocks = &examination->picture->blocks;
    const struct area *area = examination->area;
    uint64_t page = examination->page, behind = page + PAGE;
    if (!area->overhead || behind >= area->end)
        return 0;
    uint64_t number = blocks_number_at(blocks, behind);
    if (bit(blocks->used, number) || bit(examination->picture->leaves, number))
        return 0;
    struct block piece = blocks_around(blocks, number, behind);
    if (piece.address - area->overhead < page)
        return 0;
    uint64_t end = MIN(piece.address + piece.size, area->end);
    return area->allocator->list(area->allocator, area, behind, end, examine_if_newborn, examination);
}

// Returns where the area's layout made no sense, or 0.
static uint64_t examine_area(struct examination *examination, const struct area *area)
{
    struct picture *picture = examination->picture;
    uint64_t first = area->start / PAGE * PAGE, broken_at = 0;
    examination->area = area;
    uint64_t to_read = next_page_to_read(examination, first, area->end, ALL_PAGES, examination->is_full);
    uint64_t open = next_open_page(examination, first);
    for (uint64_t page; (page = MIN(to_read, open)) < area->end;) {
        picture->memory->read_ahead = examination->is_full ? area->end : 0;
        bool is_changed = page == to_read && pointers_read(&picture->pointers, page);
        if (is_changed || page == open) {
            examination->page = page;
            examination->is_changed = is_changed;
            memset(examination->words_in_use, 0, sizeof examination->words_in_use);
            uint64_t from = MAX(page, area->start), until = MIN(page + PAGE, area->end);
            if (!broken_at) // each attempt waits long for the layout to mend itself
                broken_at = area->allocator->list(area->allocator, area, from, until, examine_piece, examination);
        }
        if (is_changed) {
            examine_changed_page(examination);
            broken_at = broken_at ?: examine_behind_header(examination);
        }
        if (page == to_read)
            to_read = next_page_to_read(examination, page + PAGE, area->end, ALL_PAGES, examination->is_full);
        if (page == open)
            open = next_open_page(examination, page + PAGE);
    }
    if (examination->is_full && area->allocator->leaves_no_trace && !broken_at)
        broken_at =
            area->allocator->list(area->allocator, area, area->start, area->end, examine_if_newborn, examination);
    return broken_at;
}

// A root's pointer keeps a block alive wherever in the block it leads.
static void note_root_pointer(void *context, uint64_t pointer)
{
    struct suspects *suspects = context;
    uint64_t number = blocks_number_at(&suspects->owners->picture->blocks, pointer_in(pointer));
    if (number != NONE)
        suspects_note_alive(suspects, number);
}

static void examine_root_page(struct examination *examination, const struct root *root, struct edges *edges)
{
    struct picture *picture = examination->picture;
    if (!(root->flags & (ROOT_STACK | ROOT_DEAD | ROOT_AS_ONE | ROOT_UNPLACED)))
        owners_offer_root(examination->owners, edges, &(struct naming){0});
    for (struct edge *edge = edges->all; edge < edges->all + edges->count; edge++) {
        // A thread runs on after its stack pointer was read, so its "unused" stack may be in use. A pointer
        // that has always lain there is stale. One that turns up was copied, so its block is alive.
        bool is_weak = root->flags & (ROOT_DEAD | ROOT_UNPLACED);
        if (is_weak && is_left_by_allocator(examination, edge->pointer))
            continue;
        if (!(root->flags & ROOT_DEAD) || !pointers_had(&picture->pointers, edge->location, edge->pointer))
            note_root_pointer(examination->suspects, edge->pointer);
    }
}

static void examine_root(struct examination *examination, const struct root *root)
{
    struct picture *picture = examination->picture;
    bool all = examination->is_full || root->flags & ROOT_STACK;
    struct edges edges;
    for (uint64_t at = root->start;
         (at = next_page_to_read(examination, at, root->end, pages_of(root), all)) < root->end; at = edges.end) {
        picture->memory->read_ahead = all ? root->end : 0;
        edges_of_range(&edges, at, MIN(root->end, at / PAGE * PAGE + PAGE));
        if ((pointers_read(&picture->pointers, at) || root->flags & ROOT_STACK) && edges_next(&edges, picture))
            examine_root_page(examination, root, &edges);
    }
    if (root->flags & ROOT_CODE && examination->is_full)
        roots_visit_code(picture, root, note_root_pointer, examination->suspects);
}

static void note_cached(void *context, uint64_t number) { suspects_note_alive(context, number); }

static struct examination examination_of(struct confirmation *confirmation, bool is_full)
{
    struct suspects *suspects = confirmation->suspects;
    struct owners *owners = suspects->owners;
    return (struct examination){confirmation, suspects, owners, owners->picture, .is_full = is_full};
}

void confirm_begin(struct confirmation *confirmation, struct suspects *suspects, const struct roots *roots)
{
    struct picture *picture = suspects->owners->picture;
    *confirmation =
        (struct confirmation){suspects, work_allocate(picture->memory->work, picture->blocks.count + 1, 1), 0};
    struct examination examination = examination_of(confirmation, true);
    struct edges edges;
    for (const struct root *root = roots->ranges; root < roots->ranges + roots->range_count; root++)
        for (edges_of_range(&edges, root->start, root->end);
             root->flags & ROOT_UNPLACED && edges_next(&edges, picture);)
            examine_root_page(&examination, root, &edges);
    confirmation->suspects_left = suspects_update(suspects);
}

void confirm_pass(struct confirmation *confirmation, const struct roots *roots, bool is_full, struct pass *pass)
{
    struct examination examination = examination_of(confirmation, is_full);
    struct picture *picture = examination.picture;
    struct suspects *suspects = examination.suspects;
    uint64_t bytes_read = picture->memory->work->bytes_read, unowned = examination.owners->unowned_count;
    uint64_t acquitted = suspects->acquitted, broken_at = 0;
    pointers_begin_pass(&picture->pointers);
    for (uint64_t i = 0; i < roots->word_count; i++)
        note_root_pointer(suspects, roots->words[i].pointer);
    for (uint64_t i = 0; i < roots->range_count; i++)
        examine_root(&examination, &roots->ranges[i]);
    for (uint64_t i = 0; i < picture->blocks.area_count; i++)
        broken_at = examine_area(&examination, &picture->blocks.areas[i]) ?: broken_at;
    if (is_full)
        picture_find_cached(picture, note_cached, suspects);
    owners_spread(examination.owners);

    uint64_t before = confirmation->suspects_left, left = confirmation->suspects_left = suspects_update(suspects);
    *pass = (struct pass){
        .acquitted = MIN(before - left, suspects->acquitted - acquitted + unowned - examination.owners->unowned_count),
        .suspects = left,
        .changed_pages = picture->pointers.changed_pages,
        .bytes_read = picture->memory->work->bytes_read - bytes_read,
        .broken_at = broken_at,
    };
}
