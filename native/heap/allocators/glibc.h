// glibc's malloc, from 2.28 on. tracer/heap/allocators/glibc.py finds its variables and its runs of chunks.
#pragma once

#include "../allocator.h"

// A chunk has two words of header: the previous chunk's size if that is free (or else the last of its data), and
// its own size with three flags. Its block, which malloc returns, comes after them.
#define GRANULE 16ull
#define HEADER 16ull
#define SMALLEST_CHUNK 32ull
#define PREV_INUSE 1ull
#define IS_MMAPPED 2ull
#define NON_MAIN_ARENA 4ull
#define SIZE_FLAGS 7ull

// A run of chunks: a stretch of the main heap, a heap of another arena, or one mmapped chunk.
struct run {
    uint64_t start, end;
    uint64_t base, size_field; // if the run can change its size, it now ends at `base` plus the word at `size_field`
    uint64_t top_field;        // the address of the arena's pointer to its top chunk; 0 for an mmapped chunk
    uint64_t arena_flag;       // what its chunks have for NON_MAIN_ARENA
};

// The length of the mapping that an mmapped chunk at this page takes up, or 0.
static inline uint64_t mapped_size(struct memory *memory, uint64_t address)
{
    const uint64_t *words = memory_words(memory, address);
    if (!words || words[0] > 1 || (words[1] & SIZE_FLAGS) != IS_MMAPPED) // 1 marks huge pages
        return 0;
    uint64_t size = words[1] - IS_MMAPPED;
    if (size % PAGE == 0)
        return size;
    return (size + HEADER) % PAGE == 0 ? size + HEADER : 0; // glibc 2.43 leaves out the header
}

static inline bool is_plausible_header(uint64_t header, uint64_t arena_flag)
{
    return !(header & (8 | IS_MMAPPED | (NON_MAIN_ARENA ^ arena_flag))) && header < HIGHEST_ADDRESS;
}
