// Counts blocks by size and type, and bytes by whether they are resident.
#include "internal.h"

#include <stdlib.h>

enum { SIZE_BITS = 47, MOST_TAGS = (1 << (64 - SIZE_BITS)) - 1 };

static bool is_constant(const struct heap *heap, uint64_t address)
{
    const struct range *range = heap->setup.constants;
    for (uint64_t count = heap->setup.constant_count; count > 1; count -= count / 2)
        if (range[count / 2].start <= address)
            range += count / 2;
    return heap->setup.constant_count && address - range->start < range->end - range->start;
}

uint64_t tag_of(struct heap *heap, struct chunk chunk, uint64_t word)
{
    if (is_file(chunk, word))
        return TAG_FILE;
    if (word % 8 || !is_constant(heap, word))
        return 0;
    return heap->tags.count < MOST_TAGS || table_get(&heap->tags, word) ? word : 0;
}

// Numbers keys from 1, in the order in which they turn up. 0 when memory runs out.
static uint64_t number_of(struct heap *heap, struct table *table, uint64_t key)
{
    uint64_t known = table_get(table, key);
    if (known)
        return known;
    uint64_t *number = checked(heap, table_put(table, key));
    return number ? *number = table->count : 0;
}

static struct group *group_of(struct heap *heap, uint64_t tag, uint64_t size)
{
    uint64_t tag_number = tag ? number_of(heap, &heap->tags, tag) : 0;
    uint64_t number = number_of(heap, &heap->group_numbers, tag_number << SIZE_BITS | size);
    if (heap->reader.failure)
        return NULL;
    if (number > heap->group_room) {
        struct group *groups = checked(heap, realloc(heap->groups, 2 * number * sizeof *groups));
        heap->groups = groups ?: heap->groups;
        void *samples = checked(heap, realloc(heap->samples, 2 * number * sizeof *heap->samples));
        heap->samples = samples ?: heap->samples;
        if (!groups || !samples)
            return NULL;
        heap->group_room = 2 * number;
    }
    if (number > heap->group_count)
        heap->groups[heap->group_count++] = (struct group){.tag = tag, .size = size};
    return &heap->groups[number - 1];
}

void count_block(struct heap *heap, struct chunk chunk, enum state state)
{
    struct group *group = group_of(heap, tag_of(heap, chunk, first_word(heap, chunk)), block_size(chunk));
    if (!group)
        return;
    ++*(state == HELD ? &group->held : state == DIRECT ? &group->direct : &group->indirect);
    if (state != HELD) {
        group->probable += is_reopened(heap, first_granule(chunk));
        group->example = chunk.address + HEADER;
        return;
    }
    uint64_t place = group->held <= SAMPLES ? group->held - 1 : (mix(chunk.address) >> 32) * group->held >> 32;
    if (place < SAMPLES)
        heap->samples[group - heap->groups][place] = chunk.address + HEADER;
}

static struct group *known_group(struct heap *heap, uint64_t tag, uint64_t size)
{
    uint64_t number = table_get(&heap->group_numbers, (tag ? table_get(&heap->tags, tag) : 0) << SIZE_BITS | size);
    return number && number <= heap->group_count ? &heap->groups[number - 1] : NULL;
}

// False if the block has changed its type since it was counted.
bool uncount_held(struct heap *heap, struct chunk chunk)
{
    struct group *group = known_group(heap, tag_of(heap, chunk, first_word(heap, chunk)), block_size(chunk));
    return group && group->held && group->held--;
}

// A few held blocks of this tag and size. For a rare size, also of the size that it may be a larger form of.
uint64_t sample_like(struct heap *heap, uint64_t tag, struct chunk chunk, uint64_t blocks[2 * SAMPLES])
{
    uint64_t count = 0;
    for (uint64_t less = 0; less <= GRANULE && count < SAMPLES; less += GRANULE) {
        struct group *group = known_group(heap, tag, block_size(chunk) - less);
        for (uint64_t i = 0; group && i < MIN(group->held, SAMPLES); i++)
            blocks[count++] = heap->samples[group - heap->groups][i];
    }
    return count;
}

const struct group *heap_groups(const struct heap *heap, uint64_t *count)
{
    *count = heap->group_count;
    return heap->groups;
}

static uint64_t resident_bytes(struct reader *reader, uint64_t address, uint64_t end)
{
    uint64_t bytes = 0;
    while ((address = reader_skip(reader, address, end)) < end) {
        uint64_t next = MIN((address | (PAGE - 1)) + 1, end);
        bytes += next - address;
        address = next;
    }
    return bytes;
}

void heap_usage(struct heap *heap, struct usage *usage)
{
    struct reader *reader = &heap->reader;
    *usage = (struct usage){.blocks = heap->blocks};
    reader_filter(reader, (struct filter){.skip_swapped = true});
    for (uint64_t start = 0; (start = bits_next(heap->starts, start, heap->granules)) != NONE; start++) {
        struct chunk chunk = chunk_at(heap, start);
        uint64_t block = chunk.address + HEADER, end = MIN(block + block_size(chunk), chunk.region->end);
        reader->ahead = chunk.region->end;
        bool used = bit(heap->used, start);
        *(used ? &usage->used_bytes : &usage->free_bytes) += end - block;
        *(used ? &usage->used_resident_bytes : &usage->free_resident_bytes) += resident_bytes(reader, block, end);
    }
    reader_filter(reader, (struct filter){0});
}
