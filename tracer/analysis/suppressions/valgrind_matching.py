"""Matches all of valgrind's rules against a stack at once."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tracer.analysis.suppressions.patterns import PatternIndex
from tracer.analysis.suppressions.valgrind import ANY_FRAMES, Location, Rule, comparable
from tracer.analysis.suppressions.valgrind_stacks import allocator_frames, identifier
from tracer.model import Frame, Kind, Stack
from tracer.symbols.suffixes import split_suffix

_WILDCARD = re.compile(r"[*?]")


def _fits(pattern: str, name: str) -> bool:
    if "?" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
    # With stars alone, there is no need to pay for compiling a regular expression.
    first, *middle, last = pattern.split("*")
    position, end = len(first), len(name) - len(last)
    for part in middle:
        if (position := name.find(part, position, end)) < 0:
            return False
        position += len(part)
    return position <= end and name.startswith(first) and name.endswith(last)


class _Field:
    """The locations of one field, such as all `fun:` lines."""

    def __init__(self, locations: Iterable[Location]) -> None:
        self._by_pattern: dict[str, set[Location]] = defaultdict(set)
        for location in locations:
            self._by_pattern[location.pattern].add(location)
        self._wild = list(filter(_WILDCARD.search, self._by_pattern))
        self._index = PatternIndex([_WILDCARD.split(pattern) for pattern in self._wild])
        self.matching = functools.cache(self._matching)

    def _matching(self, name: str) -> set[Location]:
        candidates = (self._wild[number] for number in self._index.candidates(name))
        patterns = [name, *(pattern for pattern in candidates if _fits(pattern, name))]
        return {location for pattern in patterns for location in self._by_pattern.get(pattern, ())}


class _Node:
    """A place in the tree of rules: the lines on the way to it have been matched."""

    __slots__ = ("after", "finished", "skips_frames")

    def __init__(self, skips_frames: bool = False) -> None:
        self.after: dict[Location, _Node] = {}
        self.finished: list[int] = []  # the numbers of the rules that end here
        self.skips_frames = skips_frames  # its line is `...`


_Places = frozenset[_Node]


def _with_skips(nodes: Iterable[_Node]) -> _Places:
    """`...` may stand for no frame, so reaching the line before it is reaching it."""
    places = set(nodes)
    return frozenset(places | {node.after[ANY_FRAMES] for node in places if ANY_FRAMES in node.after})


class Matcher:
    """Rules that begin with the same lines share a branch of one tree.

    A stack is walked down the tree from its allocator outward, keeping the set of places that the frames so
    far lead to. Only branches that fit a frame are visited, so rules about other code cost a stack nothing.
    Steps are remembered, since stacks share most of their frames.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._root = _Node()
        for number, rule in enumerate(rules):
            node = self._root
            for location in rule.locations:
                if location not in node.after:
                    node.after[location] = _Node(skips_frames=location == ANY_FRAMES)
                node = node.after[location]
            node.finished.append(number)
        locations = {location for rule in rules for location in rule.locations}
        self._functions, self._modules, self._files = (
            _Field(each for each in locations if each.field == field) for field in ("fun", "obj", "src")
        )
        self._locations_of = functools.cache(self._find_locations)
        self._step = functools.cache(self._take_step)
        self._start = functools.cache(self._pass_allocator)

    def _find_locations(self, frame: Frame) -> frozenset[Location]:
        symbol = comparable(frame.symbol or frame.function or "???")
        names = {symbol, split_suffix(symbol)[0]}
        if frame.inlined:
            names |= {identifier(frame.function or "???"), "UnknownInlinedFun"}
        found = set(self._modules.matching(frame.module or "???")).union(
            *map(self._functions.matching, names)
        )
        if file := (frame.file or "").rpartition("/")[2]:
            found.update(each for each in self._files.matching(file) if each.line in (0, frame.line))
        return frozenset(found)

    @staticmethod
    def _take_step(places: _Places, locations: frozenset[Location]) -> tuple[_Places, list[int]]:
        """The places after one more frame, and the rules that end at them."""
        moved = _with_skips(node.after[each] for node in places for each in node.after.keys() & locations)
        staying = {node for node in places if node.skips_frames}
        return moved | staying, [number for node in moved for number in node.finished]

    def _walk(self, places: _Places, frames: Iterable[Frame], matched: set[int]) -> _Places:
        for frame in frames:
            if not places:
                break
            places, finished = self._step(places, self._locations_of(frame))
            matched.update(finished)
        return places

    def _pass_allocator(self, kind: Kind, allocator: str) -> tuple[_Places, frozenset[int]]:
        matched: set[int] = set()
        start = _with_skips([self._root])
        ways = [self._walk(start, frames, matched) for frames in allocator_frames(kind, allocator)]
        return frozenset().union(*ways), frozenset(matched)

    def rules_for(self, stack: Stack) -> list[Rule]:
        """Those that match the stack as valgrind sees it with debug information, or without."""
        if not self._rules:
            return []
        places, by_allocator = self._start(stack.kind, stack.allocator)
        matched = set(by_allocator)
        native = [frame for frame in stack.frames if frame.language == "native"]
        self._walk(places, native, matched)
        if len(outlined := [frame for frame in native if not frame.inlined]) < len(native):
            self._walk(places, outlined, matched)
        # Of rules for the same kinds of leak, only the first could ever be the one that hides a site.
        first_by_kinds = {self._rules[number].kinds: number for number in sorted(matched, reverse=True)}
        return [self._rules[number] for number in sorted(first_by_kinds.values())]
