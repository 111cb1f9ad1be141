"""Starts the command of `run` as a shell would have, but parked before its exec until leaktop is ready."""

from __future__ import annotations

import contextlib
import errno
import os
import pwd
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tracer.errors import LeaktopError
from tracer.target.process import Identity, Stat, stat_fields
from tracer.target.table import read_file

_NOT_RUN = 127  # the status that shells give a command that they could not start
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def find_user(name: str) -> pwd.struct_passwd:
    """By name or by number."""
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(name)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(name))
    raise LeaktopError(f"There is no user '{name}'.", "`getent passwd` lists them.")


def _environment(user: pwd.struct_passwd | None) -> dict[bytes, bytes]:
    """As leaktop got it, without what Python and leaktop have since set for themselves."""
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    environment = {name: value for name, is_set, value in entries if name and is_set}
    if user:
        own = {b"HOME": user.pw_dir, b"USER": user.pw_name, b"LOGNAME": user.pw_name}
        environment.update({name: os.fsencode(value) for name, value in own.items()})
    return environment


class Command:
    """A child that waits for `start`. It inherits every open file that leaktop did.

    `streams` gives it other descriptors in place of some of the standard ones.
    """

    def __init__(
        self, words: Sequence[str], streams: Mapping[int, int], user: pwd.struct_passwd | None = None
    ) -> None:
        self.name = words[0]
        self.status: int | None = None  # once it has ended; minus the signal, if one ended it
        self.was_started = False
        environment = _environment(user)
        groups = os.getgrouplist(user.pw_name, user.pw_gid) if user else []
        parked, self._permission = os.pipe()
        self._errors, error_output = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._permission)
                if os.read(parked, 1):  # nothing comes if leaktop has given up or died
                    for standard, descriptor in streams.items():
                        os.dup2(descriptor, standard)
                    _become(words, environment, user, groups)
            except OSError as error:
                os.write(error_output, b"%d" % (error.errno or errno.EIO))
            except ValueError:  # an empty name
                os.write(error_output, b"%d" % errno.ENOENT)
            finally:
                os._exit(_NOT_RUN)
        os.close(parked)
        os.close(error_output)
        self.identity = Identity(self.pid, int(stat_fields(read_file(self.pid, "stat"))[Stat.START_TICKS]))

    def start(self) -> None:
        """Returns once it has execed."""
        with contextlib.suppress(BrokenPipeError):  # it was killed meanwhile, as its status will say
            os.write(self._permission, b".")
        if number := os.read(self._errors, 16):
            raise LeaktopError(
                f"Cannot run {self.name}: {os.strerror(int(number))}.", "Check its path and mode."
            )
        self.was_started = True

    def note_end(self, wait_status: int) -> None:
        """For whoever has reaped it."""
        self.status = os.waitstatus_to_exitcode(wait_status)

    def has_ended(self) -> bool:
        if self.status is None:
            pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.note_end(wait_status)
        return self.status is not None

    def signal(self, number: int) -> None:
        if self.status is None:  # until it is reaped, no other process can get its pid
            os.kill(self.pid, number)

    def close(self) -> None:
        """One that was never started ends here. One that was runs on."""
        os.close(self._permission)
        os.close(self._errors)
        if not self.was_started and self.status is None:
            self.note_end(os.waitpid(self.pid, 0)[1])


def _become(
    words: Sequence[str], environment: dict[bytes, bytes], user: pwd.struct_passwd | None, groups: list[int]
) -> NoReturn:
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    if user:
        os.setgroups(groups)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    try:
        os.execvpe(words[0], list(words), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script without a #! line, which a shell runs itself.
    os.execve("/bin/sh", ["sh", "-c", '"$0" "$@"', *words], environment)
