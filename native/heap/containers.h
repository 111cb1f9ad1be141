// Bitmaps, an ordered queue and a hash table.
#pragma once

#include "work.h"

// Spreads a value's bits, by Fibonacci hashing.
static inline uint64_t mix(uint64_t value)
{
    value *= 0x9e3779b97f4a7c15;
    return value ^ value >> 29;
}

// A key for a table, from several values. Two of them agree by chance once in 2^63 times.
static inline uint64_t key_of(uint64_t first, uint64_t second) { return mix(mix(first) + second) | 1; }

uint64_t *bits_new(struct work *work, uint64_t count);
// The first set bit in [from, to), or NONE.
uint64_t bits_next(const uint64_t *bits, uint64_t from, uint64_t to);

static inline bool bit(const uint64_t *bits, uint64_t index) { return bits[index / 64] >> index % 64 & 1; }

static inline void bit_set(uint64_t *bits, uint64_t index) { bits[index / 64] |= 1ull << index % 64; }

static inline void bit_clear(uint64_t *bits, uint64_t index) { bits[index / 64] &= ~(1ull << index % 64); }

static inline void bit_put(uint64_t *bits, uint64_t index, bool value)
{
    bits[index / 64] = (bits[index / 64] & ~(1ull << index % 64)) | (uint64_t)value << index % 64;
}

#define FOR_EACH_BIT(index, bits, count) \
    for (uint64_t index = 0; (index = bits_next(bits, index, count)) != NONE; index++)

// A set of numbers that gives them back in rising order, round after round. Blocks are numbered by address, so
// a search that takes them from such a queue sweeps through memory instead of jumping about.
// Each level has a bit for every word of the level below that is not empty.
enum { QUEUE_LEVELS = 4 };
struct queue {
    uint64_t *levels[QUEUE_LEVELS];
    uint64_t size, position;
};

void queue_init(struct queue *queue, struct work *work, uint64_t size);
bool queue_is_empty(const struct queue *queue);
// Removes the next number. NONE when the queue is empty.
uint64_t queue_take(struct queue *queue);

static inline void queue_push(struct queue *queue, uint64_t number)
{
    for (int level = 0; level < QUEUE_LEVELS; level++, number /= 64) {
        bool known_above = queue->levels[level][number / 64];
        bit_set(queue->levels[level], number);
        if (known_above)
            break;
    }
}

struct entry {
    uint64_t key, value; // key 0 marks a free slot
};

struct table {
    struct entry *entries;
    uint64_t capacity, count;
};

static inline struct entry *table_slot(const struct table *table, uint64_t key)
{
    for (uint64_t at = mix(key) >> 20;; at++) { // the upper bits of a product are the well mixed ones
        struct entry *entry = &table->entries[at & (table->capacity - 1)];
        if (entry->key == key || !entry->key)
            return entry;
    }
}

// 0 if the key is absent.
static inline uint64_t table_get(const struct table *table, uint64_t key)
{
    return table->capacity ? table_slot(table, key)->value : 0;
}

// The place of the key's value, which is 0 for a new key. It is good until the next call.
uint64_t *table_put(struct table *table, struct work *work, uint64_t key);
