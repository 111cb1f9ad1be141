// The functions that tracer/heap/native.py calls, in the order in which it calls them. Each phase has its own
// state, and uses only those above it:
//
//   memory     reads pages                      allocators/  list blocks
//   picture    blocks, types and pointers       kinds        the census
//   fields     which pointers are real          owners       the search, and its tree of paths
//   suspects   what has no owner                confirm      passes that try to clear them
//   python_counts  garbage and one-offs         losses       the final word on the rest
#include "confirm.h"
#include "losses.h"
#include "python_counts.h"
#include "usage.h"

struct scan {
    struct memory memory; // first, so that allocators can be handed the scan for it
    struct work work;
    struct picture picture;
    struct kinds kinds;
    struct fields fields;
    struct owners owners;
    struct suspects suspects;
    struct confirmation confirmation;
    struct losses losses;
};

EXPORTED uint64_t scan_size(void) { return sizeof(struct scan); }

// Takes `scan_size` bytes of zeros.
EXPORTED enum failure scan_open(struct scan *scan, const struct source *source, progress_callback *progress)
{
    scan->work.progress = progress;
    WORK_BEGIN(&scan->work);
    memory_init(&scan->memory, &scan->work, source);
    return FINE;
}

EXPORTED enum failure scan_use_second_thread(struct scan *scan)
{
    WORK_BEGIN(&scan->work);
    scan->memory.reader = reader_start(&scan->work, scan->memory.source.process);
    return FINE;
}

EXPORTED void scan_close(struct scan *scan)
{
    if (scan->memory.reader)
        reader_stop(scan->memory.reader);
    work_release_all(&scan->work);
}

// What has been passed over since the last call.
EXPORTED enum failure scan_take_unread(struct scan *scan, struct unread *unread)
{
    *unread = scan->memory.unread;
    scan->memory.unread = (struct unread){0};
    return FINE;
}

EXPORTED enum failure scan_take_picture(struct scan *scan, const struct picture_setup *setup, uint64_t *broken_at)
{
    WORK_BEGIN(&scan->work);
    *broken_at = picture_take(&scan->picture, &scan->memory, setup);
    if (!*broken_at && setup->pointer_allowance)
        kinds_count(&scan->kinds, &scan->picture);
    return FINE;
}

EXPORTED enum failure scan_usage(struct scan *scan, uint64_t residence, struct usage *usage)
{
    WORK_BEGIN(&scan->work);
    *usage = usage_of(&scan->picture, residence);
    return FINE;
}

// It comes straight after the picture, so that the two agree as well as they can.
EXPORTED enum failure scan_read_roots(struct scan *scan, const struct roots *roots)
{
    WORK_BEGIN(&scan->work);
    memory_forget(&scan->memory);
    roots_read(&scan->picture, roots);
    return FINE;
}

EXPORTED enum failure scan_learn(struct scan *scan, uint64_t wide_labels)
{
    WORK_BEGIN(&scan->work);
    fields_learn(&scan->fields, &scan->picture, &scan->kinds);
    owners_init(&scan->owners, &scan->picture, &scan->fields, wide_labels);
    suspects_init(&scan->suspects, &scan->owners);
    memory_forget(&scan->memory);
    return FINE;
}

EXPORTED enum failure scan_claim_anchored(struct scan *scan, const struct roots *roots)
{
    WORK_BEGIN(&scan->work);
    roots_claim_anchored(&scan->owners, roots);
    return FINE;
}

// Once for each class of roots, those that make the most telling owners first.
EXPORTED enum failure scan_search(struct scan *scan, const struct roots *roots)
{
    WORK_BEGIN(&scan->work);
    roots_search(&scan->owners, roots);
    return FINE;
}

// Each slot is the address of one pointer that the picture has already, and is a root of its own. Pointers that
// may be stale are left to the next search.
EXPORTED enum failure scan_search_variables(struct scan *scan, const uint64_t *slots, uint64_t count)
{
    WORK_BEGIN(&scan->work);
    struct edges edges;
    owners_allow(&scan->owners, GRADE_OWNING);
    for (uint64_t i = 0; i < count; i++) {
        for (edges_of_range(&edges, slots[i], slots[i] + 8); edges_next(&edges, &scan->picture);) {
            owners_offer_root(&scan->owners, &edges, &(struct naming){0});
            // The head of a chain may by now lie in an arena that is newer than the walk. The old head leads on.
            owners_offer_word(&scan->owners, edges.all[0].pointer, slots[i]);
        }
    }
    owners_spread(&scan->owners);
    return FINE;
}

