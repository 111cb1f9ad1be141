/* With -DPLUGIN, a library that leaks. Without, a program that loads it, calls it at once and exits. */
#include <dlfcn.h>
#include <stdlib.h>

#ifdef PLUGIN
static void *volatile kept;

void site_plugin(void)
{
    kept = malloc(500);
    kept = NULL;
}
#else
int main(int count, char **arguments)
{
    void (*leak)(void) = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "site_plugin");
    for (int i = 0; i < 1000; i++)
        leak();
}
#endif
