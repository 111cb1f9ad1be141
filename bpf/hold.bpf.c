/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Stops a command that leaktop has launched at the moments that it must not miss. Never used on a
 * process that was already running. */
#include "kernel.h"

char licence[] SECTION("license") = "Dual MIT/GPL";

#define SIGSTOP 19

MAP(holds, MAP_ARRAY, u32, struct hold, 1, MAPPABLE);

INLINE int stop_for(enum hold_reason reason)
{
    struct hold *hold = element(&holds, 0);
    u32 ids[2];
    if (hold && hold->wanted >> reason & 1 &&
        !ids_in_namespace(hold->namespace_device, hold->namespace_inode, ids, sizeof ids) && ids[1] == hold->pid) {
        hold->reason = reason;
        send_signal(SIGSTOP);
    }
    return 0;
}

SECTION("raw_tracepoint/sched_process_exec") int at_exec(void) { return stop_for(HOLD_EXEC); }
SECTION("kprobe/at_loader") int at_loader(void) { return stop_for(HOLD_LOADER); }
SECTION("kprobe/at_exit") int at_exit(void) { return stop_for(HOLD_EXIT); }
