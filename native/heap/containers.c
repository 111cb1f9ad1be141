#include "containers.h"

enum { FIRST_TABLE_CAPACITY = 64 };

uint64_t *bits_new(struct work *work, uint64_t count) { return work_allocate(work, count / 64 + 1, sizeof(uint64_t)); }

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

void queue_init(struct queue *queue, struct work *work, uint64_t size)
{
    *queue = (struct queue){.size = size};
    for (int level = 0; level < QUEUE_LEVELS; level++)
        queue->levels[level] = bits_new(work, (size >> 6 * level) + 1);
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

bool queue_is_empty(const struct queue *queue) { return queue_next(queue, QUEUE_LEVELS - 1, 0) == NONE; }

uint64_t queue_take(struct queue *queue)
{
    // Numbers just below the last one come first too: a list is often linked backwards through its page.
    uint64_t from = queue->position / 64 * 64, nearby = queue->levels[0][from / 64];
    uint64_t found = nearby ? from + __builtin_ctzll(nearby) : queue_next(queue, 0, from);
    if (found == NONE && (found = queue_next(queue, 0, 0)) == NONE) {
        queue->position = 0;
        return NONE;
    }
    uint64_t number = queue->position = found;
    for (int level = 0; level < QUEUE_LEVELS; level++, number /= 64) {
        bit_clear(queue->levels[level], number);
        if (queue->levels[level][number / 64])
            break;
    }
    return found;
}

static void grow(struct table *table, struct work *work)
{
    struct table larger = {.capacity = MAX(FIRST_TABLE_CAPACITY, 2 * table->capacity), .count = table->count};
    larger.entries = work_allocate(work, larger.capacity, sizeof(struct entry));
    for (uint64_t i = 0; i < table->capacity; i++)
        if (table->entries[i].key)
            *table_slot(&larger, table->entries[i].key) = table->entries[i];
    work_release(work, table->entries);
    *table = larger;
}

uint64_t *table_put(struct table *table, struct work *work, uint64_t key)
{
    if (2 * table->count >= table->capacity) // linear probing slows down quickly beyond half full
        grow(table, work);
    struct entry *entry = table_slot(table, key);
    table->count += !entry->key;
    entry->key = key;
    return &entry->value;
}
