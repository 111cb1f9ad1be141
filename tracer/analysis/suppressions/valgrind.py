"""valgrind's format: a block whose lines must match the innermost frames, in order, by mangled name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracer.analysis.suppressions.lines import Line
from tracer.model import Site

_KINDS = frozenset({"definite", "indirect", "possible", "reachable"})
_OTHER_ERRORS = re.compile(
    r"(Addr|Value)(0|1|2|4|8|16|32)|Cond|Param|User|CoreMem|Jump|Free|Overlap|Mempool|FishyValue"
    r"|ReallocZero|BadAlign|BadSize|SizeMismatch|AlignMismatch|UnsafeZeroSize"
)
_LAYOUT = "A suppression is {, a name, Memcheck:Leak, its frames and }, each on a line of its own."
_KNOWN_LINES = 1 << 16  # remembered, since rules share most of theirs


class Location(NamedTuple):
    """One line of a rule."""

    field: str  # "fun", "obj", "src" or "..."
    pattern: str = ""  # with the wildcards * and ?
    line: int = 0


ANY_FRAMES = Location("...")


class Rule(NamedTuple):
    name: str
    kinds: frozenset[str]
    locations: tuple[Location, ...]

    def covers(self, site: Site) -> bool:
        scan = site.reachability
        if scan is None:  # it may well be lost, so a rule for held memory must not hide it
            return not self.kinds.isdisjoint({"definite", "indirect"})
        if not scan.lost_blocks:  # a pointer into a block holds it here, and is "possible" there
            return not self.kinds.isdisjoint({"reachable", "possible"})
        if site.stack.kind == "file":  # valgrind takes glibc's list of FILEs for a reference
            return bool(self.kinds)
        return ("definite" if scan.direct_bytes else "indirect") in self.kinds


def parse(lines: Iterable[Line]) -> Iterator[Rule]:
    remaining = iter(lines)
    for opening in remaining:
        if opening.text != "{":
            raise opening.mistake("expected {", _LAYOUT)
        body: list[Line] = []
        while (line := next(remaining, None)) and line.text not in ("{", "}"):
            body.append(line)
        if line is None or line.text == "{":
            raise opening.mistake("this suppression is never closed", _LAYOUT)
        if len(body) < 2:
            raise line.mistake("the suppression ends too early", _LAYOUT)
        if _is_for_leaks(body[1]):
            yield _rule(body[0].text, body[2:], line)


def _is_for_leaks(line: Line) -> bool:
    tools, colon, kind = (part.strip() for part in line.text.partition(":"))
    names = [name.strip() for name in tools.split(",")]
    if not colon or tools in ("fun", "obj", "src", "match-leak-kinds"):
        raise line.mistake("expected Memcheck:Leak after the name", _LAYOUT)
    if "Memcheck" in names and kind == "Leak":
        return True
    if kind.lower() == "leak" or ("Memcheck" in names and not _OTHER_ERRORS.fullmatch(kind)):
        raise line.mistake("unknown tool or kind of error", "For a leak, write Memcheck:Leak.")
    return False


def _rule(name: str, lines: list[Line], closing: Line) -> Rule:
    kinds = _KINDS
    if lines and lines[0].text.startswith("match-leak-kinds:"):
        kinds, lines = _kinds(lines[0]), lines[1:]
    locations: list[Location] = []
    for location in map(_location, lines):
        if location is not ANY_FRAMES or locations[-1:] != [ANY_FRAMES]:  # twice means the same as once
            locations.append(location)
    if locations in ([], [ANY_FRAMES]):
        raise closing.mistake("the suppression names no frame", "Add a line of fun:, obj: or src:.")
    return Rule(name, kinds, tuple(locations))


def _kinds(line: Line) -> frozenset[str]:
    words = frozenset(word.strip() for word in line.text.partition(":")[2].split(","))
    if words in ({"all"}, {"none"}):
        return _KINDS if "all" in words else frozenset()
    if not words <= _KINDS:
        raise line.mistake(
            "unknown kind of leak", f"Write all, none, or some of {', '.join(sorted(_KINDS))}."
        )
    return words


def _location(line: Line) -> Location:
    if location := _parse_location(line.text):
        return location
    if line.text.startswith("src:") and line.text.count(":") > 1:
        raise line.mistake("expected a line number", "Write src:FILE or src:FILE:LINE.")
    raise line.mistake("expected a frame", "Write fun:NAME, obj:PATH, src:FILE[:LINE] or three dots.")


@functools.lru_cache(_KNOWN_LINES)
def _parse_location(text: str) -> Location | None:
    if text == "...":
        return ANY_FRAMES
    field, _, pattern = (part.strip() for part in text.partition(":"))
    if field not in ("fun", "obj", "src") or not pattern:
        return None
    if field == "src":
        file, colon, number = (part.strip() for part in pattern.partition(":"))
        is_valid = not colon or re.fullmatch(r"[0-9]{1,9}", number)
        return Location(field, file, int(number or 0)) if is_valid else None
    if field == "fun":
        pattern = "__libc_start_*main" if pattern == "(below main)" else comparable(pattern)
    return Location(field, pattern)


def comparable(function: str) -> str:
    """Without a version or template arguments, which a rule or a frame may lack where the other has them."""
    return re.sub(r"@.*|(?<!operator)\b<.*", "", function)
