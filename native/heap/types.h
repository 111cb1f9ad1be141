// Tells the type of a block from its first words. Python gives the types their names.
#pragma once

#include "python_types.h"

enum {
    UNTYPED,
    TYPE_FILE,
    TYPE_DEAD, // a Python object on a free list. Its block counts as free.
    MOST_TYPES = 1 << 14, // a quarter of what the narrowest label can count; the others are left for paths
};

enum type_flags {
    IS_PYTHON = 1,
    IS_BUILT_IN = 2,
    IS_MODULE = 4,
    IS_OPAQUE = 8,         // nobody wants to know the paths below it
    HAS_EXACT_FIELDS = 16, // every pointer in it is real, but for its ignored words
    HAS_ELEMENTS = 32,     // its pointers have no names
    HAS_STACK = 64,        // as a frame has, whose unused part keeps old pointers
    MAY_END_IN_PADDING = 128,
    HAS_CLEAN_STORAGE = 256, // unlike a deque's, whose unused part keeps old pointers
    IS_OF_ONE_SIZE = 512,
};

struct type {
    uint64_t tag;           // what all blocks of the type have in common: the address of a vtable or a Python type
    uint64_t ignored_words; // a bit for each of the first 64 words that holds nothing, whatever it points to
    uint64_t object_offset; // where in the block the program's pointers lead
    uint64_t flags;
    uint64_t basic_size; // of a Python object, without its items
};

struct types {
    struct memory *memory;
    const struct range *modules; // sorted pages of the loaded modules; they must outlive the scan
    uint64_t module_count;
    struct blocks *blocks;
    struct python_types *python; // NULL if the process has none
    struct table by_tag; // 1 + the type
    struct type *all;
    uint64_t count;
    bool is_closed; // no more are added
};

void types_init(struct types *types, struct memory *memory, struct blocks *blocks, const struct range *modules,
                uint64_t count, const struct python_setup *python);
uint32_t types_add(struct types *types, struct type type);
// Whether the address is in a module or the heap, where it is safe to look for a type.
bool types_may_lie_at(const struct types *types, uint64_t address);
uint32_t types_recognise(struct types *types, uint64_t address, uint64_t size);
