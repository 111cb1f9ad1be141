/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The recorder's entry points: the gate's, and those for the allocator's own functions. */
#include "ledger.h"
#include "system_calls.h"

char licence[] SECTION("license") = "Dual MIT/GPL";

#define BEGIN \
    u64 began = nanoseconds(); \
    struct tallies *tally = element(&tallies, 0); \
    struct settings *now = element(&settings, 0); \
    if (!tally || !now) \
    return 0

/* ---- The gate ---- */

/* As native/gate/calls.h packs them. */
#define SHIFT_OF(details) ((details) & 63)
#define SHAPE_OF(details) ((details) >> 8 & 255)
#define BUCKET_OF(details) ((u32)(details) >> 16)

PROBE(gate_allocated)
{
    BEGIN;
    u64 frame[2], details = ARGUMENT_4(registers), frame_address = ARGUMENT_5(registers);
    struct block block = {.size = ARGUMENT_3(registers), .shift = SHIFT_OF(details), .bucket = BUCKET_OF(details)};
    if (ARGUMENT_1(registers) != now->token)
        return 0;
    u64 bucket = block.bucket;
    OPAQUE(bucket);
    if (bucket < BUCKETS)
        ADD(tally->sampled_calls[bucket], 1u << block.shift);
    if (is_wanted(now, block.size)) {
        read_user(frame, sizeof frame, frame_address);
        block.stack = identify_stack(frame[1], frame_address + sizeof frame, frame[0], SHAPE_OF(details));
        record_block(tally, ARGUMENT_2(registers), &block, began);
    }
    return charge(tally, began);
}

PROBE(gate_released)
{
    BEGIN;
    u32 why = ARGUMENT_3(registers);
    if (ARGUMENT_1(registers) != now->token)
        return 0;
    if (why == RELEASE_ECHO)
        note_trap(tally, tally->last_return, began);
    else if (why == RELEASE_UNDO)
        undo_resize(ARGUMENT_2(registers));
    else
        release_block(ARGUMENT_2(registers), why);
    return charge(tally, began);
}

/* On the real malloc, for a moment, while the gate makes every call from its own code. */
PROBE(audit_call)
{
    struct tallies *tally = element(&tallies, 0);
    struct settings *now = element(&settings, 0);
    u64 caller;
    if (!tally || !now || read_user(&caller, 8, registers->sp))
        return 0;
    ADD(tally->audit.hits, 1);
    for (u32 i = 0; i < INNER_RANGES; i++)
        if (caller - now->allocator[i].start < now->allocator[i].size)
            return 0;
    tally->bypasser = caller;
    ADD(tally->bypassed, 1);
    /* Neither the block nor its free is seen. Its site holds nothing, and only tells who asks for which size. */
    struct block block = {.size = ARGUMENT_1(registers)};
    u64 stack = identify_stack(caller, registers->sp + sizeof caller, registers->bp, SHAPE_MALLOC);
    struct stack_totals *totals = element(&stacks, stack);
    if (totals && stack != UNKNOWN_STACK) {
        add_to_flow(&totals->removed, &block);
        add_to_flow(&totals->added, &block);
    }
    return 0;
}

/* Profiles the target by the kernel's own timers, above all the scheduler's. A timer of leaktop's would cost an
 * interrupt for each sample, and microseconds at each of the target's context switches. */
SECTION("raw_tracepoint/hrtimer_expire_entry") int timer_expired(void *context)
{
    struct settings *now = element(&settings, 0);
    if (!now || !is_target(now))
        return 0;
    struct tallies *tally = element(&tallies, 0);
    u64 pc;
    if (!tally || call_chain(context, &pc, sizeof pc, USER_STACK) <= 0)
        return 0;
    ADD(tally->ticks, 1);
    if (pc - now->gate.start < now->gate.size)
        ADD(tally->ticks_in_gate, 1);
    return 0;
}

/* ---- The allocator's functions ---- */

/* A call's size is known at its entry, and its block at its return. So `enter` notes the call by thread, and `leave`
 * records it. Calls that the allocator makes to itself meanwhile are passed over. */

