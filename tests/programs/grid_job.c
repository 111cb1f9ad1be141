/* A user's job. grid_job FOLDER NAME [leak | daemon]
 * It writes its pid to FOLDER/NAME.pid, and works until that file is removed. With `leak` it loses 2 MB a second.
 * With `daemon` it waits for FOLDER/NAME.go, and then a grandchild that has left its parent does the leaking. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK_BYTES = 20000, PAUSE_MICROSECONDS = 10000, MOST_ROUNDS = 30000 };

void *volatile block;

__attribute__((noipa)) void lose_an_event(void) { block = memset(malloc(BLOCK_BYTES), 1, BLOCK_BYTES); }

static char *file(const char *name, const char *suffix)
{
    char *path;
    return asprintf(&path, "%s.%s", name, suffix) < 0 ? NULL : path;
}

static int work(const char *path, int leaks)
{
    FILE *out = fopen(path, "w");
    fprintf(out, "%d\n", getpid());
    fclose(out);
    for (int round = 0; round < MOST_ROUNDS && !access(path, F_OK); round++, usleep(PAUSE_MICROSECONDS))
        if (leaks)
            lose_an_event();
    return 0;
}

int main(int count, char **arguments)
{
    if (count < 3 || chdir(arguments[1]))
        return 2;
    const char *name = arguments[2], *mode = count > 3 ? arguments[3] : "";
    if (!strcmp(mode, "daemon") && !fork()) {
        for (char *go = file(name, "go"); access(go, F_OK);)
            usleep(PAUSE_MICROSECONDS);
        return setsid() < 0 || fork() ? 0 : work(file(name, "daemon"), 1);
    }
    return work(file(name, "pid"), !strcmp(mode, "leak"));
}
