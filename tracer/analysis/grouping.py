"""Decides which leaking stacks are one bug, by the code that they share.

One bug often has many stacks: it leaks an object with all its parts, or is reached by several routes. Each
stack gives a few ties, such as its own function and the calls near it, and stacks with a tie in common are
joined. Two kinds of code are shared by unrelated bugs, and give no tie. Wrappers such as xmalloc lie at the
inner end of a stack. The trunk, which is main, event loops and dispatchers, lies at the outer end.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from tracer.analysis.families import place
from tracer.model import Frame, Stack
from tracer.symbols.runtimes import in_runtime

REACH = 10  # frames from the program's own function within which two stacks must meet
_CONTEXT = 1000  # stacks that are enough to tell the trunk from a branch
# Of the stacks. It is under a half, as a daemon's work is split between timers and sockets.
_TRUNK_SHARE = 0.4
# A function that leaks for so many callers is at fault itself. One that is named like a wrapper gets the
# benefit of the doubt for longer.
_MANY_CALLERS, _MANY_CALLERS_OF_A_WRAPPER = 5, 20
_INNOCENT_CALLERS = 2  # for which a function does not leak, if it is a wrapper; one may be a special case
_WRAPPER_NAME = re.compile(
    r"(?i)[\w:]*(alloc|allocate|strn?dup|memdup)\d?(_?(n|array|or_die|checked))?(\(|$)"
)
_Item = TypeVar("_Item")


class Survey(NamedTuple):
    """What the program's stacks say of its functions. It is dear to make, and changes slowly."""

    trunk: set[Hashable]
    callers: dict[Hashable, set[Hashable]]


def survey(stacks: Sequence[Stack]) -> Survey:
    some = some_of(stacks)
    functions = _functions(some)
    return Survey(_trunk(some, functions), _callers(some, functions))


def label_stacks(leaking: Sequence[Stack], program: Survey) -> list[int]:
    """A number for each leaking stack, the same for those that belong to one bug."""
    wrappers = _wrappers(some_of(leaking), program.callers)
    parents = list(range(len(leaking)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[Hashable, int] = {}
    for index, stack in enumerate(leaking):
        kind = "heap" if stack.kind == "object" else stack.kind  # only its size takes an object to malloc
        for tie in _ties(stack, wrappers, program.trunk):
            parents[root(index)] = root(first_with.setdefault((kind, tie), index))
    return [root(index) for index in range(len(leaking))]


def some_of(items: Sequence[_Item]) -> Sequence[_Item]:
    return items[:: len(items) // _CONTEXT + 1]


def function_of(frame: Frame) -> Hashable:
    return (frame.module, frame.function) if frame.function and frame.language == "native" else place(frame)


def _ties(stack: Stack, wrappers: set[Hashable], trunk: set[Hashable]) -> Iterable[Hashable]:
    """Stacks that have any of these in common are one finding."""
    frames = stack.frames[stack.lead :]
    if not frames:
        return
    origin = next(
        (index for index, frame in enumerate(frames[:REACH]) if function_of(frame) not in wrappers), 0
    )
    yield place(frames[origin])
    for index in range(origin, min(origin + REACH, len(frames))):
        function = function_of(frames[index])
        if index == origin and frames[index].function != "main":
            yield function
        if function in trunk:
            break
        if index + 1 < len(frames):
            yield function, place(frames[index + 1])
    line = next((frame for frame in frames if frame.language == "python"), None)
    if line:
        yield place(line)


def _wrappers(leaking: Sequence[Stack], all_callers: dict[Hashable, set[Hashable]]) -> set[Hashable]:
    """Functions that allocate for their callers. That two leaks go through one says nothing."""
    guilty = _callers(leaking, _functions(leaking))
    named = {
        function_of(frame)
        for stack in leaking
        for frame in stack.frames[stack.lead : stack.lead + REACH]
        if is_named_like_a_wrapper(frame)
        and len(guilty.get(function_of(frame), ())) < _MANY_CALLERS_OF_A_WRAPPER
    }
    return named | {
        function
        for function, callers in guilty.items()
        if len(callers) < _MANY_CALLERS
        and len(all_callers.get(function, set()) - callers) >= _INNOCENT_CALLERS
    }


def is_named_like_a_wrapper(frame: Frame) -> bool:
    return bool(frame.function and _WRAPPER_NAME.match(frame.function)) or in_runtime(frame)


def _functions(stacks: Sequence[Stack]) -> list[list[Hashable]]:
    """Of each stack's frames. Stacks share their frames, so each is looked at once."""
    frames = list(chain.from_iterable(stack.frames for stack in stacks))
    known = {key: function_of(frame) for key, frame in dict(zip(map(id, frames), frames)).items()}
    return [list(map(known.__getitem__, map(id, stack.frames))) for stack in stacks]


def _callers(stacks: Sequence[Stack], functions: list[list[Hashable]]) -> dict[Hashable, set[Hashable]]:
    calls: set[tuple[Hashable, Hashable]] = set()
    for stack, own in zip(stacks, functions):
        calls.update(zip(own[stack.lead :], own[stack.lead + 1 : stack.lead + REACH]))
    callers: dict[Hashable, set[Hashable]] = defaultdict(set)
    for function, caller in calls:
        callers[function].add(caller)
    return callers


def _trunk(stacks: Sequence[Stack], functions: list[list[Hashable]]) -> set[Hashable]:
    """main, event loops and dispatchers: the functions that much of one thread's work runs under."""
    threads: dict[Hashable, list[set[Hashable]]] = defaultdict(list)
    every = list(map(set, functions))
    for stack, own in zip(stacks, every):
        if stack.complete:
            entry = next((frame for frame in reversed(stack.frames) if not in_runtime(frame)), None)
            threads[entry and function_of(entry)].append(own)
    trunk = set()
    for part in [every, *(part for part in threads.values() if len(part) < len(every))]:
        counts = Counter(chain.from_iterable(part))
        trunk |= {function for function, count in counts.items() if count > _TRUNK_SHARE * len(part)}
    return trunk
