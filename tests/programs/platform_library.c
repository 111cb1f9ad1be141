/* A plugin. With -DSLOW, its relocation waits for a line on standard input.
 * With -DALLOCATOR it is instead an allocator that leaktop does not know; with -DINDIRECT, its malloc is an ifunc. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#ifdef ALLOCATOR
static _Alignas(16) char arena[1 << 26];
static size_t used;

static void *take(size_t size)
{
    size_t *header = (size_t *)(arena + used);
    if (size > sizeof arena - used - 32)
        return NULL;
    used += 16 + (*header = (size + 15) & ~15ul);
    return header + 2;
}

#ifdef INDIRECT
static void *choose_malloc(void) { return take; }
void *malloc(size_t) __attribute__((ifunc("choose_malloc")));
#else
void *malloc(size_t size) { return take(size); }
#endif

void free(void *block) {}
void *calloc(size_t count, size_t size) { return take(count * size); }

void *realloc(void *old, size_t size)
{
    void *block = take(size);
    size_t old_size = old ? ((size_t *)old)[-2] : 0;
    return block ? memcpy(block, old, old_size < size ? old_size : size) : NULL;
}
#else
static void *volatile block;

void site_plugin(void)
{
    free(block = malloc(50));
    block = malloc(SIZE);
    block = NULL;
}
#endif

#ifdef SLOW
static void raw(long number, long descriptor, const char *text, long size)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(descriptor), "S"(text), "d"(size) : "rcx", "r11", "memory");
}

/* The loader calls this among the data relocations, before it comes to the PLT's. */
static void *choose(void)
{
    char line;
    raw(SYS_write, 1, "relocating\n", 11);
    raw(SYS_read, 0, &line, 1);
    return site_plugin;
}

void chosen(void) __attribute__((ifunc("choose")));
void (*pointer_to_chosen)(void) = chosen;
#endif
