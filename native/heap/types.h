// Tells the type of a block from its first words. Python gives the types their names.
#pragma once

#include "memory.h"

enum {
    UNTYPED,
    TYPE_FILE,
    MOST_TYPES = 1 << 14, // a quarter of what the narrowest label can count; the others are left for paths
};

struct type {
    uint64_t tag;           // what all blocks of the type have in common: for C++, the address of the vtable
    uint64_t ignored_words; // a bit for each of the first 64 words that holds nothing, whatever it points to
    uint64_t object_offset; // where in the block the program's pointers lead
};

struct types {
    struct memory *memory;
    const struct range *modules; // sorted pages of the loaded modules; they must outlive the scan
    uint64_t module_count;
    struct table by_tag; // 1 + the type
    struct type *all;
    uint64_t count;
    bool is_closed; // no more are added
};

void types_init(struct types *types, struct memory *memory, const struct range *modules, uint64_t count);
uint32_t types_recognise(struct types *types, uint64_t address, uint64_t size);
