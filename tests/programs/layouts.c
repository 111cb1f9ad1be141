/* layouts KIND...: lays out its address space as some programs do, leaving room that only looks free.
 * It answers `claim` by taking that room back, and any other line by allocating. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB (1ul << 20)
#define ARENA_BYTES (96 * MIB) /* fits between the loader and the stack even without randomization */

static char *arena;
void *volatile block;

static char *reserve(unsigned long address, int flags)
{
    char *start = mmap((void *)address, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    if (start == MAP_FAILED)
        exit(1);
    return start;
}

static int descend(int mebibytes)
{
    volatile char frame[MIB];
    frame[0] = 1;
    return mebibytes ? descend(mebibytes - 1) + frame[0] : 0;
}

int main(int argc, char **argv)
{
    const char *kind = argv[1];
    free(block = malloc(1));
    if (!strcmp(kind, "hole"))
        munmap((arena = reserve(0, 0)) + MIB, ARENA_BYTES - 2 * MIB);
    if (!strcmp(kind, "lower_part"))
        munmap(arena = reserve(0, 0), ARENA_BYTES - MIB);
    if (!strcmp(kind, "given_back")) /* it only probed for a place, which it will take with MAP_FIXED */
        munmap(arena = reserve(0, 0), ARENA_BYTES);
    if (!strcmp(kind, "behind_loader")) { /* as a compiler does that wants its code near the libraries */
        arena = reserve(getauxval(AT_BASE) + 2 * MIB, MAP_FIXED_NOREPLACE);
        munmap(arena, ARENA_BYTES - MIB);
    }
    dprintf(STDOUT_FILENO, "ready\n");
    for (char line[64]; fgets(line, sizeof line, stdin); dprintf(STDOUT_FILENO, "ok\n")) {
        if (!strcmp(line, "claim\n")) {
            if (arena)
                munmap(reserve((unsigned long)arena, MAP_FIXED), ARENA_BYTES);
            if (!strcmp(kind, "deep_stack"))
                descend(atoi(argv[2]));
            if (!strcmp(kind, "large_brk") && sbrk(1024 * MIB) == (void *)-1)
                exit(1);
        }
        free(block = malloc(100));
    }
}
