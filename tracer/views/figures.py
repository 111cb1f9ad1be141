"""Words the figures of a site or a finding, the same way in every view."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Union

from tracer.growth import VERDICTS
from tracer.model import LEAKING, Cost, Finding, Growth, Kind, Memory, Site, Verdict
from tracer.text import format_bytes, printable

Holder = Union[Site, Finding]
HOUR = 3600
_UNITS: dict[Kind, str] = {
    "heap": "block",
    "file": "FILE",
    "object": "object",
    "fd": "descriptor",
    "mmap": "mapping",
}
_QUIET_CORES = 0.1  # a share of less CPU time than this is mostly noise
_EVIDENT_ERRORS = 2  # noise takes a rate further from zero than so many errors about once in twenty


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(set(verdicts), key=VERDICTS.index)


def plural(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def count_processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count:,} processes"


def format_count(count: float) -> str:
    """At most six characters. A unit takes over where rounding would give the smaller one another digit."""
    for suffix, size in (("G", 1e9), ("M", 1e6)):
        if abs(count) >= 0.9995 * size:
            return f"{count / size:.1f}{suffix}"
    return f"{count / 1e3:.0f}k" if abs(count) >= 99_999.5 else f"{count:,.0f}"


def format_change(count: float) -> str:
    return "0 B" if abs(count) < 0.5 else ("+" if count > 0 else "") + format_bytes(count)


def format_rate(bytes_per_second: float) -> str:
    return format_change(bytes_per_second * HOUR) + "/h" if math.isfinite(bytes_per_second) else "?"


def kind_of(holder: Holder) -> Kind:
    return holder.stack.kind if isinstance(holder, Site) else holder.kind


def is_unexplained(holder: Holder) -> bool:
    """Such growth is counted in pages, so it has no blocks, and no kind worth naming."""
    return isinstance(holder, Finding) and holder.is_unexplained


def sites_of(holder: Holder) -> tuple[Site, ...]:
    return (holder,) if isinstance(holder, Site) else holder.sites


def bytes_error_of(holder: Holder) -> float | None:
    """None where every call was recorded."""
    sites = sites_of(holder)
    return None if all(site.exact for site in sites) else math.hypot(*(site.bytes_error for site in sites))


def relative_error(error: float, value: float) -> str:
    """Never 0%, which would pass for exact."""
    return f"{min(999, max(1, 100 * error / abs(value))):.0f}%" if value and math.isfinite(error) else "?"


def typeset(words: str) -> str:
    """For the views that are not held to ASCII."""
    return words.replace("+/-", "±")


def format_descriptor_rate(per_second: float) -> str:
    hourly = per_second * HOUR
    return f"{'+' if hourly >= 0.5 else ''}{format_count(hourly if abs(hourly) >= 0.5 else 0)} fd/h"


def has_no_rate(holder: Holder) -> bool:
    """A check proves a loss at one moment, its process's exit."""
    return holder.verdict == "lost" and not (holder.bytes_per_second or holder.blocks_per_second)


def lost_bytes_of(holder: Holder) -> int:
    scans = (site.reachability for site in sites_of(holder) if site.reachability)
    return sum(scan.direct_bytes + scan.indirect_bytes for scan in scans)


def growth_of(holder: Holder) -> str:
    if has_no_rate(holder) and (lost := lost_bytes_of(holder)):
        return format_bytes(lost)
    if kind_of(holder) == "fd":
        return format_descriptor_rate(holder.blocks_per_second)
    return format_rate(holder.bytes_per_second)


def _rate_of(holder: Holder) -> float:
    return holder.blocks_per_second if kind_of(holder) == "fd" else holder.bytes_per_second


def is_evident(verdict: Verdict, rate: float, error: float) -> bool:
    """Whether a table shows this rate. It has no room for the error, and noise would outshout a real leak."""
    return verdict in LEAKING or abs(rate) > _EVIDENT_ERRORS * error


def growth_in_table(holder: Holder) -> str:
    return growth_of(holder) if is_evident(holder.verdict, _rate_of(holder), holder.rate_error) else "-"


def with_error(words: str, value: float, error: float) -> str:
    return f"{words} (+/-{relative_error(error, value)})" if value and error else words


def growth_with_error(holder: Holder) -> str:
    return with_error(growth_of(holder), _rate_of(holder), holder.rate_error)


def held_by(holder: Holder) -> str:
    """Such as `14.2 kB in 30 FILEs`."""
    kind, error = kind_of(holder), bytes_error_of(holder)
    blocks = plural(holder.live_blocks, _UNITS[kind])
    if kind == "fd":
        return blocks
    if is_unexplained(holder):
        return format_bytes(holder.live_bytes)
    if error is None:
        return f"{format_bytes(holder.live_bytes)} in {blocks}"
    spread = f" (+/-{relative_error(error, holder.live_bytes)})" if holder.live_bytes else ""
    return f"about {format_bytes(holder.live_bytes)}{spread} in {blocks}"


def describe_memory(memory: Memory) -> str:
    parts = [
        f"resident {format_bytes(memory.resident_bytes)}",
        f"virtual {format_bytes(memory.virtual_bytes)}",
    ]
    if memory.swap_bytes:
        parts.append(f"swap {format_bytes(memory.swap_bytes)}")
    if memory.descriptors is not None:
        limit = f" of {memory.descriptor_limit:,}" if memory.descriptor_limit else ""
        parts.append(f"descriptors {memory.descriptors:,}{limit}")
    return ", ".join(parts)


def cost_percent(cost: Cost) -> float | None:
    """As a share of the target's own CPU time; None if it is too quiet for that to mean much."""
    return 100 * cost.added / cost.target if cost.target >= _QUIET_CORES else None


def describe_cost(cost: Cost) -> str:
    budget = "no budget" if cost.budget_percent is None else f"budget {cost.budget_percent:g}%"
    if cost.percent_to_see_all:
        budget += f"; saw {cost.seen_share:.0%} of the time"
    label = "cost lately" if cost.percent_to_see_all else "cost"  # it was higher while the gate was in
    if (share := cost_percent(cost)) is None:
        # If much is added, the target is not quiet: the probes leave it little time of its own.
        quiet = "quiet target; " * (cost.added < _QUIET_CORES)
        return f"{label} {100 * cost.added:.2f}% of a core ({quiet}{budget})"
    return f"{label} {share:.1f}% of its CPU time ({budget})"


def describe_growth(growth: Growth) -> str:
    parts = [f"the sites {format_change(growth.explained_bytes)}"]
    parts += [f"{printable(name)} {format_change(count)}" for name, count in growth.rest if count]
    return f"resident {format_change(growth.resident_bytes)} since the attach: {', '.join(parts)}"
