/* Has a long list, and puts one more node at its head when it is told to. Nothing else ever changes.
 *   scan_new_head PLACE hole     the node lies deep in a large free chunk
 *   scan_new_head PLACE reused   the node lies where another block was, before a large one
 *   scan_new_head PLACE threads  the node comes from a cache, and many threads have caches
 * PLACE is what leads to the new node: a global, a member, the stack, a member that points to its interior, or the
 * link of yet another node at the heap's end. */
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#include "scan.h"

enum { NODES = 5000, HOLE_BYTES = 64 << 20, PADDING_BYTES = 1 << 20, THREADS = 300, LOST_SIZE = 1000 };
enum { REUSED_PADDING = 2008, NODE_CHUNK = 64 }; // so that the three fill the reused block

struct node {
    struct node *next;
    long values[6];
};

struct node *top;
struct node **holder;
void *paddings[2], *reused, *large;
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

__attribute__((noinline)) static void make_block_to_reuse(void)
{
    mallopt(M_MMAP_MAX, 0);
    reused = malloc(2 * REUSED_PADDING + NODE_CHUNK + 8);
    large = memset(malloc(HOLE_BYTES), 1, HOLE_BYTES);
}

__attribute__((noinline)) static void push_between(struct node **head, size_t before, size_t after)
{
    free(reused);
    reused = NULL;
    paddings[0] = malloc(before);
    push(head);
    paddings[1] = malloc(after);
}

int main(int count, char **arguments)
{
    (void)count;
    char place = *arguments[1], mode = *arguments[2];
    struct node *local = NULL;
    holder = calloc(1, 200);
    struct node **head = place == 'g' || place == 'l' ? &top : place == 's' ? escape(&local) : holder;
    for (int i = 0; i < NODES; i++)
        push(head);
    escape(malloc(LOST_SIZE));
    (mode == 'h' ? make_hole : mode == 'r' ? make_block_to_reuse : start_threads)();
    scrub();
    say("ready");
    hear();
    if (mode == 'h')
        push_between(head, HOLE_BYTES - 2 * PADDING_BYTES, PADDING_BYTES);
    else if (mode == 'r')
        push_between(head, REUSED_PADDING, REUSED_PADDING);
    else
        push(head);
    if (place == 'i')
        *head = (struct node *)(*head)->values;
    if (place == 'l')
        push(head);
    scrub();
    say("ok");
    hear();
}
