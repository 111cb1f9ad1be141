// Churns so hard that the gate cannot stay within the budget, though for only a part of the time.
// Says `ready`, and then takes requests:
//   churn PERCENT  of the time
//   keep, free     1,000 blocks
//   leak, hoard    from now on, 10 blocks of 50 bytes a second
// The answer says whether its slot for free leads to the `gate` or to `libc`.
#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SITE __attribute__((noipa)) void
enum { KEPT = 1000, SIZE = 50, BEAT_MS = 20, BEATS_A_BLOCK = 5 };

void *volatile block, *kept[KEPT], **hoard;

SITE site_churn(void) { free(block = malloc(SIZE)); }
SITE site_keep(int index) { kept[index] = malloc(100); }
SITE site_leak(void) { block = memset(malloc(SIZE), 0, SIZE); }

SITE site_hoard(void)
{
    void **link = memset(malloc(SIZE), 0, SIZE);
    *link = hoard;
    hoard = link;
}

static double milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static const char *slot(void)
{
    void *function;
    Dl_info found;
    __asm__ volatile("mov free@GOTPCREL(%%rip), %0" : "=r"(function));
    return dladdr(function, &found) ? "libc" : "gate";
}

int main(void)
{
    void (*grow)(void) = NULL;
    int percent = 0;
    dprintf(1, "ready\n");
    double next = milliseconds();
    for (long beat = 0;; beat++) {
        for (double end = next + BEAT_MS * percent / 100.0; percent && milliseconds() < end;)
            for (int i = 0; i < 1000; i++)
                site_churn();
        if (grow && beat % BEATS_A_BLOCK == 0)
            grow();
        double rest = (next += BEAT_MS) - milliseconds();
        if (poll(&(struct pollfd){0, POLLIN, 0}, 1, rest > 0 ? rest : 0) <= 0)
            continue;
        char request[32] = "";
        if (read(0, request, sizeof request - 1) <= 0)
            return 0;
        sscanf(request, "churn %d", &percent);
        for (int i = 0; i < KEPT; i++) {
            if (!strcmp(request, "keep\n"))
                site_keep(i);
            if (!strcmp(request, "free\n"))
                free(kept[i]);
        }
        grow = !strcmp(request, "leak\n") ? site_leak : !strcmp(request, "hoard\n") ? site_hoard : grow;
        dprintf(1, "%s\n", slot());
    }
}
