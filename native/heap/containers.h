// Bitmaps, an ordered queue and a hash table. They rely on calloc: untouched parts cost no memory.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden) // so that calls are direct

#define NONE UINT64_MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline uint64_t mix(uint64_t value)
{
    value *= 0x9e3779b97f4a7c15;
    return value ^ value >> 29;
}

// Frees a block, and gives its pages to the kernel: malloc would keep tens of megabytes after a scan.
void release(void *block);

uint64_t *bits_new(uint64_t count);
void bits_fill(uint64_t *bits, uint64_t from, uint64_t to, bool value);
// The first set bit in [from, to), or NONE.
uint64_t bits_next(const uint64_t *bits, uint64_t from, uint64_t to);

static inline bool bit(const uint64_t *bits, uint64_t index) { return bits[index / 64] >> index % 64 & 1; }

static inline void bit_set(uint64_t *bits, uint64_t index) { bits[index / 64] |= 1ull << index % 64; }

static inline void bit_clear(uint64_t *bits, uint64_t index) { bits[index / 64] &= ~(1ull << index % 64); }

// A set of indices. Each level has a bit for every word of the level below that is not empty.
enum { QUEUE_LEVELS = 4 };
struct queue {
    uint64_t *levels[QUEUE_LEVELS];
    uint64_t size;
};

bool queue_init(struct queue *queue, uint64_t size);
void queue_free(struct queue *queue);
void queue_push(struct queue *queue, uint64_t index);
// Removes the first index at or after `from`, wrapping around. NONE when empty.
uint64_t queue_take(struct queue *queue, uint64_t from);

struct entry {
    uint64_t key, value; // key 0 marks a free slot
};

struct table {
    struct entry *entries;
    uint64_t capacity, count;
};

uint64_t table_get(const struct table *table, uint64_t key); // 0 if absent
uint64_t *table_put(struct table *table, uint64_t key);      // NULL when memory runs out

#pragma GCC visibility pop
