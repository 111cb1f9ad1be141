"""The little that leaktop knows of x86-64 instructions."""

from __future__ import annotations

import re

from tracer.target.elf import Elf

TRAP = b"\xcc"
JUMP_OPCODE_BYTES, _JUMP_BYTES = 2, 6  # of jmp *slot(%rip)
# The kernel emulates a push or a conditional jump, and single-steps most else at four times the cost.
_EMULATED = rb"\x41?[\x50-\x57]|[\x70-\x7f]|\x0f[\x80-\x8f]"
# endbr64, and a test of registers: neither touches an argument or the stack.
_HARMLESS = rb"\xf3\x0f\x1e\xfa|[\x48-\x4f]?\x85[\xc0-\xff]"
_PROLOGUE = re.compile(rb"((?:%b)*)(?:%b)" % (_HARMLESS, _EMULATED))
_PROLOGUE_BYTES = 16
_DIRECT_JUMP, _DIRECT_JUMP_BYTES = b"\xe9", 5


def cheap_probe_offset(elf: Elf, function: int) -> int:
    """The file offset of an instruction that every call reaches, with the registers as at the entry."""
    match = _PROLOGUE.match(elf.read(function, _PROLOGUE_BYTES))
    return elf.file_offset(function) + (len(match[1]) if match else 0)


def direct_jump(source: int, target: int) -> bytes | None:
    """None if the target is out of its reach."""
    distance = target - (source + _DIRECT_JUMP_BYTES)
    return (
        _DIRECT_JUMP + distance.to_bytes(4, "little", signed=True) if -(2**31) <= distance < 2**31 else None
    )


def with_jump_through(code: int, address: int, slot: int) -> int:
    """Given a word that begins with a jump or call through some slot, the same through this one."""
    word = bytearray(code.to_bytes(8, "little"))
    distance = (slot - (address + _JUMP_BYTES)) % 2**32
    word[JUMP_OPCODE_BYTES:_JUMP_BYTES] = distance.to_bytes(4, "little")
    return int.from_bytes(word, "little")
