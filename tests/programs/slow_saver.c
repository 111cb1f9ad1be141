/* Allocates until it is sent a line, and then says `finished`. After a SIGTERM it says `saving`, and the line
 * then makes it say `saved`. With an argument, it first drops root. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NOBODY 65534

void *volatile block;
static volatile sig_atomic_t is_ending;

static void end(int number) { is_ending = number; }

int main(int count, char **arguments)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (count > 1 && arguments[1] && setuid(NOBODY) != 0)
        return 1;
    signal(SIGTERM, end);
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    while (poll(&input, 1, 1) < 1 && !is_ending)
        for (int i = 0; i < 200; i++)
            free(block = malloc(64));
    if (is_ending)
        dprintf(STDOUT_FILENO, "saving\n");
    getchar();
    dprintf(STDOUT_FILENO, is_ending ? "saved\n" : "finished\n");
}
