/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Walks a user stack by the tables that Python has compiled from .eh_frame. */
#pragma once

#include "kernel.h"

#define CACHE_BITS 15
#define FRAMES_AT_A_TIME 16
#define WALKS 512
#define WALKS_TRIED 16
#define WINDOW_WORDS 128
#define PAGE 4096
#define GOLDEN 0x9e3779b97f4a7c15ull

/* Two CPUs may fill an entry at once. A mixture of the two fails the check. */
struct cached {
    u64 check;
    u64 found;
};

struct cache {
    struct cached entries[1 << CACHE_BITS];
};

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
    struct cursor at;
    struct window window;
    u64 digest; /* of the shape and the frames */
    u64 in_interpreter;
    u64 python_frame;
    u64 texts[3]; /* of the code object in hand, by enum code_part */
    u64 first_line;
    u8 scratch[256 + 8]; /* a word at any offset of one byte; a program's stack has no room */
    struct stack_record record;
};

MAP(settings, MAP_ARRAY, u32, struct settings, 1, MAPPABLE);
MAP(modules, MAP_ARRAY, u32, struct module, 2 * MAX_MODULES, MAPPABLE);
MAP(rows, MAP_ARRAY, u32, struct row, 1, MAPPABLE);
MAP(cache, MAP_ARRAY, u32, struct cache, 1, 0);
/* Not one for each CPU: a uprobe's program can be preempted by another. */
MAP(walks, MAP_ARRAY, u32, struct walk, WALKS, 0);

INLINE u64 mix(u64 digest, u64 word) { return (digest ^ digest >> 29 ^ word) * GOLDEN; }

/* The index of the last module that starts at or below pc. */
SEPARATE int search_modules(u64 pc, u32 first, u32 count)
{
    u32 found = 0;
    for (u32 step = MAX_MODULES / 2; step; step /= 2) {
        struct module *module = found + step < count ? element(&modules, first + found + step) : 0;
        if (module && module->start <= pc)
            found += step;
    }
    return first + found;
}

/* A module's first row has address 0. */
SEPARATE int search_rows(u32 address, u32 first, u32 count)
{
    u32 found = 0;
    for (u32 step = 1 << 24; step; step /= 2) {
        struct row *row = found + step < count ? element(&rows, first + found + step) : 0;
        if (row && row->address <= address)
            found += step;
    }
    return first + found;
}

INLINE struct cached *cached_at(struct cache *recipes, u64 pc) { return &recipes->entries[pc * GOLDEN >> (64 - CACHE_BITS)]; }

INLINE u64 check_of(u64 pc, u64 generation, u64 found) { return pc ^ generation << FRAME_MODULE_SHIFT ^ found * GOLDEN; }

/* The module's id in the upper half and the recipe in the lower; 0 outside every module. */
SEPARATE u64 find_recipe(u64 pc)
{
    struct settings *now = element(&settings, 0);
    struct cache *recipes = element(&cache, 0);
    if (!now || !recipes)
        return 0;
    struct cached *cached = cached_at(recipes, pc);
    u64 generation = *(volatile u32 *)&now->generation, found = *(volatile u64 *)&cached->found;
    if (cached->check == check_of(pc, generation, found))
        return found;

    u32 count = generation & 1 ? now->module_count[1] : now->module_count[0];
    struct module *module = element(&modules, search_modules(pc, (generation & 1) * MAX_MODULES, count));
    if (!module || pc < module->start || pc >= module->end)
        return 0;
    struct row *row = element(&rows, search_rows(pc - module->bias, module->first_row, module->rows));
    found = (u64)module->id << 32 | (row && module->rows ? row->recipe : RULE_NONE);
    cached->found = found;
    cached->check = check_of(pc, generation, found);
    return found;
}

INLINE u64 word_at(const struct window *window, u64 offset)
{
    OPAQUE(offset);
    return window->words[offset / 8 % WINDOW_WORDS];
}

/* Non-zero if it fails. The window stops at the end of the page, as the next may not be there. */
INLINE long read_stack(struct window *window, u64 *word, u64 address)
{
    if (!window || address % 8)
        return read_user(word, 8, address);
    if (address - window->start >= window->size) {
        u64 size = PAGE - address % PAGE;
        OPAQUE(size);
        if (size > sizeof window->words)
            size = sizeof window->words;
        if (read_user(window->words, size, address))
            return 1;
        window->start = address;
        window->size = size;
    }
    *word = word_at(window, address - window->start);
    return 0;
}

INLINE void note_saved_bp(struct cursor *at, u32 recipe, u64 cfa)
{
    u64 slot = RECIPE_BP_SLOT(recipe);
    if (slot == BP_LOST)
        at->bp = at->bp_at = 0;
    else if (slot != BP_UNCHANGED && RECIPE_RULE(recipe) != RULE_REALIGNED)
        at->bp_at = cfa - 8 * slot;
}

