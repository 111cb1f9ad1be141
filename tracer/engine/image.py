"""The compiled gate, and the list of hooked functions that its symbols spell out."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tracer.built import built
from tracer.engine.layout import GATE_CODE_BYTES
from tracer.engine.x86 import TRAP, direct_jump
from tracer.target.elf import Elf


class Image(NamedTuple):
    code: bytes  # as it lies in memory
    offsets: dict[str, int]
    shapes: dict[str, str]  # by function: how it takes its arguments

    def hook(self, function: str) -> int:
        return self.offsets[f"hook_{self.shapes[function]}__{function}"]

    def words_to_reach(self, function: str, real: int, gate: int) -> dict[int, int]:
        """By offset, what a gate at this address must hold to pass the function's calls on to `real`."""
        words = {self.offsets[f"real_{function}"]: real}
        if hop := self.offsets.get(f"hop_{function}"):
            code = direct_jump(gate + hop, real) or self.code[hop : hop + 8]
            words[hop] = int.from_bytes(code.ljust(8, TRAP), "little")
        return words


@functools.cache
def gate_image() -> Image:
    code = bytearray(GATE_CODE_BYTES)
    with built("gate.so").open("rb") as file:
        elf = Elf(file, file.name)
        for load in elf.loads:
            assert load.address + load.memory_size <= GATE_CODE_BYTES
            code[load.address : load.address + load.file_size] = elf.read_at(load.offset, load.file_size)
        table = elf.dynamic_symbols()
    offsets = {table.name(index): value for index, value in enumerate(table.entries["value"].tolist())}
    hooks = (name.removeprefix("hook_").partition("__") for name in offsets if name.startswith("hook_"))
    return Image(bytes(code), offsets, {function: shape for shape, _, function in hooks})
