/* What all of the gate's hooks share: how a call is counted, and how a block is reported. */
#pragma once

#include "sampler.h"

/* One signature for all, so that any function's arguments pass through in their registers.
 * `real` says where to find the function that the hook stands in for; the usual calls never look. */
typedef u64 function(u64 a, u64 b, u64 c, const u64 *real, u64 bucket);
#define PARAMETERS u64 a, u64 b, u64 c, const u64 *real, u64 bucket
#define JUMP __attribute__((musttail)) return
#define SLOW_PATH static __attribute__((noinline))
/* The first page has all that leaktop changes and all that the usual calls run. The rest stays leaktop's memory. */
#define HOT __attribute__((section(".text")))
#define NO_OPERATION 0x90
#define CALLER ((u64)__builtin_return_address(0))
#define FRAME ((const u64 *)__builtin_frame_address(0)) /* the caller's rbp, then the return address */

/* The recorder reads their arguments from the registers. */
EXPORTED void probe_allocated(u64 token, u64 address, u64 size, u64 details, const u64 *frame);
EXPORTED void probe_released(u64 token, u64 address, enum release why);

INLINE u64 call(u64 real, u64 a, u64 b, u64 c) { return ((function *)real)(a, b, c, 0, 0); }

INLINE u64 mode_and_token(void)
{
    typedef u64 __attribute__((may_alias)) both;
    return ONCE(*(both *)&state->control);
}

INLINE bool is_due(u64 caller, u64 size, u64 *bucket)
{
    u64 multiplier = mode_and_token();
    if (!unlikely(~multiplier & 1))
        return count_call(*bucket = bucket_of(caller, size, multiplier));
    if ((u32)multiplier == GATE_OFF)
        return false;
    count_call(*bucket = bucket_of(caller, size, multiplier - GATE_WATCHFUL + GATE_ON));
    return true;
}

/* Comes before the real free: afterwards another thread could own the address. */
INLINE bool report_release(u64 address, enum release why)
{
    if (!is_on() || !forget(address))
        return false;
    probe_released(state->control.token, address, why);
    return true;
}

/* A uprobe is a breakpoint in the code. Without one nobody listens: leaktop and its guard have both been killed. */
static bool switch_off_if_abandoned(void)
{
    if (*(const volatile u8 *)probe_allocated != NO_OPERATION)
        return false;
    ONCE(state->control.mode) = GATE_OFF;
    return true;
}

/* After one sample in 2^this comes an empty second trap, by which the recorder times a trap. */
#define ECHO_BITS 5

/* Takes what `choose` has decided. */
static void follow(u64 address, u64 size, enum shape shape, u32 bucket, int shift, const u64 *frame)
{
    if (shift == SCOUT) {
        scout(bucket, address);
    } else if (shift != SKIP && remember(address)) {
        spend_credit(bucket);
        probe_allocated(state->control.token, address, size, bucket << 16 | shape << 8 | shift, frame);
        if (!random_bits(ECHO_BITS))
            probe_released(state->control.token, 0, RELEASE_ECHO);
    }
}

INLINE u64 stack_pointer(void)
{
    u64 pointer;
    __asm__("mov %%rsp, %0" : "=r"(pointer));
    return pointer;
}

/* Whether this call is part of moving a Python object into malloc's heap, further up the same stack. */
#define MOST_NESTED_BYTES 4096
INLINE bool is_moving_an_object(void) { return ONCE(state->moving_from) - stack_pointer() < MOST_NESTED_BYTES; }
