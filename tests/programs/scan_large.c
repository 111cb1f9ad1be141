/* scan_large MEGABYTES BLOCK_SIZE THREADS STACK_KILOBYTES [shuffled] [idle] [whole]: a tree of blocks, and sleeping
 * threads with deep stacks. One block in a hundred is lost, unless it is `whole`. The main thread keeps
 * allocating, unless it is `idle`. For each line of input it says the number of lost blocks, and the longest time
 * in microseconds for which it was neither running nor waiting for a processor nor asleep of its own will. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "scan.h"

enum { CHILDREN = 2, NAP_MICROSECONDS = 500, CHURN = 1000 };

static void *volatile root, *volatile churn[CHURN];
static pthread_barrier_t started;

__attribute__((noinline)) static size_t plant(size_t count, size_t size, int shuffled, int whole)
{
    void ***blocks = mmap(NULL, 8 * count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t kept = 0;
    uint64_t state = 1;
    for (size_t i = 0; i < count; i++) {
        void **block = escape(memset(escape(malloc(size)), 0, size));
        if (i % 100 == 50 && !whole)
            continue;
        size_t place = shuffled ? draw(&state, kept + 1) : kept;
        blocks[kept++] = blocks[place];
        blocks[place] = block;
    }
    for (size_t i = 1; i < kept; i++)
        blocks[(i - 1) / CHILDREN][(i - 1) % CHILDREN] = blocks[i];
    root = blocks[0];
    munmap(blocks, 8 * count);
    return count - kept;
}

static void *descend(void *kilobytes)
{
    void *volatile frame[128] = {kilobytes ? NULL : malloc(40)};
    if (kilobytes)
        descend((char *)kilobytes - 1);
    pthread_barrier_wait(&started);
    while (pause())
        ;
    return frame[0];
}

/* The clock, less the time spent waiting for a processor. */
static long own_microseconds(int statistics)
{
    char text[2][100] = {{0}, {1}};
    struct timespec now;
    long waited[2] = {0, 1};
    while (waited[0] != waited[1]) {
        for (int i = 0; i < 2; i++) {
            if (pread(statistics, text[i], 99, 0) < 0 || sscanf(text[i], "%*d %ld", &waited[i]) != 1)
                abort();
            if (i == 0)
                clock_gettime(CLOCK_MONOTONIC, &now);
        }
    }
    return now.tv_sec * 1000000 + (now.tv_nsec - waited[0]) / 1000;
}

static int has_word(char **words, const char *word)
{
    return *words && (!strcmp(*words, word) || has_word(words + 1, word));
}

int main(int argc, char **argv)
{
    size_t size = atol(argv[2]), count = (atol(argv[1]) << 20) / (size + 8);
    size_t lost = plant(count, size, has_word(argv, "shuffled"), has_word(argv, "whole"));
    pthread_barrier_init(&started, NULL, atoi(argv[3]) + 1);
    pthread_t thread;
    for (int i = 0; i < atoi(argv[3]); i++)
        if (pthread_create(&thread, NULL, descend, (void *)atol(argv[4])))
            abort();
    pthread_barrier_wait(&started);
    scrub();
    say("ready");
    while (has_word(argv, "idle") && hear())
        say("%zu 0", lost);

    int statistics = open("/proc/thread-self/schedstat", O_RDONLY);
    uint64_t state = 2;
    for (long longest = 0, before = own_microseconds(statistics);;) {
        void *volatile *slot = &churn[draw(&state, CHURN)];
        free(*slot);
        *slot = calloc(1, 2000 + draw(&state, 2000));
        struct timespec nap = {.tv_nsec = 1000 * NAP_MICROSECONDS};
        int asked = ppoll(&(struct pollfd){.events = POLLIN}, 1, &nap, NULL);
        long now = own_microseconds(statistics);
        if (now - before - NAP_MICROSECONDS > longest)
            longest = now - before - NAP_MICROSECONDS;
        before = now;
        if (asked > 0 && hear()) {
            say("%zu %ld", lost, longest);
            longest = 0;
        }
    }
}
