"""Groups leaking sites into findings, by the code that they share."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from tracer.analysis.families import place
from tracer.model import LEAKING, Finding, Frame, Site, Snapshot, Stack
from tracer.symbols.runtimes import in_runtime

DESCRIPTOR_BYTES = 4096
_REACH = 10  # frames from the program's own function within which two stacks must meet
_CONTEXT = 1000  # stacks that are enough to tell the trunk from a branch
_TRUNK_SHARE = 0.4
_MANY_CALLERS = 5
_MOST_OF_THE_RATE = 0.9
_WRAPPER_NAME = re.compile(r"(?i)[\w:]*(alloc|strn?dup|memdup)\d?(_?(n|array|or_die|checked))?(\(|$)")
_Item = TypeVar("_Item")


class Survey(NamedTuple):
    """What the program's stacks say of its functions. It is dear to make, and changes slowly."""

    trunk: set[Hashable]
    callers: dict[Hashable, set[Hashable]]


def survey(stacks: Sequence[Stack]) -> Survey:
    some = _some(stacks)
    return Survey(_trunk(some), _callers(some))


def group(sites: Iterable[Site], context: Sequence[Stack] = ()) -> list[Finding]:
    """The findings among `sites`, the most suspicious first. `context` is the program's other stacks."""
    every = list(sites)
    if not (leaking := [site for site in every if site.verdict in LEAKING]):
        return []
    stacks = [site.stack for site in leaking]
    parts: dict[Hashable, list[Site]] = defaultdict(list)
    for site, label in zip(leaking, label_stacks(stacks, survey(context or [site.stack for site in every]))):
        parts[label, site.pid].append(site)
    return sorted(map(finding_of, parts.values()), key=suspicion)


def suspicion(item: Site | Finding) -> tuple[int, float, int]:
    """A sort key. A descriptor counts as a page: there are few to run out of."""
    kind = item.kind if isinstance(item, Finding) else item.stack.kind
    rate = item.blocks_per_second * DESCRIPTOR_BYTES if kind == "fd" else item.bytes_per_second
    rank = LEAKING.index(item.verdict) if item.verdict in LEAKING else len(LEAKING)
    return rank, -rate if item.verdict in LEAKING else 0, -item.live_bytes


def finding_of(sites: Iterable[Site]) -> Finding:
    ranked = tuple(sorted(sites, key=suspicion))
    return Finding(
        frames=_shared_frames(ranked),
        sites=ranked,
        kind=ranked[0].stack.kind,
        verdict=ranked[0].verdict,
        live_bytes=sum(site.live_bytes for site in ranked),
        live_blocks=sum(site.live_blocks for site in ranked),
        bytes_per_second=sum(site.bytes_per_second for site in ranked),
        rate_error=combined_error(ranked),
        blocks_per_second=sum(site.blocks_per_second for site in ranked),
    )


def rates_by_module(sites: Iterable[Site]) -> tuple[tuple[str, float], ...]:
    """Bytes a second of what keeps rising, by the module or the Python file of each site's own function."""
    rates: dict[str, float] = defaultdict(float)
    for site in sites:
        if site.verdict in LEAKING and site.bytes_per_second:
            own = site.stack.frames[site.stack.lead :]
            rates[(own[0].module or own[0].file if own else None) or "[unknown]"] += site.bytes_per_second
    return tuple(sorted(rates.items(), key=lambda item: -item[1]))


def with_sites(snapshot: Snapshot, sites: Sequence[Site]) -> Snapshot:
    """The snapshot with only these of its sites, which may have been named anew."""
    by_id = {site.id: site for site in sites}
    findings = []
    for found in snapshot.findings:
        if members := tuple(by_id[site.id] for site in found.sites if site.id in by_id):
            findings.append(found if members == found.sites else finding_of(members))
    return snapshot._replace(
        sites=sites,
        findings=sorted(findings, key=suspicion),
        growth=snapshot.growth and snapshot.growth._replace(by_module=rates_by_module(sites)),
    )


def combined_error(sites: Iterable[Site]) -> float:
    """One call leaks at several places at once, but reaches each place by only one of its routes."""
    variances: dict[Hashable, float] = defaultdict(float)
    for site in sites:
        frames, lead = site.stack.frames, site.stack.lead
        variances[place(frames[lead]) if lead < len(frames) else None] += site.rate_error**2
    return sum(map(math.sqrt, variances.values()))


