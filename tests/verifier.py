"""What the kernel makes of each BPF program. `python -m tests.verifier` prints it."""

import ctypes
import functools
import os
import re
import struct
import subprocess
import tempfile
from typing import NamedTuple

from tracer.built import built

LIMIT = 1_000_000  # instructions; the verifier then gives up on a program
OBJECTS = ("recorder.bpf.o", "hold.bpf.o", "check.bpf.o", "threads.bpf.o")
STACK_LIMIT = 512  # bytes, for all the functions of a chain of calls together
_OLD_STACK_STEP = 32  # what older kernels round each function's stack up to; newer ones take 16
_INSTRUCTION = struct.Struct("<BBhi")  # operation, registers, offset, immediate
_CALL_OF_OWN_FUNCTION = (0x85, 0x10)  # its first two fields
_ATOMIC = (0xC3, 0xDB)  # the operations, on 32 and 64 bits
_LOAD, _STORE, _STORE_REGISTER = 1, 2, 3  # the lowest three bits of an operation
_MOVE, _ADD, _FRAME = 0xBF, 0x07, 10  # of a register; of an immediate; the register that points to the stack
_LOG_STATISTICS = 4  # BPF_LOG_STATS: only the closing figures, and the reason for a refusal
_BUFFER_BYTES = 1 << 17
_PROGRAM_INFO = struct.Struct("<16xI4xQ")  # of bpf_prog_info: jited_prog_len and jited_prog_insns
_JUMP = re.compile(r"^\s*(\w+):.*\tj\w+\s+0x(\w+)", re.MULTILINE)


class Loaded(NamedTuple):
    verified_instructions: int
    machine_code: bytes
    instructions: list  # a newer kernel accepts more of these than an older one, and does not say so


class Pointer(ctypes.c_void_p):
    """Unlike its base, ctypes does not turn it into an integer, which it would pass on as 32 bits."""


def _machine_code(libbpf, program):
    code = ctypes.create_string_buffer(_BUFFER_BYTES)
    info = ctypes.create_string_buffer(_PROGRAM_INFO.pack(len(code), ctypes.addressof(code)))
    size = ctypes.c_uint32(_PROGRAM_INFO.size)
    assert not libbpf.bpf_obj_get_info_by_fd(libbpf.bpf_program__fd(program), info, ctypes.byref(size))
    return code.raw[: _PROGRAM_INFO.unpack_from(info)[0]]


def _stack_bytes(function):
    """How far below the frame pointer it reaches: by a load, a store, or an addition to a copy of it."""
    lowest, copies = 0, set()
    for operation, registers, offset, immediate in function:
        source, destination = divmod(registers, 16)
        if {_LOAD: source, _STORE: destination, _STORE_REGISTER: destination}.get(operation & 7) == _FRAME:
            lowest = min(lowest, offset)
        elif (operation, source) == (_MOVE, _FRAME):
            copies.add(destination)
        elif operation == _ADD and destination in copies:
            lowest = min(lowest, immediate)
            copies.remove(destination)
    return -(-max(-lowest, 1) // _OLD_STACK_STEP) * _OLD_STACK_STEP


def _instructions(libbpf, program):
    size = libbpf.bpf_program__insn_cnt(program) * _INSTRUCTION.size
    return list(_INSTRUCTION.iter_unpack(ctypes.string_at(libbpf.bpf_program__insns(program), size)))


def atomic_operations(code):
    """Their kinds, of which 0 is a plain addition."""
    return {immediate for operation, _, _, immediate in code if operation in _ATOMIC}


def deepest_stack(code):
    """Each function's bytes in the chain of calls that takes most, as older kernels count them."""
    calls = {at: at + 1 + each[3] for at, each in enumerate(code) if each[:2] == _CALL_OF_OWN_FUNCTION}
    starts = sorted({0, *calls.values()})
    ends = dict(zip(starts, [*starts[1:], len(code)]))

    def deepest_from(start):
        callees = {callee for at, callee in calls.items() if start <= at < ends[start]}
        below = max(map(deepest_from, callees), key=sum, default=())
        return (_stack_bytes(code[start : ends[start]]), *below)

    return deepest_from(0)


@functools.cache
def load(name):
    """Load an object of bpf/. Gives what came of each program, by name."""
    libbpf = ctypes.CDLL(str(built("libbpf.so")))
    libbpf.bpf_object__open_file.restype = libbpf.bpf_object__next_program.restype = Pointer
    libbpf.bpf_program__insns.restype = Pointer
    libbpf.bpf_program__name.restype = ctypes.c_char_p
    bpf_object = libbpf.bpf_object__open_file(bytes(built(name)), None)
    programs, program = [], None
    while program := libbpf.bpf_object__next_program(bpf_object, program):
        log = ctypes.create_string_buffer(_BUFFER_BYTES)
        libbpf.bpf_program__set_log_buf(program, log, ctypes.c_size_t(len(log)))
        libbpf.bpf_program__set_log_level(program, _LOG_STATISTICS)
        programs.append((libbpf.bpf_program__name(program).decode(), program, log))
    try:
        assert not libbpf.bpf_object__load(bpf_object), [log.value for *_, log in programs if log.value][-1:]
        return {
            name: Loaded(
                int(re.search(rb"processed (\d+) insns", log.value)[1]),
                _machine_code(libbpf, program),
                _instructions(libbpf, program),
            )
            for name, program, log in programs
        }
    finally:
        libbpf.bpf_object__close(bpf_object)


def backward_jumps(machine_code):
    """How many bytes each goes back."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(machine_code)
        file.flush()
        command = ["objdump", "--disassemble-all", "--target=binary", "--architecture=i386:x86-64", file.name]
        listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    distances = (int(start, 16) - int(end, 16) for start, end in _JUMP.findall(listing))
    return sorted(distance for distance in distances if distance > 0)


if __name__ == "__main__":
    print(f"Linux {os.uname().release}: instructions verified, program, stack, bytes that loops jump back")
    for each in OBJECTS:
        for program_name, (count, code, instructions) in load(each).items():
            stack = deepest_stack(instructions)
            print(f"{count:10,}  {program_name:22} {sum(stack)} = {stack}", *backward_jumps(code))
