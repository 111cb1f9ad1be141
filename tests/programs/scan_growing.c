/* A main heap of many small chunks. It says where its last block is, and adds large ones for each line of input. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIRST_BLOCKS = 500000, SMALL_BYTES = 40, MORE_BLOCKS = 3, LARGE_BYTES = 100000 };

static void *volatile newest;

static void add_blocks(int count, size_t size)
{
    while (count--) {
        void **block = calloc(1, size);
        *block = newest;
        newest = block;
    }
}

int main(void)
{
    add_blocks(FIRST_BLOCKS, SMALL_BYTES);
    dprintf(1, "ready\n%p\n", newest);
    for (char line[64]; read(0, line, sizeof line) > 0; dprintf(1, "ok\n"))
        add_blocks(MORE_BLOCKS, LARGE_BYTES);
}
