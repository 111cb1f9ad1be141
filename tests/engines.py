"""Drives an engine inside the test's own process, which is quick enough for an emulated machine."""

import collections
import contextlib
import time
from typing import NamedTuple

from tests.support import PATIENCE, ROOT, require
from tracer.engine.base import ALL_SIZES, Subject
from tracer.engine.choose import start_engine
from tracer.engine.exports import ExportsCache
from tracer.symbols.tables import CODE, covering, symbol_tables
from tracer.target.modules import Modules
from tracer.target.process import Process

ENGINES = ["gate", "uprobe"]


def glibc(age):
    """The flags that make a program run on the "oldest" or "newest" glibc, or on "2.31"."""
    fetched = (ROOT / "build" / "glibc").resolve()
    require((fetched / age).exists(), f"the {age} glibc: run scripts/fetch-platforms")
    libraries, oldest = next((fetched / age).glob("**/libc.so.6")).parent, fetched / "oldest"
    headers = [f"--sysroot={oldest}", f"-B{oldest}/usr/lib64", f"-L{oldest}/lib64"] if age != "newest" else []
    return (*headers, f"-Wl,--dynamic-linker={libraries}/ld-linux-x86-64.so.2,-rpath={libraries}")


class Held(NamedTuple):
    blocks: int = 0
    bytes: int = 0


def _name(location):
    for table in symbol_tables(location.module.elf, print) if location.module else ():
        if found := covering(table, CODE, [location.offset]):
            return found[location.offset][0]
    return "?"


class Traced(contextlib.AbstractContextManager):
    def __init__(self, target, engine="auto", percent=None):
        self.target, self.process = target, Process(target.pid)
        subject = Subject(self.process, Modules(self.process), ExportsCache())
        self.engine = start_engine(subject, engine, percent, ALL_SIZES)
        self._names = {}

    def __exit__(self, *_):
        self.engine.close()
        self.process.close()

    def until(self, condition, request=None):
        """Keep the engine going as a run would, and repeat a request meanwhile."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.engine.blind_spots()
            if request:
                assert self.target.ask(request)
            time.sleep(0.05)
            self.engine.watch()
            self.engine.steer()

    def says(self, *words):
        return any(all(word in spot.text for word in words) for spot in self.engine.blind_spots())

    def sites(self, totals):
        """The index and stack of each site, with the innermost function on it that is named site_..."""
        for index, stack in enumerate(self.engine.recorder.stacks[: len(totals.exact)]):
            for location in stack.frames:
                if location not in self._names:
                    self._names[location] = _name(location)
                if self._names[location].startswith("site_"):
                    yield self._names[location].partition(".")[0], index, stack
                    break

    def held(self):
        totals, held = self.engine.totals(), collections.defaultdict(Held)
        for name, index, _ in self.sites(totals):
            if blocks := int(totals.live_blocks[index]):
                held[name] = Held(
                    held[name].blocks + blocks, held[name].bytes + int(totals.live_bytes[index])
                )
        return dict(held)
