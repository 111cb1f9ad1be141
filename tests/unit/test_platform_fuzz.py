"""Damaged files give MalformedFile and nothing worse. scripts/fuzz runs this for longer."""

import contextlib
import hashlib
import io
import os
import random
import subprocess
import tracemalloc

import numpy as np
import pytest

from tests.support import ROOT
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.hooks import Hooks
from tracer.engine.gate.overlaps import overlapped
from tracer.engine.gate.slots import slots_of
from tracer.engine.recording.callers import Callers, Location
from tracer.engine.recording.tables import UnwindTables
from tracer.engine.recording.totals import Blocks
from tracer.engine.x86 import cheap_probe_offset
from tracer.errors import EngineUnavailable, MalformedFile
from tracer.symbols.files import debug_file_of, has_dwarf, supplement_of
from tracer.symbols.tables import CODE, covering, symbol_tables
from tracer.target.elf import Elf
from tracer.target.maps import Mapping
from tracer.target.modules import Module

TIMES, SEED = int(os.environ.get("LEAKTOP_FUZZ_TIMES", 1)), int(os.environ.get("LEAKTOP_FUZZ_SEED", 1))
SAMPLES = {
    "program": ("platform_hazards.cpp", "-fno-builtin", "-g0"),
    "allocator": ("platform_library.c", "-shared", "-fPIC", "-DALLOCATOR", "-g0", "-Wl,--default-symver"),
    "old-hash": ("platform_library.c", "-shared", "-fPIC", "-DSIZE=1", "-g0", "-Wl,--hash-style=sysv"),
}
PARSED = (
    ".dynamic",
    ".dynsym",
    ".dynstr",
    ".gnu.hash",
    ".hash",
    ".gnu.version",
    ".gnu.version_d",
    ".rela.plt",
)
PARSED += (".eh_frame", ".eh_frame_hdr", ".symtab", ".strtab", ".shstrtab", ".note.gnu.build-id")
EXTREMES = (0, 1, 0xFFFF, 200 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1)


@pytest.mark.parametrize("source", ["platform_hazards.cpp", "awkward_stacks.c"])
def test_the_cfi_compiler_under_sanitizers(build, tmp_path, source):
    with build(source).open("rb") as file:
        section = (elf := Elf(file, source)).section(".eh_frame")
        (tmp_path / "section").write_bytes(elf.read_at(section.offset, section.file_size))
    compiler = sorted((ROOT / "native" / "cfi").iterdir())
    version = hashlib.sha256(b"".join(path.read_bytes() for path in compiler)).hexdigest()
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{ROOT}/bpf", f"-DV{version}")
    fuzzer, rounds = build("platform_fuzz_cfi.c", ROOT / "native/cfi/cfi.c", *flags), 20_000 * TIMES
    command = ["setarch", "-R", fuzzer, str(SEED), str(rounds), tmp_path / "section"]  # as ASan needs on 6.x
    with_rows, with_damage = map(int, subprocess.check_output(command).split())
    assert min(with_rows, with_damage) > rounds / 10


def _mutations(original, count):
    chance, elf = random.Random(SEED), Elf(io.BytesIO(original), "sample")
    section_headers = int.from_bytes(original[40:48], "little")
    regions = [(0, 64), (64, 56 * len(elf.segments)), (section_headers, len(original) - section_headers)] * 2
    regions += [(found.offset, found.file_size) for name in PARSED if (found := elf.section(name))]
    for _ in range(count):
        data = bytearray(original)
        for _ in range(chance.choice((1, 2, 4, 16))):
            start, size = chance.choice(regions)
            width = chance.choice((1, 2, 4, 8))
            at = (start + chance.randrange(size)) // width * width
            value = chance.choice((*EXTREMES, chance.getrandbits(64), chance.randrange(len(data))))
            data[at : at + width] = value.to_bytes(8, "little")[:width]
        yield bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)


def _module(data):
    elf = Elf(io.BytesIO(data), "sample")
    return Module(Mapping(0, 1, "r-xp", 0, "0:0", 1, "sample"), elf, 1 << 40, elf.build_id)


def _read_as_a_run_does(data, program):
    """Whether there was a complaint. MalformedFile is caught only where the product catches it."""
    try:
        elf = (module := _module(data)).elf
    except MalformedFile:
        return True
    if not elf.loads:
        return True
    cache = ExportsCache()
    exports, addresses = cache[module], range(0x1000, 0x2000, 97)
    complaints = [
        *filter(None, [exports.problem]),
        *(spot.text for spot in UnwindTables([module]).blind_spots),
    ]
    for slot in slots_of([exports]):
        slot.unbound_value()
    with contextlib.suppress(EngineUnavailable):
        Hooks([program, exports, exports]).config(1 << 41)
    for table in symbol_tables(elf, complaints.append):
        covering(table, CODE, addresses)
    for address in addresses:
        Callers(cache).attribute((Location(module, address),) * 2, "MALLOC", True)
    for read in (debug_file_of, supplement_of, has_dwarf):
        with contextlib.suppress(MalformedFile):
            read(elf)
    for symbol in exports.defined.values():
        with contextlib.suppress(MalformedFile):
            cheap_probe_offset(elf, symbol.address)
    return bool(complaints)


@pytest.mark.parametrize("sample", SAMPLES)
def test_damaged_elf_files(build, sample):
    original, count = build(*SAMPLES[sample]).read_bytes(), 150 * TIMES
    program = ExportsCache()[_module(build(*SAMPLES["program"]).read_bytes())]
    assert not _read_as_a_run_does(original, program)
    assert (
        count / 10 < sum(_read_as_a_run_does(data, program) for data in _mutations(original, count)) < count
    )


def test_a_table_larger_than_its_file_takes_no_memory(build):
    with build(*SAMPLES["program"]).open("rb", buffering=0) as file:
        elf = Elf(file, "sample")
        tracemalloc.start()
        with pytest.raises(MalformedFile):
            elf.read_at(0, 200 << 20)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20


def test_only_blocks_under_a_newer_one_are_called_stale():
    chance = np.random.default_rng(SEED)
    for count in [0, 1, *chance.integers(2, 12, 300 * TIMES)]:
        start = chance.permutation(200)[:count].astype(np.uint64)
        size, age = chance.integers(1, 40, count).astype(np.uint64), chance.permutation(count).astype(float)
        touches = (start[:, None] < start + size) & (start < (start + size)[:, None])
        truth = set(np.flatnonzero((touches & (age[:, None] > age)).any(axis=1)))
        found = set(overlapped(Blocks(start, size, size, size, age)))
        assert found <= truth and bool(found) == bool(truth)
