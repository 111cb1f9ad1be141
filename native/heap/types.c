#include "types.h"

// glibc's FILE has a magic number in its flags, and two links that chain every open one together. Those would
// keep a FILE that was never closed from being lost.
enum { FILE_MAGIC = 0xfbad, FILE_CHAIN = 104, FILE_PREVIOUS_CHAIN = 184, FILE_BYTES = 224 };

// Each costs three system calls, and a heap can be full of pointers to different string constants.
enum { MOST_TAGS_TRIED = 1 << 17 };

uint32_t types_add(struct types *types, struct type type)
{
    types->all = work_extend(types->memory->work, types->all, types->count, sizeof type);
    types->all[types->count] = type;
    return types->count++;
}

void types_init(struct types *types, struct memory *memory, struct blocks *blocks, const struct range *modules,
                uint64_t count, const struct python_setup *python)
{
    *types = (struct types){.memory = memory, .modules = modules, .module_count = count, .blocks = blocks};
    types_add(types, (struct type){0});
    types_add(types, (struct type){.ignored_words = 1ull << FILE_CHAIN / 8 | 1ull << FILE_PREVIOUS_CHAIN / 8});
    types_add(types, (struct type){0}); // TYPE_DEAD
    if (python) {
        types->python = work_allocate(memory->work, 1, sizeof *types->python);
        types->python->setup = *python;
    }
}

static bool is_in_module(const struct types *types, uint64_t address)
{
    if (!types->module_count)
        return false;
    const struct range *range =
        &types->modules[search_starts(types->modules, types->module_count, sizeof *range, address)];
    return address - range->start < range->end - range->start;
}

bool types_may_lie_at(const struct types *types, uint64_t address)
{
    return address % 8 == 0 && (is_in_module(types, address) || blocks_area_at(types->blocks, address));
}

// By the Itanium C++ ABI, an object points to its first virtual function. Before that lie its type_info, if
// it was compiled with one, and its offset within the whole object.
static bool is_vtable(struct types *types, uint64_t address)
{
    if (memory_fresh_word(types->memory, address - 16))
        return false;
    uint64_t type_info = memory_fresh_word(types->memory, address - 8);
    return is_in_module(types, type_info ?: memory_fresh_word(types->memory, address));
}

uint32_t types_recognise(struct types *types, uint64_t address, uint64_t size)
{
    uint32_t of_python = types->python ? python_recognise(types, address, size) : UNTYPED;
    if (of_python != UNTYPED)
        return of_python;
    uint64_t word = memory_word(types->memory, address);
    if (size >= FILE_BYTES && (uint32_t)word >> 16 == FILE_MAGIC)
        return TYPE_FILE;
    if (!word || word % 8 || word >= HIGHEST_ADDRESS)
        return UNTYPED;
    uint64_t known = table_get(&types->by_tag, word);
    if (known)
        return known - 1;
    if (types->is_closed || types->count == MOST_TYPES || types->by_tag.count == MOST_TAGS_TRIED ||
        !is_in_module(types, word))
        return UNTYPED;
    uint32_t type = is_vtable(types, word) ? types_add(types, (struct type){.tag = word}) : UNTYPED;
    *table_put(&types->by_tag, types->memory->work, word) = 1 + type;
    return type;
}
