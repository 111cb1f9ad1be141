// A healthy daemon: six caches that are full from the start, whose entries live from a second to ten minutes.
// Right result: no finding.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "pace.h"

enum { PER_SECOND = 20, MOST = 600 * PER_SECOND };

// Each cache has a function and a global of its own. Half of them evict the oldest entry, and half any entry.
#define CACHE(name, seconds, evicts_at_random) \
    void *name[seconds * PER_SECOND]; \
    __attribute__((noipa)) void fill_##name(long turn, int is_full) { \
        long slot = (evicts_at_random && is_full ? rand() : turn) % (seconds * PER_SECOND); \
        size_t size = 100 + rand() % 900; \
        free(name[slot]); \
        name[slot] = memset(malloc(size), 1, size); \
    }
CACHE(replies, 1, 0)
CACHE(lookups, 10, 1)
CACHE(tokens, 30, 0)
CACHE(routes, 100, 1)
CACHE(sessions, 600, 0)
CACHE(hosts, 600, 1)

static void (*const fills[])(long, int) = {fill_replies, fill_lookups, fill_tokens, fill_routes, fill_sessions, fill_hosts};

int main(void) {
    srand(getpid());
    for (long turn = 0;; turn++) {
        for (size_t i = 0; i < sizeof fills / sizeof *fills; i++) fills[i](turn, turn >= MOST);
        if (turn == 10 * MOST) dprintf(1, "ready %d\n", getpid());
        if (turn >= 10 * MOST) next_beat(1000000 / PER_SECOND);
    }
}
