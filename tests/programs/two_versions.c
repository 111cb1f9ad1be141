/* Two leaks in static functions, which have no names once it is stripped, and some churn.
 * -DMENDED frees the first leak, and -DADDED adds a third. Its argument is the milliseconds between
 * requests. With 0 none comes, and only the churn runs. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa))

static void *volatile last;

OWN_FRAME static void submit(void)
{
    last = malloc(220);
#ifdef MENDED
    free(last);
#endif
}

OWN_FRAME static void reload(void) { last = malloc(3000); }

#ifdef ADDED
OWN_FRAME static void audit(void) { last = malloc(2200); }
#endif

OWN_FRAME static void keep_alive(void)
{
    last = malloc(64);
    free(last);
}

int main(int count, char **arguments)
{
    int interval = count > 1 ? atoi(arguments[1]) : 0;
    dprintf(STDOUT_FILENO, "ready\n");
    for (;; usleep(1000 * (interval ? interval : 20))) {
        keep_alive();
        if (!interval)
            continue;
        submit();
        reload();
#ifdef ADDED
        audit();
#endif
    }
}
