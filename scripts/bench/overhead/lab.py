"""The HTCondor lab, whose Debian 13 chroot also holds the other tools."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracer.errors import LeaktopError
from tracer.target.process import Process, stat_fields

ROOT = Path(__file__).resolve().parents[3]
LAB = Path(os.environ.get("CONDOR_LAB", "/var/tmp/condor-lab"))
_ENTER = """
root=$1; shift
mount -t proc proc "$root/proc"
for shared in /sys "$1" "$2"; do mkdir -p "$root$shared"; mount --bind "$shared" "$root$shared"; done
shift 2
exec chroot "$root" env --chdir=/tmp "$@"
"""


def run(script: str, *arguments: object, **environment: str) -> str:
    command = [ROOT / "tests" / "condor" / script, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env={**os.environ, **environment})


def twin() -> Path:
    """A second lab, so that two pools can run at once. Its files are links to the first's."""
    if not (place := LAB / "twin").exists():
        (place / "log").mkdir(parents=True)
        subprocess.run(["cp", "--archive", "--link", LAB / "root", LAB / "done", place], check=True)
    return place


def in_chroot(command: Sequence[object]) -> list[str]:
    """The command keeps its pid, and sees the checkout and the lab's Python at their own paths."""
    places = [LAB / "root", ROOT, (LAB / "leaky").resolve()]
    return ["unshare", "--mount", "sh", "-ec", _ENTER, "sh", *map(str, (*places, *command))]


def family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def cpu_seconds(pid: int) -> float:
    with Process(pid) as process:
        return process.cpu_seconds()


def family_cpu_seconds(pid: int) -> float:
    """With its descendants', whether they still run or have been reaped."""
    seconds = 0.0
    for member in family(pid):
        with contextlib.suppress(LeaktopError, OSError):
            reaped = stat_fields(Path(f"/proc/{member}/stat").read_bytes())[13:15]
            seconds += cpu_seconds(member) + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")
    return seconds
