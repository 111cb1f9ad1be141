#include "containers.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void release(void *block)
{
    uintptr_t page = getpagesize(), start = ((uintptr_t)block + page - 1) / page * page;
    uintptr_t end = ((uintptr_t)block + malloc_usable_size(block)) / page * page;
    if (start < end)
        madvise((void *)start, end - start, MADV_DONTNEED);
    free(block);
}

uint64_t *bits_new(uint64_t count) { return calloc(count / 64 + 1, sizeof(uint64_t)); }

void bits_fill(uint64_t *bits, uint64_t from, uint64_t to, bool value)
{
    while (from < to) {
        uint64_t count = MIN(to - from, 64 - from % 64);
        uint64_t mask = UINT64_MAX >> (64 - count) << from % 64;
        uint64_t *word = &bits[from / 64];
        if (value)
            *word |= mask;
        else if (*word & mask) // leave untouched pages untouched
            *word &= ~mask;
        from += count;
    }
}

uint64_t bits_next(const uint64_t *bits, uint64_t from, uint64_t to)
{
    for (; from < to; from = (from | 63) + 1) {
        uint64_t word = bits[from / 64] >> from % 64;
        if (word) {
            from += __builtin_ctzll(word);
            return from < to ? from : NONE;
        }
    }
    return NONE;
}

bool queue_init(struct queue *queue, uint64_t size)
{
    queue->size = size;
    for (int level = 0; level < QUEUE_LEVELS; level++)
        if (!(queue->levels[level] = bits_new((size >> 6 * level) + 1)))
            return false;
    return true;
}

void queue_free(struct queue *queue)
{
    for (int level = 0; level < QUEUE_LEVELS; level++) {
        release(queue->levels[level]);
        queue->levels[level] = NULL;
    }
}

void queue_push(struct queue *queue, uint64_t index)
{
    for (int level = 0; level < QUEUE_LEVELS; level++, index /= 64)
        bit_set(queue->levels[level], index);
}

static uint64_t queue_next(const struct queue *queue, int level, uint64_t from)
{
    const uint64_t *bits = queue->levels[level];
    uint64_t size = (queue->size >> 6 * level) + 1;
    if (level == QUEUE_LEVELS - 1)
        return bits_next(bits, from, size);
    uint64_t found = bits_next(bits, from, MIN((from | 63) + 1, size));
    if (found != NONE)
        return found;
    uint64_t word = queue_next(queue, level + 1, from / 64 + 1);
    return word == NONE ? NONE : word * 64 + __builtin_ctzll(bits[word]);
}

uint64_t queue_take(struct queue *queue, uint64_t from)
{
    uint64_t found = queue_next(queue, 0, from);
    if (found == NONE && (found = queue_next(queue, 0, 0)) == NONE)
        return NONE;
    uint64_t index = found;
    for (int level = 0; level < QUEUE_LEVELS; level++, index /= 64) {
        bit_clear(queue->levels[level], index);
        if (queue->levels[level][index / 64])
            break;
    }
    return found;
}

static struct entry *slot_of(const struct table *table, uint64_t key)
{
    for (uint64_t at = mix(mix(key));; at++) {
        struct entry *entry = &table->entries[at & (table->capacity - 1)];
        if (entry->key == key || !entry->key)
            return entry;
    }
}

uint64_t table_get(const struct table *table, uint64_t key) { return table->capacity ? slot_of(table, key)->value : 0; }

static bool grow(struct table *table)
{
    struct table larger = {.capacity = MAX(64, 2 * table->capacity), .count = table->count};
    if (!(larger.entries = calloc(larger.capacity, sizeof(struct entry))))
        return false;
    for (uint64_t i = 0; i < table->capacity; i++)
        if (table->entries[i].key)
            *slot_of(&larger, table->entries[i].key) = table->entries[i];
    release(table->entries);
    *table = larger;
    return true;
}

uint64_t *table_put(struct table *table, uint64_t key)
{
    if (4 * table->count >= 3 * table->capacity && !grow(table))
        return NULL;
    struct entry *entry = slot_of(table, key);
    table->count += !entry->key;
    entry->key = key;
    return &entry->value;
}
