// Loses 100 blocks of 1,000 bytes a second, and never touches them. It keeps as many of 600 bytes.
#include <stdio.h>
#include <stdlib.h>

#include "pace.h"

void *volatile block, **kept;

__attribute__((noipa)) void leak_one(void) { block = malloc(1000); }

__attribute__((noipa)) void keep_one(void) {
    void **link = malloc(600);
    *link = kept;
    kept = link;
}

int main(void) {
    dprintf(1, "ready\n");
    for (;; next_beat(10000)) leak_one(), keep_one();
}
