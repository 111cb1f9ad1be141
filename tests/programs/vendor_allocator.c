/* With -DVENDOR, a library that has its own malloc and free and binds them lazily. With -DMIDDLE, one that needs it.
 * Otherwise a program that holds a session from the start, and closes it when it is told to. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *session_open(void), session_close(void *), *begin(void), finish(void *);

#if defined VENDOR
static _Alignas(16) char pool[1 << 16];
static size_t used;
void *malloc(size_t size) { return pool + (used += (size + 31) & -16ul); }
void free(void *block) {}
void *session_open(void) { return malloc(64); }
void session_close(void *session) { free(session); }
#elif defined MIDDLE
void *begin(void) { return session_open(); }
void finish(void *session) { session_close(session); }
#else
void *volatile block;

__attribute__((noipa)) void site_lazy(void)
{
    block = calloc(1, 100);
    block = NULL;
}

int main(void)
{
    void *session = begin();
    setbuf(stdout, NULL);
    puts("ready");
    for (char line[32]; fgets(line, sizeof line, stdin); puts("ok"))
        if (!strcmp(line, "close\n"))
            finish(session);
        else
            site_lazy();
}
#endif
