"""Checks that the stack below a thread's stack pointer is really unused.

It is not if the thread runs on a coroutine's or a signal's stack that is a local array of one of its own
frames. The frames that it has left for the moment then lie below. That shows when the stack is unwound: the
chain of callers ends early, or leads downward, in place of climbing to the thread's first frame.
"""

from __future__ import annotations

import re
from typing import Any

from numpy.typing import NDArray

from tracer.errors import MalformedFile
from tracer.heap.allocators.glibc_state import GLIBC_MODULES, has_malloc
from tracer.heap.caching import per_file
from tracer.heap.memory.base import Memory
from tracer.heap.stacks import Stack
from tracer.target.elf import Elf
from tracer.unwind.rows import compile_table

# `enum rule` and the parts of a recipe, from bpf/shared.h.
_BY_SP, _BY_BP, _REALIGNED, _SIGNAL, _END = 1, 2, 3, 5, 6
_BP_UNCHANGED, _BP_LOST = 0, 255
_SIGNAL_BP, _SIGNAL_SP, _SIGNAL_IP = 120, 160, 168  # in a signal frame
_MOST_FRAMES = 20_000
_ENTRY_BYTES = 64  # a program's `_start` is shorter


@per_file
def _rows(elf: Elf) -> NDArray[Any]:
    return compile_table(elf).rows


def _recipe(memory: Memory, address: int) -> int:
    if not (module := memory.module_at(address)):
        return 0
    try:
        rows = _rows(module.elf)
    except MalformedFile:
        return 0
    return int(rows["recipe"][rows["address"].searchsorted(address - module.bias, "right") - 1])


def _parts_of(recipe: int) -> tuple[int, int, int]:
    """From its low end: 3 bits of rule, 8 for the saved bp's slot, and 21 for a signed offset in words."""
    sign = 1 << 20
    return recipe & 7, recipe >> 3 & 255, 8 * ((recipe >> 11 ^ sign) - sign)


def is_sole_chain(memory: Memory, stack: Stack) -> bool:
    """Whether the thread's callers lead straight up to its first frame. False if they cannot be followed."""
    if not stack.thread:
        return True
    ip, sp, bp = stack.thread.instruction_pointer, stack.thread.stack_pointer, stack.thread.frame_pointer
    callee = 0
    for _ in range(_MOST_FRAMES):
        rule, bp_slot, offset = _parts_of(_recipe(memory, ip))
        if rule == _END:
            return _is_start_of_thread(memory, stack, ip, callee)
        callee = ip
        if rule == _SIGNAL:
            frame, ip, bp = (memory.word(sp + place) for place in (_SIGNAL_SP, _SIGNAL_IP, _SIGNAL_BP))
        elif rule == _REALIGNED:
            frame = memory.word(bp + offset)
            ip, bp = memory.word(frame - 8) - 1, memory.word(bp)
        elif rule in (_BY_SP, _BY_BP):
            frame = (sp if rule == _BY_SP else bp) + offset
            ip = memory.word(frame - 8) - 1
            bp = (
                bp
                if bp_slot == _BP_UNCHANGED
                else 0
                if bp_slot == _BP_LOST
                else memory.word(frame - 8 * bp_slot)
            )
        else:
            return False
        if not sp < frame < stack.end:
            return False
        sp = frame
    return False


def _is_start_of_thread(memory: Memory, stack: Stack, first: int, second: int) -> bool:
    """By the addresses in the outermost two frames, since a coroutine's first is marked as the last too."""
    module = memory.module_at(first)
    if not module or not stack.control_block:
        return module is not None and 0 <= first - module.bias - module.elf.entry < _ENTRY_BYTES
    callee = memory.module_at(second)  # glibc's clone calls its start_thread
    return callee is not None and all(
        re.match(GLIBC_MODULES, each.name) or has_malloc(each.elf) for each in (module, callee)
    )
