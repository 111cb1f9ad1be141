#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Forks idle children, fills part of a mapping of 150 GB, and leaks 1 MB a second. Prints each longer
// wait for its own mmap lock, which is what a reader of /proc can make it suffer.
int main(int, char **words)
{
    for (long children = atol(words[1]); children--;)
        if (!fork())
            return pause();
    char *huge = mmap(0, 150e9, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (huge == MAP_FAILED)
        return 1;
    memset(huge, 1, atof(words[2]) * 1e9);
    setlinebuf(stdout);
    puts("0");
    double began = now(), longest = 0;
    for (long leaked = 0;; usleep(1000)) {
        double before = now();
        munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
        double took = now() - before;
        if (took > longest)
            printf("%f\n", longest = took);
        for (; leaked < (now() - began) * 1000; leaked++)
            memset(malloc(1000), 1, 1000);
    }
}
