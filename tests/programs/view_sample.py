"""Shows the made-up run until a signal ends it. Keeps its pid, and then `done`, in the file it is given."""

import os
import signal
import sys
from pathlib import Path

from tests import sample_run
from tracer.views.live.app import show


class Running(sample_run.Live):
    polls_left = float("inf")

    def end(self, *_):
        self.polls_left = 100  # as in a real run, the view goes on drawing for a while

    def latest(self):
        self.polls_left -= 1
        ended = "signal" if self.polls_left < 0 else None
        self.snapshot = self.snapshot._replace(seconds=(self.snapshot.seconds + 1) % 100, ended=ended)
        return self.snapshot


source = Running(sample_run.snapshot())
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, source.end)
Path(sys.argv[1]).write_text(str(os.getpid()))
show(source, interval=0.01)
Path(sys.argv[1]).write_text("done")
