"""What `watch` prints at its end, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tracer.errors import LeaktopError
from tracer.growth import VERDICTS
from tracer.model import Target
from tracer.text import printable
from tracer.views.document import SCHEMA, Json, document, target_document
from tracer.views.figures import count_processes, plural
from tracer.watching.case import Case, headline_of
from tracer.watching.census import Census
from tracer.watching.folder import SUMMARY, Folder


def render_outcome(census: Census, cases: Sequence[Case], folder: Folder) -> str:
    counts = Counter(member.verdict for member in census.members.values())
    verdicts = ", ".join(f"{counts[each]:,} {each}" for each in VERDICTS if counts[each])
    lines = [
        f"{plural(len(cases), 'investigation')}. At the end, {count_processes(len(census.members))} "
        f"under watch{': ' if verdicts else ''}{verdicts}."
    ]
    for case in cases:
        lines += [
            f"{case.command} (pid {case.pid}): {headline_of(case)}",
            f"  {folder.file(case.name, SUMMARY)}",
        ]
    return "\n".join(map(printable, lines))


def _investigation(case: Case, folder: Folder) -> Json:
    """The findings are those of the recording, which has every frame."""
    from tracer.store.recording import open_recording

    path, failure = case.recording and folder.file(case.recording), case.failure
    whole: Json = {"findings": [], "blind_spots": [], "blind_spot_codes": []}
    if path:
        try:
            whole = document(open_recording(path).latest()._replace(sites=()))
        except LeaktopError as error:
            path, failure = None, failure or str(error)
    return {
        "target": target_document(case.result.target if case.result else Target(case.pid, case.command)),
        "reason": case.reason,
        "recording": str(path) if path else None,
        "summary": str(folder.file(case.name, SUMMARY)),
        "failure": failure,
        **{key: whole[key] for key in ("blind_spots", "blind_spot_codes", "findings")},
    }


def outcome_document(census: Census, cases: Sequence[Case], folder: Folder) -> Json:
    processes = [
        {
            "target": target_document(Target(each.identity.pid, each.command, job=each.job)),
            "verdict": each.verdict,
            "resident_bytes": each.counters.resident_bytes if each.counters else None,
            "bytes_per_second": each.growth.own_rate,
        }
        for each in census.members.values()
    ]
    investigations = [_investigation(case, folder) for case in cases]
    return {"schema": SCHEMA, "processes": processes, "investigations": investigations}
