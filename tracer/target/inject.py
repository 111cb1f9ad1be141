"""Has the target make a short list of system calls, in a way that survives the death of whoever asked.

The calls are compiled here into straight machine code, which native/ptrace/inject.c has one stopped thread
run from the padding behind a module's code. The code uses no stack, changes no flag and never branches. So
if a call fails or the helper dies, the remaining calls are still made, and then those that undo them. Write
the list so that this is harmless: a failed call's `Result` is minus its errno, which later calls refuse as a
descriptor or an address.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple, Union

from tracer.target.maps import round_up
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, HelperFailed, ask_helper

# native/ptrace has the same figures, in inject.c and sandbox.h.
STUB_BYTES = 640
_CODE_BYTES = STUB_BYTES - 200  # the rest is the thread's way out
_MOST_CALLS = 12
_PLANNED_CALL = struct.Struct("<7Q")  # its number and its arguments
_NO_CALL = 2**64 - 1
ANY = 0x8BADF00D8BADF00D  # to the check of a sandbox, an argument that may have any value

_WORD_MASK = 2**64 - 1
# x86-64's numbers for its registers.
_RAX, _RDX, _RBX, _RSI, _RDI, _R8, _R9, _R10, _R12, _R13 = 0, 2, 3, 6, 7, 8, 9, 10, 12, 13
_ARGUMENT_REGISTERS = (_RDI, _RSI, _RDX, _R10, _R8, _R9)
_RESULT_REGISTERS = (_RBX, _R12, _R13)
_SYSCALL, _NO_OPERATION = b"\x0f\x05", b"\x90"
_JUMP, _MOV_IMMEDIATE, _MOV_SIGN_EXTENDED, _LEA = 0xE9, 0xB8, 0xC7, 0x8D
# An instruction has three bits for a register. The fourth is R or B in its REX prefix.
_REX, _REX_WIDE, _REX_R, _REX_B = 0x40, 0x48, 4, 1
_REGISTER_OPERAND, _BASE_PLUS_32_BITS, _NO_INDEX = 0xC0, 0x84, 0x20  # in the ModRM and SIB bytes
_JUMP_BYTES = 5


class Result(NamedTuple):
    """As an argument: what an earlier call of the list returned."""

    call: int  # its index
    plus: int = 0


Argument = Union[int, bytes, Result]  # bytes are passed as a C string


class Call(NamedTuple):
    name: str
    number: int
    arguments: tuple[Argument, ...]


class Injected(NamedTuple):
    results: list[int]
    pause_seconds: float


class CallFailed(CannotStop):
    """A call failed in the target, and the list has been undone."""

    def __init__(self, call: Call, error: int) -> None:
        super().__init__(f"`{call.name}` failed in the target: {os.strerror(error)}.")
        self.call, self.errno = call, error


def _load_number(register: int, value: int) -> bytes:
    """The shortest `mov $value, %register`."""
    high, low = divmod(register, 8)
    if 0 <= value < 2**32:
        return bytes([_REX + _REX_B]) * high + struct.pack("<BI", _MOV_IMMEDIATE + low, value)
    if -(2**31) <= value < 0:
        return struct.pack("<BBBi", _REX_WIDE + high, _MOV_SIGN_EXTENDED, _REGISTER_OPERAND + low, value)
    return struct.pack("<BBQ", _REX_WIDE + high, _MOV_IMMEDIATE + low, value & _WORD_MASK)


def _load_sum(register: int, base: int, plus: int) -> bytes:
    """`lea plus(%base), %register`, in the long form that serves every base."""
    prefix = _REX_WIDE + _REX_R * (register // 8) + _REX_B * (base // 8)
    operands = _BASE_PLUS_32_BITS + 8 * (register % 8), _NO_INDEX + base % 8
    return struct.pack("<BBBBi", prefix, _LEA, *operands, plus)


def _compile(calls: Sequence[Call], address: int) -> bytes:
    """Code for `address` that jumps over its strings, makes the calls, and runs on to its end.

    A result that a later call needs is kept in a register that system calls leave alone.
    """
    arguments = [argument for call in calls for argument in call.arguments]
    strings = b"".join(dict.fromkeys(each + b"\0" for each in arguments if isinstance(each, bytes)))
    needed = sorted({each.call for each in arguments if isinstance(each, Result)})
    result_registers = dict(zip(needed, _RESULT_REGISTERS))
    code = struct.pack("<Bi", _JUMP, len(strings)) + strings
    held: dict[int, Argument] = {}  # a system call leaves its argument registers as they are
    for index, call in enumerate(calls):
        for register, argument in zip(_ARGUMENT_REGISTERS, call.arguments):
            if held.get(register) == argument:
                continue
            held[register] = argument
            if isinstance(argument, Result):
                code += _load_sum(register, result_registers[argument.call], argument.plus)
            elif isinstance(argument, bytes):
                code += _load_number(register, address + _JUMP_BYTES + strings.index(argument + b"\0"))
            else:
                code += _load_number(register, argument)
        code += _load_number(_RAX, call.number) + _SYSCALL
        if index in result_registers:
            code += _load_sum(result_registers[index], _RAX, 0)
    assert len(code) <= _CODE_BYTES and len(calls) <= _MOST_CALLS, "the calls do not fit in the stub"
    return code.ljust(_CODE_BYTES, _NO_OPERATION)


def _describe(calls: Sequence[Call]) -> bytes:
    """The calls as the helper puts them to the target's seccomp filters."""
    table = b""
    for call in calls:
        known = [each & _WORD_MASK if isinstance(each, int) else ANY for each in call.arguments]
        table += _PLANNED_CALL.pack(call.number, *known, *[ANY] * (6 - len(known)))
    return table


