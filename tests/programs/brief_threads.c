/* Runs as many threads as its argument says, one after another. Each leaks one block. */
#include <pthread.h>
#include <stdlib.h>

static void *volatile sink;

static void *leak_one(void *argument)
{
    sink = malloc(77);
    return argument;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    for (int left = atoi(argv[argc - 1]); left; left--)
        if (pthread_create(&thread, NULL, leak_one, NULL) || pthread_join(thread, NULL))
            return 1;
}
