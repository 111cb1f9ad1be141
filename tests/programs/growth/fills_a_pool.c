// Keeps 200 kB a second in a pool whose blocks have grown so large that it needs no new one for minutes.
// Right result: `pool` is growing, at 200 kB/s.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pace.h"

enum { BLOCK_BYTES = 64 << 20, ITEM_BYTES = 20000 };

struct block {
    struct block *older;
    size_t used;
    char items[];
} *pool;

static void *take(size_t size) {
    if (!pool || pool->used + size > BLOCK_BYTES) {
        struct block *newer = malloc(sizeof *newer + BLOCK_BYTES);
        *newer = (struct block){pool, 0};
        pool = newer;
    }
    pool->used += size;
    return pool->items + pool->used - size;
}

int main(void) {
    take(1);
    dprintf(1, "ready %d\n", getpid());
    for (;; next_beat(100000)) memset(take(ITEM_BYTES), 1, ITEM_BYTES);
}
