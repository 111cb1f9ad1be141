/* Loses some blocks of a kind and holds the rest, in a heap whose blocks are full of old pointers.
 * scan_recycled WAY: they are held by their start or their middle, from nodes or from one array.
 * With "owners", each also has the only pointer to a note, and no two notes are alike.
 * With "heirs", old pointers chain some lost ones to a held one. With "list", the held ones hold each other. */
#include <stdlib.h>

#include "scan.h"

enum { JOBS = 600, LOST_EVERY = 2, JOB_SIZE = 392, NOTE_SIZE = 3000, SCRAPS = 4000, BUFFERS = 300, NODE_WORDS = 7 };
enum { HEIRS = 50 };

void *scraps[SCRAPS], *buffers[BUFFERS], *nodes[20 * JOBS], **array, **jobs[JOBS];

/* Small blocks that point at one another, freed so that larger ones inherit their contents. */
static void soil(uint64_t *state)
{
    for (int i = 0; i < SCRAPS; i++)
        scraps[i] = calloc(1, 136 + 16 * draw(state, 4));
    for (int i = 0; i < SCRAPS; i++)
        ((void **)scraps[i])[8] = scraps[draw(state, SCRAPS)];
    escape(buffers[0] = malloc(2000)); /* keeps them from the top */
    for (int i = 0; i < SCRAPS; i++) {
        free(escape(scraps[i]));
        scraps[i] = NULL;
    }
}

__attribute__((noinline)) static void fill(const char *way)
{
    uint64_t state = 1;
    soil(&state);
    array = calloc(JOBS, sizeof *array);
    for (int i = 0; i < JOBS; i++) {
        char *job = escape(memset(escape(malloc(JOB_SIZE)), 7, JOB_SIZE));
        jobs[i] = (void **)job;
        if (i % 2 && i / 2 + 1 < BUFFERS)
            buffers[i / 2 + 1] = malloc(1000);
        array[i] = i % LOST_EVERY ? job + (strstr(way, "middle") ? 64 : 0) : NULL;
    }
    for (int i = 0; strstr(way, "owners") && i < JOBS; i++) {
        long *note = jobs[i][1] = calloc(1, NOTE_SIZE);
        *note = i;
    }
    for (int i = 0; strstr(way, "heirs") && i < HEIRS; i++)
        jobs[i ? LOST_EVERY * (i - 1) : 1][1 + draw(&state, JOB_SIZE / 8 - 1)] = jobs[LOST_EVERY * i];
    for (int i = 1; strstr(way, "list") && i + LOST_EVERY < JOBS; i += LOST_EVERY) {
        jobs[i][1] = jobs[i + LOST_EVERY];
        array[i + LOST_EVERY] = NULL;
    }
    memset(jobs, 0, sizeof jobs);
    if (strstr(way, "array"))
        return;
    /* Most nodes of this size hold a number where the others hold a job. */
    for (int i = 0; i < 20 * JOBS; i++) {
        void **node = nodes[i] = calloc(NODE_WORDS, sizeof *node);
        node[5] = i % 20 ? (void *)(intptr_t)i : array[i / 20];
    }
    memset(array, 0, JOBS * sizeof *array);
}

int main(int, char **argv)
{
    fill(argv[1]);
    scrub();
    say("ready");
    hear();
}
