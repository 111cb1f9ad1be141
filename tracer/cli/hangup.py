"""Keeps a run whose terminal has gone away, as when ssh drops. Nobody would see its result otherwise."""

from __future__ import annotations

import os
import signal
import sys
import syslog
from pathlib import Path
from types import FrameType

from tracer.cli.printing import tell
from tracer.files.places import CannotWrite
from tracer.model import Source
from tracer.views.formats import new_recording_name


class Hangup:
    """Watches for one from when it is made, and leaves the handling of the signal as it was."""

    def __init__(self) -> None:
        self._signalled = False
        handler = signal.getsignal(signal.SIGHUP)

        def note(number: int, frame: FrameType | None) -> None:
            self._signalled = True
            if callable(handler):
                handler(number, frame)

        signal.signal(signal.SIGHUP, note)

    @property
    def happened(self) -> bool:
        """sudo may pass on the signal and keep its own terminal up. A disowned job gets no signal at all."""
        return self._signalled or not os.isatty(sys.stdout.fileno())


def silence_dead_terminal() -> None:
    """Every write to it would fail, and turn the run's exit status into that of an error."""
    for stream in (sys.stdout, sys.stderr):
        try:
            os.write(stream.fileno(), b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def save_as_nohup_would(source: Source) -> None:
    """In the working directory, or else in the home directory. The system's log says where."""
    from tracer.store.writer import save

    name = new_recording_name(source.latest().target.pid)
    for directory in (os.curdir, os.path.expanduser("~")):
        try:
            save(source, path := Path(directory, name).absolute())
        except (CannotWrite, FileNotFoundError) as error:  # The working directory may have been deleted.
            _announce(f"the terminal went away, and the run could not be saved: {error}")
        else:
            _announce(f"the terminal went away; the run is saved in {path}")
            return


def _announce(message: str) -> None:
    tell(message)
    syslog.openlog("leaktop")
    syslog.syslog(syslog.LOG_NOTICE, ascii(message)[1:-1])
