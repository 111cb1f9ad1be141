#!/usr/bin/env python3
"""Measures the naming of random addresses in one file, beside addr2line on the same addresses.

Usage: symbols.py ELF_FILE [COUNT]
"""

from __future__ import annotations

import os
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable

from tracer.errors import MalformedFile
from tracer.model import Frame
from tracer.symbols.resolver import Resolver, to_frames
from tracer.symbols.sandbox import Sandbox
from tracer.target.elf import Elf


def cpu_seconds(work: Callable[[], object]) -> float:
    before = time.process_time() + sum(os.times()[2:4])
    work()
    return time.process_time() + sum(os.times()[2:4]) - before


def main(path: str, count: str = "1000") -> None:
    found: dict[Frame, tuple[Frame, ...]] = {}
    with open(path, "rb") as stream:
        elf = Elf(stream, path)
        text = elf.section(".text")
        assert text
        offsets = random.Random(0).sample(range(text.address, text.address + text.file_size), int(count))

        def name() -> None:
            places = Resolver(None, ()).details(elf, offsets, Sandbox())
            found.update(to_frames({Frame(None, path, at): each for at, each in places.items()}, Sandbox()))

        ours = cpu_seconds(name)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    command = ["addr2line", "-Cfie", path, *map(hex, offsets)]
    theirs = cpu_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    print(f"{len(found)} of {count} named, {sum(bool(each[0].line) for each in found.values())} with a line")
    print(
        f"{ours:.2f} CPU seconds, {ours / theirs:.2f} times addr2line's; peak {peak / 1000:.0f} MB resident"
    )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (MalformedFile, OSError) as error:
        sys.exit(str(error))
