"""Failures that a user can act on. The command line prints these without a traceback."""

from __future__ import annotations


class LeaktopError(Exception):
    """What went wrong, and what to try next."""

    remedy = ""

    def __init__(self, message: str, remedy: str | None = None) -> None:
        super().__init__(message)
        if remedy is not None:
            self.remedy = remedy


class NotPermitted(LeaktopError):
    remedy = 'Run it as root: sudo "$(command -v leaktop)" ...'


class NoSuchTarget(LeaktopError):
    remedy = "Give the pid, name or systemd unit of a running process; `ps -e` lists them."


class TargetGone(LeaktopError):
    """The target exited, or replaced itself by exec."""

    remedy = "To trace a short-lived program from its start, use `leaktop run -- COMMAND`."


class MalformedFile(LeaktopError):
    """A file of the target's cannot be parsed. Callers turn this into a blind spot."""


class EngineUnavailable(LeaktopError):
    """One engine cannot trace this target on this host. The other may."""

    remedy = "`leaktop doctor TARGET` shows what works here."
