"""The result of `leaktop mem --tree`, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tracer.footprint import Footprint, MemoryReport
from tracer.text import format_bytes, format_duration, printable
from tracer.views.choice import Choice, Menu
from tracer.views.figures import count_processes, format_change, format_rate, plural
from tracer.views.layout import paragraphs, short_command, shortened, with_job, wrapped
from tracer.views.mem import closing

_MOST_NAMED, _MOST_COUNTED = 4, 8  # in one sentence: processes with their change, and names with their count
_NAME_WIDTH, _COMMAND_WIDTH = 30, 44


def _rate(process: Footprint) -> float:
    return process.trend.bytes_per_second if process.trend else 0


def _named(process: Footprint) -> str:
    return f"{shortened(process.name, _NAME_WIDTH)} (pid {process.pid})"


def _counted(processes: Sequence[Footprint]) -> str:
    names = Counter(process.name for process in processes)
    commonest = names.most_common(_MOST_COUNTED)
    listed = [printable(name) + (f" x {count:,}" if count > 1 else "") for name, count in commonest]
    return ", ".join(listed) + (" and others" if len(names) > len(listed) else "")


def _ancestors(process: Footprint, report: MemoryReport) -> list[Footprint]:
    """Its parent first."""
    by_pid, line = {each.pid: each for each in report.processes}, []
    while parent := by_pid.pop(process.parent, None):
        line.append(process := parent)
    return line


def _with_verdict(report: MemoryReport, verdict: str) -> list[Footprint]:
    return [each for each in report.processes if each.trend and each.trend.verdict == verdict]


def _headline(report: MemoryReport) -> str:
    if not report.processes:
        return "No process is left."
    first = report.processes[0]
    growing = [each for each in report.processes if each.growing and each.exited == first.exited]
    if not first.trend:
        known = all(each.private_bytes is not None for each in report.processes)
        largest = f"{_named(first)} has the most private memory. " * known
        return f"{largest}To see which one grows, add --duration 1m."
    if growing:
        verb = "grew until it exited" if first.exited else "is growing"
        sentence = f"{_named(first)} {verb}: {format_rate(_rate(first))}"
        if others := growing[1:]:
            rate = format_rate(sum(map(_rate, others)))
            sentence += f"; {plural(len(others), 'other')} too, by {rate}{' together' * (len(others) > 1)}"
        return f"{sentence}." + (f" Pid {first.pid} is in {printable(str(first.job))}." if first.job else "")
    if undecided := _with_verdict(report, "undecided"):
        return f"No process is seen to keep growing, but it is too early to clear {len(undecided):,} of them."
    return f"No process kept growing in {format_duration(report.seconds or 0)}."


def _changes(processes: Sequence[Footprint]) -> str:
    changes = [(each.trend.change_bytes, _named(each)) for each in processes if each.trend]
    listed = [f"{name} {format_change(size)}" for size, name in sorted(changes, reverse=True)[:_MOST_NAMED]]
    return ", ".join(listed) + (f" and {len(changes) - len(listed):,} more" if changes[_MOST_NAMED:] else "")


def _verdicts(report: MemoryReport) -> list[str]:
    sentences = []
    steady, undecided = _with_verdict(report, "steady"), _with_verdict(report, "undecided")
    if report.processes and (culprit := report.processes[0]).growing:
        if not culprit.exited:
            sentences.append(f"To see where: sudo leaktop top {culprit.pid}")
            if exited := [each for each in report.processes if each.growing and each.exited]:
                sentences.append(f"Grew until they exited: {_changes(exited)}.")
        cleared = {each.pid for each in steady}
        if above := [each for each in _ancestors(culprit, report) if each.pid in cleared]:
            sentences.append(f"Cleared, above it: {_counted(above)}.")
            steady = [each for each in steady if each not in above]
        if steady:
            sentences.append(f"{'Also cleared' if above else 'Cleared'}: {_counted(steady)}.")
    elif steady and undecided:
        sentences.append(f"Cleared: {_counted(steady)}.")
    if undecided:
        sentences.append(f"Rose only at times, or not watched for long enough: {_changes(undecided)}.")
    if report.seconds and _with_verdict(report, "steady"):
        sentences.append(
            f"Growth of less than {format_bytes(report.smallest_growth)} in these "
            f"{format_duration(report.seconds)} may not show."
        )
    return sentences


def _private(processes: Sequence[Footprint]) -> str:
    known = [each.private_bytes for each in processes if each.private_bytes is not None]
    return f"{'at least ' * (len(known) < len(processes))}{format_bytes(sum(known))} private"


def _total(report: MemoryReport) -> str:
    running = [process for process in report.processes if not process.exited]
    total = f"{count_processes(len(running))}: {_private(running)}"
    shares = [each.proportional_bytes for each in running if each.proportional_bytes is not None]
    if len(shares) == len(running):
        total += f", {format_bytes(sum(shares))} with their part of shared pages"
    return total


def _note(process: Footprint) -> str:
    return "exited" if process.exited else process.trend.verdict if process.trend else ""


def _table(report: MemoryReport, rows: int) -> list[str]:
    watched = report.seconds is not None
    layout = "{0:>7} {1:>7} {2:>8} {3:>8} " + ("{4:>11} {5:<9} " if watched else "") + " {6}"
    lines = [layout.format("PID", "PARENT", "PRIVATE", "RESIDENT", "GROWTH", "VERDICT", "COMMAND")]
    for each in report.processes[:rows]:
        private = "?" if each.private_bytes is None else format_bytes(each.private_bytes)
        rate = format_rate(_rate(each)) if each.trend and each.trend.verdict != "steady" else "-"
        command = with_job(shortened(short_command(each.command), _COMMAND_WIDTH), each.job)
        resident = format_bytes(each.resident_bytes)
        lines.append(layout.format(each.pid, each.parent, private, resident, rate, _note(each), command))
    if rest := report.processes[rows:]:
        lines.append(f"and {len(rest):,} more with {_private(rest)}")
    return lines


def render_tree(report: MemoryReport, rows: int) -> str:
    sentences = [_headline(report), *_verdicts(report)]
    return paragraphs(
        [line for sentence in sentences for line in wrapped(sentence)],
        [*_table(report, rows), f"{_total(report)}."] if report.processes else [],
        closing(report),
    )


def tree_menu(report: MemoryReport) -> Menu:
    choices = [
        Choice(
            each.pid,
            each.command,
            each.private_bytes,
            _rate(each) if each.trend and each.trend.verdict != "steady" else None,
            _note(each),
            each.parent,
            each.start_ticks,
            each.job,
        )
        for each in report.processes
        if not each.exited
    ]
    headline = _headline(report) if report.seconds else "Watching for growth."
    return Menu(choices, [headline, _total(report), *(spot.text for spot in report.blind_spots)])
