#include "usage.h"

struct adding {
    struct picture *picture;
    bool residence;
    struct usage usage;
};

static uint64_t resident_bytes(struct memory *memory, uint64_t address, uint64_t end)
{
    uint64_t bytes = 0;
    while ((address = memory_skip(memory, address, end, RESIDENT_PAGES)) < end) {
        uint64_t next = MIN(address / PAGE * PAGE + PAGE, end);
        bytes += next - address;
        address = next;
    }
    return bytes;
}

static void add_piece(void *context, struct block piece)
{
    struct adding *adding = context;
    struct picture *picture = adding->picture;
    bool used = bit(picture->blocks.used, piece.number);
    if (!used && !bit(picture->blocks.free, piece.number))
        return;
    adding->usage.blocks += used;
    *(used ? &adding->usage.used_bytes : &adding->usage.free_bytes) += piece.size;
    if (used && picture->types.python && blocks_area_at(&picture->blocks, piece.address)->allocator->is_pythons)
        adding->usage.small_object_bytes += piece.size;
    if (!adding->residence)
        return;
    picture->memory->read_ahead = blocks_area_at(&picture->blocks, piece.address)->end;
    *(used ? &adding->usage.used_resident_bytes : &adding->usage.free_resident_bytes) +=
        resident_bytes(picture->memory, piece.address, piece.address + piece.size);
}

struct usage usage_of(struct picture *picture, bool residence)
{
    struct adding adding = {picture, residence, {0}};
    blocks_visit_all(&picture->blocks, add_piece, &adding);
    picture->memory->read_ahead = 0;
    return adding.usage;
}
