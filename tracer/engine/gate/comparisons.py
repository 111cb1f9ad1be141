"""Finds the slots whose value a module compares, as in `if (hooks->release == free)`.

Position-independent code takes a function's address from the same kind of slot that it may call it through.
Were that slot pointed at the gate, the comparison would change its answer. The relocation does not say what a
slot is used for, so the module's code is searched for every instruction that refers to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import iced_x86 as iced
import numpy as np

from tracer.target.elf import Elf

_CHUNK_BYTES = 1 << 20
_OPERAND_BYTES = 4  # a slot is named by its distance from the end of the instruction
_CALL, _JUMP = b"\xff\x15", b"\xff\x25"  # through a slot
_LOAD_HEAD_BYTES = 3  # what precedes the operand in a 64-bit mov or cmp
_LONGEST_INSTRUCTION = 15
# Compilers load an address close to its use. The limits also bound the work for a hostile file.
_MOST_STEPS, _MOST_LOADS = 64, 5000
_COMPARISONS = (iced.Mnemonic.CMP, iced.Mnemonic.XOR, iced.Mnemonic.SUB)
_OVERWRITES = (iced.OpAccess.WRITE, iced.OpAccess.READ_WRITE)
_KEPT_BY_CALLS = frozenset(
    getattr(iced.Register, name) for name in ("RBX", "RBP", "R12", "R13", "R14", "R15")
)


class Uses(NamedTuple):
    """How a module's code uses a slot that it compares."""

    branches: list[int]  # the operands of the calls and jumps through it. A PLT entry is one such jump.
    is_called_by_register: bool


def _references(elf: Elf, slots: Collection[int]) -> Iterator[tuple[int, int, bytes]]:
    """The address, slot and opcode of every four bytes of code that, as an operand, lead to a slot.

    Decoding a large library would take seconds. So the code is read as an array of 32-bit distances, once at
    each of the four alignments. Adding its place to each gives where it would lead, and few lead to a slot.
    """
    lowest, reach = min(slots), max(slots) - min(slots)
    steps = np.arange(0, _CHUNK_BYTES, _OPERAND_BYTES, dtype=np.uint32)
    for load in filter(lambda load: load.executable, elf.loads):
        end = load.address + load.file_size
        for start in range(load.address, end, _CHUNK_BYTES):
            code = elf.read(start, min(_CHUNK_BYTES + _OPERAND_BYTES - 1, end - start))
            for shift in range(min(_OPERAND_BYTES, len(code))):
                operands = np.frombuffer(code, "<u4", (len(code) - shift) // _OPERAND_BYTES, shift)
                beyond_lowest = operands + steps[: len(operands)]
                beyond_lowest += np.uint32((start + shift + _OPERAND_BYTES - lowest) % 2**32)
                for index in np.flatnonzero(beyond_lowest <= min(reach, 2**32 - 1)).tolist():
                    if (slot := lowest + int(beyond_lowest[index])) in slots:
                        at = shift + _OPERAND_BYTES * index
                        opcode = code[at - len(_CALL) : at] or elf.read(start + at - len(_CALL), len(_CALL))
                        yield start + at, slot, opcode


def _decode(elf: Elf, address: int) -> iced.Instruction:
    """Outside the file's code, an invalid instruction."""
    for load in elf.loads:
        if load.executable and 0 < (left := load.address + load.file_size - address) <= load.file_size:
            return iced.Decoder(64, elf.read(address, min(left, _LONGEST_INSTRUCTION)), ip=address).decode()
    return iced.Instruction()


def _follow(elf: Elf, address: int, register: int) -> tuple[bool, bool]:
    """Whether the value that this register holds at this address is compared, and whether it is called.

    It goes down both sides of each branch, and keeps the set of registers that hold a copy of the value.
    """
    compared = called = False
    effects = iced.InstructionInfoFactory()
    paths = [(address, frozenset([register]))]
    for _ in range(_MOST_STEPS):
        if not paths:
            break
        address, holders = paths.pop(0)
        step = _decode(elf, address)
        operands = [step.op_register(index) for index in range(step.op_count)]
        uses_value, flow = not holders.isdisjoint(operands), step.flow_control
        if uses_value and step.mnemonic in _COMPARISONS:
            # Not against a constant, such as NULL, nor against itself, which is how a register is cleared.
            compared |= step.op1_kind in (iced.OpKind.REGISTER, iced.OpKind.MEMORY) and len(set(operands)) > 1
        called |= uses_value and flow in (iced.FlowControl.INDIRECT_CALL, iced.FlowControl.INDIRECT_BRANCH)

        is_copy = step.mnemonic == iced.Mnemonic.MOV and operands[1] in holders
        written = (
            each.register for each in effects.info(step).used_registers() if each.access in _OVERWRITES
        )
        holders -= {iced.RegisterExt.full_register(each) for each in written}
        if is_copy and step.op0_kind == iced.OpKind.REGISTER:
            holders |= {operands[0]}
        if flow in (iced.FlowControl.CALL, iced.FlowControl.INDIRECT_CALL):
            holders &= _KEPT_BY_CALLS
        if holders:
            paths += [(successor, holders) for successor in _successors(step)]
    return compared, called


def _successors(step: iced.Instruction) -> list[int]:
    flow = iced.FlowControl
    goes_on = step.flow_control in (flow.NEXT, flow.CALL, flow.INDIRECT_CALL, flow.CONDITIONAL_BRANCH)
    branches = step.flow_control in (flow.CONDITIONAL_BRANCH, flow.UNCONDITIONAL_BRANCH)
    return [step.next_ip] * goes_on + [step.near_branch_target] * branches


def compared_slots(elf: Elf, slots: Collection[int]) -> dict[int, Uses]:
    """Those of the slots whose value is compared. Addresses are the file's own. Raises MalformedFile."""
    branches: dict[int, list[int]] = {slot: [] for slot in slots}
    loads: list[tuple[int, int]] = []
    compared, called = set(), set()
    for operand, slot, opcode in _references(elf, branches) if slots else ():
        if opcode in (_CALL, _JUMP):
            branches[slot].append(operand)
        elif len(loads) < _MOST_LOADS:
            loads.append((operand - _LOAD_HEAD_BYTES, slot))
    for address, slot in loads:
        if (step := _decode(elf, address)).ip_rel_memory_address == slot:
            is_compared, is_called = step.mnemonic in _COMPARISONS, False
            if step.mnemonic == iced.Mnemonic.MOV:
                is_compared, is_called = _follow(elf, step.next_ip, step.op0_register)
            if is_compared:
                compared.add(slot)
            if is_called:
                called.add(slot)
    return {slot: Uses(branches[slot], slot in called) for slot in compared}
