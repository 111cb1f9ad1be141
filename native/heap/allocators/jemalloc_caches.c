// Finds the free blocks that jemalloc's threads keep for themselves.
//
// Each thread's data has a row of bins, one for each size class. A bin is a stack of pointers, and a thread's
// stacks lie one after another in a block that jemalloc has allocated for them. The data of all threads forms a
// ring. Offsets differ between builds, so the bins and the links are found by their shape.
//
// If a cache is not found, its thread holds its block of stacks, and that holds the cached blocks. They then count
// as in use, but never as lost.
#include "jemalloc.h"

enum {
    BIN_WORDS = 3,
    LONGEST_STACK = 1 << 16, // bytes; from 5.3 on, a bin has only the low 16 bits of its bounds
    BINS_THAT_CONVINCE = 4,
    WORDS_BEFORE_BINS = 512, // at most; the links lie among these too
    WORDS_AMID_BINS = 32,    // before 5.3, other fields lie between the small bins and the large ones
    ATTEMPTS = 4,            // at following the ring, while threads come and go
    MOST_THREADS = 1 << 17,
    MOST_EXPLICIT = 4093, // MALLOCX_TCACHE_MAX
};

// The cached pointers lie in [top, bottom). The stack grows downward.
struct stack {
    uint64_t top, bottom;
};

// False unless these words can be a bin.
static bool read_bin(const struct tree *tree, uint64_t address, struct stack *stack)
{
    uint64_t first = memory_word(tree->memory, address), last = memory_word(tree->memory, address + 16);
    if (tree->is_before_5_3) { // low water and count, requests, bottom
        int32_t count = first >> 32;
        *stack = (struct stack){last - 8ull * MAX(count, 0), last};
        return last && last < HIGHEST_ADDRESS && last % 8 == 0 && count >= -1 && count < LONGEST_STACK / 8;
    }
    uint16_t full = last >> 16, empty = last >> 32, filled = empty - first; // top, requests, bounds
    *stack = (struct stack){first, first + filled};
    return first && first < HIGHEST_ADDRESS && (first | full | empty) % 8 == 0 && filled <= (uint16_t)(empty - full);
}

static bool follows(struct stack stack, uint64_t bottom_before)
{
    return stack.top >= bottom_before && stack.bottom - bottom_before - 1 < LONGEST_STACK;
}

static bool is_row_of_bins(struct tree *tree, uint64_t address)
{
    struct stack first, previous, stack;
    if (!read_bin(tree, address, &first))
        return false;
    previous = first;
    for (int i = 1; i < BINS_THAT_CONVINCE; i++, previous = stack)
        if (!read_bin(tree, address + 8 * BIN_WORDS * i, &stack) || !follows(stack, previous.bottom))
            return false;
    // It may be that of another copy of jemalloc. With metadata_thp, 5.3.1 takes the stacks from a base block.
    return tree_block_at(tree, first.bottom - 8) || base_around(tree->setup, first.bottom - 8);
}

// The offset of the bins within a structure, or NONE.
static uint64_t find_bins(struct tree *tree, uint64_t structure, uint64_t words)
{
    for (uint64_t offset = 0; offset < 8 * words; offset += 8)
        if (is_row_of_bins(tree, structure + offset))
            return offset;
    return NONE;
}

// The offset of a pointer to the next thread, whose word after that points back. Or NONE.
static uint64_t find_link(struct tree *tree, uint64_t thread)
{
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        memory_forget(tree->memory);
        for (uint64_t offset = 0; offset < 8 * WORDS_BEFORE_BINS; offset += 8) {
            uint64_t next = memory_word(tree->memory, thread + offset);
            if (next && next % 8 == 0 && next < HIGHEST_ADDRESS &&
                memory_word(tree->memory, next + offset + 8) == thread)
                return offset;
        }
    }
    return NONE;
}

// An entry of the table is a cache, or a link to the next unused entry, or a mark that is 0 or 1. Its cache has
// the bins within its first three words. Returns their address, or 0 for an unused entry, or NONE for nonsense.
static uint64_t explicit_bins(struct tree *tree, uint64_t table, uint64_t index)
{
    uint64_t cache = memory_word(tree->memory, table + 8 * index), offset;
    if (cache <= 1 || cache - table < 8 * MOST_EXPLICIT)
        return 0;
    return cache % 8 == 0 && cache < HIGHEST_ADDRESS && (offset = find_bins(tree, cache, 3)) != NONE ? cache + offset
                                                                                                      : NONE;
}

static bool is_explicit_table(struct tree *tree, uint64_t table)
{
    uint64_t bins = 0;
    for (uint64_t index = 0; index < MOST_EXPLICIT && !bins; index++)
        bins = explicit_bins(tree, table, index);
    return bins && bins != NONE;
}

