/* scan_graph SEED BLOCKS: a random graph of blocks over several arenas, among free chunks of every kind
 * that still point into it. After `ready` it says what it knows to be lost and held. */
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "scan.h"

enum { THREADS = 4, MOST_BLOCKS = 20000, EDGES = 3, ROOTS = 8, NO_EDGE = -1 };

static struct node {
    uintptr_t hidden;
    size_t asked;
    int edges[EDGES];
    bool freed, held;
} nodes[MOST_BLOCKS];
static int count;
static uint64_t seed;
static pthread_barrier_t step;
static void *volatile global_roots[ROOTS], *volatile *mapped_roots;
static __thread void *volatile local_roots[ROOTS];

static void **block_of(int node) { return (void **)~nodes[node].hidden; }

static size_t any_size(uint64_t *state)
{
    int kind = draw(state, 200);
    return 8 * (EDGES + 2) + draw(state, kind < 130 ? 80 : kind < 180 ? 1000 : kind < 199 ? 20000 : 600000);
}

/* One in four leads into the middle of its block. */
static void *pointer_to(int node, uint64_t *state)
{
    return (char *)block_of(node) + (draw(state, 4) ? 0 : draw(state, nodes[node].asked));
}

static int any_kept(uint64_t *state, int near, int spread)
{
    for (;; spread++) {
        int node = (near + count + draw(state, 2 * spread) - spread) % count;
        if (!nodes[node].freed)
            return node;
    }
}

__attribute__((noinline)) static void allocate(int thread, uint64_t *state)
{
    for (int i = thread; i < count; i += THREADS) {
        size_t size = nodes[i].asked = any_size(state);
        void *block = draw(state, 20) ? malloc(size) : memalign(32 << draw(state, 9), size);
        memset(block, 0, malloc_usable_size(block));
        nodes[i].hidden = ~(uintptr_t)block;
        nodes[i].freed = draw(state, 3) == 0;
    }
}

/* Edges are mostly short, which makes cycles. Blocks are freed by a thread other than their maker. */
__attribute__((noinline)) static void connect_and_free(int thread, uint64_t *state)
{
    for (int i = (thread + 1) % THREADS; i < count; i += THREADS) {
        size_t stride = (nodes[i].asked / 8 - 1) / EDGES;
        for (int edge = 0; edge < EDGES; edge++) {
            bool present = nodes[i].freed || draw(state, 100) < 36;
            int to = present ? any_kept(state, i, draw(state, 4) ? 3 : count / 2) : NO_EDGE;
            if ((nodes[i].edges[edge] = to) != NO_EDGE)
                block_of(i)[nodes[i].asked / 8 - 1 - edge * stride] = pointer_to(to, state);
        }
        if (nodes[i].freed)
            free(escape(block_of(i)));
    }
}

static void hold(int node)
{
    if (node == NO_EDGE || __atomic_exchange_n(&nodes[node].held, true, __ATOMIC_RELAXED))
        return;
    for (int edge = 0; edge < EDGES; edge++)
        hold(nodes[node].edges[edge]);
}

__attribute__((noinline)) static void choose_roots(void *volatile *roots, uint64_t *state)
{
    for (int i = 0; i < ROOTS; i++) {
        int node = any_kept(state, 0, count / 2);
        roots[i] = pointer_to(node, state);
        hold(node);
    }
}

static void *work(void *number)
{
    int thread = (intptr_t)number;
    uint64_t state = seed * THREADS + thread;
    void *volatile stack_roots[ROOTS] = {0};
    free(escape(malloc(1))); /* glibc 2.43 makes the tcache now, and later its padding could hold an old pointer */
    allocate(thread, &state);
    pthread_barrier_wait(&step);
    connect_and_free(thread, &state);
    pthread_barrier_wait(&step);
    choose_roots(stack_roots, &state);
    choose_roots(local_roots, &state);
    if (thread == 0) {
        choose_roots(global_roots, &state);
        choose_roots(mapped_roots, &state);
    }
    scrub();
    pthread_barrier_wait(&step);
    while (thread)
        pause();

    size_t blocks[2] = {0}, asked[2] = {0}, usable[2] = {0};
    for (int i = 0; i < count; i++) {
        if (nodes[i].freed)
            continue;
        blocks[nodes[i].held]++;
        asked[nodes[i].held] += nodes[i].asked;
        usable[nodes[i].held] += malloc_usable_size(block_of(i));
    }
    scrub();
    say("ready");
    for (int held = 0; held < 2; held++)
        say("%zu %zu %zu", blocks[held], asked[held], usable[held]);
    scrub();
    while (hear())
        ;
    return NULL;
}

int main(int, char **argv)
{
    seed = atoi(argv[1]);
    count = atoi(argv[2]);
    mapped_roots = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_barrier_init(&step, NULL, THREADS);
    pthread_t thread;
    for (intptr_t number = 1; number < THREADS; number++)
        pthread_create(&thread, NULL, work, (void *)number);
    work(0);
}
