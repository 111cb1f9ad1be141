"""The --module and --suppressions of a run. Whoever is mailed a report must learn what it leaves out."""

from __future__ import annotations

from tracer.model import Filters
from tracer.text import printable


def describe_filters(filters: Filters | None) -> list[str]:
    """One line, or none."""
    modules, files = filters or Filters()
    options = [*(f"--module {text}" for text in modules), *(f"--suppressions {name}" for name in files)]
    return [printable(f"filtered by {' '.join(options)}")] if options else []


def filters_document(filters: Filters | None) -> dict[str, list[str]] | None:
    return None if filters is None else {name: list(values) for name, values in filters._asdict().items()}
