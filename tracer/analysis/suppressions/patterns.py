"""Finds which of many wildcard patterns a name could match, without trying each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

# A name is searched once for each length in use, so there are few. The longest is enough to tell names apart.
_KEY_LENGTHS = (12, 6, 3, 1)


def _keys(literals: Sequence[str]) -> list[str]:
    """Pieces of the literals, the longest first. They overlap by half, and reach each literal's end."""
    keys = []
    for literal in sorted(filter(None, literals), key=len, reverse=True):
        length = next(length for length in _KEY_LENGTHS if length <= len(literal))
        starts = (*range(0, len(literal) - length, (length + 1) // 2), len(literal) - length)
        keys += [literal[start : start + length] for start in starts]
    return keys or [""]  # which every name contains


class PatternIndex:
    """A name can match a pattern only if it contains all the pattern's literal text.

    So each pattern is filed under one short piece of that text: the piece that the fewest other patterns
    have. Looking up every piece of a name then gives the few patterns that are worth trying. The time goes
    with the length of the name, and not with the number of patterns.
    """

    def __init__(self, literals_by_pattern: Sequence[Sequence[str]]) -> None:
        """Takes, for each pattern, the runs of text between its wildcards."""
        choices = list(map(_keys, literals_by_pattern))
        popularity = Counter(key for keys in choices for key in keys)
        self._by_key: dict[str, list[int]] = defaultdict(list)
        for number, keys in enumerate(choices):
            self._by_key[min(keys, key=popularity.__getitem__)].append(number)
        self._lengths = set(map(len, self._by_key))

    def candidates(self, name: str) -> list[int]:
        """The numbers of the patterns, in order."""
        pieces = {name[at : at + length] for length in self._lengths for at in range(len(name) - length + 1)}
        return sorted(number for key in pieces & self._by_key.keys() for number in self._by_key[key])