#define MOST_CALLS 16384        /* threads that are inside the allocator at once */
#define DEEPEST_NESTING 16384   /* bytes of stack; a call that lies deeper is not the allocator's own */
#define LONGEST_CALL 1000000000 /* nanoseconds; nor is one that comes later */

/* The outermost allocator call that a thread is in. */
struct call {
    u64 sp; /* 0 between calls */
    u64 began;
    u64 size;
    u64 operand; /* the block being resized, or where posix_memalign puts its result */
    u32 shape;
    u32 stays; /* in the map between calls, which saves two updates. A thread's end is not seen, so only some do. */
};
MAP(calls, MAP_HASH, u32, struct call, MOST_CALLS, 0);
MAP(staying_calls, MAP_ARRAY, u32, u32, 1, 0);

INLINE struct call *add_call(u32 thread)
{
    u32 *staying = element(&staying_calls, 0);
    struct call blank = {.stays = staying && *staying < MOST_CALLS / 4};
    if (blank.stays)
        ADD(*staying, 1);
    map_update(&calls, &thread, &blank, INSERT_ONLY);
    return map_lookup(&calls, &thread);
}

INLINE int enter(struct pt_regs *registers, enum shape shape, u64 size, u64 operand)
{
    BEGIN;
    u32 thread = process_and_thread();
    struct call *call = map_lookup(&calls, &thread);
    /* A nested call. The bounds let go of one that a longjmp has left. */
    if (call && call->sp - registers->sp < DEEPEST_NESTING && began - call->began < LONGEST_CALL)
        return charge(tally, began);
    if (shape != SHAPE_POSIX_MEMALIGN && operand && !release_block(operand, RELEASE_RESIZE))
        operand = 0;
    if (!call && !(call = add_call(thread))) {
        ADD(tally->calls_dropped, 1);
        return charge(tally, began);
    }
    call->sp = registers->sp;
    call->size = size;
    call->operand = operand;
    call->shape = shape;
    call->began = began;
    ADD(tally->recording.hits, 1); /* `leave` counts the little time spent here with the trap's */
    return 0;
}

#define A ARGUMENT_1(registers)
#define B ARGUMENT_2(registers)
#define C ARGUMENT_3(registers)
PROBE(enter_malloc) { return enter(registers, SHAPE_MALLOC, A, 0); }
PROBE(enter_calloc) { return enter(registers, SHAPE_CALLOC, A * B, 0); }
PROBE(enter_memalign) { return enter(registers, SHAPE_MEMALIGN, B, 0); }
PROBE(enter_posix_memalign) { return enter(registers, SHAPE_POSIX_MEMALIGN, C, A); }
PROBE(enter_realloc) { return enter(registers, SHAPE_REALLOC, B, A); }
PROBE(enter_reallocarray) { return enter(registers, SHAPE_REALLOCARRAY, (B | C) >> 32 && B && C ? -1 : B * C, A); }

PROBE(enter_free)
{
    BEGIN;
    release_block(A, RELEASE_FREE);
    return charge(tally, began);
}

PROBE(leave)
{
    BEGIN;
    u32 thread = process_and_thread();
    struct call *found = map_lookup(&calls, &thread);
    if (!found || found->sp + 8 != registers->sp)
        return charge(tally, began);
    struct call call = *found;
    found->sp = 0;
    if (!call.stays)
        map_delete(&calls, &thread);
    note_trap(tally, call.began, began);

    u64 address = RESULT(registers);
    if (call.shape == SHAPE_POSIX_MEMALIGN) {
        int error = address;
        read_user(&address, 8, error ? 0 : call.operand); /* zero if it fails */
    } else if (!address && call.operand && call.size) {
        undo_resize(call.operand);
    }
    if (address && is_wanted(now, call.size)) {
        struct block block = {.size = call.size, .bucket = NO_BUCKET};
        block.stack = identify_stack(registers->ip, registers->sp, registers->bp, call.shape);
        block.shift = shift_for_crowding(block.stack) & 31;
        if (is_picked(block.shift))
            record_block(tally, address, &block, began);
    }
    return charge(tally, began);
}
