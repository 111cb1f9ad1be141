/* Has a long list, and puts one more node at its head when it is told to. Nothing else ever changes.
 *   scan_new_head PLACE hole     the node lies deep in a large free chunk
 *   scan_new_head PLACE threads  the node comes from a cache, and many threads have caches
 * PLACE is that of the head: global, member, stack, or interior for a member that points into the new node. */
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "scan.h"

enum { NODES = 5000, HOLE_BYTES = 64 << 20, PADDING_BYTES = 1 << 20, THREADS = 300, LOST_SIZE = 1000 };

struct node {
    struct node *next;
    long values[6];
};

struct node *top;
struct node **holder;
void *paddings[2];
static pthread_barrier_t all_started;

__attribute__((noinline)) static void push(struct node **head)
{
    struct node *node = calloc(1, sizeof *node);
    node->next = *head;
    *head = node;
}

static void *idle(void *unused)
{
    free(escape(malloc(8)));
    pthread_barrier_wait(&all_started);
    pause();
    return unused;
}

static void start_threads(void)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 16);
    pthread_barrier_init(&all_started, NULL, THREADS + 1);
    for (int i = 0; i < THREADS; i++)
        pthread_create(&(pthread_t){0}, &small, idle, NULL);
    pthread_barrier_wait(&all_started);
}

__attribute__((noinline)) static void make_hole(void)
{
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 2 * HOLE_BYTES);
    free(escape(memset(malloc(HOLE_BYTES), 1, HOLE_BYTES)));
}

int main(int count, char **arguments)
{
    (void)count;
    bool has_hole = *arguments[2] == 'h';
    struct node *local = NULL;
    holder = calloc(1, 200);
    struct node **head = *arguments[1] == 'g' ? &top : *arguments[1] == 's' ? escape(&local) : holder;
    for (int i = 0; i < NODES; i++)
        push(head);
    escape(malloc(LOST_SIZE));
    (has_hole ? make_hole : start_threads)();
    scrub();
    say("ready");
    hear();
    if (has_hole)
        paddings[0] = malloc(HOLE_BYTES - 2 * PADDING_BYTES);
    push(head);
    if (*arguments[1] == 'i')
        *head = (struct node *)(*head)->values;
    if (has_hole)
        paddings[1] = malloc(PADDING_BYTES);
    scrub();
    say("ok");
    hear();
}
