/* For each line of input: opens and closes many FILEs, then leaks one from another place at the same depth. */
#include <stdio.h>
#include <unistd.h>

static FILE *volatile file;

__attribute__((noipa)) void site_closed(int descriptor) { file = fdopen(descriptor, "r"); }
__attribute__((noipa)) void site_leaked(int descriptor) { file = fdopen(descriptor, "r"); }

int main(void)
{
    char request[16];
    setvbuf(stdout, NULL, _IONBF, 0);
    for (puts("ready"); fgets(request, sizeof request, stdin); puts("ok")) {
        for (int i = 0; i < 20000; i++) {
            site_closed(dup(STDIN_FILENO));
            fclose(file);
        }
        site_leaked(STDIN_FILENO);
    }
}
