"""Makes findings of sites, names them and ranks them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from tracer.analysis.account import largest_first
from tracer.analysis.families import place
from tracer.analysis.grouping import REACH, Survey, function_of, label_stacks, some_of, survey
from tracer.analysis.objects import MAY_BE_A_BYSTANDER, is_reused, without_bystanders
from tracer.model import LEAKING, Finding, Frame, Growth, Share, Site, Snapshot, Stack
from tracer.symbols.runtimes import in_runtime

DESCRIPTOR_BYTES = 4096  # what one counts for in the ranking: there are few to run out of
MINOR_SHARE = 0.1  # of a whole: a smaller part does not speak for it
_SURVEY_DRIFT = 1.25  # the program's stacks are surveyed again when their number has changed by this factor


class Grouper:
    """Sorts sites into bugs by their code. That is dear, and from one tick to the next little changes."""

    def __init__(self) -> None:
        self._survey, self._surveyed = survey(()), 0  # and of how many stacks
        self._recent: list[tuple[dict[int, Stack], dict[int, int]]] = []  # stacks and labels, by site id

    def by_code(self, sites: Sequence[Site], context: Sequence[Stack]) -> list[list[Site]]:
        """`context` is all the stacks that the program runs."""
        stacks = {site.id: site.stack for site in sites}
        labels = next((labels for known, labels in self._recent if known == stacks), None)
        if labels is None:
            is_renamed = any(
                known.get(number, stack) != stack
                for known, _ in self._recent[:1]
                for number, stack in stacks.items()
            )
            if is_renamed or not 1 / _SURVEY_DRIFT <= self._surveyed / len(context) <= _SURVEY_DRIFT:
                self._survey, self._surveyed = survey(context), len(context)
            labels = _labels(sites, self._survey)
            self._recent = [(stacks, labels), *self._recent[:1]]  # the lost ones, and the growing ones
        return _parts(sites, labels)


def by_code(sites: Sequence[Site], context: Sequence[Stack]) -> list[list[Site]]:
    return _parts(sites, _labels(sites, survey(context))) if sites else []


def _labels(sites: Sequence[Site], program: Survey) -> dict[int, int]:
    return dict(zip((site.id for site in sites), label_stacks([site.stack for site in sites], program)))


def _parts(sites: Sequence[Site], labels: dict[int, int]) -> list[list[Site]]:
    parts: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        parts[labels[site.id], site.pid].append(site)
    return list(parts.values())


def group(sites: Iterable[Site], context: Sequence[Stack] = ()) -> list[Finding]:
    """Findings of sites that have their verdicts, by their code alone. `context` is the program's stacks."""
    every = list(sites)
    stacks = context or [site.stack for site in every]
    alike = ([site for site in every if site.verdict == verdict] for verdict in LEAKING)
    return sorted((finding_of(part) for some in alike for part in by_code(some, stacks)), key=suspicion)


def suspicion(item: Site | Finding) -> tuple[int, float, int]:
    """A sort key: the fastest first. A proven leak goes before what only grows, unless it is minor."""
    if item.verdict not in LEAKING:
        return 1, 0, -item.live_bytes
    return 0, -_pace(item) / (MINOR_SHARE if item.verdict == "lost" else 1), -item.live_bytes


def _pace(item: Site | Finding) -> float:
    kind = item.kind if isinstance(item, Finding) else item.stack.kind
    return item.blocks_per_second * DESCRIPTOR_BYTES if kind == "fd" else item.bytes_per_second


def samples_of(site: Site) -> float:
    """How many samples its total is as good as."""
    if site.stack.kind == "fd" or not site.live_bytes or not site.live_blocks:
        return site.live_blocks
    return site.live_bytes**2 / (site.bytes_error**2 + site.live_bytes**2 / site.live_blocks)


def finding_of(sites: Iterable[Site]) -> Finding:
    every = sorted(sites, key=suspicion)
    believed = {site.id for site in without_bystanders(every)}
    ranked = tuple(sorted(every, key=lambda site: site.id not in believed))
    types = (site.reachability.type for site in ranked if site.reachability)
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
        type=next(filter(None, types), None),
        evidence=ranked[0].evidence,
        note=MAY_BE_A_BYSTANDER if all(map(is_reused, ranked)) else None,
    )


def with_their_descriptors(findings: Sequence[Finding]) -> list[Finding]:
    """A call such as opendir leaks a block and a descriptor at once. That is one finding: the block's."""
    joined = [finding for finding in findings if finding.kind != "fd"]
    of_descriptors = [finding for finding in findings if finding.kind == "fd"]
    calls = (
        {_call(site): index for index, each in enumerate(joined) for site in each.sites}
        if of_descriptors
        else {}
    )
    for finding in of_descriptors:
        index = calls.get(_call(finding.sites[0])) if finding.frames else None
        if index is None:
            joined.append(finding)
        else:
            joined[index] = joined[index]._replace(sites=joined[index].sites + finding.sites)
    return joined


def _call(site: Site) -> Hashable:
    """Where the program's own code called into the runtime."""
    frames, lead = site.stack.frames, site.stack.lead
    return place(frames[lead]) if lead < len(frames) else None


