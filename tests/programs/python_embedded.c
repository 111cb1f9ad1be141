/* python_embedded LIBRARY SCRIPT: loads Python late, as a daemon with a plug-in does. */
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    char newline;
    puts("ready");
    fflush(stdout);
    void *library = read(0, &newline, 1) == 1 ? dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
    int (*run)(int, char **) = library ? dlsym(library, "Py_BytesMain") : NULL;
    return !run || run(argc - 1, argv + 1) != 0;
}
