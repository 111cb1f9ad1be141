// Finds the lost blocks of another process's glibc heap while it runs. tracer/analysis/heap/native.py
// mirrors this interface. Nothing read from the target is trusted.
//
// The order of calls: heap_new, heap_walk, heap_suspect_all, heap_mark, heap_confirm until it finds
// nothing more (with heap_doubt on the way), heap_settle_doubts, heap_classify, and then the queries.
#pragma once

#include "reader.h"

// A run of chunks: the main heap, a heap of another arena, or one mmapped chunk.
struct region {
    uint64_t start, end; // from the first chunk; heap_walk lowers `end` to where it stopped
    uint64_t base;       // the run now ends at `base` plus the word at `size_field`
    uint64_t size_field; // 0 for an mmapped chunk
    uint64_t arena_flag; // what its blocks have for NON_MAIN_ARENA
    uint64_t first;      // heap_new sets this to the index of the region's first granule
};

enum root_flags {
    ROOT_DEAD = 1,         // unused stack
    ROOT_PRIVATE_FILE = 2, // only the pages that the target wrote can hold its pointers
    ROOT_STACK = 4,        // read in every pass, changed or not
};

struct range {
    uint64_t start, end, flags;
};

struct roots {
    const struct range *ranges;
    uint64_t range_count;
    const uint64_t *words; // pointers outside memory: in registers, or left with the kernel
    uint64_t word_count;
};

// The arrays are sorted, and must outlive the heap.
struct setup {
    int memory, pagemap;
    progress_callback *progress;
    struct region *regions;
    uint64_t region_count;
    const uint64_t *fastbins; // the address of each arena's array of them
    uint64_t fastbin_count;
    const struct range *constants; // where a vtable may lie
    uint64_t constant_count;
    uint64_t safe_linking; // whether the links of tcache and fastbins are mangled
    uint64_t patience;     // microseconds to wait, at first, for a thread in the middle of malloc
};

struct usage {
    uint64_t blocks, used_bytes, free_bytes, used_resident_bytes, free_resident_bytes;
};

struct pass {
    uint64_t rescued, suspects; // blocks that this pass cleared, but for reopened ones; and all that are left
    uint64_t changed_pages, bytes_read;
    uint64_t broken_at; // 0 if every chain of chunks held
};

enum state { UNKNOWN, HELD, DIRECT, INDIRECT };

struct block {
    uint64_t address, size, state;
};

// Blocks of one size and tag. The tag is their first word if that may be a vtable, TAG_FILE, or 0.
struct group {
    uint64_t tag, size, held, direct, indirect;
    uint64_t probable; // of the lost ones: those that residue leads to
    uint64_t example;
};
enum { TAG_FILE = 1 };

struct heap;

struct heap *heap_new(const struct setup *setup);
void heap_free(struct heap *heap);
enum failure heap_failure(const struct heap *heap);

// Finds the mmapped chunks in these anonymous ranges. Returns how many it wrote.
uint64_t heap_find_mapped(struct heap *heap, const struct roots *where, struct range *found, uint64_t room);
// Returns the address at which a chain of chunks is broken, or 0.
uint64_t heap_walk(struct heap *heap);
void heap_usage(struct heap *heap, struct usage *usage);

// Says whether heap_path will work: it does if asked for, and if its notes fit in these bytes.
uint64_t heap_suspect_all(struct heap *heap, uint64_t bytes_for_holders);
// A block's holder comes from the first class of roots that reaches it by pointers to the starts of blocks.
void heap_mark(struct heap *heap, const struct roots *classes, uint64_t count);
// Suspects the held blocks that are like many lost ones. Residue in other blocks no longer holds them.
// Says whether there are any; if so, the next pass must be a full one. After that, another call also suspects
// what the remaining ones point to.
uint64_t heap_doubt(struct heap *heap);
void heap_confirm(struct heap *heap, const struct roots *roots, bool changed_only, struct pass *pass);
// Clears the doubted blocks again, unless the evidence has held.
void heap_settle_doubts(struct heap *heap);
// Gives up on the suspects: they count as held.
void heap_acquit(struct heap *heap);
void heap_classify(struct heap *heap);

const struct group *heap_groups(const struct heap *heap, uint64_t *count);
// Fills in the block that each `address` lies in.
void heap_look_up(struct heap *heap, struct block *blocks, uint64_t count);
// Follows the pointers that hold a block back to a root, spending `*hops`. Writes the addresses of the
// `room` pointers nearest to the root, the root's first. Returns the path's length, or 0 if it is unknown.
uint64_t heap_path(struct heap *heap, uint64_t address, uint64_t *pointers, uint64_t room, uint64_t *hops);
