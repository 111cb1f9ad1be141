"""Tries each thing that tracing needs of the host, on a child of leaktop's own."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tracer.built import built
from tracer.engine.base import Subject
from tracer.engine.choose import EngineChoice, start_engine
from tracer.engine.exports import ExportsCache
from tracer.errors import LeaktopError, NotPermitted
from tracer.libbpf import REQUIREMENT, BpfObject
from tracer.session.doctor.check import BOTH, GATE, UPROBE, Check
from tracer.symbols.resolver import Resolver
from tracer.symbols.sandbox import Sandbox
from tracer.target import selinux
from tracer.target.elf import Elf
from tracer.target.modules import Modules
from tracer.target.process import Process, status_fields
from tracer.target.ptrace import write_words

_CAPABILITIES = {"CAP_DAC_OVERRIDE": 1, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21}  # bit numbers
_PR_SET_DUMPABLE = 4
_NOBODY = 65534  # the uid and the gid
_IDENTITY_UID_MAP = ["0", "0", "4294967295"]  # that of the host's own user namespace
# Python allocates nothing else of this size. It may add a few bytes to what it is asked for.
_BLOCKS, _BLOCK_BYTES, _MOST_ADDED_BYTES = 3, 123_457, 64
# Like a daemon, it is another user's and not dumpable.
_TRIAL_PROGRAM = f"""
import ctypes, os
try:
    os.setgid({_NOBODY}), os.setuid({_NOBODY})
except OSError:
    pass
ctypes.CDLL(None).prctl({_PR_SET_DUMPABLE}, 0, 0, 0, 0)
os.write(1, b".")
while os.read(0, 1):
    kept = [bytearray({_BLOCK_BYTES}) for _ in range({_BLOCKS})]
    os.write(1, b".")
