"""Boots a clean Debian root under systemd-nspawn, with no network and only its own processes in sight."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support import PATIENCE, ROOT, require, require_tool, wait_until

CLEAN_ROOT = ROOT / "build" / "roots" / "bullseye"
# Where systemd keeps track of processes. nspawn makes groups in each, below the one that it is started in.
HIERARCHIES = [Path("/sys/fs/cgroup", name) for name in (".", "unified", "systemd")]


class Host:
    def __init__(self, directory, init):
        self.directory, self._init = directory, init

    def command(self, script):
        enter = ["nsenter", "--all", "--root", "--wd", f"--target={self._init}"]
        return [*enter, "env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "sh", "-ec", script]

    def attempt(self, script):
        """Its `stdout` has the errors too."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(self.command(script), stdin=subprocess.DEVNULL, timeout=PATIENCE, **output)

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout.strip()

    def succeeds(self, script):
        return self.attempt(script).returncode == 0


@contextlib.contextmanager
def _own_cgroups():
    groups = [
        each / f"leaktop-test-{os.getpid()}" for each in HIERARCHIES if (each / "cgroup.procs").exists()
    ]
    for group in groups:
        group.mkdir()
    try:
        yield groups
    finally:
        for group in groups:
            for directory, _, _ in os.walk(group, topdown=False):
                os.rmdir(directory)


def _init_of(nspawn):
    assert nspawn.poll() is None, "the root did not boot"
    for child in Path(f"/proc/{nspawn.pid}/task/{nspawn.pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                return int(child)
    return None


@contextlib.contextmanager
def booted(directory, shared):
    """Boots a copy of the clean root, made at `directory`. It can read the directory `shared` as /mnt."""
    require(CLEAN_ROOT.exists(), "a clean root: run scripts/test-packages")
    require_tool("systemd-nspawn")
    subprocess.run(["cp", "-a", f"{CLEAN_ROOT}/.", directory], check=True)
    with _own_cgroups() as groups:
        join = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups)
        command = [
            *("sh", "-ec", f'{join}exec "$@"', "sh", "systemd-nspawn", "--quiet", f"--directory={directory}"),
            *("--boot", "--register=no", "--keep-unit", "--private-network", "--link-journal=no"),
            *(
                "--console=passive",
                "--capability=all",
                f"--bind-ro={shared}:/mnt",
                "systemd.unit=basic.target",
                "systemd.mask=timers.target",
                "systemd.show_status=no",
            ),
        ]
        # A host has no filter on system calls, and nspawn's would deny bpf and perf_event_open.
        with subprocess.Popen(command, env=os.environ | {"SYSTEMD_SECCOMP": "0"}) as nspawn:
            try:
                host = Host(directory, wait_until(lambda: _init_of(nspawn), "systemd to start"))
                wait_until(lambda: host.succeeds("systemctl is-active basic.target"), "the boot")
                yield host
            finally:
                nspawn.terminate()
