/* Built with different -DNAME, these libraries have the same size and the same code. */
#include <stdlib.h>

static void *volatile block;

__attribute__((noipa)) static void NAME(void *(*allocate)(size_t), size_t size)
{
    block = allocate(size);
    block = NULL;
}

void work(void *(*allocate)(size_t), size_t size)
{
    NAME(allocate, size);
    block = NULL;
}
