/* A cursor over untrusted bytes. Reading past the end gives zeros and sets `failed`. */
#pragma once

#include <stdbool.h>

#include "shared.h"

struct reader {
    const u8 *section;
    u64 section_address;
    u64 at;
    u64 end;
    bool failed;
};

static inline bool has_more(const struct reader *reader) { return !reader->failed && reader->at < reader->end; }

static inline u64 read_fixed(struct reader *reader, unsigned bytes)
{
    u64 value = 0;
    if (bytes > reader->end - reader->at) {
        reader->failed = true;
        return 0;
    }
    for (unsigned i = 0; i < bytes; i++)
        value |= (u64)reader->section[reader->at++] << 8 * i;
    return value;
}

static inline u64 read_leb(struct reader *reader, bool is_signed)
{
    u64 value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        u64 byte = read_fixed(reader, 1);
        value |= (byte & 0x7f) << shift;
        if (!(byte & 0x80))
            return is_signed && (byte & 0x40) && shift < 57 ? value | ~0ull << (shift + 7) : value;
    }
    reader->failed = true;
    return 0;
}

static inline u64 read_unsigned(struct reader *reader) { return read_leb(reader, false); }
static inline u64 read_signed(struct reader *reader) { return read_leb(reader, true); }

/* Splits off the next `length` bytes. */
static inline struct reader take(struct reader *reader, u64 length)
{
    if (length > reader->end - reader->at) {
        reader->failed = true;
        length = 0;
    }
    struct reader part = *reader;
    part.end = reader->at += length;
    return part;
}

/* A value in one of the DW_EH_PE encodings. The low four bits give its form, and the next three what it counts from. */
static inline u64 read_encoded(struct reader *reader, u8 encoding)
{
    enum { POINTER, ULEB128, UDATA2, UDATA4, UDATA8, SLEB128 = 9, SDATA2, SDATA4, SDATA8, PC_RELATIVE = 0x10 };
    u64 base = (encoding & 0x70) == PC_RELATIVE ? reader->section_address + reader->at : 0;
    if ((encoding & 0x70) > PC_RELATIVE)
        reader->failed = true;
    switch (encoding & 0x0f) {
    case POINTER: case UDATA8: case SDATA8: return base + read_fixed(reader, 8);
    case ULEB128: return base + read_unsigned(reader);
    case UDATA2: return base + read_fixed(reader, 2);
    case UDATA4: return base + read_fixed(reader, 4);
    case SLEB128: return base + read_signed(reader);
    case SDATA2: return base + (short)read_fixed(reader, 2);
    case SDATA4: return base + (s32)read_fixed(reader, 4);
    }
    reader->failed = true;
    return 0;
}
