"""Looks at what a target is built with and confined by. It is only read."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

from tracer.blind_spots import BlindSpot
from tracer.blind_spots.tracing import TRACE_WITH_SYMBOLS
from tracer.engine.base import Subject
from tracer.engine.exports import ExportsCache
from tracer.engine.gate.hooks import Hooks
from tracer.engine.recording.tables import UnwindTables
from tracer.engine.uprobes.engine import NoAllocator
from tracer.engine.uprobes.probes import allocator_functions
from tracer.engine.uprobes.return_probes import check_return_probes
from tracer.errors import EngineUnavailable, MalformedFile, NotPermitted
from tracer.model import Frame
from tracer.session.doctor.check import BOTH, GATE, UPROBE, Check
from tracer.session.scanning import can_walk
from tracer.symbols.files import DebugFiles, debug_file_of, has_dwarf
from tracer.symbols.runtimes import in_runtime
from tracer.target import selinux
from tracer.target.loader import entry_module, require_link_map
from tracer.target.modules import Module, Modules
from tracer.target.process import Identity, Process
from tracer.target.ptrace import tracer_of

# These keep a finding to a line or two.
_MOST_LISTED, _COMMAND_WIDTH = 5, 200


def _listed(modules: Sequence[Module]) -> str:
    names = ", ".join(module.name for module in modules[:_MOST_LISTED])
    return names + (f" and {len(modules) - _MOST_LISTED} more" if len(modules) > _MOST_LISTED else "")


def _allocator(subject: Subject) -> Check:
    process, modules, exports = subject
    try:
        process.require_memory()
        link_map = require_link_map(process, modules)
        allocator = Hooks([exports[module] for module in link_map.modules]).allocator
    except EngineUnavailable as error:
        program = entry_module(process, modules)
        if not any(allocator_functions(exports[module], program) for module in modules.loaded):
            if can_walk(subject):
                finding = "No malloc was found to probe. Scans can still say what grows, but without stacks."
                return Check("allocator", "limited", finding, TRACE_WITH_SYMBOLS, GATE)
            if unreadable := " ".join(modules.unreadable.values()):
                return Check("allocator", "failed", unreadable, "Its malloc may be in such a file.", BOTH)
            return Check("allocator", "failed", str(NoAllocator()), NoAllocator().remedy, BOTH)
        is_general = error.remedy == EngineUnavailable.remedy  # which is to run the doctor
        remedy = "The gate needs one allocator, linked dynamically." if is_general else error.remedy
        return Check("allocator", "limited", str(error), remedy, GATE)
    if allocator.library:
        return Check("allocator", "ok", f"{allocator.library}, in {allocator.module.path}.")
    finding = f"malloc comes from {allocator.module.path}, which leaktop does not know."
    return Check("allocator", "limited", finding, "Only its standard functions will be traced.")


def _confinement(process: Process) -> Iterator[Check]:
    if debugger := tracer_of(process):
        finding = f"Process {debugger} is debugging it."
        yield Check("debugger", "limited", finding, "For the gate, detach that debugger first.", GATE)
    try:
        check_return_probes(process)
    except EngineUnavailable as error:
        yield Check("sandbox", "limited", str(error), error.remedy, UPROBE)
    if process.status().get("Seccomp", "0") == "0":
        yield Check("sandbox", "ok", "It has no seccomp filter.")
    else:
        remedy = "The attach reads the filter first, and maps the gate only if the filter allows it."
        yield Check("sandbox", "limited", "It has a seccomp filter.", remedy)


def _selinux(process: Process) -> Iterator[Check]:
    """The host's trials cannot show this: their child runs in leaktop's own domain."""
    if not (context := selinux.context_of(process)):
        return
    denials = list(filter(None, (selinux.denial_of_ptrace(process), selinux.denial_of_gate(process))))
    if not denials:
        yield Check("SELinux", "ok", f"It runs as {selinux.type_of(context)}, which the gate can work in.")
    for denial in denials:
        if denial.is_enforced:
            finding = f"The gate cannot go in. {denial.sentence}"
            yield Check("SELinux", "limited", finding, denial.remedy, GATE)
        else:
            yield Check("SELinux", "ok", f"Being permissive, it will only log a denial of {denial.words}.")


def _modules(subject: Subject) -> Iterator[Check]:
    _, modules, exports = subject
    problems = [
        *modules.unreadable.values(),
        *(spot.sentence for spot in UnwindTables(modules.loaded).blind_spots),
    ]
    problems += filter(None, (exports[module].problem for module in modules.loaded))
    for problem in dict.fromkeys(problems):
        yield Check(
            "modules", "limited", problem, "The rest is traced, and runs report this as a blind spot."
        )
    if not problems:
        yield Check("modules", "ok", f"All {len(modules.loaded)} can be read and unwound.")


def _has_lines(module: Module, files: DebugFiles) -> bool:
    with contextlib.suppress(MalformedFile):
        return any(map(has_dwarf, itertools.chain([module.elf], files.find(debug_file_of(module.elf)))))
    return False


def _has_names(module: Module) -> bool:
    with contextlib.suppress(MalformedFile):
        return bool(module.elf.section(".symtab") or module.elf.section(".gnu_debugdata"))
    return False


def _names(process: Process, modules: Modules) -> Check:
    own = [module for module in modules.loaded if not in_runtime(Frame(None, module.path, None))]
    complaints: list[BlindSpot] = []
    with contextlib.closing(DebugFiles(process.path("root"), (), complaints.append)) as files:
        lacking = [module for module in own if not _has_lines(module, files)]
    if not lacking:
        return Check("names", "ok", "Its own modules have names and source lines.")
    stripped = [module for module in lacking if not _has_names(module)]
    findings = [f"Only exported functions have names in {_listed(stripped)}."] * bool(stripped)
    if named := [module for module in lacking if module not in stripped]:
        findings.append(f"There are no source lines for {_listed(named)}.")
    remedy = (
        "Install their debug files (`dnf debuginfo-install`, or the -dbgsym package), or set DEBUGINFOD_URLS."
    )
    return Check("names", "limited", " ".join(findings + [spot.sentence for spot in complaints[:1]]), remedy)


def examine_target(identity: Identity) -> Iterator[Check]:
    try:
        process = Process(identity)
    except NotPermitted as error:
        yield Check("target", "failed", str(error), error.remedy, BOTH)
        return
    with process:
        subject = Subject(process, Modules(process), ExportsCache())
        if not entry_module(process, subject.modules):
            why = next(iter(subject.modules.unreadable.values()), "Its program is not mapped.")
            remedy = (
                "leaktop needs root." if os.geteuid() else "leaktop needs an x86-64 program that it can read."
            )
            yield Check("target", "failed", why, remedy, BOTH)
            return
        yield Check("target", "ok", f"Process {process.pid}: {process.command[:_COMMAND_WIDTH]}")
        yield _allocator(subject)
        yield from _confinement(process)
        yield from _selinux(process)
        yield from _modules(subject)
        yield _names(process, subject.modules)
