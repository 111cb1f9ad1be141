/* Calls every way to allocate and free that it is built with: as C or C++, and with -DJEMALLOC, -DTCMALLOC or
 * -DMIMALLOC. The request "CALLS KEPT" makes each site allocate CALLS blocks and free all but KEPT of them.
 * The answer lists the sites as name:allocator:size. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
#include <new>
extern "C" {
#endif

void *mallocx(size_t, int), *rallocx(void *, size_t, int), dallocx(void *, int), sdallocx(void *, size_t, int);
void *tc_malloc(size_t), *tc_calloc(size_t, size_t), *tc_realloc(void *, size_t), *tc_memalign(size_t, size_t);
void *tc_valloc(size_t), tc_free(void *), tc_cfree(void *), tc_free_sized(void *, size_t);
void *mi_malloc(size_t), *mi_zalloc(size_t), *mi_calloc(size_t, size_t), *mi_realloc(void *, size_t);
void *mi_malloc_aligned(size_t, size_t), *mi_reallocn(void *, size_t, size_t), *mi_aligned_alloc(size_t, size_t);
void mi_free(void *), mi_cfree(void *), mi_free_size(void *, size_t), mi_free_aligned(void *, size_t);

static void *volatile block;
static const char *volatile words = "twenty bytes of text";
#define ALIGN std::align_val_t(64)

#define STANDARD(X) \
    X(malloc, malloc, 40, malloc(40), free(block)) \
    X(large, malloc, 300000, malloc(300000), free(block)) \
    X(calloc, calloc, 120, calloc(5, 24), free(block)) \
    X(realloc, realloc, 9000, realloc(block = malloc(8), 9000), free(block)) \
    X(realloc_null, realloc, 70, realloc(block = NULL, 70), free(block)) \
    X(reallocarray, -, 600, reallocarray(block = malloc(8), 20, 30), free(block)) \
    X(memalign, -, 128, memalign(64, 128), free(block)) \
    X(barely_aligned, aligned_alloc, 48, aligned_alloc(16, 48), free(block)) \
    X(aligned_alloc, aligned_alloc, 512, aligned_alloc(256, 512), free(block)) \
    X(posix_memalign, -, 96, posix_memalign((void **)&block, 16, 96) ? NULL : block, free(block)) \
    X(strdup, -, 21, strdup(words), free(block)) \
    X(fopen, fopen, 0, fopen("/dev/null", "r"), fclose((FILE *)block))

#ifdef __cplusplus
#define OPERATORS(X) \
    X(new, new, 56, operator new(56), operator delete(block)) \
    X(new_sized, new, 64, operator new(64), operator delete(block, 64)) \
    X(new_array, new[], 72, operator new[](72), operator delete[](block)) \
    X(new_array_sized, new[], 80, operator new[](80), operator delete[](block, 80)) \
    X(new_nothrow, new, 88, operator new(88, std::nothrow), operator delete(block, std::nothrow)) \
    X(new_array_nothrow, new[], 104, operator new[](104, std::nothrow), operator delete[](block)) \
    X(new_aligned, new, 192, operator new(192, ALIGN), operator delete(block, 192, ALIGN)) \
    X(new_aligned_nothrow, new, 320, operator new(320, ALIGN, std::nothrow), operator delete(block, ALIGN))
#else
#define OPERATORS(X)
#endif

#if defined JEMALLOC
#define OWN(X) \
    X(mallocx, mallocx, 200, mallocx(200, 0), dallocx(block, 0)) \
    X(rallocx, rallocx, 7000, rallocx(mallocx(8, 0), 7000, 0), sdallocx(block, 7000, 0))
#elif defined TCMALLOC
#define OWN(X) \
    X(tc_malloc, tc_malloc, 200, tc_malloc(200), tc_free_sized(block, 200)) \
    X(tc_calloc, tc_calloc, 210, tc_calloc(7, 30), tc_cfree(block)) \
    X(tc_realloc, tc_realloc, 7000, tc_realloc(tc_malloc(8), 7000), tc_free(block)) \
    X(tc_memalign, tc_memalign, 256, tc_memalign(64, 256), free(block)) \
    X(tc_valloc, tc_valloc, 4096, tc_valloc(4096), tc_free(block))
#elif defined MIMALLOC
#define OWN(X) \
    X(mi_malloc, mi_malloc, 200, mi_malloc(200), mi_free_size(block, 200)) \
    X(mi_zalloc, mi_zalloc, 205, mi_zalloc(205), free(block)) \
    X(mi_calloc, mi_calloc, 210, mi_calloc(7, 30), mi_cfree(block)) \
    X(mi_realloc, mi_realloc, 7000, mi_realloc(mi_malloc(8), 7000), mi_free(block)) \
    X(mi_reallocn, mi_reallocn, 900, mi_reallocn(mi_malloc(8), 30, 30), mi_free(block)) \
    X(mi_malloc_aligned, mi_malloc_aligned, 256, mi_malloc_aligned(256, 64), mi_free_aligned(block, 64)) \
    X(mi_aligned_alloc, mi_aligned_alloc, 384, mi_aligned_alloc(128, 384), mi_free(block))
#else
#define OWN(X)
#endif

#define SITES(X) STANDARD(X) OPERATORS(X) OWN(X)

#define DEFINE(name, allocator, size, allocate, release) \
    __attribute__((noipa)) void site_##name(int keep) \
    { \
        if (!(block = allocate)) \
            abort(); \
        if (!keep) \
            release; \
        block = NULL; \
    }
SITES(DEFINE)

#ifdef __cplusplus
}
#endif

int main(void)
{
    char request[64];
    int calls, kept;
    setvbuf(stdout, NULL, _IONBF, 0);
    setvbuf(stdin, NULL, _IONBF, 0);
    puts("ready");
    while (fgets(request, sizeof request, stdin) && sscanf(request, "%d %d", &calls, &kept) == 2) {
#define CALL(name, ...) site_##name(call < kept);
        for (int call = 0; call < calls; call++) {
            SITES(CALL)
        }
#define DESCRIBE(name, allocator, size, ...) " site_" #name ":" #allocator ":" #size
        puts(SITES(DESCRIBE));
    }
}