class Names:
    """Lets a finding keep its name as it gains and loses sites, for as long as that name is true of it."""

    def __init__(self) -> None:
        # The frame that names a finding and the ids of its sites, by the id of the leading one at the time.
        self._given: dict[int, tuple[Frame, set[int]]] = {}

    def keep(self, findings: Sequence[Finding]) -> list[Finding]:
        return [self._named(finding) if finding.frames else finding for finding in findings]

    def _named(self, finding: Finding) -> Finding:
        ids = {site.id for site in finding.sites}
        if namer := next((site for site in finding.sites if site.id in self._given), None):
            name, named_ids = self._given[namer.id]
            # A finding that has lost most of those sites is another, and their name is too wide for it.
            if 2 * len(named_ids & ids) > len(named_ids) and (frames := _frames_from(name, namer, finding)):
                return finding._replace(frames=frames)
        self._given[(namer or finding.sites[0]).id] = finding.frames[0], ids
        return finding


def _frames_from(name: Frame, namer: Site, finding: Finding) -> tuple[Frame, ...]:
    """The frames that lead with that name. None if most of the finding no longer passes through it."""
    if function_of(finding.frames[0]) == function_of(name):
        return finding.frames
    stack = namer.stack.frames
    start = next(
        (index for index, frame in enumerate(stack) if function_of(frame) == function_of(name)), None
    )
    if start is None:  # it had no name yet
        return ()
    through = [site for site in finding.sites if function_of(name) in map(function_of, site.stack.frames)]
    if sum(map(_pace, through)) < (1 - MINOR_SHARE) * sum(map(_pace, finding.sites)):
        return ()
    counts = Counter(function for site in through for function in set(map(function_of, site.stack.frames)))
    shared = [counts[function_of(frame)] == len(through) for frame in stack]
    return stack[start : [*shared, False].index(False, start)]


def rates_by_module(sites: Iterable[Site]) -> tuple[tuple[str, float], ...]:
    """Bytes a second of what keeps rising, by the module or the Python file of each site's own function."""
    rates: dict[str, float] = defaultdict(float)
    for site in sites:
        if site.verdict in LEAKING and site.bytes_per_second:
            own = site.stack.frames[site.stack.lead :]
            rates[(own[0].module or own[0].file if own else None) or "[unknown]"] += site.bytes_per_second
    return tuple(sorted(rates.items(), key=lambda item: -item[1]))


def with_sites(snapshot: Snapshot, sites: Sequence[Site], keep_siteless: bool = True) -> Snapshot:
    """The snapshot with only these of its sites, which may have been named anew."""
    by_id = {site.id: site for site in sites}
    findings, growth = without(
        snapshot.findings, snapshot.growth, lambda site: site.id in by_id, keep_siteless
    )
    for index, finding in enumerate(findings):
        if (members := tuple(by_id[site.id] for site in finding.sites)) != finding.sites:
            findings[index] = finding._replace(sites=members, frames=_shared_frames(members))
    growth = growth and growth._replace(by_module=rates_by_module(sites))
    return snapshot._replace(sites=sites, findings=findings, growth=growth)


def without(
    findings: Sequence[Finding], growth: Growth | None, keep: Callable[[Site], bool], keep_siteless: bool
) -> tuple[list[Finding], Growth | None]:
    """The findings with only the sites to keep. What that hides gets its own row in the account."""
    kept = []
    for finding in findings:
        members = tuple(filter(keep, finding.sites))
        if members == finding.sites and (members or keep_siteless):
            kept.append(finding)
        elif members:
            part = finding_of(members)
            kept.append(
                part._replace(owner=finding.owner, sizes=finding.sizes, note=finding.note, pid=finding.pid)
            )
    if growth:
        rows = {share.what: share.bytes_per_second for share in growth.account}
        if "findings" in rows:
            shown = sum(finding.bytes_per_second for finding in kept if not finding.is_unexplained)
            hidden = (
                sum(finding.bytes_per_second for finding in findings if not finding.is_unexplained) - shown
            )
            rows["findings"], rows["hidden"] = rows["findings"] - hidden, rows.get("hidden", 0) + hidden
        modules = rates_by_module(site for finding in kept for site in finding.sites)
        growth = growth._replace(
            account=largest_first([Share(*row) for row in rows.items()]), by_module=modules
        )
    return sorted(kept, key=suspicion), growth


def combined_error(sites: Iterable[Site]) -> float:
    """One call leaks at several places at once, but reaches each place by only one of its routes."""
    variances: dict[Hashable, float] = defaultdict(float)
    for site in sites:
        variances[_call(site)] += site.rate_error**2
    return sum(map(math.sqrt, variances.values()))


def _whole_function(frame: Frame) -> Hashable:
    """Two lines of one Python function are two bugs, but one bug that runs through both has its name."""
    return (frame.file, frame.function) if frame.language == "python" else function_of(frame)


def _shared_frames(sites: Sequence[Site]) -> tuple[Frame, ...]:
    """The first stack's innermost run of frames that the others share, led by the program's own."""
    sites = without_bystanders(sites)
    frames = sites[0].stack.frames[sites[0].stack.lead :]
    some = [(set(map(_whole_function, site.stack.frames)), _pace(site)) for site in some_of(sites)]
    whole = sum(rate for _, rate in some)
    apart = [
        [rate for functions, rate in some if _whole_function(frame) not in functions] for frame in frames
    ]
    by_all = [not rates for rates in apart]
    by_most = [sum(rates) <= MINOR_SHARE * whole for rates in apart]
    # Stacks that were joined through others may all meet only in the event loop. Then most must do.
    for shared, reach in ((by_all, REACH), (by_most, REACH), (by_all, len(frames))):
        for start, frame in enumerate(frames[:reach]):
            # A script's top level is shared by everything, and names nothing.
            if shared[start] and not in_runtime(frame) and frame.function != "<module>":
                return frames[start : [*shared, False].index(False, start)]
    return frames
