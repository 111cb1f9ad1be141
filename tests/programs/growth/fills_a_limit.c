// Leaks ten mappings a second that cannot merge, or with an argument, ten blocks of that many bytes that it never touches.
// Right result: a forecast for vm.max_map_count, or under ulimit -v for the address space.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pace.h"

void *volatile kept;

int main(int argc, char **argv) {
    dprintf(1, "ready %d\n", getpid());
    for (;; next_beat(100000))
        kept = argc > 1 ? malloc(atol(argv[1])) : mmap(NULL, 4096, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}
