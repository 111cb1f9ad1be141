"""The versions that the reader of a mailed report needs in order to find the same code."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import subprocess

from tracer import __version__
from tracer.symbols.root import Root
from tracer.target.process import Process
from tracer.text import decode

_log = logging.getLogger(__name__)

Versions = tuple[tuple[str, str], ...]

_RELEASE_BYTES = 4096  # of os-release, which has about 400
_SYSTEM_NAME = re.compile(r"""(?m)^PRETTY_NAME=["']?([^"'\n]{1,100})""")
_PACKAGED = ("/usr/", "/opt/", "/bin/", "/sbin/")  # elsewhere it is not worth dpkg's third of a second
_PATIENCE_SECONDS = 3.0  # a package database may be locked by an upgrade


def own_versions() -> Versions:
    return ("leaktop", __version__), ("kernel", os.uname().release)


def system_of(process: Process) -> Versions:
    """The distribution in its root, which for a container is not the host's."""
    try:
        with contextlib.closing(Root(process.path("root"))) as root, root.open("/etc/os-release") as file:
            name = _SYSTEM_NAME.search(decode(file.read(_RELEASE_BYTES)))
    except OSError as error:
        _log.info("the target's os-release cannot be read: %s", error.strerror)
        return ()
    return (("system", name[1]),) if name else ()


def package_of(process: Process) -> Versions:
    """That of its program, if this host's package manager installed the very file that it runs."""
    try:
        path = os.readlink(process.path("exe"))
        # After an upgrade, the database describes a file that the process does not run.
        if not path.startswith(_PACKAGED) or not os.path.samefile(path, process.path("exe")):
            return ()
        package = _ask_rpm(path) or _ask_dpkg(path)
    except (OSError, subprocess.TimeoutExpired) as error:
        _log.info("the target's package is not known: %s", type(error).__name__)
        return ()
    return (("package", package),) if package else ()


def _ask(*command: str) -> str:
    """The first line of its answer; empty if there is none, or no such tool."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS)
    return "" if done.returncode else decode(done.stdout).partition("\n")[0]


def _ask_rpm(path: str) -> str:
    return _ask("rpm", "--query", "--queryformat", r"%{NAME} %{VERSION}-%{RELEASE}\n", "--file", path)


def _ask_dpkg(path: str) -> str:
    literal = re.sub(r"[][*?\\]", r"\\\g<0>", path)  # dpkg takes a pattern
    # Where /bin is a link into /usr, dpkg may know the file by its old name.
    owner = _ask("dpkg-query", "--search", literal) or _ask(
        "dpkg-query", "--search", literal.removeprefix("/usr")
    )
    name = re.match(r"([a-z0-9][a-z0-9+.-]*)[:,]", owner)
    return _ask("dpkg-query", "--show", r"--showformat=${Package} ${Version}\n", name[1]) if name else ""
