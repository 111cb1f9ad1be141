/* Requests: `load PATH`, `unload`, `evict` (the plugin's first page), and `leak SIZE`, for which the plugin is
 * handed malloc. So its calls pass the gate before its own slots are patched. Answers with the plugin's address. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void *allocate(size_t size)
{
    void *volatile block = malloc(size);
    return block;
}

int main(void)
{
    char line[4096], argument[4096];
    struct link_map *plugin = NULL;
    void (*work)(void *(*)(size_t), size_t) = NULL;
    size_t address = 0, size;
    setlinebuf(stdout);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "load %s", argument) == 1) {
            plugin = dlopen(argument, RTLD_NOW);
            address = plugin->l_addr;
            work = dlsym(plugin, "work");
        } else if (sscanf(line, "leak %zu", &size) == 1) {
            work(allocate, size);
        } else if (!strcmp(line, "evict\n")) {
            madvise((void *)address, 4096, MADV_DONTNEED);
        } else {
            dlclose(plugin);
        }
        printf("%zx\n", address);
    }
}
