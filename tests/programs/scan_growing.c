/* A main heap of many small chunks. It says where its last block is, and adds more for each line of input. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIRST_BLOCKS = 500000, MORE_BLOCKS = 20000 };

static void *volatile newest;

static void add_blocks(int count)
{
    while (count--) {
        void **block = calloc(1, 40);
        *block = newest;
        newest = block;
    }
}

int main(void)
{
    add_blocks(FIRST_BLOCKS);
    dprintf(1, "ready\n%p\n", newest);
    for (char line[64]; read(0, line, sizeof line) > 0; dprintf(1, "ok\n"))
        add_blocks(MORE_BLOCKS);
}
