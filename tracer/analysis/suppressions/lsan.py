"""LeakSanitizer's format: `leak:PATTERN`, tried on the module, function and file of every frame."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracer.analysis.grouping import is_named_like_a_wrapper
from tracer.analysis.suppressions.lines import Line, no_rule
from tracer.model import Site, Stack


class Rule(NamedTuple):
    pattern: str

    @property
    def name(self) -> str:
        return f"leak:{self.pattern}"

    def matches(self, name: str) -> bool:
        """Each part is taken where it first occurs, with no second try: `ab$` does not match `abab`."""
        body, dollar, _ = self.pattern.removeprefix("^").partition("$")
        parts, position = body.split("*"), 0
        if not name or (self.pattern.startswith("^") and not name.startswith(parts[0])):
            return False
        for part in parts:
            if (position := name.find(part, position)) < 0:
                return False
            position += len(part)
        return not dollar or body.endswith("*") or position == len(name)


def parse(lines: Iterable[Line]) -> Iterator[Rule]:
    for line in lines:
        kind, colon, pattern = line.text.partition(":")
        if kind != "leak" or not colon:
            raise line.mistake("expected leak:PATTERN", "LeakSanitizer's files hold no other kind of rule.")
        if not pattern.strip():
            raise line.mistake("the pattern is missing", "Name a function, a source file or a library.")
        yield Rule(pattern.strip())


def names_in(stack: Stack) -> Iterator[str]:
    yield f"{stack.allocator}(unsigned long)" if stack.allocator.startswith("operator ") else stack.allocator
    for frame in stack.frames:
        yield from filter(None, (frame.module or "<unknown module>", frame.function, frame.file))


def write(sites: Iterable[Site]) -> str:
    return "".join(f"{line}\n" for line in dict.fromkeys(map(_rule_for, sites)))


def _rule_for(site: Site) -> str:
    """A rule hides all that runs under its function, so a wrapper, a library or main would hide too much."""
    frame = next((f for f in site.stack.frames[site.stack.lead :] if not is_named_like_a_wrapper(f)), None)
    if frame is None or frame.function in (None, "main", "<module>"):
        return no_rule(frame)
    pattern = "".join(
        char if char.isprintable() and char not in "$#" else "*" for char in frame.function or ""
    )
    return f"leak:^{pattern}" + ("" if "*" in pattern else "$")
