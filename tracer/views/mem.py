"""The result of `leaktop mem` for one process as text, and for any number as JSON."""

from __future__ import annotations

from tracer.footprint import Breakdown, Footprint, MemoryReport
from tracer.text import format_bytes, format_duration, printable
from tracer.views.document import SCHEMA, Json, blind_spots_document
from tracer.views.figures import format_change, format_rate, plural
from tracer.views.layout import COMMAND_WIDTH, in_job, paragraphs, shortened, wrapped
from tracer.views.names import module_name

_FILES_LISTED = 5
_FILE_WIDTH = 48  # what a line of 80 columns has left
# The explanation mentions a thing only if it is large in itself, and also beside the rest.
_SECOND_PART_SHARE = 1 / 3  # of the largest
_WORTH_A_TRIM, _TRIM_SHARE = 1 << 20, 0.05
_NOTABLE_SWAP, _SWAP_SHARE = 16 << 20, 0.1
_NOTABLE_VIRTUAL, _VIRTUAL_TIMES = 256 << 20, 4


def _breakdown_document(parts: Breakdown) -> Json:
    document: Json = {f"{name}_bytes": size for name, size in parts._asdict().items() if name != "files"}
    return document | {"files_bytes": parts.file_bytes}


def _process_document(process: Footprint) -> Json:
    document = process._asdict()
    parts, trend = document.pop("breakdown"), document.pop("trend")
    document["job"] = process.job and process.job._asdict()
    if trend:
        document |= {
            "bytes_per_second": round(trend.bytes_per_second, 3),
            "change_bytes": trend.change_bytes,
            "verdict": trend.verdict,
        }
    if parts:
        document["breakdown"] = _breakdown_document(parts)
        document["files"] = [{"path": path, "resident_bytes": size} for path, size in parts.files]
        document["meaning"] = " ".join(_meaning(process, parts))
    return document


def memory_document(report: MemoryReport) -> Json:
    return {
        "schema": SCHEMA,
        "seconds": report.seconds and round(report.seconds, 3),
        "ended": report.ended,
        **blind_spots_document(report.blind_spots),
        "processes": list(map(_process_document, report.processes)),
    }


def _totals(process: Footprint) -> list[str]:
    rows = (
        ("virtual", process.virtual_bytes, "address space, most of which may never be used"),
        ("resident", process.resident_bytes, "in RAM now"),
        ("private", process.private_bytes, "resident, and shared with no other process"),
        ("swap", process.swap_bytes, "its own too, but not resident"),
    )
    return [f"{name:<9}{'?' if size is None else format_bytes(size):>8}  {what}" for name, size, what in rows]


def _table(process: Footprint, parts: Breakdown) -> list[str]:
    walked = process.heap_in_use_bytes is not None
    heap = [
        (parts.heap_in_use, "heap in use"),
        (parts.heap_free, "heap free, but still resident"),
        (parts.heap_overhead, "allocator overhead"),
    ]
    rows = [
        *heap * walked,
        *[(parts.python_arenas, "Python's object arenas")] * bool(parts.python_arenas),
        (parts.anonymous, "other anonymous mappings" if walked else "heap and other anonymous mappings"),
        (parts.stacks, "stacks"),
        (parts.shared, "shared memory"),
        *[(parts.gate, "leaktop's gate")] * bool(parts.gate),
        (parts.file_bytes, "files"),
    ]
    lines = [f"{'RESIDENT':>8} {'SHARE':>6}"]
    lines += [f"{format_bytes(size):>8} {size / (parts.total or 1):>6.0%}  {name}" for size, name in rows]
    files = [(size, shortened(module_name(path), _FILE_WIDTH)) for path, size in parts.files[:_FILES_LISTED]]
    if rest := parts.files[_FILES_LISTED:]:
        files.append((sum(size for _, size in rest), plural(len(rest), "other")))
    return lines + [f"{'':17}{format_bytes(size):>8}  {name}" for size, name in files]


