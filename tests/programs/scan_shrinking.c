/* Loses five blocks, and holds 40 MB of small ones, which it frees at the first line of input. Dangling pointers lead
 * between them. With an argument, a block behind them keeps malloc from giving that stretch back, and the program
 * then writes over it. */
#include <malloc.h>
#include <stdlib.h>

#include "scan.h"

enum { LOST_BLOCKS = 5, LOST_BYTES = 1000, BLOCKS = 20000, BYTES = 2000, GAPS = 100, REUSED_BYTES = 39000000 };

static void *volatile blocks[BLOCKS], *volatile dangling[GAPS], *volatile behind, *volatile reused;

int main(int count, char **)
{
    mallopt(M_MMAP_MAX, 0);
    for (int i = 0; i < LOST_BLOCKS; i++)
        escape(calloc(1, LOST_BYTES));
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = calloc(1, BYTES);
    behind = count > 1 ? calloc(1, BYTES) : NULL;
    for (int gap = 0, i = BLOCKS - 2; gap < GAPS; gap++, i -= BLOCKS / GAPS) {
        free(dangling[gap] = blocks[i]);
        blocks[i] = NULL;
    }
    scrub();
    say("ready");
    hear();
    for (int i = 0; i < BLOCKS; i++) {
        free(blocks[i]);
        blocks[i] = NULL;
    }
    if (behind)
        reused = memset(malloc(REUSED_BYTES), 1, REUSED_BYTES);
    scrub();
    say("ok");
    while (hear())
        ;
}
