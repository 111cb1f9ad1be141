/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Takes the reports of native/tap, for all the processes of a check at once.
 *
 * The kernel keeps nothing about blocks. Each report goes into one ring, in the order in which they came, with a
 * digest of its stack, and Python keeps the books. So there is no table to fill, a fork costs nothing, and a
 * process needs only its settings. Before a ring can fill, the threads that write to it are held. */
#include "stack_records.h"

char licence[] SECTION("license") = "Dual MIT/GPL";

#define SYS_WRITE 1
/* A thread offers to be held only now and then, so most of a ring is kept for what comes until it does. */
#define HOLD_AT (CHECK_RING_BYTES / 4)

RING(reports, CHECK_RING_BYTES);
MAP(sent_stacks, MAP_LRU_HASH, u64, u8, 1 << 16, 0); /* one that is forgotten is just sent again */
MAP(dropped, MAP_ARRAY, u32, u64, 1, MAPPABLE);

/* The part of pt_regs that has a system call's arguments. */
struct tap_call {
    u64 token, details, frame, number, unused, size, address, descriptor;
};
_Static_assert(sizeof(struct tap_call) == __builtin_offsetof(struct pt_regs, orig_ax) - __builtin_offsetof(struct pt_regs, r10), "");

/* Never 0, which stands for an unknown stack. The generation makes it this process's alone. */
SEPARATE u64 digest_stack(u32 process, u64 frame_address, u32 shape)
{
    u64 frame[2];
    if (read_user(frame, sizeof frame, frame_address))
        return 0;
    u32 slot = borrow_walk();
    struct walk *walk = unwind(slot, process, frame[1], frame_address + sizeof frame, frame[0], shape);
    struct settings *now = settings_of(walk);
    if (!walk || !now)
        return 0;
    u64 python_frame = digest_python_frames(walk, slot, now);
    u64 digest = walk->record.key = mix(walk->digest, now->generation) | 1;
    u8 sent = 1;
    if (!map_lookup(&sent_stacks, &digest) && send_stack(walk, slot, python_frame))
        map_update(&sent_stacks, &digest, &sent, INSERT_OR_REPLACE);
    give_back(walk);
    return digest;
}

INLINE int is_filling(void)
{
    return ring_query(&reports, UNREAD_BYTES) > HOLD_AT || ring_query(&new_stacks, UNREAD_BYTES) > HOLD_AT ||
           ring_query(&new_codes, UNREAD_BYTES) > HOLD_AT;
}

SECTION("raw_tracepoint/sys_enter") int tap_reported(u64 *context)
{
    struct tap_call call;
    if (context[1] != SYS_WRITE || read_kernel(&call, sizeof call, context[0] + __builtin_offsetof(struct pt_regs, r10)) ||
        call.descriptor != -1ull)
        return 0;
    u32 process = call.token >> 32, what = call.details >> 8;
    struct settings *now = element(&settings, process);
    if (!now || !now->token || now->token != (u32)call.token || (what == TAP_PAUSE && !is_filling()))
        return 0;
    struct report report = {.address = call.address, .size = call.size, .process = process, .what = what};
    if (what == TAP_ALLOCATED)
        report.stack = digest_stack(process, call.frame, call.details & 255);
    u64 *count = element(&dropped, 0);
    if (ring_output(&reports, &report, sizeof report, NO_WAKEUP)) {
        if (count)
            ADD(*count, 1);
    } else if (what >= TAP_PAUSE) {
        signal_thread(TAP_SIGNAL);
    }
    return 0;
}

/* Holds the thread at a function that the tap cannot stand in for. */
SECTION("kprobe/hold_here") int hold_here(void)
{
    signal_thread(TAP_SIGNAL);
    return 0;
}
