"""LeakSanitizer's format: `leak:PATTERN`, tried on the module, function and file of every frame."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tracer.analysis.suppressions.lines import Line
from tracer.analysis.suppressions.patterns import PatternIndex
from tracer.model import Finding, Frame, Stack
from tracer.owner_paths import as_written
from tracer.symbols.suffixes import split_suffix

# Only such rules are tried on findings, so that one for a function never hides an owner of a similar name.
_FOR_FINDINGS = ("^held by ", "^lost ", "^unexplained growth")


class Rule(NamedTuple):
    pattern: str

    @property
    def name(self) -> str:
        return f"leak:{self.pattern}"

    @property
    def literals(self) -> list[str]:
        return self.pattern.removeprefix("^").partition("$")[0].split("*")

    def matches(self, name: str) -> bool:
        """Each part is taken where it first occurs, with no second try: `ab$` does not match `abab`."""
        parts, position = self.literals, 0
        if self.pattern.startswith("^") and not name.startswith(parts[0]):
            return False
        for part in parts:
            if (position := name.find(part, position)) < 0:
                return False
            position += len(part)
        is_open_ended = "$" not in self.pattern or (len(parts) > 1 and not parts[-1])
        return is_open_ended or position == len(name)


def parse(lines: Iterable[Line]) -> Iterator[Rule]:
    for line in lines:
        kind, colon, pattern = line.text.partition(":")
        if kind != "leak" or not colon:
            raise line.mistake("expected leak:PATTERN", "LeakSanitizer's files hold no other kind of rule.")
        if not pattern.strip():
            raise line.mistake("the pattern is missing", "Name a function, a source file or a library.")
        yield Rule(pattern.strip())


def python_line(frame: Frame) -> str | None:
    """A name for one line of Python, since a function's own is seldom unique: every class has `__init__`."""
    if frame.language != "python" or not (frame.function and frame.file and frame.line):
        return None
    path = PurePosixPath(frame.file)
    file = f"{path.parent.name}/{path.name}" if path.name.startswith("__") else path.name
    return f"{frame.function} at {file}:{frame.line}"


def finding_name(finding: Finding) -> str | None:
    """A name for what scans know of a finding, by which a rule can hide one that has no stack."""
    if finding.owner and finding.verdict != "lost":
        return f"held by {' -> '.join(as_written(finding.owner))}"
    if finding.sites:
        return None
    if finding.is_unexplained:
        return "unexplained growth"
    return f"lost {finding.type or 'blocks'}" + "".join(f" of {size} B" for size in finding.sizes[:1])


def decorated_name(frame: Frame) -> str | None:
    """What LeakSanitizer calls a clone or a versioned function where it has no debug information."""
    bare, suffix = split_suffix(frame.symbol or "")
    if not suffix or not frame.function:
        return None
    if bare == frame.function or suffix.startswith("@"):
        return frame.function + suffix
    return f"{frame.function} [clone {suffix}]"


class Matcher:
    """Stacks share most of their frames, so each frame and each name is looked up once."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: Sequence[Rule] = list(dict.fromkeys(rules))
        self._for_findings = [rule for rule in self._rules if rule.pattern.startswith(_FOR_FINDINGS)]
        self._index = PatternIndex([rule.literals for rule in self._rules])
        self._rule_for_name = functools.cache(self._look_up_name)
        self._rule_for_frame = functools.cache(self._look_up_frame)

    def _look_up_name(self, name: str) -> str | None:
        candidates = (self._rules[number] for number in self._index.candidates(name))
        return next((rule.name for rule in candidates if rule.matches(name)), None)

    def _look_up_frame(self, frame: Frame) -> str | None:
        module = frame.module or "<unknown module>"
        names = (module, frame.function, frame.file, decorated_name(frame), python_line(frame))
        return next(filter(None, map(self._rule_for_name, filter(None, names))), None)

    def rule_for_finding(self, finding: Finding) -> str | None:
        name = finding_name(finding)
        return next((rule.name for rule in self._for_findings if name and rule.matches(name)), None)

    def rule_for(self, stack: Stack) -> str | None:
        """The name of a rule that hides this stack."""
        if not self._rules:
            return None
        allocator = stack.allocator + "(unsigned long)" * stack.allocator.startswith("operator ")
        by_frames = filter(None, map(self._rule_for_frame, stack.frames))
        return self._rule_for_name(allocator) or next(by_frames, None)
