/* Stands in for pymalloc's malloc, calloc and realloc, while leaktop holds a window open.
 *
 * There is no hook for its free, which would have to stay for the whole trace. Instead, a block that the gate wants
 * to follow is put into malloc's heap: it is asked for as a large block, which pymalloc passes on to malloc, and is
 * then shrunk, which pymalloc leaves to realloc. pymalloc gives such a block back with `free`, and the gate sees that
 * as it sees any other. So a request is counted either here or by malloc's hooks, and never by both. */
#pragma once

#include "calls.h"

#define LARGEST_OBJECT 512 /* pymalloc's SMALL_REQUEST_THRESHOLD */
enum { OBJECT_MALLOC, OBJECT_CALLOC, OBJECT_REALLOC, OBJECT_FUNCTIONS };

extern EXPORTED const struct object_config object_config;
EXPORTED function object_malloc, object_calloc, object_realloc;

/* Each takes its allocator's context first. */
INLINE u64 size_of_object(const u64 *real, u64 b, u64 c)
{
    return real == &object_config.real[OBJECT_MALLOC] ? b : real == &object_config.real[OBJECT_CALLOC] ? b * c : c;
}

INLINE void put_back(u64 *word, function *hook, u64 real)
{
    if (ONCE(*word) == (u64)hook)
        __sync_bool_compare_and_swap(word, (u64)hook, real);
}

/* The table is in the interpreter's writable data, so the gate can take itself out. That is what ends a window, and
 * leaves no cost behind in a forked child or when leaktop is killed. */
static void leave_the_table(void)
{
    for (int i = 0; i < OBJECT_ALLOCATORS && object_config.allocators[i]; i++) {
        u64 *functions = (u64 *)object_config.allocators[i] + 1;
        put_back(&functions[OBJECT_MALLOC], object_malloc, object_config.real[OBJECT_MALLOC]);
        put_back(&functions[OBJECT_CALLOC], object_calloc, object_config.real[OBJECT_CALLOC]);
        put_back(&functions[OBJECT_REALLOC], object_realloc, object_config.real[OBJECT_REALLOC]);
    }
}

INLINE u64 word_at(u64 address, u8 offset) { return *(const u64 *)(address + offset); }

/* A number for the instruction that the thread is running, since the native caller is the same for every line.
 * It reads no more than tracemalloc does from this place: the thread's own state, and its innermost frame. */
INLINE u64 python_instruction(void)
{
    u64 thread = ((u64 (*)(void))object_config.current_thread)();
    u64 frame = thread ? word_at(thread, object_config.frame) : 0;
    if (frame && object_config.current_frame != NO_OFFSET)
        frame = word_at(frame, object_config.current_frame);
    if (!frame)
        return 0;
    return (word_at(frame, object_config.code) + (u32)word_at(frame, object_config.instruction) * GOLDEN) >> 16;
}

INLINE u64 resize_object(u64 context, u64 address, u64 size)
{
    return call(object_config.real[OBJECT_REALLOC], context, address, size);
}

SLOW_PATH u64 slow_object(PARAMETERS)
{
    u64 size = size_of_object(real, b, c), old = real == &object_config.real[OBJECT_REALLOC] ? b : 0;
    u32 window_shift = ONCE(state->window.shift);
    int shift = choose(bucket, size);
    if (shift == SKIP || window_shift > MAX_SHIFT || switch_off_if_abandoned())
        JUMP((function *)*real)(a, b, c, real, bucket);

    state->moving_from = stack_pointer();
    state->last_resized = 0;
    u64 large = real == &object_config.real[OBJECT_CALLOC] ? call(*real, a, 1, LARGEST_OBJECT + 1)
                                                           : resize_object(a, old, LARGEST_OBJECT + 1);
    /* A block that was malloc's already is counted by realloc's hook, whenever it is not picked here. */
    bool was_mallocs = old && ONCE(state->last_resized) == old;
    u64 address = large ? resize_object(a, large, size) ?: large : 0;
    bool is_mallocs = ONCE(state->last_resized) == large; /* or else its free would not pass the gate */
    state->moving_from = 0;
    if (!address)
        JUMP((function *)*real)(a, b, c, real, bucket);

    if (is_mallocs && is_on()) {
        report_release(address, RELEASE_STALE);
        shift = was_mallocs ? 0 : shift == SCOUT ? SCOUT : shift + (int)window_shift;
        follow(address, size, SHAPE_OBJECT, bucket, shift, FRAME);
    }
    return address;
}

SLOW_PATH u64 decide_object(PARAMETERS)
{
    struct object_window *window = &state->window;
    u64 size = size_of_object(real, b, c);
    if (unlikely(has_reached(window->calls, ONCE(window->until)) || !is_on())) {
        leave_the_table();
    } else {
        window->calls++;
        if (size - 1 < LARGEST_OBJECT && ONCE(window->shift) != WINDOW_OPENING &&
            unlikely(is_due(CALLER + python_instruction(), size, &bucket)))
            JUMP slow_object(a, b, c, real, bucket);
    }
    JUMP((function *)*real)(a, b, c, real, bucket);
}

#define OBJECT_HOOK(name, index) \
    u64 name(PARAMETERS) \
    { \
        (void)real; \
        JUMP decide_object(a, b, c, &object_config.real[index], bucket); \
    }
OBJECT_HOOK(object_malloc, OBJECT_MALLOC)
OBJECT_HOOK(object_calloc, OBJECT_CALLOC)
OBJECT_HOOK(object_realloc, OBJECT_REALLOC)
