"""Puts the compiled parts, the man page and completion into the wheel, and tags it for what they need."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OLDEST_GLIBC = 28
PACKED_RELOCATIONS = 36  # the glibc that brought GLIBC_ABI_DT_RELR


def glibc_needed(path: Path) -> int:
    """The x of glibc 2.x that a file's symbol versions ask for."""
    with path.open("rb") as stream:
        if stream.read(4) != b"\x7fELF":
            return 0
        table = ELFFile(stream).get_section_by_name(".gnu.version_r")
        if not isinstance(table, GNUVerNeedSection):
            return 0
        names = " ".join(version.name for _, versions in table.iter_versions() for version in versions)
    minors = [int(minor) for minor in re.findall(r"\bGLIBC_2\.(\d+)", names)]
    return max([*minors, PACKED_RELOCATIONS if "GLIBC_ABI_DT_RELR" in names else 0])


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise SystemExit("leaktop runs only on Linux on x86-64.")
        self._work = tempfile.TemporaryDirectory()
        root, work = Path(self.root), Path(self._work.name)
        # A wheel is built afresh, so nothing stale in a checkout gets into it.
        built = root / "tracer" / "_built" if version == "editable" else work / "built"
        self._run("scripts/build.py", "--into", built)
        glibc = max(OLDEST_GLIBC, *(glibc_needed(path) for path in built.iterdir() if path.is_file()))
        build_data.update(pure_python=False, tag=f"py3-none-manylinux_2_{glibc}_x86_64")
        if version != "editable":
            (built / "link-only.so").unlink()
            self._run("scripts/building/manual.py", work / "share")
            build_data["force_include"][str(built)] = "tracer/_built"
            build_data["shared_data"][str(work / "share")] = "share"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()

    def _run(self, *command: str | Path) -> None:
        # pip isolates a build through PYTHONPATH, so add to it.
        path = os.pathsep.join(filter(None, [self.root, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path}
        if status := subprocess.run(
            [sys.executable, "-B", *command], cwd=self.root, env=environment
        ).returncode:
            raise SystemExit(status)
