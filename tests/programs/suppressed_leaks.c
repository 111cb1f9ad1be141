/* One leak through each allocator, and through each kind of symbol that tools name in their own way.
 * Every leak has a size of its own, by which tests recognise it. It needs suppressed_leaks.map. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEPARATE __attribute__((noipa))
#define LEAK(expression) (last = (expression), last = NULL)

static void *volatile last;
static void *volatile nothing;

SEPARATE void by_malloc(void) { LEAK(malloc(1001)); }
SEPARATE void by_malloc_too(void) { LEAK(malloc(1002)); } /* its name starts with the other's */
SEPARATE void by_calloc(void) { LEAK(calloc(1, 1003)); }
SEPARATE void by_realloc_of_null(void) { LEAK(realloc(nothing, 1004)); }
SEPARATE void by_reallocarray_of_null(void) { LEAK(reallocarray(nothing, 1, 1005)); }
SEPARATE void by_memalign(void) { LEAK(memalign(64, 1006)); }
SEPARATE void by_aligned_alloc(void) { LEAK(aligned_alloc(16, 1008)); }
SEPARATE void by_valloc(void) { LEAK(valloc(1009)); }

SEPARATE void by_posix_memalign(void)
{
    if (posix_memalign((void **)&last, 64, 1010) == 0)
        last = NULL;
}

SEPARATE void by_realloc(void)
{
    last = malloc(1);
    LEAK(realloc(last, 1011));
}

SEPARATE void by_reallocarray(void)
{
    last = malloc(1);
    LEAK(reallocarray(last, 1, 1012));
}

SEPARATE void by_strdup(void)
{
    static char text[1013];
    memset(text, 'x', sizeof text - 1);
    LEAK(strdup(text));
}

SEPARATE void by_asprintf(void)
{
    if (asprintf((char **)&last, "%1013d", 0) > 0)
        last = NULL;
}

/* gcc makes a copy for the constant argument, and calls it cloned.constprop.0. */
static __attribute__((noinline)) void cloned(size_t size) { LEAK(malloc(size)); }

SEPARATE void versioned_2(void) { LEAK(malloc(1016)); }
__asm__(".symver versioned_2, versioned@@LEAKS_2, remove");

static inline __attribute__((always_inline)) void inlined(void) { LEAK(malloc(1017)); }
SEPARATE void by_inlined(void) { inlined(); }

/* Overwrites the stale pointers that the calls have left on the stack and in registers. */
SEPARATE void wipe_stack(void)
{
    char space[1 << 16];
    explicit_bzero(space, sizeof space);
    /* valgrind does not look into vector registers, and leaktop does. */
    __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pxor %xmm\\n, %xmm\\n; .endr");
    for (volatile size_t size = 16; size <= 1024; size *= 2)
        memmove(space, space + 4096, size);
    __asm__ volatile("" : : "r"(space) : "memory");
}

void versioned(void);

int main(void)
{
    by_malloc();
    by_malloc_too();
    by_calloc();
    by_realloc_of_null();
    by_reallocarray_of_null();
    by_memalign();
    by_aligned_alloc();
    by_valloc();
    by_posix_memalign();
    by_realloc();
    by_reallocarray();
    by_strdup();
    by_asprintf();
    cloned(1015);
    versioned();
    by_inlined();
    wipe_stack();
    return 0;
}
