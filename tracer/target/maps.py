"""Parses /proc/PID/maps."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from tracer.text import decode

PAGE = 4096
_LINES_REMEMBERED = 4096  # a scan reads the maps at each pass, and few programs have more
# The gate's code is mapped from a memfd of the first name. One page of state follows it and, during a trace,
# its tables, from a memfd of the second. All lie within GATE_BYTES, where the target has nothing.
GATE_PATH, TABLES_PATH = "/memfd:leaktop-gate", "/memfd:leaktop-tables"
GATE_BYTES = 4 << 20
_EXECUTABLE = re.compile(rb"^[^ ]+ ..x.*", re.MULTILINE)


def round_up(value: int, unit: int = PAGE) -> int:
    return -(-value // unit) * unit


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    device: str
    inode: int
    path: str  # empty if anonymous

    @property
    def executable(self) -> bool:
        return self.permissions[2] == "x"


@functools.lru_cache(maxsize=_LINES_REMEMBERED)
def parse_mapping(line: bytes) -> Mapping:
    span, permissions, offset, device, inode, *name = line.split(None, 5)
    start, end = span.split(b"-")
    path = decode(name[0]) if name else ""
    return Mapping(
        int(start, 16),
        int(end, 16),
        permissions.decode(),
        int(offset, 16),
        device.decode(),
        int(inode),
        path.removesuffix(" (deleted)"),
    )


def parse_maps(text: bytes) -> list[Mapping]:
    return [parse_mapping(line) for line in text.split(b"\n") if line]


def parse_executable_maps(text: bytes) -> list[Mapping]:
    return [parse_mapping(line) for line in _EXECUTABLE.findall(text)]
