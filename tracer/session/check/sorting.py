"""Joins one process's scan with its recorded stacks, and sorts what fails the check from what is let pass.

The scan gives the addresses of the lost blocks, and the recording gives the stack for an address. Blocks with
the same stack are one source, and so are those of one type that have no stack. A source fails the check if it
is the test's own code, or if a trace saw it keep rising. The others are only added up, for a note.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracer.analysis.scans import LOST_REPEATEDLY
from tracer.engine.recording.callers import NO_STACK, RawStack
from tracer.model import LEAKING, Finding, Frame, Site, Snapshot
from tracer.scan_result import Fate, Fates, Scan
from tracer.session.check.examinee import Examinee, Recorded
from tracer.session.check.losses import Blocks, Losses, Origin
from tracer.session.check.objects import object_groups
from tracer.session.check.system import System
from tracer.session.settings import Settings


class _Source(NamedTuple):
    """Where some blocks of a process come from."""

    stack: RawStack
    type: str | None
    lost_bytes: int
    allocations: int
    lost_blocks: int
    are_objects: bool  # its lost blocks are Python's
    are_indirect: bool  # they all hang from other lost blocks


class Sorter:
    def __init__(self, losses: Losses, settings: Settings) -> None:
        self.let_pass: Counter[str] = Counter()  # the bytes that the system's code lost once, by process name
        self.lost_objects: Counter[tuple[str | None, int]] = Counter()  # that are let pass, by type and size
        self.object_findings: list[Finding] = []
        self._losses, self._settings = losses, settings

    def sort(self, examinee: Examinee, scan: Scan, has_exited: bool, is_main: bool) -> Snapshot | None:
        """Adds its losses to the others. Gives its trace's last snapshot, if that has more to tell."""
        system, recorded = examinee.system(), examinee.recorded()
        snapshot, stacks = _last_snapshot(examinee)
        rising_sites = (site for found in (snapshot.findings if snapshot else ()) for site in found.sites)
        rising = {stacks[site.id]: site for site in rising_sites}
        lists_all = is_main and self._settings.lists_every_site
        losing: set[RawStack] = set()
        if (lost := scan.lost_blocks) is not None:
            if system.has_all_the_code and not (self._settings.counts_every_loss or rising or lists_all):
                self.let_pass[examinee.process.name] += int(lost.size.sum())
            else:
                blocks, sources = _join(examinee, recorded, lost, lists_all)
                counted = self._add(examinee, system, blocks, sources, rising, lists_all)
                self._note_objects(examinee, lost, counted[: len(lost.address)])
                losing = {source.stack for source in sources if source.lost_blocks}
        if not snapshot:
            return None

        def still_counts(finding: Finding) -> bool:
            """Growth that ends with its process is a tool's way of working, unless the test's code did it."""
            if finding.verdict not in LEAKING or any(stacks[site.id] in losing for site in finding.sites):
                return False
            if finding.verdict == "lost" or not has_exited:
                return True
            holding = [stacks[site.id] for site in finding.sites if site.live_blocks]
            return not all(system.has(stack, python_lines_matter=True) for stack in holding)

        note = f"In {examinee.process.command}."
        findings = [each._replace(note=each.note or note) for each in snapshot.findings if still_counts(each)]
        sites = list({site.id: site for found in findings for site in found.sites}.values())
        spots = tuple(spot for spot in snapshot.blind_spots if findings or spot.could_hide_leak)
        result = snapshot._replace(findings=findings, sites=sites, lost_earlier=(), blind_spots=spots)
        return result if findings or is_main else None

    def _add(
        self,
        examinee: Examinee,
        system: System,
        blocks: Blocks,
        sources: list[_Source],
        rising: dict[RawStack, Site],
        lists_all: bool,
    ) -> NDArray[np.bool_]:
        """Gives whether each of the blocks is from a source that fails the check."""
        origins: list[Origin] = []
        fails, is_kept = np.zeros(len(sources), bool), np.zeros(len(sources), bool)
        for index, source in enumerate(sources):
            stack = source.stack
            counts = self._settings.counts_every_loss or stack in rising or _is_the_tests(source, system)
            fails[index] = counts
            if not counts and not source.are_objects:
                self.let_pass[examinee.process.name] += source.lost_bytes
            if counts or (lists_all and stack.frames):
                is_kept[index] = True
                origins.append(Origin(stack, source.type, source.allocations, counts, rising.get(stack)))
        place_among_kept = np.cumsum(is_kept) - 1
        kept = blocks._replace(origin=place_among_kept[blocks.origin]).only(is_kept[blocks.origin])
        self._losses.add(examinee.process.pid, examinee.process.command, kept, origins)
        return fails[blocks.origin]

    def _note_objects(self, examinee: Examinee, lost: Fates, counted: NDArray[np.bool_]) -> None:
        named = {group.type for group in object_groups(lost, counted)}  # these have a finding with a stack
        findings = examinee.objects.findings(even_once=self._settings.counts_every_loss)
        self.object_findings += [each for each in findings if each.type not in named]
        passing: Counter[tuple[str | None, int]] = Counter()
        # The scan at the exit has objects only if the interpreter was never shut down.
        for group in object_groups(lost, ~counted) or examinee.objects.lost:
            passing[group.type, group.size] += group.blocks
        # Most of a fork's are its parent's too.
        self.lost_objects = self.lost_objects | passing if examinee.is_a_fork else self.lost_objects + passing


