"""Reads the headers and notes of a core file, as the kernel and gcore write them.

Every count and size in them is checked against the file, so a damaged core costs no more than a whole one.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.errors import LeaktopError
from tracer.heap.ranges import HIGHEST_ADDRESS
from tracer.target.maps import PAGE
from tracer.target.ptrace import Thread
from tracer.text import decode, format_bytes

_HEADER = struct.Struct("<4sBB10xHH12xQQ6xHH")  # up to the number of program headers
_PROGRAM_HEADER = np.dtype(
    [("type", "<u4"), ("flags", "<u4")]
    + [(name, "<u8") for name in ("offset", "address", "physical", "file_size", "memory_size", "alignment")]
)
_ELF, _64_BIT, _LITTLE_ENDIAN, _CORE, _X86_64 = b"\x7fELF", 2, 1, 4, 62
_LOAD, _NOTE = 1, 4
# With so many segments, the first section header counts them, at this offset.
_COUNT_ELSEWHERE, _COUNT_IN_SECTION = 0xFFFF, 44
_MOST_SEGMENTS = 1 << 20  # sixteen times the kernel's default limit on mappings
_MOST_NOTE_BYTES = 512 << 20  # a thread takes up to 12 kB

_STATUS, _FLOATING_POINT, _PROCESS, _AUXILIARY_VECTOR, _VECTORS, _FILES = 1, 2, 3, 6, 0x202, 0x46494C45
_THREAD_STATUS = struct.Struct("<32xi76x27Q")  # the thread's id, and struct user_regs_struct
_BP, _IP, _SP, _FS_BASE = 4, 16, 19, 21
_VECTOR_BYTES = 2688  # up to the last AVX-512 register
_PROCESS_INFORMATION = struct.Struct("<24xi12x16s80s")  # the pid, the name, and the start of the command line

_COMPRESSIONS = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zX": "xz",
    b"\x1f\x8b": "gzip",
}
_HOW_TO_GET_ONE = "Give a pid, or a core such as `gcore PID` or `coredumpctl dump -o FILE` writes."


class NotACore(LeaktopError):
    remedy = _HOW_TO_GET_ONE


class MappedFile(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class CoreFile(NamedTuple):
    loads: NDArray[Any]  # sorted, and apart from each other
    files: list[MappedFile]
    threads: list[Thread]
    auxiliary: dict[int, int]
    pid: int
    name: str
    command: str  # the kernel keeps its first 80 bytes


def starts_like_a_core(head: bytes) -> bool:
    return head[:4] == _ELF and head[16:18] in (b"\4\0", b"\0\4")


def _check_kind(head: bytes, name: str) -> None:
    for magic, tool in _COMPRESSIONS.items():
        if head.startswith(magic):
            raise NotACore(f"{name} is compressed.", f"Unpack it first, with `{tool} -d`.")
    if head.startswith(b"ProblemType:"):
        raise NotACore(f"{name} is a crash report of Ubuntu's.", "`apport-unpack` takes the core out of it.")
    if not head:
        raise NotACore(
            f"{name} is empty.", "If it was to be a core, raise `ulimit -c` and check the disk's room."
        )
    if not head.startswith(_ELF[: len(head)]):
        raise NotACore(f"{name} is not a core file.")
    if len(head) < _HEADER.size:
        raise _cut_off(name, len(head), _HEADER.size)
    if not starts_like_a_core(head):
        raise NotACore(f"{name} is a program or a library, not a core file.")
    _, width, order, _, machine, *_ = _HEADER.unpack_from(head)
    if (width, order, machine) != (_64_BIT, _LITTLE_ENDIAN, _X86_64):
        raise NotACore(
            f"{name} is the core of a process that is not built for x86-64.", "leaktop reads no others."
        )


def _cut_off(name: str, size: int, wanted: int) -> NotACore:
    return NotACore(
        f"{name} is cut off: it has {format_bytes(size)} of at least {format_bytes(wanted)}.",
        "Copy it again. If it was written so, raise `ulimit -c` or systemd's ProcessSizeMax, or make room.",
    )


def _damaged(name: str, what: str) -> NotACore:
    return NotACore(f"{name} is a damaged core: {what}.")


def _segments(descriptor: int, head: bytes, name: str) -> NDArray[Any]:
    size = os.fstat(descriptor).st_size
    *_, table, sections, entry_size, count = _HEADER.unpack_from(head)
    if count == _COUNT_ELSEWHERE:
        if sections + _COUNT_IN_SECTION + 4 > size:
            raise _cut_off(name, size, sections + _COUNT_IN_SECTION + 4)
        count = int.from_bytes(os.pread(descriptor, 4, sections + _COUNT_IN_SECTION), "little")
    if entry_size != _PROGRAM_HEADER.itemsize or not 0 < count <= _MOST_SEGMENTS:
        raise _damaged(name, "its table of segments makes no sense")
    if table + count * entry_size > size:
        raise _cut_off(name, size, table + count * entry_size)
    segments = np.frombuffer(os.pread(descriptor, count * entry_size, table), _PROGRAM_HEADER)
    if (
        wanted := max(offset + length for offset, length in segments[["offset", "file_size"]].tolist())
    ) > size:
        raise _cut_off(name, size, wanted)
    return segments


def _loads(segments: NDArray[Any], name: str) -> NDArray[Any]:
    loads: NDArray[Any] = segments[
        (segments["type"] == _LOAD) & (segments["address"] < HIGHEST_ADDRESS) & (segments["memory_size"] > 0)
    ]
    loads = loads[np.argsort(loads["address"], kind="stable")]
    sizes, ends = loads["memory_size"], loads["address"] + loads["memory_size"]
    if (
        (sizes >= HIGHEST_ADDRESS).any()
        or (loads["file_size"] > sizes).any()
        or (ends[:-1] > loads["address"][1:]).any()
    ):
        raise _damaged(name, "its segments overlap")
    if ((loads["address"] | sizes) % PAGE).any():
        raise _damaged(name, "its segments are not whole pages")
    # Segments that share their contents would make a small file take as long as a huge one.
    in_file = np.sort(loads[loads["file_size"] > 0], order="offset")
    if (in_file["offset"][:-1] + in_file["file_size"][:-1] > in_file["offset"][1:]).any():
        raise _damaged(name, "its segments overlap")
    return loads


def _notes(descriptor: int, segments: NDArray[Any], name: str) -> Iterator[tuple[int, bytes]]:
    places = segments[segments["type"] == _NOTE][["offset", "file_size"]].tolist()
    if sum(size for _, size in places) > _MOST_NOTE_BYTES:
        raise _damaged(name, "its notes are impossibly large")
    for offset, size in places:
        data, at = os.pread(descriptor, size, offset), 0
        while at + 12 <= len(data):
            owner_size, body_size, kind = struct.unpack_from("<III", data, at)
            body = at + 12 + (owner_size + 3) // 4 * 4
            if not owner_size:
                break
            if data[at + 12 : at + 12 + owner_size] in (b"CORE\0", b"LINUX\0"):
                yield kind, data[body : body + body_size]
            at = body + (body_size + 3) // 4 * 4


def _words(data: bytes) -> list[int]:
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _mapped_files(body: bytes) -> list[MappedFile]:
    count, page = struct.unpack_from("<QQ", body)
    rows = struct.iter_unpack("<QQQ", body[16 : 16 + 24 * count])
    paths = (decode(path).removesuffix(" (deleted)") for path in body[16 + 24 * count :].split(b"\0"))
    files = (MappedFile(start, end, page * offset, path) for (start, end, offset), path in zip(rows, paths))
    return sorted(
        file
        for file in files
        if file.start < file.end <= HIGHEST_ADDRESS and not (file.start | file.end) % PAGE
    )


def read_core(descriptor: int, name: str) -> CoreFile:
    """Raises NotACore, with the cause."""
    _check_kind(head := os.pread(descriptor, _HEADER.size, 0), name)
    segments = _segments(descriptor, head, name)
    core = CoreFile(_loads(segments, name), [], [], {}, 0, "", "")
    try:
        for kind, body in _notes(descriptor, segments, name):
            if kind == _STATUS:
                tid, *registers = _THREAD_STATUS.unpack_from(body)
                place = registers[_SP], registers[_FS_BASE]
                core.threads.append(
                    Thread(tid, *place, tuple(registers), True, registers[_IP], registers[_BP])
                )
            elif kind in (_FLOATING_POINT, _VECTORS) and core.threads:
                last, more = core.threads[-1], filter(None, _words(body[:_VECTOR_BYTES]))
                core.threads[-1] = last._replace(registers=tuple({*last.registers, *more}))
            elif kind == _PROCESS:
                pid, *texts = _PROCESS_INFORMATION.unpack_from(body)
                process_name, command = (decode(text.partition(b"\0")[0]).strip() for text in texts)
                core = core._replace(pid=pid, name=process_name, command=command)
            elif kind == _AUXILIARY_VECTOR:
                core.auxiliary.update(zip(_words(body)[::2], _words(body)[1::2]))
            elif kind == _FILES:
                core = core._replace(files=_mapped_files(body))
    except struct.error:
        raise _damaged(name, "one of its notes is too short") from None
    if not core.threads or not core.files:
        raise _damaged(name, f"it does not list the process's {'files' if core.threads else 'threads'}")
    return core
