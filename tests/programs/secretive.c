/* Copies its first argument into blocks that it loses and blocks that it keeps. With a second argument, it
 * also writes the secret into its title and its name, as daemons do with a client's. It exits at the end of
 * its input. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

struct note {
    struct note *next;
    char text[200];
};

struct note *kept;
static void *volatile last;

__attribute__((noinline)) static struct note *copy_secret(const char *secret)
{
    struct note *note = calloc(1, sizeof *note);
    snprintf(note->text, sizeof note->text, "%s", secret);
    return last = note;
}

int main(int count, char **arguments)
{
    char *secret = strdup(arguments[1]);
    if (count > 2) {
        size_t room = strchr(arguments[count - 1], 0) - arguments[0];
        memset(arguments[0], 0, room);
        snprintf(arguments[0], room, "sd: %s idle", secret);
        prctl(PR_SET_NAME, arguments[0]);
    }
    puts("ready");
    fflush(stdout);
    do {
        struct note *note = copy_secret(secret);
        note->next = kept;
        kept = note;
        copy_secret(secret);
    } while (poll(&(struct pollfd){.events = POLLIN}, 1, 10) == 0);
    return 0;
}
