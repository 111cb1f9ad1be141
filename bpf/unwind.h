/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Walks a user stack by the tables that Python has compiled from .eh_frame. */
#pragma once

#include "kernel.h"

#define CACHE_BITS 15
#define FRAMES_AT_A_TIME 16
#define WALKS 512
#define WALKS_TRIED 16
#define GOLDEN 0x9e3779b97f4a7c15ull

/* Two CPUs may fill an entry at once. A mixture of the two fails the check. */
struct cached {
    u64 check;
    u64 found;
};

struct cursor {
    u64 pc; /* inside the instruction that the frame is executing */
    u64 sp;
    u64 bp;
    u64 bp_at; /* where it is saved, if it has yet to be read: few frames need it, and reads are dear */
};

struct walk {
    u64 users;
    struct cursor at;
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
MAP(cache, MAP_ARRAY, u32, struct cached, 1 << CACHE_BITS, 0);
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

/* The module's id in the upper half and the recipe in the lower; 0 outside every module. */
SEPARATE u64 find_recipe(u64 pc)
{
    struct settings *now = element(&settings, 0);
    struct cached *cached = element(&cache, pc * GOLDEN >> (64 - CACHE_BITS));
    if (!now || !cached)
        return 0;
    u64 generation = *(volatile u32 *)&now->generation, found = *(volatile u64 *)&cached->found;
    u64 key = pc ^ generation << FRAME_MODULE_SHIFT;
    if ((cached->check ^ found * GOLDEN) == key)
        return found;

    u32 count = generation & 1 ? now->module_count[1] : now->module_count[0];
    struct module *module = element(&modules, search_modules(pc, (generation & 1) * MAX_MODULES, count));
    if (!module || pc < module->start || pc >= module->end)
        return 0;
    struct row *row = element(&rows, search_rows(pc - module->bias, module->first_row, module->rows));
    found = (u64)module->id << 32 | (row && module->rows ? row->recipe : RULE_NONE);
    cached->found = found;
    cached->check = key ^ found * GOLDEN;
    return found;
}

INLINE enum stack_end step(struct cursor *at, u32 recipe)
{
    u64 cfa, return_address, bp_slot = RECIPE_BP_SLOT(recipe);
    if (at->bp_at && (RECIPE_RULE(recipe) == RULE_BP || RECIPE_RULE(recipe) == RULE_REALIGNED)) {
        read_user(&at->bp, 8, at->bp_at); /* zero if it fails */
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
        read_user(&cfa, 8, at->bp + RECIPE_CFA_OFFSET(recipe));
        at->bp_at = at->bp;
        break;
    default:
        return STACK_NO_RULE;
    }
    if (cfa <= at->sp || read_user(&return_address, 8, cfa - 8))
        return STACK_UNREADABLE;
    if (bp_slot == BP_LOST)
        at->bp = at->bp_at = 0;
    else if (bp_slot != BP_UNCHANGED && RECIPE_RULE(recipe) != RULE_REALIGNED)
        at->bp_at = cfa - 8 * bp_slot;
    at->sp = cfa;
    at->pc = return_address - 1;
    return return_address ? STACK_OPEN : STACK_COMPLETE;
}

SEPARATE int walk_some(u32 slot)
{
    struct settings *now = element(&settings, 0);
    struct walk *walk = element(&walks, slot);
    if (!now || !walk)
        return STACK_UNREADABLE;
    struct stack_record *record = &walk->record;
    for (int i = 0; i < FRAMES_AT_A_TIME; i++) {
        u64 found = find_recipe(walk->at.pc), depth = record->depth;
        OPAQUE(depth);
        if (depth >= MAX_FRAMES)
            return STACK_TOO_DEEP;
        u64 frame = found >> 32 << FRAME_MODULE_SHIFT | walk->at.pc << 16 >> 16;
        record->frames[depth] = frame;
        record->depth = depth + 1;
        record->key = mix(record->key, frame);
        walk->in_interpreter |= walk->at.pc - now->python.module.start < now->python.module.size;
        enum stack_end end = step(&walk->at, found);
        if (end != STACK_OPEN)
            return end;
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
    walk->in_interpreter = walk->record.depth = 0;
    walk->record.key = walk->record.shape = shape;
    int end = STACK_OPEN;
    for (int i = 0; i <= MAX_FRAMES / FRAMES_AT_A_TIME && end == STACK_OPEN; i++)
        end = walk_some(slot);
    walk->record.end = end;
    return walk;
}
