"""Makes control groups for a test, inside its own and of whichever version has the controller."""

import contextlib
import os

from tests.support import require, wait_until
from tracer.target.cgroups import groups_of


class Cgroup:
    def __init__(self, directory, version):
        self.directory, self.version = directory, version

    def write(self, name, value):
        (self.directory / name).write_text(str(value))

    def read(self, name):
        return (self.directory / name).read_text()

    def command(self, *words):
        """Runs them in this group from their first instruction."""
        return ["sh", "-c", f'echo $$ >{self.directory}/cgroup.procs && exec "$@"', "sh", *words]

    def memory_used(self):
        return int(self.read("memory.usage_in_bytes" if self.version == 1 else "memory.current"))

    def leave_room(self, room):
        """Sets the memory limit so far above what is used now."""
        self.write("memory.limit_in_bytes" if self.version == 1 else "memory.max", self.memory_used() + room)


@contextlib.contextmanager
def cgroup(controller, preferred_version=1):
    """Whatever runs in it must have been ended before this is left."""
    own = groups_of(None, controller)
    require(own, f"cgroups with the {controller} controller")
    parent = next((group for group in own if group.version == preferred_version), own[0])
    (directory := parent.directory / f"leaktop-test-{os.getpid()}").mkdir()
    try:
        yield Cgroup(directory, parent.version)
    finally:
        wait_until(lambda: not (directory / "cgroup.procs").read_text(), "the cgroup to empty")
        directory.rmdir()
