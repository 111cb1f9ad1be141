/* Compares saved pointers with malloc and free, as libraries with allocator hooks do.
 * With -DCALLS it calls both as well. With -DTABLE the pointers are initialised by the loader, and called.
 * With -DBY_REGISTER those calls go by way of a register.
 * With -DCALLBACK it compares nothing, and frees through an address that it takes anew each time. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef TABLE
void *(*volatile allocate)(size_t) = malloc;
void (*volatile release)(void *) = free;
#else
void *(*volatile allocate)(size_t);
void (*volatile release)(void *);
#endif
void *volatile block;

#ifdef BY_REGISTER
#define CALLED(function) ({ __auto_type pointer = &function; __asm__("" : "+r"(pointer)); pointer; })
#else
#define CALLED(function) function
#endif

__attribute__((noipa)) static int has_default_hooks(void)
{
#ifdef CALLBACK
    return 1;
#else
    return release == free && allocate == malloc;
#endif
}

__attribute__((noipa)) void site_freed(void)
{
    block = strdup("made in the C library, and so recorded");
#if defined CALLS
    CALLED(free)(block);
#elif defined TABLE
    release(block);
#elif defined CALLBACK
    release = free;
    release(block);
#endif
    block = NULL;
}

__attribute__((noipa)) void site_leak(void)
{
#if defined CALLS
    block = CALLED(malloc)(100);
#elif defined TABLE
    block = allocate(100);
#endif
    block = NULL;
}

int main(void)
{
#ifndef TABLE
    allocate = malloc;
    release = free;
#endif
    setbuf(stdout, NULL);
    puts("ready");
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        if (!strcmp(line, "work\n"))
            site_leak(), site_freed();
        puts(has_default_hooks() ? "equal" : "unequal");
    }
}
