/* Leaks on request, and passes the requests on to its descendants.
 *   leak COUNT    that many blocks of 100 bytes
 *   fork          a child takes over, and the parent waits for it
 *   exec          starts afresh, and says `ready` again
 *   exit STATUS */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void *volatile kept, *volatile early;

__attribute__((noipa)) static void leak_on_request(void)
{
    kept = memset(malloc(100), 1, 100);
    kept = NULL;
}

__attribute__((noipa, constructor)) static void before_main(void) { early = malloc(4321); }

int main(int count, char **arguments)
{
    char line[64];
    (void)count;
    setbuf(stdin, NULL);
    setbuf(stdout, NULL);
    for (puts("ready"); fgets(line, sizeof line, stdin); printf("%d\n", getpid())) {
        int number = atoi(line + 4);
        while (!strncmp(line, "leak", 4) && number--)
            leak_on_request();
        if (!strncmp(line, "fork", 4) && fork())
            return wait(NULL) < 0;
        if (!strncmp(line, "exec", 4))
            execv(arguments[0], arguments);
        if (!strncmp(line, "exit", 4))
            return number;
    }
}