def label_stacks(leaking: Sequence[Stack], program: Survey) -> list[int]:
    """A number for each leaking stack, the same for those that belong to one bug."""
    wrappers = _wrappers(_some(leaking), program.callers)
    parents = list(range(len(leaking)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    first_with: dict[Hashable, int] = {}
    for index, stack in enumerate(leaking):
        for tie in _ties(stack, wrappers, program.trunk):
            parents[root(index)] = root(first_with.setdefault((stack.kind, tie), index))
    return [root(index) for index in range(len(leaking))]


def _some(items: Sequence[_Item]) -> Sequence[_Item]:
    return items[:: len(items) // _CONTEXT + 1]


def _function(frame: Frame) -> Hashable:
    return (frame.module, frame.function) if frame.function and frame.language == "native" else place(frame)


def _ties(stack: Stack, wrappers: set[Hashable], trunk: set[Hashable]) -> Iterable[Hashable]:
    """Stacks that have any of these in common are one finding."""
    frames = stack.frames[stack.lead :]
    if not frames:
        return
    origin = next(
        (index for index, frame in enumerate(frames[:_REACH]) if _function(frame) not in wrappers), 0
    )
    yield place(frames[origin])
    for index in range(origin, min(origin + _REACH, len(frames))):
        function = _function(frames[index])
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
    guilty = _callers(leaking)
    named = {
        _function(frame)
        for stack in leaking
        for frame in stack.frames[stack.lead : stack.lead + _REACH]
        if is_named_like_a_wrapper(frame) and len(guilty.get(_function(frame), ())) < 4 * _MANY_CALLERS
    }
    return named | {
        function
        for function, callers in guilty.items()
        if len(callers) < _MANY_CALLERS and len(all_callers.get(function, set()) - callers) >= 2
    }


def is_named_like_a_wrapper(frame: Frame) -> bool:
    return bool(frame.function and _WRAPPER_NAME.match(frame.function)) or in_runtime(frame)


def _callers(stacks: Sequence[Stack]) -> dict[Hashable, set[Hashable]]:
    callers: dict[Hashable, set[Hashable]] = defaultdict(set)
    for stack in stacks:
        functions = [_function(frame) for frame in stack.frames[stack.lead : stack.lead + _REACH]]
        for function, caller in zip(functions, functions[1:]):
            callers[function].add(caller)
    return callers


def _trunk(stacks: Sequence[Stack]) -> set[Hashable]:
    """main, event loops and dispatchers: the functions that much of one thread's work runs under."""
    threads: dict[Hashable, list[set[Hashable]]] = defaultdict(list)
    every = [set(map(_function, stack.frames)) for stack in stacks]
    for stack, functions in zip(stacks, every):
        if stack.complete:
            entry = next((frame for frame in reversed(stack.frames) if not in_runtime(frame)), None)
            threads[entry and _function(entry)].append(functions)
    trunk = set()
    for part in [every, *threads.values()]:
        counts = Counter(chain.from_iterable(part))
        trunk |= {function for function, count in counts.items() if count > _TRUNK_SHARE * len(part)}
    return trunk


def _shared_frames(sites: Sequence[Site]) -> tuple[Frame, ...]:
    """The first stack's innermost run of frames that the others share, led by the program's own."""
    frames = sites[0].stack.frames[sites[0].stack.lead :]
    some = [(set(map(_function, site.stack.frames)), -suspicion(site)[1]) for site in _some(sites)]
    whole = sum(rate for _, rate in some)
    apart = [[rate for functions, rate in some if _function(frame) not in functions] for frame in frames]
    by_all = [not rates for rates in apart]
    by_most = [sum(rates) <= (1 - _MOST_OF_THE_RATE) * whole for rates in apart]
    # Stacks that were joined through others may all meet only in the event loop. Then most must do.
    for shared, reach in ((by_all, _REACH), (by_most, _REACH), (by_all, len(frames))):
        for start, frame in enumerate(frames[:reach]):
            if shared[start] and not in_runtime(frame):
                return frames[start : [*shared, False].index(False, start)]
    return frames
