"""Asks SELinux what its policy denies of the things that tracing takes. Asking logs and changes nothing.

A denial reaches leaktop only as "Permission denied", and the worst one falls on the target: the gate is a
memory file that the target itself maps, which a confined daemon may not execute. The kernel answers questions
about the loaded policy through the files of selinuxfs, so the rule that is missing can be named beforehand.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple

from tracer.target.process import Process
from tracer.text import decode

_log = logging.getLogger(__name__)

_FILES = Path("/sys/fs/selinux")
_PERMISSIVE_DOMAIN = 1  # among the flags of an answer
_MEMORY_FILE_SYSTEM = "system_u:object_r:tmpfs_t:s0"  # as the distributions label tmpfs


class Denial(NamedTuple):
    source: str  # a type, such as httpd_t
    target: str
    kind: str  # SELinux's class
    permissions: tuple[str, ...]
    is_enforced: bool  # if not, it is only logged

    @property
    def words(self) -> str:
        """As the audit log has it."""
        return f"{{ {' '.join(self.permissions)} }} to {self.source} on {self.target}:{self.kind}"

    @property
    def sentence(self) -> str:
        return f"SELinux denies {self.words}."

    @property
    def remedy(self) -> str:
        if self.permissions == ("ptrace",) and _is_on("booleans/deny_ptrace"):
            return "Run `setsebool deny_ptrace off` for the time of the trace."
        rule = f"(allow {self.source} {self.target} ({self.kind} ({' '.join(self.permissions)})))"
        return f"To allow it: echo '{rule}' >> leaktop.cil; semodule -i leaktop.cil"


def _is_on(name: str) -> bool:
    return (_FILES / name).exists() and (_FILES / name).read_text().startswith("1")


def _ask(question: str, source: str, target: str, kind: str) -> str:
    """The question is written to the file of that name, and the answer read from the same descriptor."""
    number = (_FILES / "class" / kind / "index").read_text()
    with open(_FILES / question, "r+b", buffering=0) as file:
        file.write(f"{source} {target} {number}".encode())
        return decode(file.read()).rstrip("\0")


def type_of(context: str) -> str:
    """A context is user:role:type, and perhaps a level."""
    return context.split(":")[2]


def context_of(process: Process | None) -> str | None:
    """Of leaktop for None. Gives None where no policy is loaded."""
    if not (_FILES / "class" / "process").exists():
        return None
    context = process.read_file("attr/current") if process else Path("/proc/self/attr/current").read_bytes()
    return decode(context).rstrip("\0\n")


def _denial(source: str | None, target: str | None, kind: str, *wanted: str) -> Denial | None:
    if not source or not target:
        return None
    try:
        allowed, *_, flags = (int(word, 16) for word in _ask("access", source, target, kind).split())
        # Each permission's file has its place among the bits, from 1. An older policy lacks some.
        places = {file.name: int(file.read_text()) for file in (_FILES / "class" / kind / "perms").iterdir()}
    except OSError as error:  # The policy does not know this class, or does not let leaktop ask.
        _log.info("SELinux does not say what %s may do to a %s: %s", source, kind, error.strerror)
        return None
    denied = tuple(name for name in wanted if name in places and not allowed >> (places[name] - 1) & 1)
    is_enforced = _is_on("enforce") and not flags & _PERMISSIVE_DOMAIN
    return Denial(type_of(source), type_of(target), kind, denied, is_enforced) if denied else None


def denial_of_bpf() -> Denial | None:
    own = context_of(None)
    return _denial(own, own, "bpf", "map_create", "map_read", "map_write", "prog_load", "prog_run")


def denial_of_probes() -> Denial | None:
    own = context_of(None)
    return _denial(own, own, "perf_event", "open", "cpu", "kernel", "write")


def denial_of_ptrace(process: Process | None) -> Denial | None:
    """For None, on a child of leaktop's."""
    return _denial(context_of(None), context_of(process), "process", "ptrace")


def denial_of_gate(process: Process | None) -> Denial | None:
    """The process maps one memory file of its own to execute it, and one to write to it."""
    # Where such files have a class of their own, a policy's rules for tmpfs say nothing about them.
    if not (context := context_of(process)) or _is_on("policy_capabilities/memfd_class"):
        return None
    try:
        label = _ask("create", context, _MEMORY_FILE_SYSTEM, "file")
    except OSError as error:
        _log.info("SELinux does not say how it labels a memory file of %s: %s", context, error.strerror)
        return None
    return _denial(context, label, "file", "map", "read", "write", "execute")
