"""Adds up the losses of a check's processes, and makes findings of them.

A forked child has a copy of each of its parent's blocks, and loses the copy of each that the parent had
lost. So every block has an identity that its copies share, and counts once: as lost if any process lost it,
and for the process that made it if that one did. The same stack in the same program is one site, however
many processes ran it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.findings import group, suspicion
from tracer.blind_spots import BlindSpot
from tracer.engine.recording.callers import Location, RawStack
from tracer.model import Finding, Reachability, Site, Stack
from tracer.scan_result import Fate
from tracer.session.naming import Namer
from tracer.target.elf import Elf
from tracer.target.modules import Module

_NAMING_SECONDS = 30.0  # the longest wait for names; after it, a frame is a module and an offset


class Blocks(NamedTuple):
    """Those of one process that go into the result, as columns."""

    identity: NDArray[np.uint64]
    is_inherited: NDArray[np.bool_]
    fate: NDArray[np.int64]
    size: NDArray[np.int64]
    origin: NDArray[np.int64]  # an index into the origins that come with them

    def only(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> Blocks:
        return Blocks._make(column[rows] for column in self)


class Origin(NamedTuple):
    stack: RawStack
    type: str | None  # of its lost blocks
    allocations: int
    fails_the_check: bool  # if it has lost a block
    trend: Site | None = None  # what a trace saw of it, if it kept rising


class Losses:
    def __init__(self) -> None:
        self._namer: Namer | None = None  # it starts helpers, which a clean check never needs
        self._modules: dict[Elf, Module] = {}  # one for each file, so that each frame is named once
        self._site_ids: dict[tuple[str, RawStack, str | None], int] = {}
        self._origins: list[Origin] = []  # this and the next are by site
        self._programs: list[str] = []
        self._blocks: list[tuple[int, Blocks]] = []  # with the pid of their process

    def close(self) -> None:
        if self._namer:
            self._namer.close()
        self._namer = None

    @property
    def blind_spots(self) -> list[BlindSpot]:
        return self._namer.blind_spots if self._namer else []

    def _in_any_process(self, stack: RawStack) -> RawStack:
        """The stack in a form that compares equal in every process that has the same files."""
        frames = [
            at._replace(module=self._modules.setdefault(at.module.elf, at.module))
            if isinstance(at, Location) and at.module
            else at
            for at in stack.frames
        ]
        return stack._replace(frames=tuple(frames))

    def _number_of(self, program: str, origin: Origin) -> int:
        origin = origin._replace(stack=self._in_any_process(origin.stack))
        key = program, origin.stack, None if origin.stack.frames else origin.type
        if (site := self._site_ids.setdefault(key, len(self._origins))) == len(self._origins):
            self._origins.append(origin)
            self._programs.append(program)
        else:
            known = self._origins[site]
            allocations = known.allocations + origin.allocations
            self._origins[site] = (origin if origin.trend else known)._replace(allocations=allocations)
        return site

    def add(self, pid: int, program: str, blocks: Blocks, origins: Sequence[Origin]) -> None:
        if not origins:
            return
        sites = np.array([self._number_of(program, origin) for origin in origins])
        self._blocks.append((pid, blocks._replace(origin=sites[blocks.origin])))
        # The names are asked for now, as the suite may soon overwrite the program.
        self._namer = self._namer or Namer("/")
        self._namer.update([origin.stack for origin in self._origins])

    def _distinct(self) -> tuple[Blocks, NDArray[np.int64]]:
        """One copy of each block, with the pid of its process.

        The copies of a block are sorted so that the lost ones come first, and among those the maker's own.
        The first is kept.
        """
        every = Blocks._make(map(np.concatenate, zip(*(blocks for _, blocks in self._blocks))))
        pids = np.concatenate([np.full(len(blocks.fate), pid) for pid, blocks in self._blocks])
        order = np.lexsort((every.is_inherited, every.fate == Fate.HELD, every.identity))
        chosen = np.sort(order[np.unique(every.identity[order], return_index=True)[1]])
        return every.only(chosen), pids[chosen]

    def conclude(self, module_text: str | None) -> tuple[list[Site], list[Finding]]:
        """Waits for the names. With `module_text`, only the stacks that pass through such a module."""
        if not self._namer:
            return [], []
        self._namer.update([origin.stack for origin in self._origins], _NAMING_SECONDS)
        blocks, pids = self._distinct()
        order = np.argsort(blocks.origin, kind="stable")
        numbers, starts = np.unique(blocks.origin[order], return_index=True)
        sites, losers = [], {}
        for number, rows in zip(numbers.tolist(), np.split(order, starts[1:])):
            stack, own = self._namer.stacks[number], blocks.only(rows)
            if module_text and not stack.passes_through(module_text):
                continue
            losers[number] = lost_in = pids[rows][own.fate != Fate.HELD].tolist()
            pid = lost_in[0] if lost_in else int(pids[rows[0]])
            sites.append(self._site(number, stack, own, pid))
        findings = [self._with_its_program(finding, losers) for finding in group(sites)]
        return sorted(sites, key=suspicion), findings

    def _site(self, number: int, stack: Stack, blocks: Blocks, pid: int) -> Site:
        origin, count = self._origins[number], len(blocks.fate)
        lost_count = int(np.count_nonzero(blocks.fate != Fate.HELD))
        sizes = np.bincount(blocks.fate, blocks.size, len(Fate)).astype(np.int64).tolist()
        direct, indirect, held = sizes[Fate.DIRECTLY_LOST], sizes[Fate.INDIRECTLY_LOST], sizes[Fate.HELD]
        return (origin.trend or Site(number, stack, 0, 0))._replace(
            id=number,
            stack=stack,
            live_bytes=sum(sizes),
            live_blocks=count,
            allocated_blocks=max(origin.allocations, count),
            freed_blocks=max(origin.allocations - count, 0),
            verdict="lost" if lost_count and origin.fails_the_check else "steady",
            reachability=Reachability(direct, indirect, lost_count, held, type=origin.type),
            pid=pid,
        )

    def _with_its_program(self, finding: Finding, losers: dict[int, list[int]]) -> Finding:
        runs = len({pid for site in finding.sites for pid in losers[site.id]})
        how_often = f", in {runs:,} processes" if runs > 1 else ""
        first = finding.sites[0]
        return finding._replace(note=f"Lost by {self._programs[first.id]}{how_often}.", pid=first.pid)
