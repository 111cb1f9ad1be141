"""speedscope's own file format, with a profile for each measure."""

from __future__ import annotations

import json
from typing import Any

from tracer import __version__
from tracer.model import Frame, Snapshot
from tracer.text import printable
from tracer.views.exports.common import descriptors, hourly_growth, whole_stack
from tracer.views.names import frame_name


def render(snapshot: Snapshot) -> bytes:
    frames: dict[tuple[str, str | None], int] = {}

    def index(frame: Frame) -> int:
        return frames.setdefault((frame_name(frame), frame.file or frame.module), len(frames))

    sites, growth = snapshot.sites, hourly_growth(snapshot)
    stacks = [[index(frame) for frame in reversed(whole_stack(site.stack))] for site in sites]
    live, *others = (
        _profile("live bytes", "bytes", stacks, [site.live_bytes for site in sites]),
        _profile("growth an hour", "bytes", stacks, [growth.get(site.id, 0) for site in sites]),
        _profile("open descriptors", "none", stacks, [descriptors(site) for site in sites]),
    )
    file = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"leaktop@{__version__}",
        "name": printable(snapshot.target.command),
        "activeProfileIndex": 0,
        "shared": {"frames": [{"name": name, **({"file": path} if path else {})} for name, path in frames]},
        "profiles": [live, *(profile for profile in others if profile["samples"])],
    }
    return f"{json.dumps(file, separators=(',', ':'))}\n".encode()


def _profile(name: str, unit: str, stacks: list[list[int]], weights: list[int]) -> dict[str, Any]:
    positive = [weight for weight in weights if weight > 0]
    return {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": sum(positive),
        "samples": [stack for stack, weight in zip(stacks, weights) if weight > 0],
        "weights": positive,
    }
