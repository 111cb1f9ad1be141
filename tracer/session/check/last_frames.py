"""Clears the stale words out of the frames through which a process exits.

`exit` runs where the frames of `main` and its callees were a moment ago, and does not write every word of
its own. A pointer that was left in one would make a lost block look held, by the chance of two frames'
layouts. The thread has made its last system call and will never run again, so those words can simply be
overwritten. What must stay are the return addresses, and the registers that were saved for the callers.
"""

from __future__ import annotations

import contextlib
import functools
import struct

from tracer.errors import MalformedFile
from tracer.target.elf import Elf
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.target.symbol_table import Symbol

_RED_ZONE = 128  # below the stack pointer; a scan takes it to be in use
_WORDS_SEARCHED = 32  # glibc's frames from `_exit` up to `exit` have about 14
_SAVED_REGISTERS = 6  # pushed right after the return address into `exit`


@functools.lru_cache(64)
def _exit_in(elf: Elf) -> Symbol | None:
    with contextlib.suppress(MalformedFile):
        table = elf.dynamic_symbols() if elf.needed or elf.soname else elf.static_symbols()
        return table.defined(["exit"]).get("exit")
    return None


def clear_last_frames(process: Process, c_library: Module | None, stack_pointer: int) -> None:
    """`c_library` is the module that has `exit`: for a static program, that is itself."""
    if not (c_library and (symbol := _exit_in(c_library.elf))):
        return
    process.write(stack_pointer - _RED_ZONE, bytes(len(process.read(stack_pointer - _RED_ZONE, _RED_ZONE))))
    data = process.read(stack_pointer, 8 * _WORDS_SEARCHED)
    words = struct.unpack_from(f"<{len(data) // 8}Q", data)
    start = c_library.bias + symbol.address
    # The call is the function's last instruction, so it returns to just past its end.
    found = next((index for index, word in enumerate(words) if start < word <= start + symbol.size), None)
    if found is None:  # the program called `_exit` itself
        return
    aligning_word = found + 1  # all the frame that `exit` has
    for index in (*range(found - _SAVED_REGISTERS), aligning_word):
        if index < len(words) and not c_library.holds(words[index]):
            process.write(stack_pointer + 8 * index, bytes(8))
