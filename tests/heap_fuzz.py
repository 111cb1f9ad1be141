"""Damages a sleeping program's heap at random, scans it, and mends it again.

Usage: python -m tests.heap_fuzz PID LIBRARY SEED ROUNDS
LIBRARY is native/heap built with sanitizers. Prints how the scans ended, as JSON.
"""

import json
import os
import random
import sys
from collections import Counter

import numpy as np

from tracer.heap import LiveMemory, native, scan_heap
from tracer.heap.allocators import glibc, jemalloc
from tracer.heap.allocators.glibc_state import find_malloc
from tracer.heap.allocators.jemalloc_state import has_jemalloc, read_globals
from tracer.heap.memory.mappings import anonymous_ranges
from tracer.heap.walk import walked
from tracer.target.modules import Modules
from tracer.target.process import Process


def places(process, malloc):
    """Addresses of words that malloc relies on, by kind."""
    runs = [malloc.main_run(), *malloc.other_runs()]
    headers, tcaches = [], []
    for run in runs:
        chunk = run.start
        while chunk < run.end:
            headers.append(chunk + 8)
            size = process.read_word(chunk + 8) & ~7
            tcaches += range(chunk + 16, chunk + size, 8) if size == 0x290 and chunk == run.start else ()
            chunk += size or run.end
    return {
        "headers": headers,
        "footers": [header - 8 for header in headers],
        "links": [header + 8 for header in headers[:-1]],
        "tcaches": tcaches,
        "runs": [at + 8 * word for run in runs for at in (run.start, run.base) if at for word in range(4)],
        "arenas": [at + 8 * word for at in malloc.arenas() for word in (*range(16), *range(266, 275))],
        "totals": [malloc.n_mmaps_max // 8 * 8 + 8 * word for word in range(-1, 6)],
    }


def nonzero_words(memory, start, end):
    words = np.frombuffer(memory.read_touched(start, end - start), "<u8")
    return {start + 8 * index: int(words[index]) for index in np.flatnonzero(words).tolist()}


def jemalloc_tree(memory):
    """The entries of its leaves, each with its record. They have a size class in their top bits."""
    with walked(memory) as heap:
        bases = heap.bookkeeping
    words = {at: word for base in bases for at, word in nonzero_words(memory, *base[:2]).items()}
    records = {at: word % 2**48 // 64 * 64 for at, word in words.items() if 0 < word >> 48 < 64}
    return {at: record for at, record in records.items() if record in words}


def jemalloc_records(memory):
    return sorted(set(jemalloc_tree(memory).values()))


def jemalloc_places(memory):
    """Addresses of words that jemalloc relies on, by kind."""
    (module,) = (each for each in memory.modules if has_jemalloc(each.elf))
    found = read_globals(memory, module, anonymous_ranges(memory.mappings()))
    with walked(memory) as heap:
        bases, areas = heap.bookkeeping, heap.areas
    records, pointer = jemalloc_records(memory), memory.threads().threads[0].thread_pointer
    return {
        "headers": [record + 8 * word for record in records for word in range(3)],
        "bitmaps": [record + 64 for record in records],
        "entries": list(jemalloc_tree(memory)),
        "links": [at for area in areas for at in range(area.start, min(area.end, area.start + 2**20), 4096)],
        "caches": list(nonzero_words(memory, pointer - 4096, pointer - 256)),
        "globals": [
            *found.addresses.tolist(),
            *range(found.tables[0].address, found.tables[0].address + 80, 8),
        ],
        "bases": [base.start + 8 * word for base in bases for word in range(5)],
    }


def damaged(word, address, chance, pointers):
    pointer = chance.choice(pointers) - chance.choice((0, 8, -8))
    values = [0, 1, 2, 17, 33, 2**64 - 1, 2**63, 2**47 - 15, chance.getrandbits(64), pointer, address - 16]
    values += [word + 16, word - 16, word ^ 1 << chance.randrange(24), word + 4096 * chance.randrange(99)]
    values += [target ^ address >> 12 for target in (pointer, address, address - 16)]  # mangled links
    return chance.choice(values) % 2**64


def fuzz(process, chance, rounds):
    modules = Modules(process).loaded
    with LiveMemory(process, modules) as memory:
        is_jemalloc = any(has_jemalloc(module.elf) for module in modules)
        kinds = jemalloc_places(memory) if is_jemalloc else places(process, find_malloc(memory))
    traced = np.array(chance.sample(kinds["links"], 100), np.uint64)
    for kind in (list(kinds) * rounds)[:rounds]:
        count = chance.choice((1, 1, 3, 300 if kind == "links" else 5))
        sound = {at: process.read(at, 8) for at in chance.choices(kinds[kind], k=count)}
        for at, word in sound.items():
            value = damaged(int.from_bytes(word, "little"), at, chance, kinds["headers"])
            process.write(at, value.to_bytes(8, "little"))
        with LiveMemory(process, modules) as memory:
            result = scan_heap(memory, traced, list_lost=True)
        assert result.checked or result.blind_spots
        yield "checked" if result.checked else "blind"
        for at, word in sound.items():
            process.write(at, word)


if __name__ == "__main__":
    pid, library, seed, rounds = sys.argv[1:]
    os.environ.pop("LD_PRELOAD", None)
    native.built = lambda _: library
    glibc.PATIENCE_MICROSECONDS = jemalloc.PATIENCE_MICROSECONDS = 0
    with Process(int(pid)) as target:
        print(json.dumps(Counter(fuzz(target, random.Random(int(seed)), int(rounds)))))
