/* Moves code onto anonymous memory, as programs do that want it on huge pages.
 * "move NAME" moves that of each file whose path holds NAME. Any other line leaks a block. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

void *volatile block;

__attribute__((noipa)) void site_leak(void)
{
    block = malloc(100);
    block = NULL;
}

static void move(const char *name)
{
    char line[512], permissions[8], *start, *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p %s", &start, &end, permissions) == 3 && permissions[2] == 'x' && strstr(line, name)) {
            size_t size = end - start;
            char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (mprotect(memcpy(copy, start, size), size, PROT_READ | PROT_EXEC) ||
                mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start)
                abort();
        }
    fclose(maps);
}

int main(void)
{
    setbuf(stdout, NULL);
    puts("ready");
    for (char line[64], name[64]; fgets(line, sizeof line, stdin); puts("ok"))
        if (sscanf(line, "move %63s", name) == 1)
            move(name);
        else
            site_leak();
}
