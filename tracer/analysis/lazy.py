"""A sequence whose items are built when they are first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, overload

Item = TypeVar("Item")
_CHUNK = 256  # items built at once: a few screens of them


class Lazy(Sequence[Item]):
    def __init__(self, length: int, build: Callable[[slice], list[Item]]) -> None:
        self._length = length
        self._build = build
        self._chunks: dict[int, list[Item]] = {}

    def _chunk(self, number: int) -> list[Item]:
        if number not in self._chunks:
            self._chunks[number] = self._build(slice(number * _CHUNK, (number + 1) * _CHUNK))
        return self._chunks[number]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        for number in range(-(-self._length // _CHUNK)):
            yield from self._chunk(number)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._length)[index]]
        number, offset = divmod(range(self._length)[index], _CHUNK)
        return self._chunk(number)[offset]
