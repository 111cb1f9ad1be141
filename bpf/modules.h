/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds the module of an address, and the recipe that leads from a frame there to its caller's.
 * Python fills both tables: one of modules by address, and one of rows that it compiles from .eh_frame. */
#pragma once

#include "walk.h"

#define CACHE_BITS 15 /* 32,768 return addresses in 512 KiB */
#define MOST_ROWS (1 << 24) /* as in tracer/engine/recording/tables.py */

/* Two CPUs may fill an entry at once. A mixture of the two fails the check. */
struct cached {
    u64 check;
    u64 found;
};

struct cache {
    struct cached entries[1 << CACHE_BITS];
};

MAP(modules, MAP_ARRAY, u32, struct module, 2 * MAX_MODULES, MAPPABLE);
MAP(rows, MAP_ARRAY, u32, struct row, 1, MAPPABLE);
MAP(cache, MAP_ARRAY, u32, struct cache, 1, 0);

/* Both tables are searched by halving: try a step forward, take it if that entry does not lie past the address,
 * and go on with half the step. Each step is a function of its own. In one function, the verifier would know
 * the index on each path, and so follow a path to every entry of the table. */

SEPARATE u32 step_through_modules(u64 pc, u32 index, u32 step, u32 end)
{
    struct module *module = index + step < end ? element(&modules, index + step) : 0;
    return module && module->start <= pc ? index + step : index;
}

SEPARATE u32 step_through_rows(u32 address, u32 index, u32 step, u32 end)
{
    struct row *row = index + step < end ? element(&rows, index + step) : 0;
    return row && row->address <= address ? index + step : index;
}

/* By the half of the table that is in use in this generation. */
INLINE struct module *module_at(const struct settings *now, u32 generation, u64 pc)
{
    u32 index = generation & 1 ? now->first_module[1] : now->first_module[0];
    u32 end = index + (generation & 1 ? now->module_count[1] : now->module_count[0]);
#pragma nounroll
    for (u32 step = MAX_MODULES / 2; step; step /= 2)
        index = step_through_modules(pc, index, step, end);
    struct module *module = index < end ? element(&modules, index) : 0;
    return module && module->start <= pc && pc < module->end ? module : 0;
}

/* A module's first row has address 0, so every address has a row. */
INLINE u32 recipe_in(const struct module *module, u64 pc)
{
    u32 index = module->first_row, end = index + module->rows;
#pragma nounroll
    for (u32 step = MOST_ROWS / 2; step; step /= 2)
        index = step_through_rows(pc - module->bias, index, step, end);
    struct row *row = index < end ? element(&rows, index) : 0;
    return row ? row->recipe : RULE_NONE;
}

INLINE struct cached *cached_at(struct cache *recipes, u64 pc) { return &recipes->entries[pc * GOLDEN >> (64 - CACHE_BITS)]; }

/* An entry counts only for the address and the generation of the table that it was made for. */
INLINE u64 check_of(u64 pc, u64 generation, u64 found) { return pc ^ (found * GOLDEN + generation) * GOLDEN; }

/* The module's id in the upper half and the recipe in the lower; 0 outside every module. */
SEPARATE u64 find_recipe(u32 process, u64 pc)
{
    struct settings *now = element(&settings, process);
    struct cache *recipes = element(&cache, 0);
    if (!now || !recipes)
        return 0;
    struct cached *cached = cached_at(recipes, pc);
    u64 generation = *(volatile u32 *)&now->generation, found = *(volatile u64 *)&cached->found;
    if (cached->check == check_of(pc, generation, found))
        return found;

    struct module *module = module_at(now, generation, pc);
    if (!module)
        return 0;
    found = (u64)module->id << 32 | recipe_in(module, pc);
    cached->found = found;
    cached->check = check_of(pc, generation, found);
    return found;
}
