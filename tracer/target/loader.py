"""The modules of a process in the order in which the dynamic loader searches them."""

from __future__ import annotations

import os
from typing import NamedTuple

from tracer.errors import EngineUnavailable, MalformedFile
from tracer.target.elf import Elf, ForeignFile
from tracer.target.modules import Module, Modules, entry_point, find_link_list
from tracer.target.process import Process


class LinkMap(NamedTuple):
    modules: list[Module]  # in the order in which symbols are looked up, the program first
    loader: Module | None
    state_address: int  # of r_state: 0 while no library is being added or removed
    consistent: bool


def entry_module(process: Process, modules: Modules) -> Module | None:
    """What the kernel executed."""
    return modules.at(entry_point(process))


def read_link_map(process: Process, modules: Modules) -> LinkMap | None:
    """None for a static program, and before the loader has started."""
    if not (link_list := find_link_list(process, modules.loaded)):
        return None
    ordered = list(
        dict.fromkeys(filter(None, (modules.at(link.dynamic_section) for link in link_list.links)))
    )
    loader = modules.at(link_list.loader_bias) if link_list.loader_bias else None
    return LinkMap(ordered, loader, link_list.state_address, link_list.consistent) if ordered else None


def require_x86_64(process: Process) -> None:
    """Neither engine can trace a program of another kind, and each would give a wrong reason."""
    try:
        with open(path := process.path("exe"), "rb", buffering=0) as file:
            Elf(file, os.readlink(path))
    except ForeignFile as error:
        raise EngineUnavailable(
            str(error), "leaktop traces 64-bit x86 programs only. `leaktop mem` works on any process."
        ) from None
    except (OSError, MalformedFile):
        pass  # the libraries may still be traced, and `Modules.unreadable` tells of the program


def require_link_map(process: Process, modules: Modules) -> LinkMap:
    """As `read_link_map`, but says why there is none."""
    if link_map := read_link_map(process, modules):
        return link_map
    if not (program := entry_module(process, modules)):
        why = " ".join(modules.unreadable.values()) or "The program's code is not where the kernel put it."
        raise EngineUnavailable(f"The loader's list of libraries cannot be found. {why}")
    if not program.elf.segment("PT_INTERP"):
        raise EngineUnavailable("The target is statically linked, so it has no slots to point at the gate.")
    raise EngineUnavailable(
        f"The loader has not told {program.name} where its list of libraries is: the program is only "
        "starting, or was linked with a read-only dynamic section."
    )
