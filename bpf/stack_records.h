/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Sends the frames of a stack to Python, which is done the first time that its digest is seen. */
#pragma once

#include "python.h"

#define NEW_STACKS_BYTES (4 << 20) /* over ten thousand stacks of a usual depth, between two of Python's looks */

RING(new_stacks, NEW_STACKS_BYTES);

/* Adds them to a native walk's digest, and gives the innermost one; 0 if the thread runs no Python code. */
INLINE u64 digest_python_frames(const struct walk *walk, u32 slot, const struct settings *now)
{
    u64 python_frame = 0;
    if (now->python.runtime && (walk->in_interpreter || walk->record.end != STACK_COMPLETE))
        python_frame = innermost_python_frame(slot);
    if (python_frame)
        walk_python(slot, python_frame, 0);
    return python_frame;
}

INLINE int send_record(struct stack_record *record, enum record_part part)
{
    u64 depth = record->depth;
    OPAQUE(depth);
    record->part = part;
    return depth <= MAX_FRAMES &&
           !ring_output(&new_stacks, record, __builtin_offsetof(struct stack_record, frames) + 8 * depth, NO_WAKEUP);
}

/* The Python frames are walked a second time, into the room that the native ones have left. */
INLINE int send_stack(struct walk *walk, u32 slot, u64 python_frame)
{
    if (!send_record(&walk->record, python_frame ? RECORD_NATIVE : RECORD_WHOLE))
        return 0;
    if (!python_frame)
        return 1;
    walk->record.depth = 0;
    walk->record.end = walk_python(slot, python_frame, 1);
    return send_record(&walk->record, RECORD_PYTHON);
}
