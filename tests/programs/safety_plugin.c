/* A library to load late. It can hand control back from inside its constructor. */
#include <stdlib.h>

void in_constructor(void) __attribute__((weak));

__attribute__((constructor)) static void construct(void)
{
    if (in_constructor)
        in_constructor();
}

void *plugin_allocate(size_t size)
{
    void *volatile block = malloc(size);
    return block;
}
