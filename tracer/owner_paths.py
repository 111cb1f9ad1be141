"""The two ways to write an owner's path.

A step through Python's objects is kept with a dot before it, as in ("app", ".tracker", ".seen", ".[]").
People read such steps as Python writes them, and scripts get each by its bare name.
"""

from __future__ import annotations

from tracer.model import OwnerPath

PYTHON_ELEMENT = ".[]"


def as_written(path: OwnerPath) -> list[str]:
    """With each run of Python's steps as one, such as `app.tracker.seen[]`."""
    steps: list[str] = []
    for step in path:
        text = step.removeprefix(".") if step == PYTHON_ELEMENT else step
        if steps and step.startswith("."):
            steps[-1] += text
        else:
            steps.append(text)
    return steps


def bare_steps(path: OwnerPath) -> list[str]:
    return [step.removeprefix(".") for step in path]
