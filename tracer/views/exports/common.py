"""What several formats share."""

from __future__ import annotations

from collections.abc import Sequence

from tracer import command_line
from tracer.model import Finding, Frame, OwnerPath, Site, Snapshot, Stack, Verdict
from tracer.standing import Standing
from tracer.text import printable
from tracer.views.conclusions import suspects
from tracer.views.figures import HOUR
from tracer.views.names import finding_name, frame_name, module_name, owner_steps

_LONGEST_LABEL = 200  # characters; a C++ name can have thousands, and a collector stores each label


def whole_stack(stack: Stack) -> tuple[Frame, ...]:
    """From the allocator outwards. A stack that was cut short must not pass for one with a root."""
    root = () if stack.complete else (Frame("[incomplete stack]", None, None),)
    return (Frame(stack.allocator, None, None), *stack.frames, *root)


def hourly_growth(snapshot: Snapshot) -> dict[int, int]:
    """Bytes an hour, by id, of the sites that belong to a finding that keeps rising."""
    rising = (site for finding in suspects(snapshot) for site in finding.sites if site.bytes_per_second > 0)
    return {site.id: round(site.bytes_per_second * HOUR) for site in rising}


def memory_blocks(site: Site) -> int:
    return 0 if site.stack.kind == "fd" else site.live_blocks


def descriptors(site: Site) -> int:
    return site.live_blocks if site.stack.kind == "fd" else 0


def descriptor_rate(found: Sequence[Finding]) -> float:
    return sum(finding.blocks_per_second for finding in found if finding.kind == "fd")


def overall_verdict(snapshot: Snapshot, found: Sequence[Finding]) -> Verdict:
    """One word for a process. It is steady only if something was seen to be, and no leak could hide."""
    if found:
        return found[0].verdict
    if any(spot.could_hide_leak for spot in snapshot.blind_spots):
        return "undecided"
    is_steady = snapshot.heap and snapshot.heap.verdict == "steady"
    return "steady" if is_steady or any(site.verdict == "steady" for site in snapshot.sites) else "undecided"


def is_attached(standing: Standing, is_running: bool) -> bool:
    return is_running and standing.state in ("tracing", "investigating")


def leak_rates(standing: Standing) -> dict[Verdict, float]:
    """Bytes a second of what is lost, and of what is growing. One that is not known is left out."""
    result = standing.result
    found = suspects(result) if result else []
    if not found and standing.verdict != "steady":
        return {}
    rates: dict[Verdict, float] = {"lost": 0.0} if result and result.scanned is not None else {}
    rates["growing"] = 0.0
    for finding in found:
        rates[finding.verdict] = rates.get(finding.verdict, 0.0) + finding.bytes_per_second
    return rates


def process_name(command: str) -> str:
    """Without its arguments, which may hold secrets and differ from host to host."""
    if command_line.shows_arguments():
        command = command_line.without_arguments(command)
    return printable(command.split(" ")[0].rpartition("/")[2])[:_LONGEST_LABEL]


def label_of(finding: Finding) -> tuple[str, str]:
    """Its function and module. One with no stack has its name in brackets, and no module."""
    if finding.sites or finding.frames:
        return function_and_module(finding.frames)
    return f"[{finding_name(finding)[:_LONGEST_LABEL]}]", ""


def owner_label(path: OwnerPath) -> str:
    """With every step, since two owners must not share a label."""
    return " -> ".join(owner_steps(path))[-_LONGEST_LABEL:]


def function_and_module(frames: Sequence[Frame]) -> tuple[str, str]:
    """Of the first frame, short enough for a label."""
    if not frames:
        return "[no stack]", ""
    module = frames[0].module or frames[0].file  # a Python function's is its file
    return frame_name(frames[0])[:_LONGEST_LABEL], module_name(module)[:_LONGEST_LABEL]


def as_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