def _is_the_tests(source: _Source, system: System) -> bool:
    """Whether its losses fail the check, though they were not seen to keep rising.

    A lost Python object counts only if its code lost several. An interpreter leaves behind objects that were
    made at an import, with all that hangs from them.
    """
    if system.has(source.stack):
        return False
    files = (frame.file or "" for frame in source.stack.frames if isinstance(frame, Frame))
    is_at_an_import = any(file.startswith("<frozen importlib") for file in files)
    if source.are_objects:
        return bool(source.stack.frames) and source.lost_blocks >= LOST_REPEATEDLY and not is_at_an_import
    return not (source.are_indirect and is_at_an_import)


def _last_snapshot(examinee: Examinee) -> tuple[Snapshot | None, list[RawStack]]:
    """Also gives the stack of each of its sites. Names are waited for only if something will be shown."""
    if not (trace := examinee.trace):
        return None, []
    snapshot = trace.snapshot()
    return trace.finish() if snapshot.findings else snapshot, trace.engine.recorder.stacks


def _join(
    examinee: Examinee, recorded: Recorded, lost: Fates, lists_all: bool
) -> tuple[Blocks, list[_Source]]:
    """The lost blocks, and then the held ones of the same stacks or, with `lists_all`, of every stack."""
    # Look each lost block up by its address. One that was not recorded keeps the stack key 0.
    rows = np.searchsorted(recorded.address, lost.address)
    is_recorded = np.append(recorded.address, np.uint64(0))[rows] == lost.address
    rows = rows[is_recorded]
    keys, identities, sizes = np.zeros_like(lost.address), examinee.identities(lost.address), lost.size.copy()
    keys[is_recorded], identities[is_recorded] = recorded.key[rows], recorded.identity[rows]
    asked_for = recorded.size[rows].astype(np.int64)
    sizes[is_recorded] = np.where(asked_for > 0, asked_for, sizes[is_recorded])

    # Append the held blocks.
    is_held = np.isin(recorded.key, keys) | lists_all
    is_held[rows] = False
    held = int(is_held.sum())
    keys, identities = (
        np.append(keys, recorded.key[is_held]),
        np.append(identities, recorded.identity[is_held]),
    )
    firsts, origins = _distinct_sources(keys, np.append(lost.type, np.zeros(held, np.int64)))
    blocks = Blocks(
        identity=identities,
        is_inherited=examinee.are_inherited(identities, np.append(is_recorded, np.ones(held, bool))),
        fate=np.append(lost.fate, np.full(held, Fate.HELD)),
        size=np.append(sizes, recorded.size[is_held].astype(np.int64)),
        origin=origins,
    )

    def sum_of_lost(weights: ArrayLike | None) -> list[int]:
        """For each source. Without weights, it counts the blocks."""
        return list(map(int, np.bincount(origins[: len(sizes)], weights, len(firsts))))

    sums = sum_of_lost(sizes), sum_of_lost(None), sum_of_lost(lost.fate == Fate.DIRECTLY_LOST)
    sources = []
    for first, key, size, count, direct in zip(firsts.tolist(), keys[firsts].tolist(), *sums):
        type_index = int(lost.type[first]) if count else -1  # the lost blocks come first
        sources.append(
            _Source(
                stack=recorded.stack_of(key) if key else NO_STACK,
                type=lost.type_names[type_index] if count else None,
                lost_bytes=size,
                allocations=recorded.allocations.get(key, 0),
                lost_blocks=count,
                are_objects=type_index in lost.python_types,
                are_indirect=not direct,
            )
        )
    return blocks, sources


def _distinct_sources(
    keys: NDArray[np.uint64], types: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first row of each source, and each row's source. Blocks without a stack go by their type."""
    pairs = np.stack([keys, np.where(keys == 0, types, 0).astype(np.uint64)], axis=1)
    _, firsts, sources = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    return firsts, sources.reshape(-1)
