"""What the kernel makes of each BPF program. `python -m tests.verifier` prints it."""

import ctypes
import os
import re
import struct
import subprocess
import tempfile
from typing import NamedTuple

from tracer.built import built

LIMIT = 1_000_000  # instructions; the verifier then gives up on a program
OBJECTS = ("recorder.bpf.o", "hold.bpf.o", "check.bpf.o")
_LOG_STATISTICS = 4  # BPF_LOG_STATS: only the closing figures, and the reason for a refusal
_BUFFER_BYTES = 1 << 17
_PROGRAM_INFO = struct.Struct("<16xI4xQ")  # of bpf_prog_info: jited_prog_len and jited_prog_insns
_JUMP = re.compile(r"^\s*(\w+):.*\tj\w+\s+0x(\w+)", re.MULTILINE)


class Loaded(NamedTuple):
    verified_instructions: int
    machine_code: bytes


class Pointer(ctypes.c_void_p):
    """Unlike its base, ctypes does not turn it into an integer, which it would pass on as 32 bits."""


def _machine_code(libbpf, program):
    code = ctypes.create_string_buffer(_BUFFER_BYTES)
    info = ctypes.create_string_buffer(_PROGRAM_INFO.pack(len(code), ctypes.addressof(code)))
    size = ctypes.c_uint32(_PROGRAM_INFO.size)
    assert not libbpf.bpf_obj_get_info_by_fd(libbpf.bpf_program__fd(program), info, ctypes.byref(size))
    return code.raw[: _PROGRAM_INFO.unpack_from(info)[0]]


def load(name):
    """Load an object of bpf/. Gives what came of each program, by name."""
    libbpf = ctypes.CDLL(str(built("libbpf.so")))
    libbpf.bpf_object__open_file.restype = libbpf.bpf_object__next_program.restype = Pointer
    libbpf.bpf_program__name.restype = ctypes.c_char_p
    bpf_object = libbpf.bpf_object__open_file(bytes(built(name)), None)
    programs, program = [], None
    while program := libbpf.bpf_object__next_program(bpf_object, program):
        log = ctypes.create_string_buffer(_BUFFER_BYTES)
        libbpf.bpf_program__set_log_buf(program, log, ctypes.c_size_t(len(log)))
        libbpf.bpf_program__set_log_level(program, _LOG_STATISTICS)
        programs.append((libbpf.bpf_program__name(program).decode(), program, log))
    try:
        assert not libbpf.bpf_object__load(bpf_object), [(name, log.value) for name, _, log in programs]
        return {
            name: Loaded(
                int(re.search(rb"processed (\d+) insns", log.value)[1]), _machine_code(libbpf, program)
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
    print(f"Linux {os.uname().release}: instructions verified, program, bytes that its loops jump back")
    for each in OBJECTS:
        for program_name, (count, code) in load(each).items():
            print(f"{count:10,}  {program_name:22}", *backward_jumps(code))
