/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Walks a user stack by the tables that Python has compiled from .eh_frame.
 *
 * For each frame, a recipe says where its CFA is: the stack pointer that the caller had before the call. The return
 * address lies just below that, and leads to the next frame. Where there is no recipe, the stack ends and says so. */
#pragma once

#include "identity.h"

#define FRAMES_AT_A_TIME 16 /* a walk is a loop of such loops, which the verifier finds cheaper than one long one */
#define PLT_ENTRY_BYTES 16
#define PLT_PUSHED_AT 11 /* from here on, an entry has pushed one word */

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

/* Moves the cursor from a frame to its caller's. The window is optional. */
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
    case RULE_PLT:
        cfa = at->sp + (at->pc % PLT_ENTRY_BYTES >= PLT_PUSHED_AT ? 16 : 8);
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
    u64 frame = found >> 32 << FRAME_MODULE_SHIFT | FRAME_ADDRESS(pc);
    walk->record.frames[walk->record.depth++ % MAX_FRAMES] = frame;
    walk->digest = mix(walk->digest, frame);
    walk->frame_bits |= frame;
    walk->in_interpreter |= pc - now->python.module.start < now->python.module.size;
}

/* Most frames have a cached RULE_SP, and end inside the window. A loop for just those makes no call, so
 * it keeps its values in registers. */
SEPARATE int walk_plain_frames(u32 slot)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    struct cache *recipes = element(&cache, 0);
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
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!now || !walk)
        return STACK_UNREADABLE;
#pragma nounroll
    for (int i = 0; i < FRAMES_AT_A_TIME; i++) {
        if (walk->record.depth >= MAX_FRAMES)
            return STACK_TOO_DEEP;
        u64 found = find_recipe(walk->process, walk->at.pc);
        note_frame(walk, now, walk->at.pc, found);
        enum stack_end end = step(&walk->at, found, &walk->window);
        if (end != STACK_OPEN)
            return end;
        walk_plain_frames(slot);
    }
    return STACK_OPEN;
}

/* The caller gives the walk back when it is done with it. */
INLINE struct walk *unwind(u32 slot, u32 process, u64 return_address, u64 sp, u64 bp, u32 shape)
{
    struct walk *walk = element(&walks, slot);
    if (!walk)
        return 0;
    walk->process = process;
    walk->at = (struct cursor){.pc = return_address - 1, .sp = sp, .bp = bp};
    walk->in_interpreter = walk->frame_bits = walk->window.size = walk->record.depth = 0;
    walk->digest = walk->record.shape = shape;
    int end = STACK_OPEN;
    for (int i = 0; i <= MAX_FRAMES / FRAMES_AT_A_TIME && end == STACK_OPEN; i++)
        end = walk_some(slot);
    walk->record.end = end;
    confirm_frames(walk, slot);
    return walk;
}
