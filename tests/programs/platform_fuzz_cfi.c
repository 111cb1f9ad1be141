/* platform_fuzz_cfi SEED ROUNDS FILE: compiles mutations of a raw .eh_frame. Build it with sanitizers.
 * Prints how many came out with rows, and how many with damage. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared.h"

u64 compile_eh_frame(const u8 *bytes, u64 size, u64 address, struct row *rows, u64 capacity, u64 *damaged);

static void mutate(u8 *bytes, size_t size)
{
    size_t at = random() % size, length = 1 + random() % 12, from = random() % size;
    length = length < size - at ? length : size - at;
    switch (random() % 5) {
    case 0: bytes[at] ^= 1 << random() % 8; break;
    case 1: bytes[at] = random() % 0x30; break; /* an instruction */
    case 2: memset(bytes + at, "\x00\x7f\x80\xff\x0a\x0b"[random() % 6], length); break;
    case 3: memmove(bytes + at, bytes + from, length < size - from ? length : size - from); break;
    default:
        while (length--)
            bytes[at + length] = random();
    }
}

int main(int count, char **words)
{
    static u8 original[1 << 14];
    size_t whole = fread(original, 1, sizeof original, fopen(words[3], "rb"));
    long with_rows = 0, with_damage = 0;
    srandom(atoi(words[1]));
    for (long round = atol(words[2]); round > 0; round--) {
        size_t size = 1 + random() % (random() % 2 ? whole : whole < 300 ? whole : 300);
        u8 *bytes = memcpy(malloc(size), original, size); /* exactly, so that one byte too far is caught */
        for (int changes = 1 << random() % 6; changes; changes--)
            mutate(bytes, size);
        u64 address = random() % 8 ? 1 << 22 : (u64)random() << 33, damaged;
        u64 needed = compile_eh_frame(bytes, size, address, NULL, 0, &damaged);
        assert(needed <= size);
        u64 room = random() % 2 ? needed : needed / 2;
        struct row *rows = malloc(room * sizeof *rows);
        assert(compile_eh_frame(bytes, size, address, rows, room, &damaged) == needed);
        with_rows += needed > 0;
        with_damage += damaged > 0;
        free(rows);
        free(bytes);
    }
    printf("%ld %ld\n", with_rows, with_damage);
}
