/* A thread allocates and exits, and is the last to have held the allocator's locks. The program then reuses the
 * space that the thread's cache had. It loses LOST blocks, and no more. */
#include <pthread.h>
#include <stdlib.h>

#include "scan.h"

enum { LOST = 10, LOST_SIZE = 1208, HOLDERS = 64 };

void **holders[HOLDERS];

static void *pass_by(void *)
{
    for (size_t size = 8; size < 1 << 20; size *= 2)
        free(escape(malloc(size)));
    return NULL;
}

int main(int argc, char **argv)
{
    for (int i = 0; i < LOST; i++)
        escape(calloc(1, LOST_SIZE));
    pthread_t thread;
    pthread_create(&thread, NULL, pass_by, NULL);
    pthread_join(thread, NULL);
    for (int i = 0; i < atoi(argv[1]) && i < HOLDERS; i++) {
        holders[i] = calloc(1, 28000);
        *holders[i] = calloc(1, 100);
    }
    scrub();
    say("ready");
    hear();
}
