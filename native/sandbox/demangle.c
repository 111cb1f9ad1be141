/* leaktop-demangle PARENT_PID SECONDS MEMORY_BYTES CPU_SECONDS_EACH
 *
 * Answers each line of C++ symbol with a line: its name as the host's libstdc++ spells it, and so as gdb and
 * valgrind do, or nothing. It is started for every batch of new frames, which is why it is not in Python. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "confine.h"

#define LONGEST 4096 /* a short symbol can expand to megabytes, and nobody reads that far */

int main(int argc, char **argv)
{
    void *library = dlopen("libstdc++.so.6", RTLD_LAZY);
    char *(*demangle)(const char *, char *, size_t *, int *) = library ? dlsym(library, "__cxa_demangle") : NULL;
    char *symbols = NULL;
    size_t capacity = 0;
    /* All at once: leaktop reads no answer until it has written the last question. */
    if (argc != 5 || !demangle || getdelim(&symbols, &capacity, '\0', stdin) < 0)
        return 1;
    confine(atoi(argv[1]), atof(argv[2]), strtoull(argv[3], NULL, 10), false);
    while (symbols) {
        limit_cpu(atof(argv[4]));
        char *name = demangle(strsep(&symbols, "\n"), NULL, NULL, NULL);
        printf("%.*s\n", LONGEST, name ? name : "");
        fflush(stdout);
        free(name);
    }
    return 0;
}
