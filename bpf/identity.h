/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Ties each frame of a stack to the library that is mapped at this very moment.
 *
 * Python's table of modules lags behind the target. Meanwhile a library can be unloaded and another take its
 * addresses, even from the same path and inode. So a library that can be unloaded is known by a fingerprint of its
 * first bytes, which hold its headers and its build id. At the first frame whose library is not the table's, the
 * stack is cut, since the rest was unwound by the wrong rules. What is mapped there instead is found in the
 * loader's list, and its fingerprint goes with the stack. Python names the frame only from a file that has it. */
#pragma once

#include "modules.h"

#define MOST_LINKS 1024 /* the list is the target's to corrupt */
#define END_OF_LINKS 1

_Static_assert(sizeof(((struct window *)0)->words) == FINGERPRINTED_BYTES, "the window is the buffer for them");

/* The public part of the loader's link_map. */
struct link {
    u64 bias;
    u64 name;
    u64 dynamic_section; /* it lies above the library's code */
    u64 next;
};

/* 0 if the bytes are not in memory: a BPF program cannot wait for a page. */
SEPARATE u64 fingerprint_at(u32 slot, u64 head)
{
    struct walk *walk = element(&walks, slot);
    if (!walk || read_user(walk->window.words, FINGERPRINTED_BYTES, head))
        return 0;
    u64 digest = 0;
#pragma nounroll
    for (u32 i = 0; i < WINDOW_WORDS; i++)
        digest = mix(digest, walk->window.words[i]);
    return digest | 1;
}

/* Looks at one more library. Gives its bias if pc is in it, and else 0 or END_OF_LINKS. */
SEPARATE u64 try_next_link(u32 slot, u64 pc)
{
    struct walk *walk = element(&walks, slot);
    if (!walk || !walk->next_link || read_user(walk->scratch, sizeof(struct link), walk->next_link))
        return END_OF_LINKS;
    struct link *link = (struct link *)walk->scratch;
    walk->next_link = link->next;
    return link->bias <= pc && pc < link->dynamic_section ? link->bias : 0;
}

/* Of the library that holds pc, among those that can be unloaded. 0 if there is none, as for generated code. */
SEPARATE u64 find_bias(u32 slot, u64 pc)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!walk || !now || !now->later_links)
        return 0;
    walk->next_link = user_word(now->later_links);
    u64 bias = 0;
#pragma nounroll
    for (int i = 0; i < MOST_LINKS && !bias; i++)
        bias = try_next_link(slot, pc);
    return bias == END_OF_LINKS ? 0 : bias;
}

/* Whether the module with this id still holds pc. If not, notes what does. */
INLINE int is_in_place(struct walk *walk, u32 slot, const struct settings *now, u32 id, u64 pc)
{
    struct module *module = id ? module_at(now, *(volatile u32 *)&now->generation, pc) : 0;
    if (module && module->id != id) /* the table has changed since the walk */
        module = 0;
    u64 fingerprint = module ? fingerprint_at(slot, module->head) : 0;
    if (module && fingerprint == module->fingerprint)
        return 1;
    u64 bias = find_bias(slot, pc);
    /* Its head has been paged out. That of a newcomer in the same place would just have been read by the loader. */
    if (module && !fingerprint && (!bias || bias == module->bias))
        return 1;
    walk->record.new_library = (struct new_library){bias, bias ? fingerprint_at(slot, bias) : 0};
    return 0;
}

/* Takes one frame into the digest. 0 if the stack ends with it. */
SEPARATE int confirm_frame(u32 slot, u32 index)
{
    struct walk *walk = element(&walks, slot);
    struct settings *now = settings_of(walk);
    if (!walk || !now || index >= walk->record.depth)
        return 0;
    OPAQUE(index);
    u64 *frame = &walk->record.frames[index % MAX_FRAMES];
    u32 id = *frame >> FRAME_MODULE_SHIFT;
    if (!id || (id & MODULE_UNLOADABLE && id != walk->confirmed_module)) {
        if (!is_in_place(walk, slot, now, id, FRAME_ADDRESS(*frame))) {
            *frame = FRAME_ADDRESS(*frame);
            walk->record.depth = index + 1;
            walk->record.end = STACK_NO_RULE;
            walk->digest = mix(mix(walk->digest, *frame), walk->record.new_library.fingerprint);
            return 0;
        }
        walk->confirmed_module = id;
    }
    walk->digest = mix(walk->digest, *frame);
    return 1;
}

/* Most stacks lie wholly in modules that were loaded at the start, and need no look. */
INLINE void confirm_frames(struct walk *walk, u32 slot)
{
    walk->record.new_library = (struct new_library){0};
    if (!(walk->frame_bits >> FRAME_MODULE_SHIFT & MODULE_UNLOADABLE) && walk->record.end != STACK_NO_RULE)
        return;
    walk->digest = walk->record.shape;
    walk->confirmed_module = 0;
#pragma nounroll
    for (u32 index = 0; index < MAX_FRAMES && confirm_frame(slot, index); index++) {}
}