// The first thread that is found gives the offsets for all.
static bool is_thread(struct thread_caches *caches, uint64_t address)
{
    if (caches->way_count)
        return is_row_of_bins(caches->tree, address + caches->bins_offset);
    return (caches->bins_offset = find_bins(caches->tree, address, WORDS_BEFORE_BINS)) != NONE &&
           (caches->link_offset = find_link(caches->tree, address)) != NONE;
}

void thread_caches_find(struct thread_caches *caches, struct tree *tree)
{
    *caches = (struct thread_caches){.tree = tree};
    const struct jemalloc_setup *setup = tree->setup;
    for (const uint64_t *variable = setup->variables; variable < setup->variables + setup->variable_count; variable++) {
        uint64_t value = memory_word(tree->memory, *variable) & -8ull;
        if (base_around(setup, value)) {
            if (!caches->explicit_table && is_explicit_table(tree, value))
                caches->explicit_table = value;
        } else if (caches->way_count < MOST_WAYS_IN && is_thread(caches, value)) {
            caches->ways_in[caches->way_count++] = *variable;
        }
        work_spend(tree->memory->work, 8);
    }
}

// The stacks lie in the order of their bins, which tells a bin from other fields and from a disabled one.
// A thread that has exited leaves empty bins behind, which still lead to where its stacks were. That block may be
// the program's by now, so it counts as the cache's only if the cache `is_in_use`, or holds something.
static void visit_cache(struct tree *tree, uint64_t bins, bool is_in_use, cache_visitor *found, void *context)
{
    struct stack stack;
    if (!is_row_of_bins(tree, bins) || !read_bin(tree, bins, &stack))
        return;
    uint64_t own_block = tree_block_at(tree, stack.bottom - 8), bottom = MIN(stack.top, stack.bottom - 8);
    uint64_t end = bins + 8 * (BIN_WORDS * tree->class_limit + (tree->is_before_5_3 ? WORDS_AMID_BINS : 0));
    for (uint64_t at = bins; at < end; at += 8) {
        if (!read_bin(tree, at, &stack) || !follows(stack, bottom))
            continue;
        // The thread's other variables follow its last bin, and may point to a block just beyond the stacks.
        if (stack.top < stack.bottom && tree_block_at(tree, stack.bottom - 8) != own_block)
            continue;
        for (uint64_t place = stack.top, block; place < stack.bottom; place += 8)
            if ((block = memory_word(tree->memory, place)))
                found(context, block, at);
        is_in_use |= stack.top < stack.bottom;
        bottom = stack.bottom;
        at += 8 * (BIN_WORDS - 1);
    }
    if (own_block && is_in_use)
        found(context, own_block, NONE);
    work_spend(tree->memory->work, 16);
}

// Says whether that was all of them. It was not if the ring led through a thread that just exits. Nor is a ring of
// one a proof: a thread that has exited is linked to itself, and a lock that it once held still points to it.
static bool visit_threads(struct thread_caches *caches, uint64_t way_in, cache_visitor *found, void *context)
{
    struct memory *memory = caches->tree->memory;
    struct table seen = {0};
    memory_forget(memory);
    uint64_t first = memory_word(memory, way_in) & -8ull, thread = first;
    if (!is_thread(caches, first))
        return false;
    while (thread && thread % 8 == 0 && seen.count < MOST_THREADS && !(*table_put(&seen, memory->work, thread))++) {
        uint64_t next = memory_word(memory, thread + caches->link_offset);
        visit_cache(caches->tree, thread + caches->bins_offset, next != thread, found, context);
        thread = next;
    }
    work_release(memory->work, seen.entries);
    return thread == first && seen.count > 1;
}

void thread_caches_visit(struct thread_caches *caches, cache_visitor *found, void *context)
{
    struct tree *tree = caches->tree;
    for (uint64_t attempt = 0; attempt < ATTEMPTS * caches->way_count; attempt++)
        if (visit_threads(caches, caches->ways_in[attempt % caches->way_count], found, context))
            break;
    for (uint64_t index = 0, bins; caches->explicit_table && index < MOST_EXPLICIT; index++)
        if ((bins = explicit_bins(tree, caches->explicit_table, index)) && bins != NONE)
            visit_cache(tree, bins, true, found, context);
}

bool thread_caches_bin_holds(struct thread_caches *caches, uint64_t bin, uint64_t block)
{
    struct stack stack;
    if (!read_bin(caches->tree, bin, &stack))
        return true; // it was read in the middle of a change
    for (uint64_t place = stack.top; place < stack.bottom; place += 8)
        if (memory_word(caches->tree->memory, place) == block)
            return true;
    return false;
}