EXPORTED enum failure scan_find_suspects(struct scan *scan, const struct roots *roots, uint64_t *count)
{
    WORK_BEGIN(&scan->work);
    confirm_begin(&scan->confirmation, &scan->suspects, roots);
    python_claim_unheld(&scan->suspects);
    *count = scan->confirmation.suspects_left = suspects_update(&scan->suspects);
    return FINE;
}

EXPORTED enum failure scan_confirm(struct scan *scan, const struct roots *roots, uint64_t is_full, struct pass *pass)
{
    WORK_BEGIN(&scan->work);
    confirm_pass(&scan->confirmation, roots, is_full, pass);
    return FINE;
}

// For each range, whether it has a pointer to a block that has no owner.
EXPORTED enum failure scan_leads_to_unowned(struct scan *scan, const struct roots *roots, uint64_t *answers)
{
    WORK_BEGIN(&scan->work);
    struct edges edges;
    for (uint64_t i = 0; i < roots->range_count; i++) {
        for (edges_of_range(&edges, roots->ranges[i].start, roots->ranges[i].end);
             edges_next(&edges, &scan->picture);) {
            for (uint64_t j = 0; j < edges.count; j++) {
                uint64_t number = blocks_number_at(&scan->picture.blocks, edges.all[j].pointer);
                answers[i] |= number != NONE && bit(scan->owners.unowned, number);
            }
        }
    }
    return FINE;
}

EXPORTED enum failure scan_settle(struct scan *scan)
{
    WORK_BEGIN(&scan->work);
    suspects_update(&scan->suspects);
    python_claim_unheld(&scan->suspects);
    python_count_pointers(&scan->owners);
    losses_settle(&scan->losses, &scan->suspects);
    paths_finish(&scan->owners.paths);
    return FINE;
}

// The results. An array's elements begin with what Python reads, and lie `stride` bytes apart.
struct array {
    const void *elements;
    uint64_t count, stride;
};

EXPORTED enum failure scan_results(struct scan *scan, struct array results[3])
{
    results[0] = (struct array){scan->picture.types.all, scan->picture.types.count, sizeof(struct type)};
    results[1] = (struct array){scan->kinds.all, scan->kinds.count, sizeof(struct kind)};
    results[2] = (struct array){scan->owners.paths.nodes, scan->owners.paths.count, sizeof(struct node)};
    return FINE;
}

// Only for a picture that was taken with a Python.
EXPORTED enum failure scan_python_results(struct scan *scan, struct array results[2])
{
    const struct python_types *python = scan->picture.types.python;
    results[0] = (struct array){python->modules, python->module_count, sizeof *python->modules};
    results[1] = (struct array){python->popular, python->popular_count, sizeof *python->popular};
    return FINE;
}

// The generators and coroutines of those functions that have few. `found` has `room` words, which are zeros.
EXPORTED enum failure scan_rare_generators(struct scan *scan, uint64_t *found, uint64_t room)
{
    const struct python_types *python = scan->picture.types.python;
    for (uint64_t i = 0, count = 0; i < python->generator_count && count < room; i++)
        if (table_get(&python->generators_by_type, python->generators[i].type) <= MOST_SEPARATE_GENERATORS)
            found[count++] = python->generators[i].address;
    return FINE;
}

// As `Fate` in tracer/scan_result.py.
enum { UNKNOWN, HELD, DIRECTLY_LOST, INDIRECTLY_LOST };

struct fate {
    uint64_t address, fate, size, type, node;
};

static struct fate fate_of(struct scan *scan, struct block block)
{
    uint64_t fate = !bit(scan->owners.unowned, block.number)   ? HELD
                    : bit(scan->losses.indirect, block.number) ? INDIRECTLY_LOST
                                                               : DIRECTLY_LOST;
    return (struct fate){block.address, fate, block.size, owners_object(&scan->owners, block).type,
                         paths_resolve(&scan->owners.paths, owners_label(&scan->owners, block.number))};
}

// Fills in the rest of each, for the block that its address lies in.
EXPORTED enum failure scan_look_up(struct scan *scan, struct fate *fates, uint64_t count)
{
    struct blocks *blocks = &scan->picture.blocks;
    for (struct fate *fate = fates; fate < fates + count; fate++) {
        uint64_t address = fate->address, number = blocks_number_at(blocks, address);
        if (number != NONE && bit(blocks->used, number))
            *fate = fate_of(scan, blocks_around(blocks, number, address));
        fate->address = address;
    }
    return FINE;
}

// There must be room for as many as the tallies count.
EXPORTED enum failure scan_list_lost(struct scan *scan, struct fate *fates)
{
    FOR_EACH_BIT (number, scan->owners.unowned, scan->picture.blocks.count)
        *fates++ = fate_of(scan, blocks_get(&scan->picture.blocks, number));
    return FINE;
}
