// Allocates and frees the same blocks on every run, through every standard function.
#include <malloc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>
#include <string>
#include <thread>

#define SITE extern "C" __attribute__((noipa)) void

struct alignas(128) Aligned { char bytes[256]; };
void *volatile kept;
volatile size_t impossible = ~size_t{0} / 2;

SITE site_malloc(int i) { kept = malloc(10 + i); if (i % 3 == 0) free(kept); }
SITE site_calloc(int i) { kept = calloc(i + 1, 12); if (i % 2) free(kept); }
SITE site_first_size(void **block) { *block = malloc(16); }
SITE site_realloc(int i) { void *block; site_first_size(&block); if (i % 4) kept = realloc(block, 5000 * i); }
SITE site_realloc_null(int i) { kept = nullptr; kept = realloc(kept, 40 + i); }
SITE site_failed_realloc(int) { kept = malloc(77); if (realloc(kept, impossible)) abort(); }
SITE site_reallocarray(int i) { kept = malloc(8); kept = reallocarray(kept, i + 1, 24); }
SITE site_memalign(int i) { kept = memalign(64, 100 + i); }
SITE site_aligned_alloc(int) { kept = aligned_alloc(256, 512); }
SITE site_posix_memalign(int i) { void *block; if (posix_memalign(&block, 32, 70 + i)) abort(); kept = block; }
SITE site_valloc(int) { kept = valloc(300); }
SITE site_large(int i) { kept = malloc(1 << 20); if (i) free(kept); }
SITE site_new(int i) { auto *number = new long; kept = number; if (i % 5 == 0) delete number; }
SITE site_new_array(int i) { char *text = new char[33 + i]; kept = text; if (i % 2) delete[] text; }
SITE site_new_nothrow(int) { kept = new (std::nothrow) int[9]; }
SITE site_new_aligned(int i) { auto *object = new Aligned; kept = object; if (i % 2) delete object; }
SITE site_strdup(int) { kept = strdup((const char *volatile)"some words"); }
SITE site_fopen(int i) { FILE *file = fopen("/dev/null", "r"); kept = file; if (i % 4) fclose(file); }
SITE site_fdopen(int) { kept = fdopen(STDIN_FILENO, "r"); }
SITE site_map(int i) { static auto &map = *new std::map<int, std::string>; map[i % 7] = std::string(50 + i, 'x'); }

SITE all_sites()
{
    for (int i = 0; i < 20; i++)
        for (auto site : {site_malloc, site_calloc, site_realloc, site_realloc_null, site_failed_realloc,
                          site_reallocarray, site_memalign, site_aligned_alloc, site_posix_memalign, site_valloc,
                          site_large, site_new, site_new_array, site_new_nothrow, site_new_aligned, site_strdup,
                          site_fopen, site_fdopen, site_map})
            site(i);
    kept = nullptr;
}

SITE in_thread() { all_sites(); kept = nullptr; }

int main()
{
    all_sites();
    std::thread(in_thread).join();
}