def _find_padding(modules: Sequence[Module]) -> int:
    """Executable padding between the end of a module's code and the end of that page."""
    for module in modules:
        for load in module.elf.loads:
            end = module.bias + load.address + load.memory_size
            page_end = round_up(end)
            start = page_end - STUB_BYTES
            unclaimed = not any(
                other.address < page_end - module.bias
                and start - module.bias < other.address + other.memory_size
                for other in module.elf.loads
            )
            code = module.code
            if code.inode and code.permissions == "r-xp" and code.start <= start < code.end and unclaimed:
                return start
    raise CannotStop("None of the target's modules has padding to run the gate's loader from.")


def inject(
    process: Process,
    lasting_modules: Sequence[Module],
    calls: Sequence[Call],
    undo: Sequence[Call] = (),
    fill: tuple[int, bytes] | None = None,
    vacant: tuple[int, int] = (0, 0),
) -> Injected:
    """Make the calls in one thread of the target, while the others are stopped.

    `fill` names a call that gives a descriptor, and what the helper then writes to that file. Its first
    eight bytes are written last, once the calls can no longer be undone. `vacant` is a range of code: the
    calls wait for a moment when no thread is in it, or in a signal handler that will return to it.
    """
    padding, every = _find_padding(lasting_modules), [*calls, *undo]
    filled_call, contents = fill or (_NO_CALL, b"")
    head = struct.pack("<6Q", padding, len(calls), len(undo), *vacant, filled_call)
    table = _describe(every).ljust(_MOST_CALLS * _PLANNED_CALL.size, b"\0")
    try:
        answer = ask_helper(process, "inject", head + table + _compile(every, padding) + contents)
    except HelperFailed as failure:
        step, _, index = failure.step.partition("-")
        if step == "call":
            raise CallFailed(every[int(index)], failure.errno) from None
        raise
    return Injected([result for [result] in answer.rows], answer.pause_seconds)


def require_allowed(process: Process, calls: Sequence[Call]) -> None:
    """Raises Forbidden unless the seccomp filters of every thread allow these calls. None is made."""
    ask_helper(process, "permits", _describe(calls))
