/* Measures its own pauses. Of its THREADS threads, one reads the clock flat out and the rest mostly sleep.
 * To each line it answers with the longest gap between two readings since the last line, in microseconds. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static volatile long longest;

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void *watch_clock(void *unused)
{
    for (long last = now(), next;; last = next)
        if ((next = now()) - last > longest)
            longest = next - last;
    return NULL;
}

static void *nap(void *unused)
{
    for (void *volatile block;; usleep(500000 + gettid() % 500 * 1000))
        free(block = malloc(100));
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    for (int i = 2; i < atoi(argv[1]); i++)
        pthread_create(&thread, NULL, nap, NULL);
    pthread_create(&thread, NULL, watch_clock, NULL);
    dprintf(STDOUT_FILENO, "ready\n");
    for (char letter; read(STDIN_FILENO, &letter, 1) == 1; longest = 0)
        dprintf(STDOUT_FILENO, "%ld\n", longest);
}
