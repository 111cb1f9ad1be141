/* Never stands still. Every millisecond it puts a node at the head of a list, moves a queue on by one, and
 * churns a few aligned blocks. Every tenth time it loses a block that it has not cleared. */
#include <poll.h>
#include <stdlib.h>

#include "scan.h"

enum { FIRST_NODES = 20000, LOST_SIZE = 1000 };

struct node {
    struct node *next;
    long values[6];
};

struct node *stack_top;
struct queue {
    struct node *head, *tail;
} *queue;

static void push(void)
{
    struct node *node = calloc(1, sizeof *node);
    node->next = stack_top;
    stack_top = node;
}

static void append(void)
{
    struct node *node = calloc(1, sizeof *node);
    *(queue->tail ? &queue->tail->next : &queue->head) = node;
    queue->tail = node;
}

int main(void)
{
    queue = calloc(1, 200);
    for (int i = 0; i < FIRST_NODES; i++)
        push(), append();
    for (long turn = 0; !poll(&(struct pollfd){.events = POLLIN}, 1, turn > 100); turn++) {
        struct node *oldest = queue->head;
        queue->head = oldest->next;
        free(oldest);
        append();
        push();
        for (int i = 0; i < 5; i++)
            free(escape(aligned_alloc(64, 128)));
        if (turn % 10 == 0)
            escape(malloc(LOST_SIZE));
        if (turn == 100)
            say("ready");
    }
}
