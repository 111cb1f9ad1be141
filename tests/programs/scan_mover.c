/* Threads that never stop moving the only pointer to each block. It loses LOST blocks, and no more. */
#include <pthread.h>
#include <stdlib.h>

#include "scan.h"

enum { LOST = 10, LOST_SIZE = 1208, TABLES = 32, SLOTS = 32, LINKS = 2000, IN_HAND = 12 };

static void **tables[TABLES], *in_data[SLOTS];

static void *exchange(void *block, uint64_t *state)
{
    void **table = draw(state, 8) ? tables[draw(state, TABLES)] : in_data;
    return __atomic_exchange_n(&table[draw(state, SLOTS)], block, __ATOMIC_SEQ_CST);
}

static void *new_pair(uint64_t *state)
{
    void **block = malloc(16 + draw(state, draw(state, 5000) ? 200 : 200000));
    *block = malloc(16 + draw(state, 100));
    return block;
}

static void *replace(void **old, uint64_t *state)
{
    void **block = new_pair(state);
    free(*block);
    *block = realloc(*old, 16 + draw(state, 900));
    free(old);
    return block;
}

/* Blocks pass through registers and the stack. */
static void juggle(uint64_t *state)
{
    void *in_hand[IN_HAND];
    for (int i = 0; i < IN_HAND; i++)
        in_hand[i] = new_pair(state);
    for (int turn = 0; turn < 20000; turn++) {
        void **hand = &in_hand[draw(state, IN_HAND)];
        *hand = exchange(exchange(*hand, state), state);
        if (draw(state, 400) == 0)
            *hand = replace(*hand, state);
    }
    for (int i = 0; i < IN_HAND; i++) {
        free(*(void **)in_hand[i]);
        free(in_hand[i]);
    }
}

static void *juggle_once(void *state)
{
    juggle(state);
    return NULL;
}

static void *juggle_in_passing_threads(void *)
{
    uint64_t state = 1;
    pthread_t thread;
    while (!pthread_create(&thread, NULL, juggle_once, &state))
        pthread_join(thread, NULL);
    abort();
}

static void *juggle_for_ever(void *)
{
    for (uint64_t state = 2; escape(&state);)
        juggle(&state);
    abort();
}

/* At most moments, a register alone leads to each half of the list. */
static void *reverse_for_ever(void *)
{
    void *volatile *list = NULL;
    for (int i = 0; i < LINKS; i++) {
        void **link = calloc(1, 24);
        *link = (void *)list;
        list = link;
    }
    while (list) {
        void *volatile *reversed = NULL;
        while (list) {
            void *volatile *next = *list;
            *list = (void *)reversed;
            reversed = list;
            list = next;
        }
        list = reversed;
    }
    abort();
}

int main(void)
{
    uint64_t state = 3;
    for (int i = 0; i < LOST; i++)
        escape(calloc(1, LOST_SIZE));
    for (int table = 0; table <= TABLES; table++) {
        void **slots = table < TABLES ? tables[table] = calloc(1, 5000) : in_data;
        for (int slot = 0; slot < SLOTS; slot++)
            slots[slot] = new_pair(&state);
    }
    pthread_t thread;
    pthread_create(&thread, NULL, juggle_in_passing_threads, NULL);
    pthread_create(&thread, NULL, juggle_for_ever, NULL);
    pthread_create(&thread, NULL, reverse_for_ever, NULL);
    scrub();
    say("ready");
    hear();
}