def _parts_in_words(process: Footprint, parts: Breakdown) -> list[tuple[int, str]]:
    """Each part's size, and a sentence with a place for it."""
    trace, in_use = f"`leaktop top {process.pid}`", process.heap_in_use_bytes
    return [
        (parts.file_bytes, "{} is mapped files, such as its code, which the kernel can mostly take back."),
        (
            parts.heap_free,
            f"The heap has {format_bytes(parts.heap_in_use)} in use; another {{}} has been freed, and malloc "
            "keeps it for reuse. That part is used again before the process grows.",
        ),
        (
            parts.heap_in_use + parts.heap_overhead,
            f"{{}} holds heap blocks that have not been freed: `leaktop scan {process.pid}` tells whether "
            f"they are lost, and {trace} which stacks add to them.",
        ),
        (
            parts.python_arenas,
            "{} is in Python's object arenas, which malloc never sees. If it grows, `leaktop top` "
            "finds who holds the objects, and the line that makes them.",
        ),
        (
            parts.anonymous,
            f"{{}} is the heap and other anonymous memory. If it grows, {trace} shows from where."
            if in_use is None
            else "{} is anonymous memory outside malloc's heap: the program's own mappings, its static "
            f"data, or another allocator's. If it grows, {trace} shows which stacks map it.",
        ),
        (parts.stacks, "{} is stacks: many threads, deep recursion, or threads that were never joined."),
        (parts.shared, "{} is shared memory, which counts again in every process that maps it."),
    ]


def _meaning(process: Footprint, parts: Breakdown) -> list[str]:
    first, second, *_ = sorted(_parts_in_words(process, parts), key=lambda part: -part[0])
    # Files are often the largest part, and hardly ever the answer.
    both = first[0] == parts.file_bytes or second[0] > first[0] * _SECOND_PART_SHARE
    sentences = [f"{format_bytes(parts.total)} is resident."]
    sentences += [words.format(format_bytes(size)) for size, words in [first, *[second] * both]]
    if (trimmable := process.trimmable_bytes or 0) > max(_WORTH_A_TRIM, parts.total * _TRIM_SHARE):
        sentences.append(
            f"`leaktop trim {process.pid}` would return about {format_bytes(trimmable)} to the system."
        )
    present = process.resident_bytes + process.swap_bytes
    if process.virtual_bytes > _VIRTUAL_TIMES * present + _NOTABLE_VIRTUAL:
        unused = format_bytes(process.virtual_bytes - present)
        sentences.append(
            f"The virtual size misleads: {unused} of it is only address space, and takes no RAM."
        )
    if process.swap_bytes > max(_NOTABLE_SWAP, present * _SWAP_SHARE):
        swapped = format_bytes(process.swap_bytes)
        sentences.append(f"Another {swapped} is in swap, where leaked memory tends to end up.")
    return sentences


def _trend(process: Footprint) -> str:
    if not (trend := process.trend):
        return "One reading cannot show growth: add --duration 1m."
    span, change = format_duration(trend.seconds), format_change(trend.change_bytes)
    if process.growing:
        how = "It was growing until it exited" if process.exited else "It is growing"
        return f"{how}: {format_rate(trend.bytes_per_second)}, {change} in {span}."
    if trend.verdict == "steady":
        return f"Its own memory did not keep growing: {change} in {span}."
    return f"It changed by {change} in {span}. Watch for longer to tell whether it keeps growing."


def closing(report: MemoryReport) -> list[str]:
    notes = [f"Ended early: {report.ended}."] if report.ended else []
    notes += [f"Blind spot: {printable(spot.text)}" for spot in report.blind_spots]
    return [line for note in notes for line in wrapped(note)]


def render_process(report: MemoryReport) -> str:
    process = report.processes[0]
    parts = process.breakdown
    return paragraphs(
        [f"{shortened(process.command, COMMAND_WIDTH)} (pid {process.pid}{in_job(process.job)})"],
        _totals(process),
        _table(process, parts) if parts else [],
        wrapped(" ".join([*(_meaning(process, parts) if parts else ()), _trend(process)])),
        closing(report),
    )