/* The window is optional. */
INLINE enum stack_end step(struct cursor *at, u32 recipe, struct window *window)
{
    u64 cfa, return_address;
    if (at->bp_at && (RECIPE_RULE(recipe) == RULE_BP || RECIPE_RULE(recipe) == RULE_REALIGNED)) {
        at->bp = user_word(at->bp_at);
        at->bp_at = 0;
    }
    switch (RECIPE_RULE(recipe)) {
    case RULE_END:
        return STACK_COMPLETE;
    case RULE_SIGNAL:
        cfa = at->sp;
        at->bp_at = cfa + SIGNAL_BP;
        return read_user(&at->pc, 8, cfa + SIGNAL_IP) | read_user(&at->sp, 8, cfa + SIGNAL_SP) ? STACK_UNREADABLE
                                                                                             : STACK_OPEN;
    case RULE_SP:
        cfa = at->sp + RECIPE_CFA_OFFSET(recipe);
        break;
    case RULE_BP:
        cfa = at->bp + RECIPE_CFA_OFFSET(recipe);
        break;
    case RULE_PLT: /* an entry pushes one word, 11 bytes in */
        cfa = at->sp + ((at->pc & 15) >= 11 ? 16 : 8);
        break;
    case RULE_REALIGNED:
        cfa = user_word(at->bp + RECIPE_CFA_OFFSET(recipe));
        at->bp_at = at->bp;
        break;
    default:
        return STACK_NO_RULE;
    }
    if (cfa <= at->sp || read_stack(window, &return_address, cfa - 8))
        return STACK_UNREADABLE;
    note_saved_bp(at, recipe, cfa);
    at->sp = cfa;
    at->pc = return_address - 1;
    return return_address ? STACK_OPEN : STACK_COMPLETE;
}

INLINE void note_frame(struct walk *walk, const struct settings *now, u64 pc, u64 found)
{
    u64 frame = found >> 32 << FRAME_MODULE_SHIFT | pc << 16 >> 16;
    walk->record.frames[walk->record.depth++ % MAX_FRAMES] = frame;
    walk->digest = mix(walk->digest, frame);
    walk->in_interpreter |= pc - now->python.module.start < now->python.module.size;
}

/* Most frames have a cached RULE_SP, and end inside the window. A loop for just those makes no call, so
 * it keeps its values in registers. */
SEPARATE int walk_plain_frames(u32 slot)
{
    struct settings *now = element(&settings, 0);
    struct cache *recipes = element(&cache, 0);
    struct walk *walk = element(&walks, slot);
    if (!now || !recipes || !walk)
        return 0;
    u64 pc = walk->at.pc, sp = walk->at.sp;
#pragma nounroll
    for (int i = 0; i < FRAMES_AT_A_TIME && walk->record.depth < MAX_FRAMES; i++) {
        struct cached *cached = cached_at(recipes, pc);
        u64 found = *(volatile u64 *)&cached->found, cfa = sp + RECIPE_CFA_OFFSET(found);
        u64 offset = cfa - 8 - walk->window.start, return_address = word_at(&walk->window, offset);
        if (cached->check != check_of(pc, now->generation, found) || RECIPE_RULE(found) != RULE_SP ||
            cfa <= sp || offset >= walk->window.size || offset % 8 || !return_address)
            break;
        note_frame(walk, now, pc, found);
        note_saved_bp(&walk->at, found, cfa);
        walk->at.pc = pc = return_address - 1;
        walk->at.sp = sp = cfa;
    }
    return 0;
}

SEPARATE int walk_some(u32 slot)
{
    struct settings *now = element(&settings, 0);
    struct walk *walk = element(&walks, slot);
    if (!now || !walk)
        return STACK_UNREADABLE;
#pragma nounroll
    for (int i = 0; i < FRAMES_AT_A_TIME; i++) {
        if (walk->record.depth >= MAX_FRAMES)
            return STACK_TOO_DEEP;
        u64 found = find_recipe(walk->at.pc);
        note_frame(walk, now, walk->at.pc, found);
        enum stack_end end = step(&walk->at, found, &walk->window);
        if (end != STACK_OPEN)
            return end;
        walk_plain_frames(slot);
    }
    return STACK_OPEN;
}

INLINE void give_back(struct walk *walk) { ADD(walk->users, -1); }

/* The slot of a walk that no one else is using, or WALKS. Older kernels have no compare-and-swap. */
SEPARATE u32 borrow_walk(void)
{
    u32 first = (u32)process_and_thread() * GOLDEN >> 32;
#pragma nounroll
    for (u32 i = 0; i < WALKS_TRIED; i++) {
        u32 slot = (first + i) % WALKS;
        struct walk *walk = element(&walks, slot);
        if (!walk)
            break;
        ADD(walk->users, 1);
        if (*(volatile u64 *)&walk->users == 1)
            return slot;
        give_back(walk);
    }
    return WALKS;
}

/* The caller gives the walk back when it is done with it. */
INLINE struct walk *unwind(u32 slot, u64 return_address, u64 sp, u64 bp, u32 shape)
{
    struct walk *walk = element(&walks, slot);
    if (!walk)
        return 0;
    walk->at = (struct cursor){.pc = return_address - 1, .sp = sp, .bp = bp};
    walk->in_interpreter = walk->window.size = walk->record.depth = 0;
    walk->digest = walk->record.shape = shape;
    int end = STACK_OPEN;
    for (int i = 0; i <= MAX_FRAMES / FRAMES_AT_A_TIME && end == STACK_OPEN; i++)
        end = walk_some(slot);
    walk->record.end = end;
    return walk;
}