"""
_CONTAINER = "In a container, run it with --privileged --pid=host, or run leaktop on the host."


def _setting(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _own_status() -> dict[str, str]:
    return status_fields(Path("/proc/self/status").read_bytes())


def _privileges() -> Check:
    held = int(_own_status()["CapEff"], 16)
    missing = [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    if missing and os.geteuid():
        return Check("privileges", "failed", "leaktop is not running as root.", NotPermitted.remedy)
    if missing:
        remedy = f"In a systemd unit, add to CapabilityBoundingSet. {_CONTAINER}"
        return Check("privileges", "failed", f"It lacks {', '.join(missing)}.", remedy)
    if _setting("/proc/self/uid_map").split() not in ([], _IDENTITY_UID_MAP):
        finding = "It is root only inside a user namespace."
        return Check(
            "privileges", "failed", finding, "Run leaktop on the host; it can trace into a container."
        )
    return Check("privileges", "ok", "It has the capabilities that it needs.")


def _lockdown() -> str | None:
    mode = re.search(r"\[(\w+)\]", _setting("/sys/kernel/security/lockdown"))
    return mode[1] if mode else None


def _remedy(privileges: Check, call: str, otherwise: str) -> str:
    """The likeliest cause of a refusal comes first."""
    if privileges.state != "ok":
        return "Mend the privileges first."
    if _own_status().get("Seccomp", "0") != "0":
        return (
            f"leaktop runs under a seccomp filter, which must allow {call}. "
            f"In a systemd unit, add it to SystemCallFilter. {_CONTAINER}"
        )
    return otherwise


@contextlib.contextmanager
def _trial_process() -> Iterator[tuple[Process, Callable[[], None]]]:
    """A process, and what makes it allocate."""
    command, pipe = [sys.executable, "-IS", "-c", _TRIAL_PROGRAM], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True) as child:

        def answer() -> None:
            if not child.stdout or not child.stdout.read(1):
                raise LeaktopError("The trial process died.", "Do not trace on this host; report this.")

        def allocate() -> None:
            with contextlib.suppress(BrokenPipeError):
                os.write(child.stdin.fileno() if child.stdin else -1, b".")
            answer()

        try:
            answer()
            with Process(child.pid) as process:
                yield process, allocate
        finally:
            child.kill()


def _try_bpf() -> str:
    BpfObject("recorder.bpf.o", {}).close()
    return f"The recorder loads into Linux {os.uname().release}."


def _try_ptrace() -> str:
    with _trial_process() as (process, _):
        write_words(process, [])  # stops it, and writes nothing
    return "Another user's process can be stopped and read."


def _try_engine(choice: EngineChoice) -> str:
    with _trial_process() as (process, allocate):
        subject = Subject(process, Modules(process), ExportsCache())
        if unreadable := subject.modules.unreadable:
            raise LeaktopError(next(iter(unreadable.values())))
        engine = start_engine(subject, choice, None, (_BLOCK_BYTES, _BLOCK_BYTES + _MOST_ADDED_BYTES))
        with contextlib.closing(engine):
            allocate()
            seen = int(engine.totals().live_blocks.sum())
            deepest = max(len(stack.frames) for stack in engine.recorder.stacks)
    if seen != _BLOCKS or deepest < 2:
        raise LeaktopError(f"Of {_BLOCKS} trial blocks it saw {seen}, with {deepest} frames.")
    return f"It saw {seen} of {_BLOCKS} trial blocks, with their stack."


def _try_symbols() -> str:
    resolver = Resolver(None, ())
    with contextlib.closing(resolver), built("libdemo_utils.so").open("rb") as file:
        elf = Elf(file, file.name)
        places = resolver.details(elf, elf.dynamic_symbols().entries["value"].tolist(), Sandbox())
    if not any(place.line for found in places.values() for place in found):
        raise LeaktopError("Debug information cannot be read: frames will have names, but no lines.")
    return "Names and source lines can be read."


def _attempt(subject: str, trial: Callable[[], str], rules_out: tuple[str, ...], remedy: str) -> Check:
    try:
        return Check(subject, "ok", trial())
    except (LeaktopError, OSError) as error:
        return Check(subject, "failed", str(error), remedy, rules_out)


def _explained(check: Check, denial: selinux.Denial | None) -> Check:
    """A denial is certain, so its remedy takes the place of the likely ones."""
    if check.state == "ok" or not denial or not denial.is_enforced:
        return check
    return check._replace(finding=f"{check.finding} {denial.sentence}", remedy=denial.remedy)


def examine_host() -> Iterator[Check]:
    """In the order in which they depend on each other. A trial that cannot work is left out."""
    yield (privileges := _privileges())
    remedy = f"It takes {REQUIREMENT}. `leaktop -v doctor` shows why."
    bpf = _attempt("BPF", _try_bpf, BOTH, _remedy(privileges, "bpf", remedy))
    yield _explained(bpf, selinux.denial_of_bpf())

    remedy = "kernel.yama.ptrace_scope must be below 3."
    ptrace = _attempt("ptrace", _try_ptrace, GATE, _remedy(privileges, "ptrace", remedy))
    yield _explained(ptrace, selinux.denial_of_ptrace(None))

    uprobes = bpf
    if bpf.state == "ok":
        remedy = "The kernel needs CONFIG_UPROBE_EVENTS, and /sys must be mounted."
        remedy = _remedy(privileges, "perf_event_open", remedy)
        uprobes = _attempt("uprobes", lambda: _try_engine("uprobe"), UPROBE, remedy)
        yield _explained(uprobes, selinux.denial_of_probes())
    if bpf.state == ptrace.state == "ok":
        if uprobes.state == "ok":
            remedy = "vm.memfd_noexec must be below 2, and proc_mem.force_override must not be `never`."
            remedy = _remedy(privileges, "ptrace and memfd_create", remedy)
        gate = _attempt("gate", lambda: _try_engine("gate"), GATE, remedy)
        yield _explained(gate, selinux.denial_of_probes() or selinux.denial_of_gate(None))

    if (mode := _lockdown()) in (None, "none"):
        yield Check("lockdown", "ok", "It is off." if mode else "The kernel does not say that it is on.")
    elif uprobes.state == "ok":
        yield Check("lockdown", "ok", f"It is set to {mode}, which did not stop the trials.")
    else:
        remedy = (
            "If nothing above explains the failure, boot with lockdown=integrity, or without Secure Boot."
        )
        yield Check("lockdown", "limited", f"It is set to {mode}.", remedy)

    symbols = _attempt("symbols", _try_symbols, (), "Reinstall leaktop. With pip, reinstall drgn too.")
    yield symbols if symbols.state == "ok" else symbols._replace(state="limited")
