// Recognises CPython's objects, in the blocks of any allocator.
//
// An object begins with its reference count and its type. Before it lie 0, 16 or 32 bytes: the collector's links,
// and the pointers to its attributes and weak references. The type says how many, so a block is an object only
// if a real type stands at the very place where that type would put it.
#pragma once

#include "blocks.h"

// What tracer/heap/python knows of the interpreter.
struct python_setup {
    uint64_t type_type, module_type, tuple_type, list_type, set_type, code_type; // addresses
    uint64_t frame_type;
    uint64_t weak_types[3];                                                     // a reference, and two proxies
    uint64_t generator_types[3];                                                // with coroutines, of both kinds
    uint64_t preheader_flags, inline_values_flag;                               // of tp_flags
    uint64_t generator_code, stack_top, stack_base;                             // offsets
    uint64_t version;                                                           // the minor one
    uint64_t start, end;                                                        // of the interpreter's module
};

// An object that many references lead to.
struct popular {
    uint64_t address, type, references;
    uint64_t pointers; // that were found, once python_counts.c has looked
};

// A few generators or coroutines of one function are parts of the program, as threads are. Many are its data.
enum { MOST_SEPARATE_GENERATORS = 15 };

struct generator {
    uint64_t address, type;
};

struct python_types {
    struct python_setup setup;
    struct table by_address; // 1 + the type, for all that was tried
    uint64_t *modules, module_count;
    struct popular *popular;
    uint64_t popular_count;
    struct generator *generators; // the first few of each type
    uint64_t generator_count;
    struct table generators_by_type; // how many there are
    uint64_t *ends, end_count;       // during the sweep: of what is in use of lists and of frames
    uint16_t *spare_words;           // by piece, after it: the room behind those ends
};

// A count that is no smaller is that of an immortal object, from 3.12 on.
#define IMMORTAL_COUNT (1ull << 30)

// The reference count in an object's first word, or 0 if that is none. From 3.14, a freed object has a link
// there, and a live one has flags in the top bits.
static inline uint64_t python_count_in(uint64_t word)
{
    enum { FLAG_BITS = 4, FLAGS_SHIFT = 48, COUNT_BITS = 33 };
    uint64_t count = word & ((1ull << FLAGS_SHIFT) - 1);
    return count >> COUNT_BITS || word >> (FLAGS_SHIFT + FLAG_BITS) ? 0 : count;
}

struct types;
// After the sweep.
void python_types_finish(struct types *types);
// UNTYPED if the block is no object, and TYPE_DEAD if it is one that waits on a free list.
uint32_t python_recognise(struct types *types, uint64_t address, uint64_t size);
