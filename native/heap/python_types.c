#include "types.h"

// These are the same in every version. tests/programs/object_offsets.c checks that.
enum {
    OBJECT_TYPE = 8,
    OBJECT_HEAD = 16,
    TYPE_BASIC_SIZE = 32,
    TYPE_ITEM_SIZE = 40,
    TYPE_FLAGS = 168,
    TYPE_WEAK_LIST = 208,
    TYPE_BASE = 256,
    LIST_LENGTH = 16,
    LIST_ITEMS = 24,
    FRAME_NUMBERS = 104, // from here to its variables, a frame has no pointer
    COLLECTORS_LINKS = 16,
    COLLECTORS_FLAGS = 3, // in the low bits of each link
    LONGEST_PREHEADER = 32,
    WEAK_WORDS = 1 << 2 | 1 << 5 | 1 << 6, // a weak reference's target, and its links to the others of that
};

// A type's flags.
enum { READY = 1 << 12, COLLECTED = 1 << 14 };
enum { TUPLE_SUBCLASS = 1 << 26, STR_SUBCLASS = 1 << 28, DICT_SUBCLASS = 1 << 29 };
#define IMMORTAL_FROM_3_14 (3ull << 30)
#define TYPE_SUBCLASS (1ull << 31)

enum {
    MOST_METATYPES = 4,     // between a type and `type` itself
    MOST_BASES = 16,        // that are looked through, whatever a damaged type claims
    MOST_REFUSED = 1 << 18, // words that are remembered not to be types
    FEWEST_POPULAR = 256,   // references; below this, a surplus is lost among those on stacks
    MOST_NOTED = 1 << 16,   // modules, and popular objects
};

static uint64_t word_at(struct types *types, uint64_t address) { return memory_fresh_word(types->memory, address); }

static bool is_type(struct types *types, uint64_t address)
{
    uint64_t metatype = word_at(types, address + OBJECT_TYPE);
    for (int i = 0; i < MOST_METATYPES && types_may_lie_at(types, metatype); i++) {
        if (metatype == types->python->setup.type_type)
            return word_at(types, address + TYPE_FLAGS) & READY &&
                   word_at(types, address + TYPE_BASIC_SIZE) - OBJECT_HEAD < UINT32_MAX;
        if (!(word_at(types, metatype + TYPE_FLAGS) & TYPE_SUBCLASS))
            break;
        metatype = word_at(types, metatype + OBJECT_TYPE);
    }
    return false;
}

static uint64_t word_bit(uint64_t offset) { return offset / 8 < 64 ? 1ull << offset / 8 : 0; }

static bool is_among(uint64_t type, const uint64_t three[3])
{
    return type == three[0] || type == three[1] || type == three[2];
}

static void add_inherited(struct types *types, struct type *type)
{
    const struct python_setup *setup = &types->python->setup;
    uint64_t base = type->tag;
    for (int i = 0; i < MOST_BASES && types_may_lie_at(types, base); i++, base = word_at(types, base + TYPE_BASE)) {
        if (is_among(base, setup->weak_types))
            type->ignored_words |= (uint64_t)WEAK_WORDS << type->object_offset / 8;
        if (base == setup->module_type)
            type->flags |= IS_MODULE;
        if (base == setup->tuple_type || base == setup->list_type || base == setup->set_type)
            type->flags |= HAS_ELEMENTS | HAS_CLEAN_STORAGE;
    }
}

static struct type describe(struct types *types, uint64_t address)
{
    const struct python_setup *setup = &types->python->setup;
    uint64_t flags = word_at(types, address + TYPE_FLAGS), size = word_at(types, address + TYPE_BASIC_SIZE);
    uint64_t weak_list = word_at(types, address + TYPE_WEAK_LIST); // negative if it lies before the object
    uint64_t offset = (flags & COLLECTED ? COLLECTORS_LINKS : 0) + (flags & setup->preheader_flags ? 16 : 0);
    struct type type = {.tag = address, .object_offset = offset, .flags = IS_PYTHON, .basic_size = size};
    bool is_built_in = address >= setup->start && address < setup->end;
    type.flags |= (is_built_in ? IS_BUILT_IN : 0) | (address == setup->code_type ? IS_OPAQUE : 0);
    if (flags & COLLECTED) {
        type.flags |= HAS_EXACT_FIELDS;
        type.ignored_words |= word_bit(offset - 16) | word_bit(offset - 8);
    }
    if (flags & (DICT_SUBCLASS | setup->preheader_flags))
        type.flags |= HAS_CLEAN_STORAGE;
    if (weak_list)
        type.ignored_words |= word_bit(offset + weak_list);
    // Sizes are rounded up to 16, and the word that is left over keeps what its last user put there.
    bool has_items = word_at(types, address + TYPE_ITEM_SIZE);
    if (has_items && !(flags & (TUPLE_SUBCLASS | TYPE_SUBCLASS)))
        type.flags |= HAS_STACK;
    else if (has_items || flags & (STR_SUBCLASS | setup->inline_values_flag))
        type.flags |= address == setup->tuple_type ? 0 : MAY_END_IN_PADDING;
    else
        type.flags |= IS_OF_ONE_SIZE;
    if (type.flags & IS_OF_ONE_SIZE && size % 16 == 8)
        type.ignored_words |= word_bit(offset + size);
    // Up to 3.10, a frame has room for twenty `try` blocks before its variables. It is not cleared.
    if (address == setup->frame_type && setup->version <= 10)
        for (uint64_t at = FRAME_NUMBERS; at + 8 < size && word_bit(offset + at); at += 8)
            type.ignored_words |= word_bit(offset + at);
    add_inherited(types, &type);
    return type;
}

