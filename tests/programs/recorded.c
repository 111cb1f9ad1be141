/* Loses 1,000 bytes every 20 ms. Each line on standard input is a request, and is answered with "ok":
 *   grow   makes 64 MB more resident
 *   keep   allocates 7 blocks of 300 bytes, and 2 of 50,000
 * With an argument, it reads no input and exits after that many leaks. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *volatile last;

#define OWN_FRAME __attribute__((noinline, noclone))

OWN_FRAME void leak(void) { last = strcpy(malloc(1000), "the heap's own secret"); }
OWN_FRAME void keep_small(void) { last = malloc(300); }
OWN_FRAME void keep_large(void) { last = malloc(50000); }
OWN_FRAME void grow(void) { last = memset(malloc(64 << 20), 1, 64 << 20); }

int main(int count, char **arguments)
{
    char request[16];
    if (count > 1) {
        for (int left = atoi(arguments[1]); left > 0; left--, poll(NULL, 0, 20))
            leak();
        return 0;
    }
    setvbuf(stdout, NULL, _IONBF, 0);
    setvbuf(stdin, NULL, _IONBF, 0);
    puts("ready");
    for (;; leak()) {
        if (poll(&(struct pollfd){.events = POLLIN}, 1, 20) <= 0)
            continue;
        if (!fgets(request, sizeof request, stdin))
            return 0;
        if (!strcmp(request, "grow\n"))
            grow();
        if (!strcmp(request, "keep\n")) {
            for (volatile int made = 0; made < 7; made++)
                keep_small();
            for (volatile int made = 0; made < 2; made++)
                keep_large();
        }
        puts("ok");
    }
}
