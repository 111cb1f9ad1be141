"""Names frames for people. Every result is safe to print."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from tracer.model import Finding, Frame, OwnerPath, Stack
from tracer.owner_paths import as_written
from tracer.symbols.suffixes import without_marks
from tracer.text import printable

_NOISE = re.compile(r"\(anonymous namespace\)::|(?<=std::)__(?:cxx11|1)::")
# An operator's own brackets and spaces are part of its name, so it is one token.
_TOKEN = re.compile(
    r"\boperator(?: (?:new|delete)(?:\[\])?|\(\)|\[\]|<=>|->\*?|<<=?|>>=?|[<>]=?| [^()<>]+)|->|\w+|.",
    re.DOTALL,
)
_CLOSERS = {"<": ">", "(": ")", "{": "}"}
_FIRST_STEPS, _LAST_STEPS = 2, 3  # of an owner's path, which then fit on a line beside its figures
CUT_SHORT = "(the stack could not be followed to the thread's start)"


def without_noise(name: str) -> str:
    """Without the marks that compilers add, such as `[abi:cxx11]`."""
    return _NOISE.sub("", without_marks(name))


@lru_cache(maxsize=8192)
def shorten(function: str) -> str:
    """Drop the return type, parameters and template arguments: `std::vector<>::push_back`.

    It reads token by token, with a stack of the brackets that are open, and keeps what lies outside them all.
    Of a lambda's braces it keeps the first word. Spaces out there are marked by NULs, so that they can be
    told from the one in `operator new`. A name whose brackets do not match is left as it is.
    """
    name = without_noise(function)
    if name.startswith("<"):  # Rust's <T as Trait>::method, or Python's <module>
        return printable(name)
    kept: list[str] = []
    awaited: list[str] = []
    for token in _TOKEN.findall(name):
        if token in _CLOSERS:
            if token == "{" and not awaited:
                kept.append("{}")
            elif token == "<" and not awaited:
                kept.append("<>")
            awaited.append(_CLOSERS[token])
        elif not awaited:
            kept.append("\0" if token == " " else token)
        elif token == awaited[-1]:
            awaited.pop()
        elif awaited == ["}"] and kept[-1] == "{}":
            kept[-1] = "{" + token + "}"
    if awaited or "\0" in name:
        return printable(name)
    words = re.sub(r"(?:\0(?:const|volatile|&&?))+(?=::|$)", "", "".join(kept)).replace("\0<>", "<>")
    # Only a template's name starts with its return type; "non-virtual thunk to f" stays whole.
    short = words.rpartition("\0")[2] if words.endswith("<>") else words.replace("\0", " ")
    if name.count("std::basic_string<") == name.count("std::basic_string<char,"):
        short = short.replace("std::basic_string<>", "std::string")
    return printable(short or name)


def module_name(path: str | None) -> str:
    return printable(path.rpartition("/")[2] or path) if path else "[unknown]"


def address(frame: Frame) -> str:
    module = module_name(frame.module)
    return module if frame.offset is None else f"{module}+{frame.offset:#x}"


def frame_name(frame: Frame, short: bool = True) -> str:
    if not frame.function:
        return address(frame)
    return shorten(frame.function) if short and frame.language == "native" else printable(frame.function)


def frame_place(frame: Frame, short: bool = True) -> str:
    """Its file and line or, failing that, the address that addr2line turns into them."""
    if not frame.file:
        return address(frame) if frame.function else ""
    file = module_name(frame.file) if short else printable(frame.file)
    return f"{file}:{frame.line}" if frame.line else file


def frame_label(frame: Frame, short: bool = True) -> str:
    """Its name, and for Python its place too: `<module>` or `__init__` alone could be anywhere."""
    name = frame_name(frame, short)
    return f"{name} ({frame_place(frame)})" if frame.language == "python" and frame.file else name


def frame_note(frame: Frame) -> str:
    return "[python]" if frame.language == "python" else "[inlined]" if frame.inlined else ""


def frame_line(frame: Frame, short: bool = True) -> str:
    return "  ".join(filter(None, (frame_name(frame, short), frame_place(frame, short), frame_note(frame))))


def own_frames(stack: Stack) -> tuple[Frame, ...]:
    """From the program's own function outwards."""
    return stack.frames[stack.lead :]


def call_chain(frames: Sequence[Frame], width: int) -> str:
    """`callee < caller < ...`, as far as fits. The first name is never cut."""
    if not frames:
        return "[no stack]"
    chain = frame_name(frames[0])
    for frame in frames[1:]:
        longer = f"{chain} < {frame_name(frame)}"
        if len(longer) > width:
            break
        chain = longer
    return chain


def type_name(name: str, short: bool = True) -> str:
    """Of a type or a variable. Short, it has no template arguments."""
    return shorten(name) if short and "<" in name else printable(without_noise(name))


def owner_steps(path: OwnerPath, short: bool = True) -> list[str]:
    """From the root inward. A list or a tree may repeat its step."""
    runs = ((type_name(step, short), len(list(run))) for step, run in groupby(as_written(path)))
    return [step if count == 1 else f"{step} (x{count})" for step, count in runs]


def owner_name(path: OwnerPath, short: bool = True) -> str:
    """Short, a long path keeps only its ends: the root, and the container that matters."""
    steps = owner_steps(path, short)
    if short and len(steps) > _FIRST_STEPS + 1 + _LAST_STEPS:
        steps[_FIRST_STEPS:-_LAST_STEPS] = ["..."]
    return " -> ".join(steps)


def is_named_by_owner(finding: Finding) -> bool:
    """Where scans saw an owner grow, that is the answer. Its stack may be just that of whoever came next."""
    has_measure = finding.piled_bytes is not None or not finding.sites
    return bool(finding.owner) and finding.verdict != "lost" and has_measure


def finding_name(finding: Finding, width: int = 0) -> str:
    """What every view calls it. Callers follow its function as far as they fit into `width`."""
    if is_named_by_owner(finding):
        return owner_name(finding.owner or ())
    if finding.sites or finding.frames:
        return call_chain(finding.frames, width)
    if finding.is_unexplained:
        return "unexplained growth"
    if finding.type:
        return f"blocks of {type_name(finding.type)}"
    return f"blocks of {finding.sizes[0]:,} B" if finding.sizes else "blocks of any size"