static uint32_t remember(struct types *types, uint64_t key, struct type type)
{
    uint32_t index = types_add(types, type);
    *table_put(&types->python->by_address, types->memory->work, key) = 1 + index;
    return index;
}

static bool has_room(const struct types *types) { return !types->is_closed && types->count < MOST_TYPES; }

static uint32_t type_at(struct types *types, uint64_t address)
{
    if (address % 8 || address < PAGE || address >= HIGHEST_ADDRESS)
        return UNTYPED;
    struct table *tried = &types->python->by_address;
    uint64_t known = table_get(tried, address);
    if (known || !has_room(types) || !types_may_lie_at(types, address))
        return known ? known - 1 : UNTYPED;
    if (is_type(types, address))
        return remember(types, address, describe(types, address));
    if (tried->count < MOST_REFUSED)
        *table_put(tried, types->memory->work, address) = 1 + UNTYPED;
    return UNTYPED;
}

// Every other length of a tuple leaves a word over. Each such length is a type of its own, which ignores it.
static uint32_t tuple_of_length(struct types *types, uint32_t tuple, uint64_t length)
{
    struct type type = types->all[tuple];
    uint64_t end = type.object_offset + type.basic_size + 8 * length, key = key_of(type.tag, length);
    if (end % 16 == 0 || !word_bit(end))
        return tuple;
    uint64_t known = table_get(&types->python->by_address, key);
    type.ignored_words |= word_bit(end);
    return known ? known - 1 : length < 64 && has_room(types) ? remember(types, key, type) : tuple;
}

// Generators and coroutines have a type for each function. That tells a service's main coroutine from the
// thousands that wait in the same event loop.
static uint32_t generator_of_code(struct types *types, uint32_t generator, uint64_t object)
{
    uint64_t code = memory_word(types->memory, object + types->python->setup.generator_code);
    uint64_t key = key_of(types->all[generator].tag, code), known = table_get(&types->python->by_address, key);
    bool may_add = has_room(types) && types->count < MOST_TYPES / 2; // real types need the rest more
    uint32_t type = known ? known - 1 : may_add ? remember(types, key, types->all[generator]) : generator;
    struct python_types *python = types->python;
    struct work *work = types->memory->work;
    if (!types->is_closed && ++*table_put(&python->generators_by_type, work, type) <= MOST_SEPARATE_GENERATORS) {
        python->generators = work_extend(work, python->generators, python->generator_count, sizeof *python->generators);
        python->generators[python->generator_count++] = (struct generator){object, type};
    }
    return type;
}

static void note_end(struct types *types, uint64_t end)
{
    struct python_types *python = types->python;
    python->ends = work_extend(types->memory->work, python->ends, python->end_count, sizeof *python->ends);
    python->ends[python->end_count++] = end;
}

static void note_list(struct types *types, uint64_t list)
{
    uint64_t items = memory_word(types->memory, list + LIST_ITEMS);
    if (items)
        note_end(types, items + 8 * memory_word(types->memory, list + LIST_LENGTH));
}

// A suspended frame says how much of its stack is in use. The rest still points to what earlier calls have made,
// which would then pass for the frame's. Up to 3.10 a frame is an object, and later it is part of its generator.
static void note_stack(struct types *types, uint64_t object, uint64_t block_end)
{
    const struct python_setup *setup = &types->python->setup;
    uint64_t end = memory_word(types->memory, object + setup->stack_top);
    if (setup->version >= 10 && setup->version <= 13) { // these count slots, and have -1 while they run
        uint64_t base = object + setup->stack_base;
        base = setup->version == 10 ? memory_word(types->memory, base) : base;
        end = (int32_t)end < 0 ? 0 : base + 8ull * (uint32_t)end;
    }
    if (end > object && end < block_end)
        note_end(types, end);
}

void python_types_finish(struct types *types)
{
    struct python_types *python = types->python;
    python->spare_words = work_allocate(types->memory->work, types->blocks->count + 1, sizeof *python->spare_words);
    for (uint64_t i = 0; i < python->end_count; i++) {
        // An empty list ends at its block's start, and a full one at the next block's. So both are passed over.
        uint64_t end = python->ends[i], number = blocks_number_at(types->blocks, end);
        struct block block = number == NONE ? (struct block){0, end, 0} : blocks_around(types->blocks, number, end);
        if (block.address < end && end < block.address + block.size)
            python->spare_words[number] = MIN((block.address + block.size - end) / 8, UINT16_MAX);
    }
    work_release(types->memory->work, python->ends);
}

