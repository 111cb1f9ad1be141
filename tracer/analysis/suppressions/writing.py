"""Writes rules for a run's leaks, each as narrow as its format allows."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, product, takewhile
from typing import Optional

from tracer.analysis.grouping import is_named_like_a_wrapper
from tracer.analysis.suppressions import lsan
from tracer.analysis.suppressions.valgrind_stacks import allocator_names, identifier
from tracer.model import LEAKING, Frame, Site, Snapshot, Stack
from tracer.symbols.runtimes import in_runtime
from tracer.symbols.suffixes import split_suffix
from tracer.text import printable

_LONGEST_NAME = 4000  # characters, which keeps a line well within what is read back
_CALLERS_TRIED = 3  # further out, a function runs so much else that its rule would hide future leaks
_FRAMES_WRITTEN = 10  # with two for the allocator, valgrind's default of --num-callers
_MOST_INLINED = 10  # lines, so that a block stays within the 24 that older versions of valgrind take
_CONSTRUCTOR_VARIANT = re.compile(r"(?<=[CD])[12](?=[EIB])")  # C1 and C2 are two symbols for one function

_Lines = tuple[str, ...]
_Path = tuple[Optional[str], ...]


def _has_lost(site: Site) -> bool:
    return bool(site.reachability and site.reachability.lost_blocks)


def _leaks_and_others(snapshot: Snapshot) -> tuple[list[Site], list[Site]]:
    leaks: list[Site] = []
    others: list[Site] = []
    for site in snapshot.sites:
        (leaks if site.verdict in LEAKING or _has_lost(site) else others).append(site)
    return leaks, others


def _no_rule(stack: Stack) -> str:
    """A comment, for a leak that the format could hide only along with much else."""
    lead = stack.frames[stack.lead] if stack.lead < len(stack.frames) else None
    where = lead and (lead.function or (lead.module and f"{lead.module}+{lead.offset or 0:#x}"))
    shown = printable(where or "unknown code")[:_LONGEST_NAME]
    return f"# This format cannot name the leak at {shown} alone.\n"


def write_lsan(snapshot: Snapshot) -> str:
    leaks, others = _leaks_and_others(snapshot)
    bystanders = Counter(name for site in others for name in set(map(_lsan_name, site.stack.frames)))
    rules = [_lsan_rules(site, bystanders) for site in leaks]
    return "".join(dict.fromkeys([*rules, *(f"{_lsan_rule(name)}\n" for name in _without_stacks(snapshot))]))


def _without_stacks(snapshot: Snapshot) -> list[str]:
    """The names of the findings that only scans have seen. Unexplained growth is no known leak."""
    findings = (each for each in snapshot.findings if not each.sites and not each.is_unexplained)
    return [name for name in map(lsan.finding_name, findings) if name]


def _lsan_name(frame: Frame) -> str | None:
    return lsan.python_line(frame) if frame.language == "python" else frame.function


def _lsan_rules(site: Site, bystanders: Counter[str | None]) -> str:
    """A rule names one frame and hides all that runs under it, so a wrapper or main would hide too much.

    Of the first few frames of the program's own, the one is taken that the fewest healthy sites pass through.
    """
    own = [frame for frame in site.stack.frames[site.stack.lead :] if not in_runtime(frame)]
    python = [frame for frame in own if frame.language == "python"]
    if python and not _has_lost(site):  # the script holds it, and LeakSanitizer itself would not report it
        own = python
    nameable = list(takewhile(lambda frame: _lsan_name(frame) not in (None, "main"), own))
    usable = [frame for frame in nameable if not is_named_like_a_wrapper(frame)][:_CALLERS_TRIED]
    # A function that is named like a wrapper, but serves nothing else, is the leak's own after all.
    usable = usable or [frame for frame in nameable[-1:] if not bystanders[_lsan_name(frame)]]
    if not usable:
        return _no_rule(site.stack)
    frame = min(usable, key=lambda frame: bystanders[_lsan_name(frame)])
    name = _lsan_name(frame) or ""
    lines = [_lsan_rule(name)]
    if count := bystanders[name]:
        lines.insert(0, f"# The next rule also hides {count:,} of the sites that do not leak.")
    if decorated := lsan.decorated_name(frame):
        # Clones are numbered anew in each build, and gcc and LLVM demangle them differently.
        mark = re.sub(r"^(\.\w+|@).*", r"\1", split_suffix(frame.symbol or "")[1])
        gap = " *" if decorated.startswith(f"{name} ") else ""
        lines.append(f"{_lsan_rule(name).removesuffix('$')}{gap}{mark}")
    return "".join(f"{line}\n" for line in lines)


def _lsan_rule(name: str) -> str:
    plain = "".join(char if char.isprintable() else "*" for char in name[:_LONGEST_NAME])
    start = "^" + re.sub(r"\$|(?<=\s)#", "*", plain)
    whole = lsan.Rule(f"{start}$")
    return (whole if whole.matches(name) else lsan.Rule(start)).name


def write_valgrind(snapshot: Snapshot) -> str:
    """A leak gets a block for each way in which valgrind might see its stack. They share a name."""
    leaks, others = _leaks_and_others(snapshot)
    healthy = {_path(site.stack) for site in others}
    names = (printable(name)[:_LONGEST_NAME] for name in _without_stacks(snapshot))
    comments = {f"# This format cannot name what has no stack: {name}.\n" for name in names}
    written, blocks = set(), []
    for site in leaks:
        stack = site.stack
        if not (frames := _frames_to_write(stack)):
            comments.add(_no_rule(stack))
            continue
        # Where the same functions also allocate what does not leak, only the line tells the two apart.
        by_line = stack.lead if _path(stack) in healthy else None
        lead = printable(frames[stack.lead].function or "unnamed code")[:_LONGEST_NAME].replace("#", "")
        for lines in dict.fromkeys(_valgrind_views(stack, frames, by_line)):
            if lines not in written:
                written.add(lines)
                body = "".join(f"   {line}\n" for line in (f"leak in {lead}", "Memcheck:Leak", *lines))
                blocks.append(f"{{\n{body}}}\n")
    return "".join([*sorted(comments), *blocks])


def _path(stack: Stack) -> _Path:
    return tuple(frame.function for frame in _frames_to_write(stack))


def _frames_to_write(stack: Stack) -> list[Frame]:
    """From the allocator to the last that is the program's own. Empty if they would fit other leaks too."""
    frames: list[Frame] = []
    calls = 0
    # Where there is Python, valgrind sees the interpreter instead, so the rule ends there.
    for frame in takewhile(lambda frame: frame.language == "native" and frame.module, stack.frames):
        frames.append(frame)
        calls += not frame.inlined
        if frame.function == "main" or (calls >= _FRAMES_WRITTEN and len(frames) > stack.lead):
            break
    while frames and not frames[-1].inlined and _in_runtime_library(frames[-1].module):
        frames.pop()
    own = frames[stack.lead :]
    is_named = own and (own[0].function or any(frame.function not in (None, "main") for frame in own))
    return frames if is_named else []


