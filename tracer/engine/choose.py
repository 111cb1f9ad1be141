"""Starts the engine that was asked for or, under `auto`, the best that works."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Literal

from tracer.engine.base import Engine, EngineStopped, Subject
from tracer.engine.budget import DEFAULT_PERCENT
from tracer.engine.gate.engine import GateEngine
from tracer.engine.uprobes.engine import UprobeEngine
from tracer.errors import EngineUnavailable
from tracer.target.loader import require_x86_64

_log = logging.getLogger(__name__)

EngineChoice = Literal["auto", "gate", "uprobe"]
_TRIAL_SECONDS = 0.3


def _started(engine: Engine, trial_seconds: float = 0) -> Engine:
    try:
        _log.info("starting the %s engine", engine.name)
        engine.start()
        if trial_seconds:
            time.sleep(trial_seconds)
            engine.steer()
    except BaseException:
        engine.close()
        raise
    return engine


def start_engine(
    subject: Subject,
    choice: EngineChoice,
    percent: float | None,
    sizes: tuple[int, int],
    scans_can_answer: Callable[[], bool] = lambda: False,
) -> Engine:
    """If scans can answer, `auto` goes on without probes where there can be none, or they cost too much."""
    require_x86_64(subject.process)
    if choice == "uprobe":
        return _started(UprobeEngine(subject, percent, sizes))
    percent = percent or DEFAULT_PERCENT
    try:
        return _started(GateEngine(subject, percent, sizes))
    except EngineUnavailable as error:
        if choice == "gate":
            raise
        _log.info("the gate cannot be used", exc_info=True)
        no_gate = error
    try:
        engine = _started(UprobeEngine(subject, percent, sizes, scans_can_answer), _TRIAL_SECONDS)
    except (EngineUnavailable, EngineStopped) as error:
        particular = "" if no_gate.remedy == EngineUnavailable.remedy else no_gate.remedy
        remedies = dict.fromkeys(filter(None, (particular, error.remedy)))
        raise EngineUnavailable(f"{no_gate} {error}", " ".join(remedies)) from None
    engine.notices.insert(0, f"using the uprobe engine. {no_gate}")
    return engine
