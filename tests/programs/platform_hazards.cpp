// Does, on request, the things that make patching a GOT dangerous. A request is a word, and perhaps an argument.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>

#define SITE extern "C" __attribute__((noipa)) void

static void *volatile block;
static void *plugin;
void *(*volatile initialised_malloc)(size_t) = malloc;  // an absolute relocation
void (*volatile initialised_free)(void *) = free;
static void *(*volatile saved_malloc)(size_t);
static void (*volatile saved_free)(void *);
static volatile size_t impossible = ~size_t{0} / 2;
static int handled;

SITE site_leak() { block = malloc(100); block = nullptr; }
SITE site_lazy() { block = valloc(100); block = nullptr; }
SITE site_initialised() { block = initialised_malloc(110); initialised_free(initialised_malloc(120)); block = nullptr; }
SITE site_saved_malloc() { block = saved_malloc(130); block = nullptr; }
SITE site_reused() { saved_free(malloc(140)); block = nullptr; }

SITE site_in_libc()
{
    char *line = nullptr, text[1000];
    size_t size = 0;
    FILE *file = fmemopen(memset(text, 'x', sizeof text), sizeof text, "r");
    if (getline(&line, &size, file) < 0)  // malloc, then realloc
        abort();
    fclose(file);
    block = line;
}

// Asks for a large block so many times in vain, and then once with success.
SITE site_retried(int refusals)
{
    rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    for (volatile int left = refusals; left >= 0; left = left - 1) {
        limit.rlim_cur = left ? 0 : limit.rlim_max;
        setrlimit(RLIMIT_AS, &limit);
        block = malloc(1 << 26);
    }
}

// Each temporary block merges into the heap's top, which the leak then moves: no address comes twice.
SITE site_merged(void **second) { *second = malloc(50000); }
SITE site_moves_the_top() { block = malloc(2000); block = nullptr; }
static void merge()
{
    void *first = block = malloc(100000), *second;
    site_merged(&second);
    saved_free(second);
    free(first);
    site_moves_the_top();
}

static bool throws()
{
    std::set_new_handler([] { handled++, std::set_new_handler(nullptr); });
    int caught = handled = 0;
    try { block = operator new(impossible); } catch (std::bad_alloc &) { caught++; }
    try { block = operator new[](impossible); } catch (std::bad_alloc &) { caught++; }
    try { block = operator new(impossible - 63, std::align_val_t(64)); } catch (std::bad_alloc &) { caught++; }
    return caught == 3 && handled == 1 && !operator new(impossible, std::nothrow);
}

static bool call_plugin()
{
    auto function = reinterpret_cast<void (*)()>(dlsym(plugin, "site_plugin"));
    return function && (function(), true);
}

static bool serve(const std::string &word, const char *argument)
{
    if (word == "leak") site_leak();
    else if (word == "lazy") site_lazy();
    else if (word == "initialised") site_initialised();
    else if (word == "libc") site_in_libc();
    else if (word == "save") saved_malloc = malloc, saved_free = free;
    else if (word == "saved-malloc") site_saved_malloc();
    else if (word == "reuse") site_reused();
    else if (word == "merge") merge();
    else if (word == "retry") site_retried(atoi(argument));
    else if (word == "throw") return throws();
    else if (word == "load") return (plugin = dlopen(argument, RTLD_LAZY));
    else if (word == "load-deep") return (plugin = dlopen(argument, RTLD_NOW | RTLD_DEEPBIND));
    else if (word == "load-apart") return (plugin = dlmopen(LM_ID_NEWLM, argument, RTLD_NOW));
    else if (word == "plugin") return call_plugin();
    else if (word == "unload") return !dlclose(plugin);
    else if (word == "remap") return mmap(0, 4096, PROT_EXEC, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 8192);
    else if (word == "callocs") for (int i = atoi(argument); i; i--) free(block = calloc(1, 150));
    else if (word == "storm") for (int i = atoi(argument); i; i--) saved_free(saved_malloc(150));
    else return false;
    return true;
}

int main()
{
    char request[4096];
    setvbuf(stdout, nullptr, _IONBF, 0);
    setvbuf(stdin, nullptr, _IONBF, 0);
    puts("ready");
    while (fgets(request, sizeof request, stdin)) {
        const char *word = strtok(request, " \n");
        puts(serve(word, strtok(nullptr, "\n")) ? "ok" : "failed");
    }
}
