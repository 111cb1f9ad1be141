"""The one table from a --format name to what renders it."""

from __future__ import annotations

import importlib
import time

from tracer.model import Source

_EXPORTS = ("valgrind", "memleak", "folded", "speedscope", "pprof", "classad", "prometheus")
FORMATS = ("text", "json", "html", *_EXPORTS)
BINARY = ("pprof",)  # not for a terminal
WITHOUT_BLIND_SPOTS = ("memleak", "folded", "speedscope", "classad", "prometheus")  # no room for sentences
FOR_COLLECTORS = ("classad", "prometheus")  # They hold nothing private, and other users must read them.
_EXTENSIONS = {  # beside the format's own name
    "text": (".txt",),
    "html": (".htm",),
    "speedscope": (".json",),
    "pprof": (".pb", ".pb.gz", ".pprof.gz", ".prof"),
    "classad": (".ad",),
    "prometheus": (".prom",),
}


def is_named_like(name: str, file_name: str) -> bool:
    """Whether the file's extension promises that format."""
    return file_name.lower().endswith((f".{name}", *_EXTENSIONS.get(name, ())))


def new_recording_name(pid: int) -> str:
    """For a run that is saved without -o."""
    return f"leaktop-{pid}-{time.strftime('%Y%m%d-%H%M%S')}.leaktop"


def render(name: str, source: Source) -> bytes:
    """Each renderer is imported only when it is used."""
    if name == "text":
        from tracer.views.text import render_report

        return f"{render_report(source.latest())}\n".encode()
    if name == "json":
        from tracer.views.document import document, render_json

        return render_json(document(source.latest())).encode()
    if name == "html":
        from tracer.views.html import render_html

        return render_html(source).encode()
    from tracer.views.stand_ins import with_stand_ins

    snapshot = source.latest() if name in FOR_COLLECTORS else with_stand_ins(source.latest())
    exported: bytes = importlib.import_module(f"tracer.views.exports.{name}").render(snapshot)
    return exported