@functools.cache
def _in_runtime_library(module: str | None) -> bool:
    return in_runtime(Frame(None, module, None))


def _valgrind_views(stack: Stack, frames: Sequence[Frame], by_line: int | None) -> Iterator[_Lines]:
    if stack.kind == "file":  # the frames inside fopen have names only with the C library's debug information
        tops: list[_Lines] = [("fun:malloc", "...", "obj:*/libc?*so*")]
    elif stack.allocator.startswith("operator "):
        tops = [(f"fun:{allocator_names(stack.allocator)[0][0]}*",)]
    else:
        tops = [tuple(f"fun:{name}" for name in names) for names in allocator_names(stack.allocator)]
    # valgrind sees inlined calls only with debug information, and versions only with a symbol table.
    has_inlined = any(frame.inlined for frame in frames)
    has_versions = any("@" in (frame.symbol or "") for frame in frames)
    for inlined, versions in product(sorted({False, has_inlined}), sorted({False, has_versions})):
        callers = tuple(_caller_lines(frames, by_line, inlined, versions))
        yield from (top + callers for top in tops)


def _caller_lines(
    frames: Sequence[Frame], by_line: int | None, inlined: bool, versions: bool
) -> Iterator[str]:
    has_many_inlined = sum(frame.inlined for frame in frames) > _MOST_INLINED

    def is_vague(place: int) -> bool:
        """Whether valgrind may see other frames here, or there is no room to list them."""
        frame = frames[place]
        is_crowded = inlined and has_many_inlined and frame.inlined and in_runtime(frame)
        return is_crowded or _in_runtime_library(frame.module)

    places = [place for place, frame in enumerate(frames) if inlined or not frame.inlined]
    for vague, run in groupby(places, is_vague):
        if vague:
            # Only the function that the program called is the same in every version of a runtime.
            *_, outermost = run
            yield from ("...", _loose_line(frames[outermost]))
            continue
        for place in run:
            frame = frames[place]
            file = (frame.file or "").rpartition("/")[2]
            is_seen_with_line = inlined or not (place and frames[place - 1].inlined)
            if place == by_line and file and frame.line and is_seen_with_line:
                yield f"src:{_literal(file).replace(':', '?')}:{frame.line}"
            else:
                yield _loose_line(frame) if frame.inlined else _exact_line(frame, versions)


def _module_line(frame: Frame) -> str:
    return f"obj:*/{_literal((frame.module or '').rpartition('/')[2])}"


def _loose_line(frame: Frame) -> str:
    """For a function that valgrind may know by its symbol, by an alias or by its identifier alone."""
    if not frame.function:
        return _module_line(frame)
    name = identifier(frame.function).strip("~_")
    return f"fun:*{_literal(name)}*" if name.isidentifier() and name != "operator" else "fun:*"


def _exact_line(frame: Frame, versions: bool) -> str:
    if not frame.function:
        return _module_line(frame)
    bare, suffix = split_suffix(frame.symbol or frame.function)
    name = _literal(_CONSTRUCTOR_VARIANT.sub("?", bare) if bare.startswith("_Z") else bare)
    if suffix.startswith(".") or (suffix and versions):
        return f"fun:{name}{suffix[0]}*"
    return f"fun:{name}"


def _literal(name: str) -> str:
    return re.sub(r"[^!-~]|#", "?", name[:_LONGEST_NAME]) + "*" * (len(name) > _LONGEST_NAME)
