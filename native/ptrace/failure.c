#include "failure.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static void (*cleaner)(void);

void before_failing(void (*clean_up)(void)) { cleaner = clean_up; }

_Noreturn void fail(const char *what, int error)
{
    if (cleaner)
        cleaner();
    printf("failed %s %d\n", what, error);
    exit(1);
}

void must(bool done, const char *what)
{
    if (!done)
        fail(what, errno);
}
