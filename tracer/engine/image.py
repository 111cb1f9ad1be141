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
    with built("gate.so").open("rb") as file:
        elf = Elf(file, file.name)
        text, table = elf.section(".text"), elf.dynamic_symbols()
        assert text and text.file_size <= GATE_CODE_BYTES, "the gate has outgrown GATE_CODE_BYTES"
        assert not any(map(elf.section, (".rodata", ".data", ".got", ".rela.dyn"))), "only .text is mapped"
        code = elf.read_at(text.offset, text.file_size).ljust(GATE_CODE_BYTES, b"\0")
    addresses = enumerate(table.entries["value"].tolist())
    offsets = {table.name(index): address - text.address for index, address in addresses}
    assert offsets["gate_start"] == 0
    hooks = (name.removeprefix("hook_").partition("__") for name in offsets if name.startswith("hook_"))
    return Image(code, offsets, {function: shape for shape, _, function in hooks})
