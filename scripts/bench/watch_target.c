/* watch_target COUNT: has that many children. One in ten gains and frees memory all the time, and the rest sleep.
 * Each line on standard input replaces the fifty oldest, and is answered with "ok". */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { REPLACED = 50, RESTLESS_ONE_IN = 10, MOST_BYTES = 1 << 20, LONGEST_REST = 60 };

static pid_t start_child(unsigned number)
{
    pid_t child = fork();
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (number % RESTLESS_ONE_IN)
        pause();
    char *pages = mmap(NULL, MOST_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (srand(number);; sleep(1 + rand() % LONGEST_REST)) {
        madvise(pages, MOST_BYTES, MADV_DONTNEED);
        memset(pages, 1, rand() % MOST_BYTES);
    }
}

int main(int count, char **arguments)
{
    unsigned total = count > 1 ? atoi(arguments[1]) : 1, started = 0;
    pid_t *children = calloc(total, sizeof *children);
    char line[16];
    setbuf(stdout, NULL);
    for (; started < total; started++)
        children[started] = start_child(started);
    for (puts("ready"); fgets(line, sizeof line, stdin); puts("ok"))
        for (int left = REPLACED; left; left--, started++) {
            pid_t *oldest = &children[started % total];
            kill(*oldest, SIGKILL);
            waitpid(*oldest, NULL, 0);
            *oldest = start_child(started);
        }
}
