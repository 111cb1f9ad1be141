/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The working memory for one walk of a stack. A program's own stack has 512 bytes, which is far too little.
 * Functions pass each other the walk's slot and look it up again, since a SEPARATE one can take no pointer. */
#pragma once

#include "kernel.h"

#define WALKS 512 /* under way at once, on all CPUs together */
#define WALKS_TRIED 16 /* all of these are in use only if nearly all walks are */
#define WINDOW_WORDS 128 /* 1 KiB, which holds several frames of a usual size */
#define PAGE 4096
#define GOLDEN 0x9e3779b97f4a7c15ull /* 2^64 over the golden ratio: a product with it spreads the bits well */

struct cursor {
    u64 pc; /* inside the instruction that the frame is executing */
    u64 sp;
    u64 bp;
    u64 bp_at; /* where it is saved, if it has yet to be read: few frames need it, and reads are dear */
};

/* A copy of a stretch of the stack. A read costs much the same for one word as for the words of several frames. */
struct window {
    u64 start;
    u64 size;
    u64 words[WINDOW_WORDS];
};

struct walk {
    u64 users;
    u32 process;          /* the index of its settings */
    u32 confirmed_module; /* the id of the last one that was found to be still in its place */
    struct cursor at;
    struct window window;
    u64 digest;     /* of the shape and the frames */
    u64 frame_bits; /* every bit that is set in some frame */
    u64 in_interpreter;
    u64 next_link; /* in the loader's list */
    u64 python_frame;
    u64 texts[3]; /* of the code object in hand, by enum code_part */
    u64 first_line;
    u8 scratch[256 + 8]; /* a word at any offset of one byte */
    struct stack_record record;
};

/* One for each process whose stacks are walked. The recorder has a single one. */
MAP(settings, MAP_ARRAY, u32, struct settings, 1, MAPPABLE);
/* Not one for each CPU: a uprobe's program can be preempted by another. */
MAP(walks, MAP_ARRAY, u32, struct walk, WALKS, 0);

INLINE u64 mix(u64 digest, u64 word) { return (digest ^ digest >> 29 ^ word) * GOLDEN; }

INLINE struct settings *settings_of(const struct walk *walk) { return walk ? element(&settings, walk->process) : 0; }

INLINE void give_back(struct walk *walk) { ADD(walk->users, -1); }

/* Older kernels have no compare-and-swap, but a count that stands at one after a rise is held by no one else. */
SEPARATE int try_to_borrow(u32 slot)
{
    struct walk *walk = element(&walks, slot);
    if (!walk)
        return 0;
    ADD(walk->users, 1);
    if (*(volatile u64 *)&walk->users == 1)
        return 1;
    give_back(walk);
    return 0;
}

/* The slot of a walk that no one else is using, or WALKS. */
SEPARATE u32 borrow_walk(void)
{
    u32 first = (u32)process_and_thread() * GOLDEN >> 32;
#pragma nounroll
    for (u32 i = 0; i < WALKS_TRIED; i++)
        if (try_to_borrow((first + i) % WALKS))
            return (first + i) % WALKS;
    return WALKS;
}