static void note(struct types *types, uint64_t object, uint32_t type, uint64_t count)
{
    struct python_types *python = types->python;
    struct work *work = types->memory->work;
    if (types->all[type].flags & IS_MODULE && python->module_count < MOST_NOTED) {
        python->modules = work_extend(work, python->modules, python->module_count, sizeof *python->modules);
        python->modules[python->module_count++] = object;
    }
    if (types->all[type].tag == python->setup.list_type)
        note_list(types, object);
    if (count >= FEWEST_POPULAR && count < IMMORTAL_COUNT && python->popular_count < MOST_NOTED) {
        python->popular = work_extend(work, python->popular, python->popular_count, sizeof *python->popular);
        python->popular[python->popular_count++] = (struct popular){object, type, count, 0};
    }
}

// In a program that is not position-independent, a pointer is low enough to pass for a count.
static uint64_t count_at(struct types *types, uint64_t object)
{
    uint64_t count = python_count_in(memory_word(types->memory, object));
    return count >= PAGE && count != IMMORTAL_FROM_3_14 && types_may_lie_at(types, count) ? 0 : count;
}

// Tuples, lists, dicts and frames are kept for reuse, off the collector's lists and with their old pointers.
// An extension's object that looks the same may be one that its `tp_dealloc` forgot to free.
static bool is_dead(struct types *types, uint64_t address)
{
    struct memory *memory = types->memory;
    if (memory_word(memory, address) || memory_word(memory, address + 8) > COLLECTORS_FLAGS ||
        count_at(types, address + COLLECTORS_LINKS))
        return false;
    // From 3.13, a live instance begins with two zeros too, and has a link to another block where a type would be.
    // It would take a system call for each to refute that. A built-in type lies in no heap.
    uint64_t tag = memory_word(memory, address + COLLECTORS_LINKS + OBJECT_TYPE);
    uint32_t type = blocks_area_at(types->blocks, tag) ? UNTYPED : type_at(types, tag);
    return types->all[type].flags & IS_BUILT_IN && types->all[type].object_offset == COLLECTORS_LINKS;
}

// An object that the collector does not track has no links. While it collects, the second is a number.
// The newest object's link leads to its list's head. That is among the interpreter's own variables, which some
// builds, such as Debian's 3.13, align to only four bytes.
static bool has_links_before(struct types *types, uint64_t object)
{
    uint64_t next = memory_word(types->memory, object - 16) & ~(uint64_t)COLLECTORS_FLAGS;
    uint64_t previous = memory_word(types->memory, object - 8);
    const struct python_setup *setup = &types->python->setup;
    bool is_aligned = next % 8 == 0 || (next >= setup->start && next < setup->end);
    return next ? is_aligned && next >= PAGE && MAX(next, previous) < HIGHEST_ADDRESS : previous <= COLLECTORS_FLAGS;
}

// A structure can have a number and a type where an object has them. Were it taken for one that the collector
// knows, its first two pointers would be ignored.
static bool fits(struct types *types, const struct type *type, uint64_t address, uint64_t size)
{
    enum { MOST_SLACK = 40 }; // that malloc adds to a request, with its header
    if (!(type->flags & HAS_EXACT_FIELDS))
        return true;
    uint64_t needed = type->object_offset + type->basic_size;
    return has_links_before(types, address + type->object_offset) &&
           (!(type->flags & IS_OF_ONE_SIZE) || size - needed <= MOST_SLACK);
}

uint32_t python_recognise(struct types *types, uint64_t address, uint64_t size)
{
    for (uint64_t offset = 0; offset <= LONGEST_PREHEADER && offset + OBJECT_HEAD <= size; offset += 16) {
        uint64_t object = address + offset, count = count_at(types, object);
        if (offset == COLLECTORS_LINKS && !count && is_dead(types, address))
            return TYPE_DEAD;
        uint32_t type = count ? type_at(types, memory_word(types->memory, object + OBJECT_TYPE)) : UNTYPED;
        if (type == UNTYPED || types->all[type].object_offset != offset ||
            !fits(types, &types->all[type], address, size))
            continue;
        if (!types->is_closed)
            note(types, object, type, count);
        const struct python_setup *setup = &types->python->setup;
        uint64_t tag = types->all[type].tag;
        if (tag == setup->tuple_type)
            return tuple_of_length(types, type, memory_word(types->memory, object + OBJECT_HEAD));
        bool is_generator = is_among(tag, setup->generator_types);
        if (!types->is_closed && (setup->version <= 10 ? tag == setup->frame_type : is_generator))
            note_stack(types, object, address + size);
        return is_generator ? generator_of_code(types, type, object) : type;
    }
    return UNTYPED;
}
