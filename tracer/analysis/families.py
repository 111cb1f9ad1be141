"""Sites that allocate from the same place, so that a leak spread over many stacks can be judged as one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

import numpy as np

from tracer.analysis.columns import widened
from tracer.growth import Flags, Indices
from tracer.model import Frame, Stack
from tracer.series import Floats

DEPTHS = (1, 2, 4)  # innermost frames shared; the deeper ones see past wrappers


def place(frame: Frame) -> Hashable:
    """One call instruction, or one line of Python."""
    return (
        (frame.module, frame.offset) if frame.offset is not None else (frame.file, frame.function, frame.line)
    )


def _keys(stack: Stack, column: int) -> list[int]:
    calls = (place(frame) for frame in stack.frames[stack.lead :] if not frame.inlined)
    places = tuple(islice(calls, DEPTHS[-1])) or (column,)  # without frames, it has no relatives
    return [hash((stack.kind, places[:depth])) for depth in DEPTHS]


class Families:
    def __init__(self) -> None:
        self._keys = np.zeros((len(DEPTHS), 0), np.int64)
        self._numbers: list[Indices] | None = None

    def assign(self, columns: Sequence[int], stacks: Sequence[Stack]) -> None:
        if columns:
            self._keys = widened(self._keys, max(columns) + 1)
            self._keys[:, columns] = np.transpose(list(map(_keys, stacks, columns)))
            self._numbers = None

    def _of(self, level: int) -> Indices:
        """Each column's family."""
        if self._numbers is None:
            self._numbers = [np.unique(keys, return_inverse=True)[1] for keys in self._keys]
        return self._numbers[level]

    def totals(self, level: int, amounts: Floats | Flags) -> Floats:
        """For each column, the sum over its family."""
        family = self._of(level)
        sums: Floats = np.bincount(family, amounts)[family].astype(float)
        return sums

    def batches(self, level: int, members: Flags, size: int) -> Iterator[tuple[Indices, Indices]]:
        """Columns in order of family, and where each family starts. No family is split."""
        if not len(columns := np.flatnonzero(members)):
            return
        family = self._of(level)
        columns = columns[np.argsort(family[columns], kind="stable")]
        starts = np.flatnonzero(np.diff(family[columns], prepend=-1))
        cuts = [*starts[np.unique(starts // size, return_index=True)[1]].tolist(), len(columns)]
        for begin, end in zip(cuts, cuts[1:]):
            yield columns[begin:end], starts[(starts >= begin) & (starts < end)] - begin
