"""Looks at a target from outside for anything that leaktop has left. Of leaktop it uses only the layout."""

import contextlib
import itertools
import os
import struct
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from tracer.engine.image import gate_image
from tracer.engine.layout import GATE_CODE_BYTES, GATE_STATE_OFFSET
from tracer.target.inject import STUB_BYTES

BOUND = {**os.environ, "LD_BIND_NOW": "1"}  # so that a target never changes its own slots
_DIRECT_JUMP = 0xE9
_BREAKPOINT = 0xCC
_CPUS = itertools.cycle(os.sched_getaffinity(0))


class Region(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str


def threads(pid):
    """The oldest first."""
    return list(map(int, os.listdir(f"/proc/{pid}/task")))


def status(thread):
    lines = Path(f"/proc/{thread}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def statuses(pid):
    found = []
    for thread in threads(pid):
        with contextlib.suppress(OSError):
            found.append(status(thread))
    return found


def is_held(pid):
    """Whether any thread is stopped, or has a tracer."""
    return any(each["State"][0] in "Tt" or each["TracerPid"] != "0" for each in statuses(pid))


def children_of(pid):
    found = []
    for thread in threads(pid):
        with contextlib.suppress(OSError):
            found += map(int, Path(f"/proc/{thread}/task/{thread}/children").read_text().split())
    return found


def _living(pid):
    if "VmSize" in status(pid):
        return pid
    if not (others := threads(pid)[1:]):
        raise ProcessLookupError(f"process {pid} has ended")
    return others[0]


def regions(pid):
    rows = (line.split(None, 5) for line in Path(f"/proc/{_living(pid)}/maps").read_text().splitlines())
    return [
        Region(*(int(word, 16) for word in span.split("-")), permissions, int(offset, 16), "".join(path))
        for span, permissions, offset, _, _, *path in rows
    ]


def gates(pid):
    return [region for region in regions(pid) if "leaktop-gate" in region.path]


def tables(pid):
    return [region for region in regions(pid) if "leaktop-tables" in region.path]


def read(pid, address, size):
    with open(f"/proc/{_living(pid)}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _mapped_file(pid, region):
    return f"/proc/{_living(pid)}/map_files/{region.start:x}-{region.end:x}"


_tables = {}


def slots(pid):
    """The contents of every GOT, by address."""
    found = {}
    every = regions(pid)
    code = {
        region.path for region in every if "x" in region.permissions and "leaktop-gate" not in region.path
    }
    for region in every:
        if region.offset == 0 and region.path in code and region.path.startswith("/"):
            if region.path not in _tables:
                with open(_mapped_file(pid, region), "rb") as file:
                    elf = ELFFile(file)
                    base = next(elf.iter_segments("PT_LOAD"))["p_vaddr"]
                    sections = filter(None, map(elf.get_section_by_name, (".got", ".got.plt")))
                    _tables[region.path] = [(each["sh_addr"] - base, each["sh_size"]) for each in sections]
            for offset, size in _tables[region.path]:
                words = memoryview(read(pid, region.start + offset, size)).cast("Q")
                found.update(zip(range(region.start + offset, 1 << 64, 8), words))
    return found


def slots_on_gate(pid):
    spans = gates(pid)
    return sum(gate.start <= value < gate.end for value in slots(pid).values() for gate in spans)


def gate_is_on(pid):
    return any(read(pid, gate.start + GATE_STATE_OFFSET, 4) != bytes(4) for gate in gates(pid))


def _with_hops_undone(gate, loaded, stored):
    """Only a hop that leads where the stored one would is a setting."""
    code, offsets = bytearray(loaded), gate_image().offsets
    for hop, at in offsets.items():
        if hop.startswith("hop_") and code[at] == _DIRECT_JUMP:
            (distance,) = struct.unpack_from("<i", code, at + 1)
            (real,) = struct.unpack_from("<Q", code, offsets[hop.replace("hop_", "real_", 1)])
            if gate + at + 5 + distance == real:
                code[at : at + 6] = stored[at : at + 6]
    return bytes(code)


def changed_code(pid):
    """Where code differs from its file, as {address: byte}. The gate's own settings do not count."""
    changes = {}
    for region in regions(pid):
        if "x" in region.permissions and region.path.startswith("/"):
            with open(_mapped_file(pid, region), "rb") as file:
                stored = os.pread(file.fileno(), region.end - region.start, region.offset)
            loaded = read(pid, region.start, len(stored)) if stored else b""
            if "leaktop-gate" in region.path and len(loaded) == GATE_CODE_BYTES:
                loaded = _with_hops_undone(region.start, loaded, stored)
            for page in range(0, len(stored), 4096) if loaded != stored else ():
                pair = stored[page : page + 4096], loaded[page : page + 4096]
                for at, (old, new) in enumerate(zip(*pair) if pair[0] != pair[1] else (), page):
                    if old != new and (old or "leaktop-gate" not in region.path):
                        changes[region.start + at] = new
    return changes


def probes(pid):
    """The breakpoints in its code. What a killed helper leaves in the padding may hold that byte too."""
    padding = [range(region.end - STUB_BYTES, region.end) for region in regions(pid)]
    return [
        address
        for address, byte in changed_code(pid).items()
        if byte == _BREAKPOINT and not any(address in span for span in padding)
    ]


def descriptors(pid):
    return sorted(os.listdir(f"/proc/{_living(pid)}/fd"))


def open_files(pid):
    paths = []
    for descriptor in descriptors(pid):
        with contextlib.suppress(OSError):
            paths.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths


def has_read(pid, library):
    """Whether this leaktop holds the library's file, or a copy of it."""
    size = os.stat(library).st_size
    for descriptor in descriptors(pid):
        with contextlib.suppress(OSError):
            path = Path(f"/proc/{pid}/fd/{descriptor}")
            if path.stat().st_size == size and path.read_bytes() == Path(library).read_bytes():
                return True
    return False


def guards_of(pid):
    """Its helpers that have placed uprobes, and now wait in poll. One that is awake just now is missed."""
    found = []
    for child in children_of(pid):
        with contextlib.suppress(OSError):
            words, call = (Path(f"/proc/{child}/{name}").read_bytes() for name in ("cmdline", "syscall"))
            if b"leaktop-guard\0" in words and b"\0entry\0" in words and call.startswith(b"7 "):
                found.append(child)
    return found


def on_one_cpu():
    """A preexec_fn. Linux forgets when a thread fell asleep if it moves it, and leaktop then spares it."""
    cpu = next(_CPUS)
    return lambda: os.sched_setaffinity(0, {cpu})
