/* scan_jemalloc [LIBRARY...]: runs on a preloaded jemalloc, or else on glibc and a jemalloc from each LIBRARY.
 * On each it holds blocks of many sizes, frees others, and loses 50 of 3,000 bytes. Blocks of 1,700 bytes are
 * left only in caches. A line of input gets jemalloc's own count of the bytes in use, and of the pages it keeps. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "scan.h"

enum { HELD = 30000, LOST = 50, LOST_SIZE = 3000, CACHED = 10, CACHED_SIZE = 1700, MOST_ALLOCATORS = 4 };

static void *held[MOST_ALLOCATORS][HELD];
static pthread_barrier_t cached;

struct allocator {
    void *(*malloc)(size_t), (*free)(void *), *(*mallocx)(size_t, int), (*dallocx)(void *, int);
    int (*mallctl)(const char *, void *, size_t *, void *, size_t);
};

static struct allocator allocator_of(void *library)
{
    return (struct allocator){dlsym(library, "malloc"), dlsym(library, "free"), dlsym(library, "mallocx"),
                              dlsym(library, "dallocx"), dlsym(library, "mallctl")};
}

static size_t control(const struct allocator *allocator, const char *name, size_t size)
{
    size_t value = 0;
    if (allocator->mallctl(name, &value, &size, NULL, 0))
        abort();
    return value;
}

__attribute__((noinline)) static void fill_cache(const struct allocator *allocator, int flags)
{
    void *blocks[CACHED];
    for (int i = 0; i < CACHED; i++)
        blocks[i] = allocator->mallocx(CACHED_SIZE, flags);
    for (int i = 0; i < CACHED; i++)
        allocator->dallocx(blocks[i], flags);
}

static void *fill_cache_and_stay(void *allocator)
{
    fill_cache(allocator, 0);
    scrub();
    pthread_barrier_wait(&cached);
    pause();
    return NULL;
}

__attribute__((noinline)) static void use(struct allocator *allocator, void **blocks, size_t scale)
{
    uint64_t state = 1;
    for (int i = 0; i < HELD; i++) {
        size_t size = i % 5000 == 1 ? 8000000 : i % 1000 == 1 ? 100000 : 1 + draw(&state, 1000);
        blocks[i] = memset(allocator->malloc(size / scale), 1, size / scale);
    }
    for (int i = 0; i < HELD; i += 3) {
        allocator->free(blocks[i]);
        blocks[i] = NULL;
    }
    for (int i = 0; i < LOST; i++)
        escape(memset(allocator->malloc(LOST_SIZE), 1, LOST_SIZE));
    if (!allocator->mallctl)
        return;
    pthread_t thread;
    pthread_create(&thread, NULL, fill_cache_and_stay, allocator);
    pthread_barrier_wait(&cached);
    fill_cache(allocator, (control(allocator, "tcache.create", sizeof(unsigned)) + 2) << 8); /* MALLOCX_TCACHE */
}

int main(int argc, char **argv)
{
    static struct allocator allocators[MOST_ALLOCATORS];
    pthread_barrier_init(&cached, NULL, 2);
    for (int i = 0; i < argc; i++) {
        allocators[i] = allocator_of(i ? dlopen(argv[i], RTLD_NOW) ?: (abort(), NULL) : RTLD_DEFAULT);
        use(&allocators[i], held[i], argc > 1 ? 8 : 1);
    }
    scrub();
    say("ready");
    while (hear()) {
        uint64_t epoch = 1;
        allocators->mallctl("epoch", NULL, NULL, &epoch, sizeof epoch);
        /* Arena 4096 stands for all. Its count of what is allocated includes the caches. */
        size_t in_caches = control(allocators, "stats.arenas.4096.tcache_bytes", sizeof(size_t));
        size_t dirty = 4096 * control(allocators, "stats.arenas.4096.pdirty", sizeof(size_t));
        say("%zu %zu", control(allocators, "stats.allocated", sizeof(size_t)) - in_caches,
            control(allocators, "stats.active", sizeof(size_t)) + dirty);
    }
}
