"""How much work the kernel's verifier has with each BPF program. `python -m tests.verifier` prints it."""

import ctypes
import os
import re

from tracer.built import built

LIMIT = 1_000_000  # instructions; the verifier then gives up on a program
OBJECTS = ("recorder.bpf.o", "hold.bpf.o")
_LOG_STATISTICS = 4  # BPF_LOG_STATS: only the closing figures, and the reason for a refusal
_LOG_BYTES = 1 << 16


class Pointer(ctypes.c_void_p):
    """Unlike its base, ctypes does not turn it into an integer, which it would pass on as 32 bits."""


def verified_instructions(name):
    """Load an object of bpf/. Gives the instructions that the verifier went through, by program."""
    libbpf = ctypes.CDLL(str(built("libbpf.so")))
    libbpf.bpf_object__open_file.restype = libbpf.bpf_object__next_program.restype = Pointer
    libbpf.bpf_program__name.restype = ctypes.c_char_p
    loaded = libbpf.bpf_object__open_file(bytes(built(name)), None)
    logs, program = {}, None
    while program := libbpf.bpf_object__next_program(loaded, program):
        log = logs[libbpf.bpf_program__name(program).decode()] = ctypes.create_string_buffer(_LOG_BYTES)
        libbpf.bpf_program__set_log_buf(program, log, ctypes.c_size_t(_LOG_BYTES))
        libbpf.bpf_program__set_log_level(program, _LOG_STATISTICS)
    error = libbpf.bpf_object__load(loaded)
    libbpf.bpf_object__close(loaded)
    texts = {program: log.value.decode() for program, log in logs.items()}
    assert not error, "\n".join(f"{program}: {text}" for program, text in texts.items() if text)
    return {program: int(re.search(r"processed (\d+) insns", text)[1]) for program, text in texts.items()}


if __name__ == "__main__":
    print(f"Linux {os.uname().release}")
    for each in OBJECTS:
        for program_name, count in verified_instructions(each).items():
            print(f"{count:10,}  {program_name}")
