"""valgrind's format: a block whose lines must match the innermost frames, in order, by mangled name."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from tracer.analysis.suppressions.lines import Line, no_rule
from tracer.model import Frame, Site, Stack
from tracer.text import printable

_KINDS = frozenset({"definite", "indirect", "possible", "reachable"})
_OTHER_ERRORS = re.compile(
    r"(Addr|Value)(0|1|2|4|8|16|32)|Cond|Param|User|CoreMem|Jump|Free|Overlap|Mempool|FishyValue"
    r"|ReallocZero|BadAlign|BadSize|SizeMismatch|AlignMismatch|UnsafeZeroSize"
)
_LAYOUT = "A suppression is {, a name, Memcheck:Leak, its frames and }, each on a line of its own."
_FRAMES_WRITTEN = 11  # with the allocator, valgrind's default of --num-callers
_PRELOAD = "/usr/libexec/valgrind/vgpreload_memcheck-amd64-linux.so"
_LIBC = "/usr/lib/x86_64-linux-gnu/libc.so.6"
_NEW_FORMS = ("", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t")
# What valgrind shows in place of the allocator, innermost first. leaktop tells fewer forms apart.
_SEEN_AS: dict[str, list[tuple[str, ...]]] = {
    "operator new": [(f"_Znwm{form}",) for form in _NEW_FORMS],
    "operator new[]": [(f"_Znam{form}",) for form in _NEW_FORMS],
    "realloc": [("realloc",), ("malloc", "realloc")],
    "posix_memalign": [("posix_memalign",), ("memalign", "posix_memalign")],
    "aligned_alloc": [("aligned_alloc",), ("memalign",)],
}


class Location(NamedTuple):
    field: str  # "fun", "obj", "src" or "..."
    pattern: re.Pattern[str]
    line: int = 0

    def matches(self, frame: Frame) -> bool:
        if self.field == "src":
            file = (frame.file or "").rpartition("/")[2]
            return bool(file and self.pattern.match(file)) and self.line in (0, frame.line)
        name = frame.module if self.field == "obj" else frame.symbol or frame.function
        return bool(self.pattern.match(name or "???"))


class Rule(NamedTuple):
    name: str
    kinds: frozenset[str]
    locations: tuple[Location, ...]

    def matches(self, frames: Sequence[Frame]) -> bool:
        positions = {0}
        for location in self.locations:
            if location.field == "...":
                positions = set(range(min(positions), len(frames) + 1))
            else:
                positions = {at + 1 for at in positions if at < len(frames) and location.matches(frames[at])}
            if not positions:
                return False
        return True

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
    locations = tuple(map(_location, lines))
    if all(location.field == "..." for location in locations):
        raise closing.mistake("the suppression names no frame", "Add a line of fun:, obj: or src:.")
    return Rule(name, kinds, locations)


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
    field, _, pattern = (part.strip() for part in line.text.partition(":"))
    if line.text != "..." and (field not in ("fun", "obj", "src") or not pattern):
        raise line.mistake("expected a frame", "Write fun:NAME, obj:PATH, src:FILE[:LINE] or three dots.")
    number = ""
    if field == "src":
        pattern, colon, number = pattern.partition(":")
        if colon and not re.fullmatch(r"[0-9]{1,9}", number):
            raise line.mistake("expected a line number", "Write src:FILE or src:FILE:LINE.")
    elif field == "fun":
        pattern = "__libc_start_*main" if pattern == "(below main)" else pattern.partition("@")[0]
    return Location(field, re.compile(fnmatch.translate(pattern.replace("[", "[[]"))), int(number or 0))


def views_of(stack: Stack) -> list[tuple[Frame, ...]]:
    """The ways in which valgrind might have seen this stack, with debug information and without."""
    native = tuple(frame for frame in stack.frames if frame.language == "native")
    callers = dict.fromkeys([native, tuple(frame for frame in native if not frame.inlined)])
    return [top + frames for top in _tops(stack) for frames in callers]


def _tops(stack: Stack) -> list[tuple[Frame, ...]]:
    if stack.kind != "file":
        seen = _SEEN_AS.get(stack.allocator, [(stack.allocator,)])
        return [tuple(Frame(name, _PRELOAD, None) for name in names) for names in seen]
    plain = stack.allocator.removesuffix("64")
    openers = [Frame(name, _LIBC, None) for name in (plain, f"{plain}64")]
    malloc, internal = Frame("malloc", _PRELOAD, None), Frame("__fopen_internal", _LIBC, None)
    inner = [(malloc,), (malloc, internal)] if plain == "fopen" else [(malloc,)]
    return [*((*frames, opener) for frames in inner for opener in openers), (malloc, internal)]


def write(sites: Iterable[Site]) -> str:
    rules: dict[tuple[str, ...], Frame] = {}
    comments = set()
    for site in sites:
        own = site.stack.frames[site.stack.lead :]
        if own and own[0].module and own[0].language == "native":
            rules[_locations_for(site.stack)] = own[0]
        else:
            comments.add(no_rule(own[0] if own else None) + "\n")
    blocks = sorted(comments)
    for number, (locations, lead) in enumerate(rules.items(), 1):
        name = printable(lead.function or "unnamed code").replace("#", "")
        lines = "".join(f"   {line}\n" for line in (f"leak {number} in {name}", "Memcheck:Leak", *locations))
        blocks.append(f"{{\n{lines}}}\n")
    return "".join(blocks)


def _locations_for(stack: Stack) -> tuple[str, ...]:
    if stack.kind == "file":
        lines = ["fun:malloc", "..."]
    else:
        name = _SEEN_AS.get(stack.allocator, [(stack.allocator,)])[0][0]
        lines = [f"fun:{name}*" if name.startswith("_Zn") else f"fun:{name}"]
    # Whether inlined calls are seen depends on the debug information at hand, so "..." allows for them.
    # Where there is Python, valgrind sees the interpreter instead, so the rule ends there.
    known = takewhile(lambda frame: frame.language == "native" and frame.module, stack.frames)
    for frame in islice(known, max(_FRAMES_WRITTEN, stack.lead + 1)):
        name = frame.symbol or frame.function or ""
        if frame.inlined:
            lines += ["..."] * (lines[-1] != "...")
        elif name:
            lines.append(f"fun:{_literal(name)}")
        else:
            lines.append(f"obj:*{_literal((frame.module or '').rpartition('/')[2])}")
        if name == "main":
            break
    return tuple(lines)


def _literal(name: str) -> str:
    return re.sub(r"[^!-~]|#", "?", name)
