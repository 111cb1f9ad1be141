/* A test as a developer would write it: 500 requests, over in a moment. "leaky" forgets every tenth. */
#include <stdlib.h>
#include <string.h>

static void *volatile request, *volatile cache[500];

__attribute__((noinline)) static void serve(int number, int forgetful)
{
    cache[number] = malloc(40);
    request = malloc(200);
    if (!forgetful || number % 10)
        free(request);
    request = NULL;
}

int main(int count, char **words)
{
    for (int number = 0; number < 500; number++)
        serve(number, count > 1 && !strcmp(words[1], "leaky"));
    return 0;
}
