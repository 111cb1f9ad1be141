/* For programs whose every pointer must be accounted for. They talk without stdio, which allocates. */
#pragma once

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static inline uint64_t draw(uint64_t *state, uint64_t below)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 24) % below;
}

__attribute__((format(printf, 1, 2), unused)) static void say(const char *format, ...)
{
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    line[length++] = '\n';
    if (write(1, line, length) != length)
        _exit(1);
}

/* The first letter of the next line. The program ends with its input. */
__attribute__((unused)) static char hear(void)
{
    char first = 0, byte;
    do {
        if (read(0, &byte, 1) != 1)
            _exit(0);
        first = first ? first : byte;
    } while (byte != '\n');
    return first;
}

/* Makes the compiler believe that the block is used. */
static inline void *escape(void *block)
{
    __asm__ volatile("" : "+r"(block) : : "memory");
    return block;
}

/* Wipes the pointers that earlier calls left on the stack and in scratch registers. */
__attribute__((noinline, unused)) static void scrub(void)
{
    char below[16384];
    memset(below, 0, sizeof below);
    escape(below);
    __asm__ volatile(".irp r,ax,cx,dx,si,di,8,9,10,11; xor %%r\\r, %%r\\r; .endr;"
                     ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pxor %%xmm\\r, %%xmm\\r; .endr"
                     :
                     :
                     : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "cc");
}
